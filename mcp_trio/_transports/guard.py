"""Who may reach an endpoint: the Origin, Host and token checks of HTTP, WebSocket and gRPC.

They need only a request's head, so they run before its body is read.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec import Struct

from .._protocol.errors import INVALID_REQUEST, RpcError, quoted
from .._protocol.jsonrpc import encode_error
from .._protocol.principal import Principal
from .._server.engine import Engine
from .._server.seam import Peer
from .endpoints import NetworkEndpoint
from .http.url import authority, parse_address

if TYPE_CHECKING:
    from .gate import Gate

Headers = Sequence[tuple[str, str]]

JSON_TYPE = ("content-type", "application/json")

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_LOOPBACK_ORIGIN = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?", re.ASCII)
_HOST = re.compile(r"([a-z0-9._-]+?|\[[0-9a-f:.]+\])\.?(:\d{0,5})?", re.ASCII)


class Head(Struct, gc=False):
    """A request before its body. Header names are lower case, and repeats are joined by ", "."""

    method: str
    path: str
    """Without the query."""
    headers: dict[str, str]
    address: str | None = None
    length: float = 0
    """Of the body, if it was declared. Content-Length is not among the headers."""


class Response(Struct, gc=False):
    status: int
    headers: Headers = ()
    body: bytes = b""

    def headers_with_length(self) -> Headers:
        if self.status == 204:
            return self.headers
        return (*self.headers, ("content-length", str(len(self.body))))


class Refusal(Exception):
    """A request gets `response`, and goes no further."""

    def __init__(self, response: Response) -> None:
        super().__init__(response.status)
        self.response = response


def plain_response(status: int, text: str, *headers: tuple[str, str]) -> Response:
    kind = (("content-type", "text/plain; charset=utf-8"), ("x-content-type-options", "nosniff"))
    return Response(status, (*kind, *headers), f"{text}\n".encode())


def refusal(status: int, error: RpcError | str, *headers: tuple[str, str]) -> Refusal:
    """Refuse with a JSON-RPC error, so that a client can show the cause."""
    error = RpcError(INVALID_REQUEST, error) if isinstance(error, str) else error
    return Refusal(Response(status, (JSON_TYPE, *headers), encode_error(None, error)))


class Guard:
    def __init__(self, endpoint: NetworkEndpoint, url: str, engine: Engine) -> None:
        bound = authority(endpoint.host, None)
        self._hosts = {name.lower() for name in endpoint.allowed_hosts or (*_LOOPBACK_HOSTS, bound)}
        # DNS rebinding needs a name, so a server on every interface can admit any address.
        self._any_address = not endpoint.allowed_hosts and bound in ("0.0.0.0", "[::]")
        self._admits_host = lru_cache(16)(self._match_host)
        self._origins = {origin.lower().rstrip("/") for origin in endpoint.allowed_origins}
        self._proxies = [ipaddress.ip_network(proxy, False) for proxy in endpoint.trusted_proxies]
        self.gate: Gate | None = None
        if endpoint.auth is not None:
            from .gate import Gate

            self.gate = Gate(endpoint.auth, url, engine)

    def check_origin_and_host(self, head: Head) -> None:
        origin, host = head.headers.get("origin"), head.headers.get("host")
        if origin is not None and not self.admits_origin(origin):
            fix = "add it to allowed_origins= (--allow-origin)"
            raise refusal(403, f"The origin {quoted(origin)} is not allowed: {fix}")
        if host is None:
            raise refusal(400, "The request has no Host header")
        if not self._admits_host(host):
            fix = "add it to allowed_hosts= (--allow-host)"
            raise refusal(403, f"The host {quoted(host)} is not allowed: {fix}")

    def admits_origin(self, origin: str) -> bool:
        if not self._origins:
            return bool(_LOOPBACK_ORIGIN.fullmatch(origin.lower()))
        return origin.lower() in self._origins or ("*" in self._origins and origin.isprintable())

    def recall(self, head: Head) -> Peer | None:
        """The caller, if that can be told without waiting. Otherwise, call `admit`."""
        if self.gate is None:
            return self._peer(head, None)
        principal = self.gate.recall(head)
        return self._peer(head, principal) if principal else None

    async def admit(self, head: Head) -> Peer:
        """The caller, once its token has been verified. Raises `Refusal`."""
        return self._peer(head, await self.gate.admit(head) if self.gate else None)

    def _match_host(self, host: str) -> bool:
        if not (parsed := _HOST.fullmatch(host.lower())):
            return False
        name = parsed[1]
        if not self._hosts.isdisjoint((name, parsed[0], "*")):
            return True
        if any(name.endswith(entry[1:]) for entry in self._hosts if entry.startswith("*.")):
            return True
        return self._any_address and _ip_address(name) is not None

    def _peer(self, head: Head, principal: Principal | None) -> Peer:
        address = head.address
        if self._proxies:
            # Each trusted hop vouches for the one before it, and for nothing earlier.
            hops = head.headers.get("x-forwarded-for", "").split(",")
            while hops and self._is_proxy(address) and (earlier := _ip_address(hops.pop())):
                address = str(earlier)
        return Peer(address, head.headers, principal)

    def _is_proxy(self, address: str | None) -> bool:
        parsed = _ip_address(address or "")
        return parsed is not None and any(parsed in network for network in self._proxies)


def _ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    return parse_address(text.strip().strip("[]"))
