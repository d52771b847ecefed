"""The client's end of one HTTP/1.1 connection: a request at a time, in the caller's task.

Whatever the peer does wrong comes out as a `TransportError`. Cancelling a read of the body loses
nothing; after any other cancellation the connection is good only for closing.
"""

import h11
import trio

from ..._client.link import client_closed
from ..._nursery import open_nursery
from ..._protocol.errors import ConnectionLost, InvalidResponse, quoted
from ..._protocol.limits import KIB, Limits
from ..streams import STREAM_ERRORS, EagerStream

# A larger body is not copied to go out in one piece with its head.
_JOINED_BYTES = 64 * KIB
_END = h11.EndOfMessage()

ReplyHead = h11.Response | h11.InformationalResponse
"""The final one, or the 101 of an upgrade that was asked for."""


class Connection:
    """`name` starts each sentence about the peer, as in "The server example.com"."""

    def __init__(self, stream: EagerStream, name: str, limits: Limits) -> None:
        self.name = name
        self.stream = stream
        self._max_head_bytes = limits.max_head_bytes
        self._h11 = h11.Connection(h11.CLIENT, limits.max_head_bytes)
        self._at_eof = False
        self.received = 0
        """The bytes that have come since the last request began."""
        self.sent_any = False
        """Whether any of the last request may have reached the peer."""
        self.idle_since = 0.0

    @property
    def unread(self) -> bytes:
        return self._h11.trailing_data[0]

    @property
    def in_body(self) -> bool:
        return self._h11.their_state is h11.SEND_BODY

    @property
    def may_be_reused(self) -> bool:
        return self._h11.our_state is h11.DONE and not self._at_eof

    async def exchange(self, head: h11.Request, body: bytes) -> ReplyHead:
        """Send a request, and wait for the head of its reply."""
        self.received, self.sent_any = 0, False
        send = self._h11.send
        pieces = [send(head)]
        if body:
            pieces += self._h11.send_with_data_passthrough(h11.Data(body)) or ()
        send(_END)
        if len(body) <= _JOINED_BYTES:
            pieces = [b"".join(pieces)]
        try:
            while pieces:
                sent = self.stream.send_nowait(pieces[0])
                self.sent_any = True
                if sent < len(pieces[0]):
                    return await self._upload([memoryview(pieces[0])[sent:], *pieces[1:]])
                del pieces[0]
        except STREAM_ERRORS:
            self._h11.send_failed()  # the peer may have said why, and reading finds out
        return await self._receive_head()

    async def _upload(self, pieces: list[bytes | memoryview]) -> ReplyHead:
        """Send the rest of a large request, and stop if the peer refuses it before its end."""

        async def send_pieces() -> None:
            try:
                while pieces:
                    await self.stream.send_all(pieces[0])
                    del pieces[0]
            except STREAM_ERRORS:
                pass

        async with open_nursery() as nursery:
            nursery.start_soon(send_pieces)
            head = await self._receive_head()
            if head.status_code >= 300:
                nursery.cancel_scope.cancel()
        if pieces:
            self._h11.send_failed()
        return head

    async def _receive_head(self) -> ReplyHead:
        await self._fill()
        while True:
            event = self._next_event()
            limit = self._max_head_bytes
            if self.received > limit and self.received - len(self.unread) > limit:
                raise self._head_too_large()
            if type(event) is h11.Response:
                return event
            if type(event) is h11.InformationalResponse and event.status_code == 101:
                return event
            if event is h11.NEED_DATA:
                await self._fill()

    async def receive_body(self) -> bytes:
        """The next piece of the reply's body, or nothing at its end."""
        while self.in_body:
            event = self._next_event()
            if type(event) is h11.Data:
                return bytes(event.data)
            if event is h11.NEED_DATA:
                await self._fill()
        return b""

    def prepare_for_reuse(self) -> bool:
        """Get ready for another request, unless the peer has closed or has more to say.

        If only the end of the last body is missing, `in_body` stays set, and a later try may work.
        """
        machine = self._h11
        try:
            if (data := self.stream.receive_nowait()) is not None:
                machine.receive_data(data)
            while self.in_body:
                if machine.next_event() is h11.NEED_DATA:
                    return False
            if data and self.stream.receive_nowait() is not None:
                return False
            machine.start_next_cycle()
        except (h11.ProtocolError, *STREAM_ERRORS):
            return False
        return machine.trailing_data == (b"", False)

    def close(self) -> None:
        self.stream.close()

    async def _fill(self) -> None:
        try:
            data = await self.stream.receive_some()
        except trio.ClosedResourceError:
            raise client_closed() from None
        except trio.BrokenResourceError as error:
            raise ConnectionLost(f"{self.name} broke the connection: {error}") from error
        self._at_eof = not data
        self.received += len(data)
        self._h11.receive_data(data)

    def _next_event(self) -> object:
        try:
            return self._h11.next_event()
        except ValueError:  # from int(), which h11 gives any run of digits
            raise InvalidResponse(f"{self.name} sent an impossible Content-Length") from None
        except h11.RemoteProtocolError as error:
            if self._at_eof:
                when = "in the middle of its reply" if self.received else "with no reply"
                raise ConnectionLost(f"{self.name} closed the connection {when}") from None
            if error.error_status_hint == 431:
                raise self._head_too_large() from None
            raise InvalidResponse(
                f"{self.name} sent something that is not HTTP/1.1: {quoted(str(error))}"
            ) from None

    def _head_too_large(self) -> InvalidResponse:
        return InvalidResponse(
            f"{self.name} sent too large a head: the limit max_head_bytes is {self._max_head_bytes}"
        )
