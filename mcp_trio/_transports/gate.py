"""The token check of an endpoint with `auth=`, the same for HTTP, WebSocket and gRPC.

It needs only a request's head, so it runs before any body is read. It fails closed: when it cannot
tell whether a token is good, the answer is 503. No reply or log line holds the token.
"""

import dataclasses
import logging
import math
import re
import time
import traceback
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Protocol, final

import trio

from .._protocol import codec
from .._protocol.errors import McpError, quoted
from .._protocol.principal import Principal
from .._server.engine import Engine
from .credentials import RESOURCE_METADATA_PATH, VISIBLE_ASCII, canonical, origin_and_path
from .guard import JSON_TYPE, Head, Refusal, Response

logger = logging.getLogger("mcp_trio.auth")

# Past this, the oldest is verified again when it next comes.
_MAX_REMEMBERED_TOKENS = 4096
# For a verifier to answer, with the requests that it makes.
_VERIFY_SECONDS = 30

_WEB_URL = re.compile(r"https?://[^/]", re.IGNORECASE)
_NOT_QUOTABLE = re.compile(r"[^ !#-\[\]-~]")

# A verifier may also have `issuer` and `audiences`, which are defaults for the metadata, and
# `cache_for`, the seconds for which its answer may be reused.
Verifier = Callable[[str], Awaitable[Principal | None]]


class InvalidToken(McpError):
    """Raise this in a verifier to refuse a token, with a reason that the caller may read."""


class InvalidProof(Exception):
    """A DPoP proof is refused. With a `nonce`, it only has to be made again with that."""

    def __init__(self, reason: str, nonce: str | None = None) -> None:
        super().__init__(reason)
        self.nonce = nonce


class ProofPolicy(Protocol):
    """What `mcp_trio.auth.Dpop` gives the gate."""

    @property
    def required(self) -> bool: ...

    @property
    def algorithms(self) -> Sequence[str]: ...

    async def check(
        self, head: Head, urls: Collection[str], token: str, bound_key: str, engine: Engine
    ) -> None:
        """Raise `InvalidProof` unless the request proves possession of the key, afresh."""


