"""The options that say where and how to serve, and the endpoints that they describe."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from .._protocol.principal import Principal
from .._transports.endpoints import (
    SECURE_SCHEMES,
    Endpoint,
    Grpc,
    NetworkEndpoint,
    endpoint_class,
    parse_endpoint,
)
from .terminal import Misuse

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
SECRET_VARIABLES = _TOKENS, _JWT_SECRET = "MCP_TRIO_TOKENS", "MCP_TRIO_JWT_SECRET"
_MIN_TOKEN_LENGTH = 16
_COMMENT = re.compile(r"(^|\s)#.*")


def with_options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _many(flag: str, metavar: str, help: str, envvar: str | None = None) -> Callable[[F], F]:
    return click.option(
        flag, metavar=metavar, multiple=True, envvar=envvar, show_envvar=True, help=help
    )


serving_options = with_options(
    _many("--listen", "URL", "An address to serve on, in place of stdio. Repeatable."),
    click.option("--legacy", is_flag=True, help="Serve handshake-era hosts on the network too."),
    _many("--allow-host", "HOST", "A Host header to accept.", "MCP_TRIO_ALLOW_HOST"),
    _many("--allow-origin", "ORIGIN", "A web origin that may call.", "MCP_TRIO_ALLOW_ORIGIN"),
    _many("--trusted-proxy", "RANGE", "A proxy whose X-Forwarded-For is believed."),
    click.option("--tls-cert", type=FILE, help="The PEM certificate chain."),
    click.option("--tls-key", type=FILE, help="Its key, if that is in another file."),
    click.option("--tls-client-ca", type=FILE, help="Require client certificates from this CA."),
    click.option(
        "--tokens-file",
        type=FILE,
        help=f"Accept these bearer tokens: 'TOKEN [SUBJECT [SCOPE...]]' lines. Or set {_TOKENS}.",
    ),
    click.option("--jwt-issuer", metavar="URL", help="Accept JWTs from this issuer."),
    _many("--jwt-audience", "NAME", "The audience that a JWT must have."),
    click.option("--jwt-keys", type=FILE, help="PEM keys or a JWK set, in place of discovery."),
    click.option("--jwks-url", metavar="URL", help="Where the keys are, in place of discovery."),
    click.option("--jwt-secret-file", type=FILE, help=f"An HMAC secret. Or set {_JWT_SECRET}."),
    click.option("--public-url", metavar="URL", help="The address that clients get tokens for."),
    click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info",
        help="The least severe of the library's messages to show.",
    ),
)


@dataclass(frozen=True, kw_only=True)
class ServingOptions:
    """The values of `serving_options`."""

    listen: tuple[str, ...]
    legacy: bool
    allow_host: tuple[str, ...]
    allow_origin: tuple[str, ...]
    trusted_proxy: tuple[str, ...]
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    tokens_file: Path | None
    jwt_issuer: str | None
    jwt_audience: tuple[str, ...]
    jwt_keys: Path | None
    jwks_url: str | None
    jwt_secret_file: Path | None
    public_url: str | None
    log_level: str

    @property
    def addresses(self) -> tuple[str, ...]:
        return self.listen or ("stdio",)

    @property
    def _has_jwt_options(self) -> bool:
        sources = self.jwt_keys, self.jwks_url, self.jwt_secret_file
        return any((self.jwt_issuer, self.jwt_audience, *sources))

    def endpoints(self) -> list[Endpoint]:
        """Raises `Misuse`, also if a security option would apply to no address."""
        try:
            return self._endpoints()
        except (ValueError, OSError) as error:
            raise Misuse(str(error)) from None

    def _endpoints(self) -> list[Endpoint]:
        on_network = any(issubclass(endpoint_class(a), NetworkEndpoint) for a in self.addresses)
        if not on_network and (self.tokens_file or self.public_url or self._has_jwt_options):
            raise ValueError("Tokens are checked only on the network: add --listen http://...")
        tls, auth = self._tls(), self._auth() if on_network else None
        endpoints = [self._endpoint(address, tls, auth) for address in self.addresses]
        if tls and not any(getattr(endpoint, "tls", None) for endpoint in endpoints):
            raise ValueError("--tls-cert needs an address with TLS, such as --listen https://...")
        return endpoints

    def _endpoint(self, address: str, tls: object, auth: object) -> Endpoint:
        kind = endpoint_class(address)
        if not issubclass(kind, NetworkEndpoint):
            return parse_endpoint(address)
        secure = address.partition(":")[0].lower() in SECURE_SCHEMES
        return kind(
            address,
            tls=tls if secure else None,
            auth=auth,
            allowed_hosts=self.allow_host,
            allowed_origins=self.allow_origin,
            trusted_proxies=self.trusted_proxy,
            legacy=self.legacy and kind is not Grpc,
        )

    def _tls(self) -> object:
        if self.tls_cert:
            from .._transports.tls import ServerTls

            return ServerTls(self.tls_cert, self.tls_key, client_ca=self.tls_client_ca)
        if self.tls_key or self.tls_client_ca:
            raise ValueError("--tls-key and --tls-client-ca need --tls-cert")
        return None

    def _auth(self) -> object:
        tokens = _secret(self.tokens_file, _TOKENS)
        secret = _secret(self.jwt_secret_file, _JWT_SECRET)
        jwt = self._has_jwt_options or secret is not None
        if tokens is None and not jwt:
            if self.public_url:
                raise ValueError("--public-url needs --jwt-issuer or --tokens-file")
            return None
        from .. import auth

        verifier: auth.FixedTokens | auth.JwtVerifier
        if tokens is not None:
            if jwt:
                raise ValueError("Give fixed tokens or the JWT options, not both")
            verifier = auth.FixedTokens(_principals(tokens))
        elif self.jwt_issuer and self.jwt_audience:
            verifier = auth.JwtVerifier(
                self.jwt_issuer,
                self.jwt_audience,
                keys=self.jwt_keys.read_text("utf-8-sig") if self.jwt_keys else None,
                jwks_url=self.jwks_url,
                secret=secret,
                proxy=os.environ,
            )
        else:
            raise ValueError("Checking JWTs needs both --jwt-issuer and --jwt-audience")
        return auth.ResourceServer(verifier, url=self.public_url) if self.public_url else verifier


def _secret(file: Path | None, variable: str) -> str | None:
    """An empty variable counts as set, so that a missing secret never means an open server."""
    text = file.read_text("utf-8-sig") if file else os.environ.get(variable)
    if text is not None and not text.strip():
        raise ValueError(f"{file or variable} is empty")
    return text and text.strip()


def _principals(text: str) -> dict[str, Principal]:
    """No slip in the list may turn a scope or a remark into a token. No error shows one."""
    principals: dict[str, Principal] = {}
    for line in text.splitlines():
        entries = [entry.split() for entry in _COMMENT.sub("", line).split(",") if entry.strip()]
        if any(len(entry) > 2 for entry in entries[:-1]):
            raise ValueError("Put spaces between scopes, and a token that has any on its own line")
        for token, *rest in entries:
            number = len(principals) + 1
            if len(token) < _MIN_TOKEN_LENGTH:
                raise ValueError(
                    f"Token {number} in the list has under {_MIN_TOKEN_LENGTH} characters, so it "
                    "could be guessed. Each entry is 'TOKEN [SUBJECT [SCOPE...]]'"
                )
            subject, *scopes = rest or [f"token-{number}"]
            principals[token] = Principal(subject, scopes=set(scopes))
    if not principals:
        raise ValueError("The list of tokens has only comments")
    return principals
