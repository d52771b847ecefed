"""The client's side of the tunnel: each request is a call, and closing it cancels the call."""

import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing

import trio
from hpack import NeverIndexedHeaderTuple

from ..._client.link import Exchange, Interrupted, LinkOptions, Outgoing
from ..._nursery import open_nursery
from ..._protocol.codec import DECODE_ERRORS
from ..._protocol.errors import (
    ConnectionLost,
    InvalidResponse,
    McpError,
    RequestTimeout,
    quoted,
)
from ..._protocol.jsonrpc import Message, read_message
from ..http.headers import USER_AGENT, checked_headers, encode_headers
from ..http2.client import Connections
from ..remote import Remote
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
# What a caller may not set: HTTP/2 forbids the first five.
_RESERVED_HEADERS = (
    *("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade"),
    *("content-length", "grpc-timeout"),
)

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
    if url.partition(":")[0].lower().endswith("+typed"):
        from .typed_link import TypedLink

        kind = TypedLink
    async with open_nursery() as nursery:
        with closing(kind(url, options, nursery)) as link:
            yield link


class TunnelLink:
    mirrors_headers = True

    def __init__(self, url: str, options: LinkOptions, nursery: trio.Nursery) -> None:
        remote = Remote(url, options)
        origin, target = remote.url
        if target != "/":
            raise ValueError(f"A gRPC address has no path, but {quoted(url)} does")
        self.credentials = remote.credentials
        self._connections = Connections(remote.dialer, origin, nursery)
        self._scheme = "https" if origin.secure else "http"
        self._headers = {"host": origin.host_header, "user-agent": USER_AGENT, **remote.headers}

    async def send(self, request: Outgoing) -> Exchange:
        call = await self._call(request, TUNNEL_PATH, request.headers, wrap(request.frame))
        return TunnelExchange(call, request.id)

    def close(self) -> None:
        self._connections.close()

    def _head(self, path: str, metadata: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
        fields = self._headers | checked_headers(metadata)
        fields["content-type"], fields["te"] = CONTENT_TYPE.decode(), "trailers"
        for name in _RESERVED_HEADERS:
            fields.pop(name, None)
        pseudo = ((":method", "POST"), (":scheme", self._scheme), (":path", path))
        return encode_headers((*pseudo, (":authority", fields.pop("host")), *fields.items()))

    async def _call(
        self, request: Outgoing, path: str, metadata: Mapping[str, str], message: bytes
    ) -> Call:
        """Make a call, through any sign-in and refusals, and wait for the start of its answer."""
        attempt = self.credentials.attempt("POST", request.pause_timeout)
        refusals = 0
        while True:
            headers = self._head(path, {**await attempt.headers(), **metadata})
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
            message = read_message(unwrap(data))
        except (Failure, *DECODE_ERRORS) as error:
            raise self._invalid(f"The reply is not JSON-RPC: {quoted(str(error))}") from None
        if message.method is None:
            # An error that was sent before the request could be read does not have its id.
            if message.id != self._id and not message.error:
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
