"""The options that say how to reach a server, and the connection that they describe."""

import io
import os
import re
import shlex
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import click

from .._protocol.errors import quoted
from .._protocol.limits import Limits
from .._protocol.principal import Principal
from .._transports.endpoints import NetworkEndpoint, endpoint_class
from .apps import App
from .serving import FILE, with_options
from .terminal import Failure, Misuse, harmless

if TYPE_CHECKING:
    from .._client.connecting import ConnectOptions
    from .._transports.table import Target

_ADDRESS = re.compile(r"unix:|[A-Za-z][\w+.-]*://")
_TOKEN, _CLIENT_SECRET = "MCP_TRIO_TOKEN", "MCP_TRIO_CLIENT_SECRET"

target_options = with_options(
    click.argument("target"),
    click.option(
        "--header",
        "-H",
        metavar="'NAME: VALUE'",
        multiple=True,
        help=f"Send this with each request. For a bearer token, set {_TOKEN}.",
    ),
    click.option(
        "--timeout",
        metavar="SECONDS",
        type=click.FloatRange(0, min_open=True),
        default=Limits().request_timeout,
        show_default=True,
        help="How long to wait for each answer.",
    ),
    click.option("--ca", type=FILE, help="Trust this CA, in place of the system's."),
    click.option("--cert", type=FILE, help="A client certificate."),
    click.option("--key", type=FILE, help="Its key, if that is in another file."),
    click.option("--issuer", metavar="URL", help="The only authorization server to sign in to."),
    click.option(
        "--client-id",
        metavar="ID",
        help=f"A client that --issuer knows. With {_CLIENT_SECRET} set, it acts for itself.",
    ),
    click.option(
        "--scope",
        metavar="NAME",
        multiple=True,
        help="A scope to ask for when signing in, or to call a Python file with.",
    ),
)


@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    """The values of `target_options`."""

    target: str
    header: tuple[str, ...]
    timeout: float
    ca: Path | None
    cert: Path | None
    key: Path | None
    issuer: str | None
    client_id: str | None
    scope: tuple[str, ...]

    @classmethod
    def take_from(cls, values: dict[str, Any]) -> Self:
        return cls(**{field.name: values.pop(field.name) for field in fields(cls)})

    def resolve(self, *, browser: bool = False) -> "tuple[Target, ConnectOptions]":
        """The arguments for `connect`. A Python file is imported now. Raises `Misuse`.

        With `browser`, a person may be asked to sign in even though there is no terminal.
        """
        try:
            options: ConnectOptions = {
                "limits": Limits(request_timeout=self.timeout),
                "headers": dict(map(_header, self.header)),
            }
            if not _ADDRESS.match(text := self.target.strip()):
                if not (app := App.find(text)):
                    return _command(text), options
                if self.scope:
                    options["auth"] = Principal("mcp-trio", scopes=set(self.scope))
                return app.load(), options
            if issubclass(endpoint_class(text), NetworkEndpoint):
                options["tls"], options["proxy"] = self._tls(), os.environ
                if "authorization" not in (options["headers"] or ()):
                    options["auth"] = self._auth(browser)
        except (ValueError, OSError) as error:
            raise Misuse(str(error)) from None
        return text, options

    def _tls(self) -> object:
        if not (self.ca or self.cert or self.key):
            return None
        from .._transports.tls import ClientTls

        return ClientTls(ca=self.ca, cert=self.cert, key=self.key)

    def _auth(self, browser: bool) -> object:
        if not (self.issuer or self.client_id) and (token := os.environ.get(_TOKEN)):
            return token
        from ..auth import BrowserSignIn, ClientCredentials, FileStore

        known: dict[str, Any] = {
            "issuer": self.issuer,
            "client_id": self.client_id,
            "scopes": self.scope,
        }
        if self.client_id and not self.issuer:
            raise ValueError("--client-id needs --issuer, the authorization server that knows it")
        if self.client_id and (secret := os.environ.get(_CLIENT_SECRET)):
            return ClientCredentials(client_secret=secret, store=FileStore(), **known)
        if not (browser or sys.stderr.isatty() or os.environ.get("BROWSER")):
            known["open_browser"] = _nobody_can_sign_in
        return BrowserSignIn(store=FileStore(), **known)


async def _nobody_can_sign_in(url: str) -> None:
    advice = f"Run this once on a terminal, or set {_TOKEN} to a bearer token"
    raise Failure(f"The server wants a sign-in. {advice}")


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon or not name.strip():
        raise ValueError("--header takes 'Name: value'")  # the text may be a secret
    return name.strip().lower(), value.strip()


def _command(text: str) -> "Target":
    from .._transports.command import Command

    try:
        words = shlex.split(text.replace("\\", "\\\\") if sys.platform == "win32" else text)
    except ValueError as error:
        raise ValueError(f"Cannot read the command {quoted(text)}: {error}") from None
    if not words:
        raise ValueError("TARGET is empty: give a URL, a Python file or a command")
    if re.match(r"[\w.-]+:\d+(/|$)", words[0]):
        raise ValueError(f"An address needs a scheme, as in http://{text}")
    return Command(words, env=os.environ, stderr=_ChildStderr())


class _ChildStderr(io.StringIO):
    """Passes on what a child logs, which is a peer's text like any other."""

    def write(self, text: str) -> int:
        return sys.stderr.write(harmless(text))

    def flush(self) -> None:
        sys.stderr.flush()
