"""One gRPC call on the server, from its metadata to its status."""

import math
from collections.abc import Iterable

import trio

from ..._protocol.codec import decode
from ..._protocol.errors import INSUFFICIENT_SCOPE, RpcError, over_limit, quoted
from ..._protocol.jsonrpc import Request
from ..._server.seam import Handle, Peer
from ...types import RequestId
from ..guard import Guard, Head, Refusal, Response
from ..http.headers import encode_headers
from ..http2.requests import RequestStream
from ..http2.server import ServerChannel
from .wire import CONTENT_TYPE, Failure, MessageReader, Status, parse_timeout

_HEAD = ((b":status", b"200"), (b"content-type", CONTENT_TYPE))
_OK = ((b"grpc-status", b"0"),)
_REFUSALS = {
    400: Status.INVALID_ARGUMENT,
    401: Status.UNAUTHENTICATED,
    403: Status.PERMISSION_DENIED,
}


class ServerCall(RequestStream):
    """Reads one request message and gives it to `serve`. A subclass is the engine's `Reply`."""

    peer: Peer

    def __init__(self, channel: ServerChannel, id: int, head: Head) -> None:
        super().__init__(channel, id, head)
        self.engine = channel.connection.engine
        self._guard: Guard | None = None
        self._reader: MessageReader | None = None  # until the request message has come
        self._handle: Handle | None = None
        self._expires = math.inf
        self._replying = False
        self._over = False

    def serve(self, message: bytes) -> None:
        """Act on the request message. This may raise `Failure`."""
        raise NotImplementedError

    def notify(self, frame: bytes) -> None:
        """A unary call has nowhere to put notifications."""

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        raise NotImplementedError

    def begin(self, guard: Guard | None) -> None:
        """Check the metadata. With no guard, anyone may call."""
        self._guard = guard
        headers, limits, now = self.head.headers, self.channel.limits, trio.current_time()
        try:
            if (encoding := headers.get("grpc-encoding", "identity")) != "identity":
                reason = f"grpc-encoding is {quoted(encoding)}, but compression is not supported"
                raise Failure(Status.UNIMPLEMENTED, reason)
            if "grpc-timeout" in headers:
                self._expires = now + parse_timeout(headers["grpc-timeout"])
            self.set_deadline(min(self._expires, now + limits.idle_timeout))
            self._reader = MessageReader(limits.max_message_bytes, self.channel.budget)
            if guard:
                guard.check_origin_and_host(self.head)
                if peer := guard.recall(self.head):
                    self.peer = peer
                else:
                    self.hold_for(self._admit)
        except Failure as failure:
            self.fail(failure)
        except Refusal as refused:
            self._refuse(refused.response)

    def feed(self, piece: bytes) -> None:
        try:
            if reader := self._reader:
                messages = list(reader.feed(piece))
                self.awaited_bytes = reader.missing
                if not messages:
                    return
                if len(messages) == 1 and not reader.mid_message:
                    self._reader = None
                    self.set_deadline(self._expires)
                    self.serve(messages[0])
                    return
            if piece:
                raise Failure(Status.INVALID_ARGUMENT, "The call takes only one request message")
        except Failure as failure:
            self.fail(failure)

    def end_of_body(self) -> None:
        if self._reader:
            self.fail(
                Failure(Status.INVALID_ARGUMENT, "The request message is absent or cut short")
            )

    def on_deadline(self) -> None:
        if trio.current_time() >= self._expires:
            reason = "The call's deadline has passed"
        else:
            limit = self.channel.limits.idle_timeout
            reason = over_limit("The request came too slowly", "idle_timeout", limit).message
        self.fail(Failure(Status.DEADLINE_EXCEEDED, reason))

    def on_closed(self, error_code: int | None) -> None:
        super().on_closed(error_code)
        self._stop()

    def start(self, request: Request) -> None:
        self.channel.connection.mark_busy()
        handle = self.engine.start(request, self.peer, self)
        if not self._over:
            self._handle = handle

    def reply(self, message: bytes, *, last: bool) -> None:
        """Send a message that is already framed. After the last, the status is OK."""
        if not self._replying and not self._over:
            self._replying = True
            self.send_headers(_HEAD)
        if last:
            self._stop()
            self.end(message, _OK)
        else:
            self.send(message)

    def fail(self, failure: Failure, extra: Iterable[tuple[str, str]] = ()) -> None:
        """Cancel the request, if it is running, and end the call."""
        if not self._over:
            self._stop()
            trailers = (*failure.trailers(), *encode_headers(extra))
            self.end(b"", trailers if self._replying else (*_HEAD, *trailers))

    def ends_early(
        self, frame: bytes | None, error: RpcError | None, request_id: RequestId | None = None
    ) -> bool:
        """End the call if the outcome has a status of its own, on either service."""
        gate = self._guard.gate if self._guard else None
        if frame is None:
            self.fail(Failure(Status.CANCELLED, "The server cancelled the call"))
        elif error and error.code == INSUFFICIENT_SCOPE and gate and not self._replying:
            scopes = error.data.get("scopes", ()) if isinstance(error.data, dict) else ()
            failure = Failure(Status.PERMISSION_DENIED, error.message, error, request_id)
            self.fail(failure, _metadata(gate.insufficient_scope(self.head, scopes)))
        return self._over

    async def _admit(self) -> None:
        assert self._guard
        try:
            self.peer = await self._guard.admit(self.head)
        except Refusal as refused:
            self._refuse(refused.response)

    def _refuse(self, response: Response) -> None:
        """Say in gRPC's terms what the guard says in HTTP's: a JSON-RPC or an OAuth error."""
        status, body = _REFUSALS.get(response.status, Status.UNAVAILABLE), decode(response.body)
        if "jsonrpc" in body:
            error = RpcError(**body["error"])
            failure = Failure(status, error.message, error)
        else:
            failure = Failure(status, body["error_description"])
        self.fail(failure, _metadata(response))

    def _stop(self) -> None:
        handle, reader = self._handle, self._reader
        self._over, self._handle, self._reader = True, None, None
        if reader:
            reader.clear()
        if handle:
            handle.cancel()


def _metadata(response: Response) -> list[tuple[str, str]]:
    return [header for header in response.headers if header[0] != "content-type"]