@final
@dataclass(frozen=True)
class ResourceServer:
    """A verifier with more settings. Give either one to an endpoint as `auth=`."""

    verifier: Verifier
    """A verifier from `mcp_trio.auth`, or an async function from a token to a `Principal`."""
    _: KW_ONLY
    url: str | None = None
    """Where clients reach the endpoint. By default the verifier's audience, or else its address."""
    authorization_servers: Sequence[str] = ()
    """The issuers that clients should ask for tokens. By default the verifier's."""
    scopes: Sequence[str] = ()
    """What every request needs."""
    implied_scopes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The narrower scopes that each broader one includes."""
    dpop: ProofPolicy | None = None
    """A `Dpop`, to accept tokens that are bound to a key."""

    def __post_init__(self) -> None:
        if not callable(self.verifier):
            kind = type(self.verifier).__name__
            raise TypeError(f"auth= takes a verifier, such as JwtVerifier, not {kind}")
        for name in ("authorization_servers", "scopes"):
            object.__setattr__(self, name, words(getattr(self, name)))
        for url in (*self.authorization_servers, *filter(None, [self.url])):
            if not _WEB_URL.match(url):
                raise ValueError(f"{quoted(url)} is not an http or https URL")


def words(value: str | Iterable[str]) -> tuple[str, ...]:
    """Names that are given either as a list or, as OAuth writes them, in one string."""
    return tuple(value.split() if isinstance(value, str) else value)


class _Verified(NamedTuple):
    principal: Principal
    until: float
    bound_key: str | None
    """The thumbprint of the DPoP key that the token is bound to."""


class Gate:
    """Turns the head of a request into its principal, or into the challenge that refuses it."""

    def __init__(self, auth: ResourceServer | Verifier, url: str, engine: Engine) -> None:
        self._settings = auth if isinstance(auth, ResourceServer) else ResourceServer(auth)
        self._engine = engine
        self._dpop = self._settings.dpop
        self._schemes = ["Bearer"] if self._dpop is None or not self._dpop.required else []
        self._schemes += ["DPoP"] if self._dpop else []
        self._cache_for: float = getattr(self._settings.verifier, "cache_for", 0)
        self._remembered: OrderedDict[str, _Verified] = OrderedDict()  # by the whole header

        resource = self._settings.url or _default_resource(self._settings.verifier, url)
        origin, path = origin_and_path(resource)
        # What a client may take our URL to be. One that speaks gRPC knows no path.
        self._urls = {origin + path, canonical(url), origin + origin_and_path(url)[1]}
        self.metadata_url = origin + RESOURCE_METADATA_PATH + path
        self._metadata_paths = {RESOURCE_METADATA_PATH + origin_and_path(u)[1] for u in self._urls}
        self._document = self._describe(resource)

    def metadata(self, head: Head) -> Response | None:
        """The protected-resource document (RFC 9728), if that is what the request is for."""
        if head.path.removesuffix("/") not in self._metadata_paths or self._document is None:
            return None
        public = [("access-control-allow-origin", "*")]
        if head.method == "OPTIONS":
            return Response(204, [*public, ("access-control-allow-headers", "*")])
        if head.method != "GET":
            return Response(405, [("allow", "GET")])
        return Response(200, [*public, JSON_TYPE], self._document)

    def recall(self, head: Head) -> Principal | None:
        """The principal of a bearer token that was admitted lately. Otherwise, call `admit`."""
        verified = self._remembered.get(head.headers.get("authorization", ""))
        if verified is not None and verified.bound_key is None and time.time() < verified.until:
            return verified.principal
        return None

    async def admit(self, head: Head) -> Principal:
        """The request's principal. Raises `Refusal`."""
        header = head.headers.get("authorization", "")
        if not header:
            raise Refusal(self._challenge(401, None, "An access token is required", self._schemes))
        scheme, token = self._scheme(head), header.partition(" ")[2].strip()
        if scheme is None or "," in token or not VISIBLE_ASCII.fullmatch(token):
            reason = f"Send one Authorization header, with a {' or '.join(self._schemes)} token"
            raise Refusal(self._challenge(400, "invalid_request", reason, self._schemes))

        try:
            verified = self._remembered.get(header)
            if verified is None or time.time() >= verified.until:
                verified = await self._verify(scheme, token)
            principal, _, bound_key = verified
            if self._dpop and bound_key is not None:
                await self._dpop.check(head, self._urls, token, bound_key, self._engine)
        except InvalidToken as error:
            reason = str(error).replace(token, "[token]")
            schemes = [scheme] if scheme in self._schemes else self._schemes
            raise Refusal(self._challenge(401, "invalid_token", reason, schemes)) from None
        except InvalidProof as error:
            code = "use_dpop_nonce" if error.nonce else "invalid_dpop_proof"
            extra = [("dpop-nonce", error.nonce)] if error.nonce else []
            raise Refusal(self._challenge(401, code, str(error), [scheme], extra=extra)) from None
        except Exception as error:
            detail = str(error) if isinstance(error, McpError) else traceback.format_exc()
            logger.error("Cannot check a token: %s", detail.replace(token, "[token]"))
            reason = "The token cannot be checked at the moment"
            response = _error(503, "temporarily_unavailable", reason, [("retry-after", "1")])
            raise Refusal(response) from None

        if not principal.scopes >= set(self._settings.scopes):
            raise Refusal(self.insufficient_scope(head, ()))
        if self._cache_for:
            self._remembered[header] = verified
            if len(self._remembered) > _MAX_REMEMBERED_TOKENS:
                self._remembered.popitem(last=False)
        return principal

    def insufficient_scope(self, head: Head, scopes: Iterable[str]) -> Response:
        """The challenge for a caller who needs `scopes`, besides those of the whole endpoint."""
        needed = list(dict.fromkeys([*self._settings.scopes, *scopes]))
        reason = f"This needs the scopes: {' '.join(needed)}"
        schemes = [self._scheme(head) or "Bearer"]
        return self._challenge(403, "insufficient_scope", reason, schemes, scopes=needed)

    def _scheme(self, head: Head) -> str | None:
        name = head.headers.get("authorization", "").partition(" ")[0].lower()
        return "Bearer" if name == "bearer" else "DPoP" if name == "dpop" and self._dpop else None

    async def _verify(self, scheme: str, token: str) -> _Verified:
        if scheme not in self._schemes:
            raise InvalidToken("This server takes only DPoP-bound tokens")
        with trio.fail_after(_VERIFY_SECONDS):
            principal = await self._settings.verifier(token)
        if principal is None:
            raise InvalidToken("The token is not valid")
        if not isinstance(principal, Principal):
            kind = type(principal).__name__
            raise TypeError(f"A verifier must return a Principal or None, not {kind}")

        now = time.time()
        expires_at = math.inf if principal.expires_at is None else principal.expires_at
        if not now < expires_at:
            raise InvalidToken("The token has expired")
        binding = principal.claims.get("cnf")
        bound_key = binding.get("jkt") if isinstance(binding, Mapping) else None
        if scheme == "Bearer" and binding:
            raise InvalidToken("The token is bound to a key, so it is not a bearer token")
        if scheme == "DPoP" and not isinstance(bound_key, str):
            raise InvalidToken("The token is not bound to a DPoP key")
        until = min(expires_at, now + self._cache_for)
        return _Verified(self._with_implied(principal), until, bound_key)

    def _with_implied(self, principal: Principal) -> Principal:
        scopes, pending = set(principal.scopes), list(principal.scopes)
        while pending:
            implied = set(words(self._settings.implied_scopes.get(pending.pop(), ()))) - scopes
            scopes |= implied
            pending += implied
        return dataclasses.replace(principal, scopes=scopes)

    def _describe(self, resource: str) -> bytes | None:
        issuer = getattr(self._settings.verifier, "issuer", None) or ""
        servers = self._settings.authorization_servers or (
            [issuer] if _WEB_URL.match(issuer) else []
        )
        if not servers:  # tokens are handed out some other way, and there is nothing to discover
            return None
        document: dict[str, Any] = {
            "resource": resource,
            "authorization_servers": servers,
            "bearer_methods_supported": ["header"],
        }
        if self._settings.scopes:
            document["scopes_supported"] = self._settings.scopes
        if self._dpop:
            document["dpop_signing_alg_values_supported"] = self._dpop.algorithms
            document["dpop_bound_access_tokens_required"] = self._dpop.required
        return codec.encode(document)

    def _challenge(
        self,
        status: int,
        code: str | None,
        reason: str,
        schemes: Iterable[str],
        *,
        scopes: Sequence[str] = (),
        extra: Iterable[tuple[str, str]] = (),
    ) -> Response:
        challenges = []
        for scheme in schemes:
            parameters = {
                "realm": "mcp",
                "error": code,
                "error_description": code and reason[:200],
                "scope": " ".join(scopes or self._settings.scopes),
                "resource_metadata": self._document and self.metadata_url,
                "algs": self._dpop and scheme == "DPoP" and " ".join(self._dpop.algorithms),
            }
            pairs = (f'{k}="{_NOT_QUOTABLE.sub("?", str(v))}"' for k, v in parameters.items() if v)
            challenges.append(f"{scheme} {', '.join(pairs)}")
        headers = [("www-authenticate", ", ".join(challenges)), *extra]
        return _error(status, code or "unauthorized", reason, headers)


def _error(status: int, code: str, reason: str, headers: list[tuple[str, str]]) -> Response:
    body = codec.encode({"error": code, "error_description": reason})
    return Response(status, [JSON_TYPE, *headers], body)


def _default_resource(verifier: Verifier, url: str) -> str:
    """The audience that names this endpoint, or else the first that is a URL, or else `url`."""
    named: list[str] = [a for a in getattr(verifier, "audiences", ()) if _WEB_URL.match(a)]
    exact = [audience for audience in named if canonical(audience) == canonical(url)]
    return (exact or named or [canonical(url)])[0]
