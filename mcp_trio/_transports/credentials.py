"""How the HTTP, WebSocket and gRPC links use `auth=`.

A link makes one `Credentials` and, for each request, runs this loop:

    attempt = credentials.attempt("POST", request.pause_timeout)
    while True:
        response = await send(headers | await attempt.headers())
        if not await attempt.should_retry(response.status, response.headers):
            break

A request that was refused with 401 or 403 has not run, so it is always safe to send again. An
attempt says yes a bounded number of times. Its headers are only for the URL that it was made for.
"""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, runtime_checkable
from urllib.parse import urlsplit

from .._client.link import LinkOptions
from .._protocol.errors import RpcError
from .endpoints import SECURE_SCHEMES

logger = logging.getLogger("mcp_trio.auth")

# Entered while a person signs in, so that the time is not counted against the request.
PauseTimeout = Callable[[], AbstractContextManager[object]]

VISIBLE_ASCII = re.compile(r"[!-~]+")
RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource"


class Attempt(Protocol):
    """The credential of one request, through its retries. Failure is a `TransportError`."""

    async def headers(self, url: str | None = None) -> Mapping[str, str]:
        """What to add to the request, by lower-case name. Ask again for each try.

        Over HTTP, `url` is exactly where this try goes, within the link's origin.
        """

    async def should_retry(self, status: int, headers: Mapping[str, str]) -> bool:
        """Take note of any reply's status and headers (by lower-case name, repeats joined)."""


class Credentials(Protocol):
    """What one link presents to one server."""

    @property
    def generation(self) -> int:
        """Changes when the credential does. Privately cached results are void from then on."""

    def attempt(self, method: str, pause: PauseTimeout = nullcontext) -> Attempt:
        """Begin a request with this HTTP method."""


@runtime_checkable
class Flow(Protocol):
    """A way to get tokens, from `mcp_trio.auth`."""

    def credentials_for(self, url: str, options: LinkOptions) -> Credentials:
        """For a link whose requests go to `url`."""


def credentials_for(url: str, options: LinkOptions) -> Credentials:
    """The credentials for the server at `url`, which is the address that the user gave."""
    if isinstance(options.auth, Flow):
        return options.auth.credentials_for(url, options)
    if options.auth is None:
        return _Fixed({}, warn=all(name.lower() != "authorization" for name in options.headers))
    if not isinstance(options.auth, str):
        kind = type(options.auth).__name__
        raise TypeError(f"auth= takes a bearer token or a flow from mcp_trio.auth, not {kind}")
    return _Fixed({"authorization": f"Bearer {clean_token(options.auth)}"}, warn=False)


def clean_token(text: str) -> str:
    """A token as people paste it: with a line end, or with its scheme in front."""
    token = text.strip()
    if token[:7].lower() == "bearer ":
        token = token[7:].lstrip()
    if not VISIBLE_ASCII.fullmatch(token):
        raise ValueError("A bearer token must be printable ASCII with no spaces, and not empty")
    return token


def scope_challenge(error: RpcError) -> Mapping[str, str]:
    """The headers of the 403 that an insufficient-scope error stands for, where there is none."""
    scopes = error.data.get("scopes") if isinstance(error.data, dict) else None
    scope = " ".join(map(str, scopes)).replace('"', "") if isinstance(scopes, list) else ""
    return {"www-authenticate": f'Bearer error="insufficient_scope", scope="{scope}"'}


def origin_and_path(url: str) -> tuple[str, str]:
    """A network address as OAuth compares it, whatever its transport.

    The origin is http or https, in lower case, with no default port. The path has no final slash.
    """
    parts = urlsplit(url)
    scheme, default_port = ("https", 443) if parts.scheme in SECURE_SCHEMES else ("http", 80)
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(f":{default_port}")
    return f"{scheme}://{host}", parts.path.removesuffix("/")


def canonical(url: str) -> str:
    return "".join(origin_and_path(url))


class _Fixed:
    """A credential that never changes, or none. It is its own attempt, so a call costs nothing."""

    generation = 0

    def __init__(self, headers: Mapping[str, str], *, warn: bool) -> None:
        self._headers = headers
        self._warn = warn

    def attempt(self, method: str, pause: PauseTimeout = nullcontext) -> Attempt:
        return self

    async def headers(self, url: str | None = None) -> Mapping[str, str]:
        return self._headers

    async def should_retry(self, status: int, headers: Mapping[str, str]) -> bool:
        if self._warn and status in (401, 403):
            self._warn = False
            logger.warning(
                "The server answered %d and this client has no credentials: give connect() "
                "auth=, with a bearer token or a flow such as mcp_trio.auth.BrowserSignIn()",
                status,
            )
        return False
