"""The client's side of the tunnel: each request is a call, and closing it cancels the call."""

import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import trio
from hpack import NeverIndexedHeaderTuple

from ..._client.link import Exchange, Interrupted, LinkOptions, Outgoing
from ..._nursery import open_nursery
from ..._protocol.codec import BYTE_ORDER_MARK, DECODE_ERRORS
from ..._protocol.errors import (
    ConnectionLost,
    InvalidResponse,
    McpError,
    RequestTimeout,
    quoted,
)
from ..._protocol.jsonrpc import Message, decode_message
from ..._protocol.version import LIBRARY_VERSION
from ..credentials import credentials_for
from ..dialer import Dialer
from ..http.url import Url
from ..http2.client import Connections, checked_headers
from .call import Call
from .wire import (
    CONTENT_TYPE,
    TUNNEL_PATH,
    Failure,
    Status,
    format_timeout,
    read_error,
    read_status,
    unwrap,
    wrap,
)

# A server that is draining refuses streams, and so may the one that takes its place.
_MAX_REFUSALS = 3

_ERRORS: dict[Status, type[McpError]] = {
    Status.CANCELLED: ConnectionLost,
    Status.DEADLINE_EXCEEDED: RequestTimeout,
    Status.UNAVAILABLE: Interrupted,
}
_ADVICE = {
    Status.UNAUTHENTICATED: ". See auth=",
    Status.UNIMPLEMENTED: ". If it has only the typed service, use a grpc+typed:// address",
}


@asynccontextmanager
async def open_link(url: str, options: LinkOptions) -> AsyncIterator["TunnelLink"]:
    """A link to the server at `url`. It connects only when there is something to send."""
    kind = TunnelLink
    if urlsplit(url.strip()).scheme.endswith("+typed"):
        from .typed_link import TypedLink

        kind = TypedLink
    async with open_nursery() as nursery:
        link = kind(url, options, nursery)
        try:
            yield link
        finally:
            link.close()


class TunnelLink:
    mirrors_headers = True

    def __init__(self, url: str, options: LinkOptions, nursery: trio.Nursery) -> None:
        scheme, _, rest = url.strip().partition("://")
        secure = scheme.lower().startswith("grpcs")
        origin, target = Url.parse(f"http{'s' * secure}://{rest}")
        if target != "/":
            raise ValueError(f"A gRPC address has no path, but {quoted(url)} does")
        dialer = Dialer(options)
        dialer.proxy_for(origin.host, origin.port, secure=secure)  # refuses a bad setting now
        self.credentials = credentials_for(url, options)
        self._connections = Connections(dialer, origin, nursery)
        self._headers = {
            b":method": b"POST",
            b":scheme": b"https" if secure else b"http",
            b":path": b"",
            b":authority": origin.host_header.encode(),
            b"user-agent": f"mcp-trio/{LIBRARY_VERSION}".encode(),
            **checked_headers(options.headers),
            b"content-type": CONTENT_TYPE,
            b"te": b"trailers",
        }

    async def send(self, request: Outgoing) -> Exchange:
        call = await self._call(request, TUNNEL_PATH, request.headers, wrap(request.frame))
        return TunnelExchange(call, request.id)

    def close(self) -> None:
        self._connections.close()

    async def _call(
        self, request: Outgoing, path: str, metadata: Mapping[str, str], message: bytes
    ) -> Call:
        """Make a call, through any sign-in and refusals, and wait for the start of its answer."""
        attempt = self.credentials.attempt("POST", request.pause_timeout)
        refusals = 0
        while True:
            fields = self._headers | checked_headers({**await attempt.headers(), **metadata})
            fields[b":path"] = path.encode()
            headers = list(fields.items())
            channel = await self._connections.with_room()
            if request.deadline < math.inf:
                timeout = format_timeout(request.deadline - trio.current_time())
                headers.append(NeverIndexedHeaderTuple(b"grpc-timeout", timeout))
            call = Call(channel, headers, message)
            try:
                await call.wait()
                if call.refused and refusals < _MAX_REFUSALS:
                    refusals += 1
                    channel.retire()
                    continue
                if (status := call.http_status) is None:
                    return call
                request.diagnostics.http_status = status
                if not await attempt.should_retry(status, call.metadata):
                    return call
            except BaseException:
                call.cancel()
                raise
            call.cancel()


class TunnelExchange:
    __slots__ = ("_call", "_id")

    def __init__(self, call: Call, request_id: int) -> None:
        self._call = call
        self._id = request_id

    async def receive(self) -> Message:
        call = self._call
        data = await call.next_message()
        if data is None:
            if error := read_error(call.metadata):
                return Message("2.0", self._id, error=error)
            raise status_error(call)
        try:
            message = decode_message(unwrap(data).removeprefix(BYTE_ORDER_MARK))
        except (Failure, *DECODE_ERRORS) as error:
            raise self._invalid(f"The reply is not JSON-RPC: {quoted(str(error))}") from None
        if message.method is None:
            # An error that was sent before the request could be read does not have its id.
            if not (message.error or (message.result and message.id == self._id)):
                raise self._invalid("The reply is neither an error nor this request's result")
            call.release()
        return message

    def close(self) -> None:
        self._call.cancel()

    def _invalid(self, reason: str) -> InvalidResponse:
        return InvalidResponse(reason, http_status=self._call.http_status)


def status_error(call: Call) -> McpError:
    """The error for a call that ended with no JSON-RPC response."""
    status, detail = read_status(call.metadata)
    text = f"The server ended the call with status {status.name} and no response"
    if detail:
        text += f": {quoted(detail)}"
    kind = _ERRORS.get(status, InvalidResponse)
    return kind(text + _ADVICE.get(status, ""), http_status=call.http_status)
