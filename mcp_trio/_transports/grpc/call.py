"""One gRPC call, from the client's side."""

import math
from collections import deque

import trio
from h2.errors import ErrorCodes

from ..._client.link import Interrupted
from ..._protocol.errors import InvalidResponse, TransportError, quoted
from ..http.headers import decode_headers
from ..http2.client import ClientChannel
from ..http2.frames import STREAM_WINDOW
from ..http2.stream import Headers, Stream
from .wire import Failure, MessageReader, Status, read_status

# The statuses that credentials act on, as HTTP has them.
_HTTP_STATUS = {Status.UNAUTHENTICATED: 401, Status.PERMISSION_DENIED: 403}


class Call(Stream):
    """A request that has been queued, and what has come back. Its owner must call `cancel`."""

    channel: ClientChannel

    def __init__(self, channel: ClientChannel, headers: Headers, message: bytes) -> None:
        super().__init__(channel, channel.machine.get_next_available_stream_id())
        self.metadata: dict[str, str] = {}
        """The reply's headers, and then its trailers too."""
        self.refused = False
        """Whether the server has said that it did not act on the request."""
        self._reader = MessageReader(channel.limits.max_message_bytes, channel.budget)
        self._messages: deque[bytes] = deque()
        self._unread_bytes = 0
        self._error: TransportError | None = None
        self._arrival = trio.lowlevel.ParkingLot()
        self._opened_at = trio.current_time()
        self._released = False
        self.send_headers(headers)
        self.end(message)

    @property
    def http_status(self) -> int | None:
        """The reply's status, or the one that its gRPC status stands for."""
        if not (status := self.metadata.get(":status", "")).isdecimal() or len(status) != 3:
            return None
        return _HTTP_STATUS.get(read_status(self.metadata)[0], int(status))

    async def wait(self) -> None:
        """Until there is a message to take, or the call is over."""
        while not (self._messages or self.closed):
            await self._arrival.park()

    async def next_message(self) -> bytes | None:
        """The next message, or `None` once the status has come. Cancelling this loses nothing."""
        await self.wait()
        if not self._messages:
            if self._error:
                raise self._error
            return None
        message = self._messages.popleft()
        self._unread_bytes -= len(message) + 1
        if self._unread_bytes < STREAM_WINDOW:
            self.resume()
        return message

    def release(self) -> None:
        """All that matters has come. Let the status follow, so that the server sees no cancel."""
        if not self.closed:
            self._released = True
            self.set_deadline(trio.current_time() + self.channel.limits.head_timeout)

    def cancel(self) -> None:
        if not (self.closed or self._released):
            self.channel.abandon(self, self._opened_at)

    def on_headers(self, headers: Headers) -> None:
        self.metadata |= decode_headers(headers)
        kind = self.metadata.get("content-type", "")
        is_grpc = self.metadata[":status"] == "200" and kind.startswith("application/grpc")
        if not (is_grpc or "grpc-status" in self.metadata):
            status = self.http_status
            self._fail(f"The reply is not gRPC: status {status}, content type {quoted(kind, 100)}")

    def on_data(self, data: bytes) -> None:
        try:
            for message in self._reader.feed(data):
                self._messages.append(message)
                self._unread_bytes += len(message) + 1
        except Failure as failure:
            self._fail(f"The reply cannot be read. {failure.message}")
        self.awaited_bytes = self._reader.missing
        if self._messages:
            if self._unread_bytes >= STREAM_WINDOW:
                self.pause()
            self._arrival.unpark_all()

    def on_end(self) -> None:
        if "grpc-status" not in self.metadata:
            self._error = InvalidResponse("The reply ended with no gRPC status")
        elif self._reader.mid_message and self.metadata["grpc-status"] == "0":
            self._error = InvalidResponse("The reply ended in the middle of a message")
        self.reset(ErrorCodes.NO_ERROR)  # sends nothing, unless some of the request is still unsent

    def on_deadline(self) -> None:
        self.reset(ErrorCodes.CANCEL)

    def on_closed(self, error_code: int | None) -> None:
        self._reader.clear()
        self._arrival.unpark_all()
        if self._error or "grpc-status" in self.metadata:
            return
        self.refused = error_code == ErrorCodes.REFUSED_STREAM and not self.metadata
        if error_code is None:
            self._error = Interrupted(f"The connection was lost: {self.channel.failure}")
        else:
            name = getattr(error_code, "name", error_code)
            self._error = Interrupted(f"The call's stream was reset with {name}")

    def _fail(self, reason: str) -> None:
        self._error = InvalidResponse(reason, http_status=self.http_status)
        self.channel.abandon(self, math.inf)
