"""One WebSocket connection, on either side: the stream that trio-websocket reads, and our output.

trio-websocket parses frames, and answers pings and closes. It is never shown a
frame that is over a limit, which it does not survive, and it never waits for the peer: all that it
writes goes whole into the outbox. Our own frames go there directly, because `send` cannot wait.
"""

import itertools
import math
import os
import sys
from collections.abc import Awaitable, Callable
from typing import TypedDict, cast

import trio
from trio_websocket import ConnectionClosed, WebSocketConnection
from wsproto.frame_protocol import CloseReason, FrameProtocol, Opcode, XorMaskerSimple

from ..._protocol.budget import Budget
from ..._protocol.errors import over_limit
from ..._protocol.jsonrpc import EDGE_BYTES, peek_id
from ..._protocol.limits import Limits
from ..._protocol.lines import DroppedLine
from ..outbox import Outbox
from .meter import Ending, Meter

# More messages than this at a time would save few writes, and keep the peer waiting.
_MAX_BATCH = 8
_CLOSE, _PONG = (bytes([0x80 | opcode]) for opcode in (Opcode.CLOSE, Opcode.PONG))

Deliver = Callable[[list[bytes | DroppedLine]], Awaitable[object]]


class _Settings(TypedDict):
    message_queue_size: int
    max_message_size: int


# With no queue, a message that we have not taken stops the reading. The meter has the size limit.
SETTINGS = _Settings(message_queue_size=0, max_message_size=sys.maxsize)


class Wire(trio.abc.Stream):
    """An `Output`. A subclass sets `stand_in`, the peer's side of trio-websocket's handshake."""

    def __init__(
        self,
        stream: trio.abc.Stream,
        unread: bytes,
        outbox: Outbox,
        limits: Limits,
        budget: Budget,
        *,
        client_side: bool,
    ) -> None:
        self.stream = stream
        self.outbox = outbox
        self.limits = limits
        self.stand_in = b""
        self._shaken = trio.Event()
        self._unread = unread
        self._client_side = client_side
        self.reading = trio.CancelScope()
        self.ending: Ending | None = None
        """Set if it was we who closed."""
        self._budget = budget
        self._meter = Meter(limits.max_message_bytes, budget, self._forget_refused)
        self._parser: WebSocketConnection | None = None
        self._all_parsed = False  # trio-websocket is at the same message as the meter
        self._encoder = FrameProtocol(client_side, [])
        self._sent_close = False
        self._message_deadline = math.inf

    @property
    def backed_up(self) -> bool:
        return self.outbox.backed_up

    async def drained(self) -> None:
        await self.outbox.drained()

    def send(self, frame: bytes, more: bool = False) -> None:
        if not self._sent_close:
            write = self.outbox.send_soon if more else self.outbox.send
            write(*_text_frame(frame, masked=self._client_side))

    def close(self, ending: Ending) -> None:
        """Send the last frame, after those that are queued, and stop reading."""
        if not self._sent_close:
            self.ending = ending
            self._write(self._encoder.close(*ending))
        self.reading.cancel()

    async def read_messages(self, websocket: WebSocketConnection, deliver: Deliver) -> Ending:
        """Pass on messages until the connection ends, and say why it did."""
        self._parser = websocket
        try:
            with self.reading:
                await self._pass_on(websocket, deliver)
        finally:
            self.reading.cancel()  # which keeps the reader's task from adding to the budget again
            self._meter.close()
            self._parser = None
        closed = websocket.closed
        if closed and closed.code != CloseReason.ABNORMAL_CLOSURE:
            ending = Ending(closed.code, closed.reason or "")
            self.close(ending)  # trio-websocket notices a broken frame, but tells nobody
            return ending
        return self.ending or Ending(CloseReason.ABNORMAL_CLOSURE)

    async def _pass_on(self, websocket: WebSocketConnection, deliver: Deliver) -> None:
        # Messages that came in one read go on together, so that their answers share a write.
        batch: list[bytes | DroppedLine] = []
        try:
            for count in itertools.count(1):
                message = await websocket.get_message()
                message = message.encode() if isinstance(message, str) else message
                if count in self._meter.refused:
                    self._meter.refused.remove(count)
                    batch.append(DroppedLine(peek_id(message, message), self._budget.refusal()))
                else:
                    batch.append(message)
                del message  # it may be large, and the next may be long in coming
                if count >= self._meter.messages or len(batch) == _MAX_BATCH:
                    await deliver(batch)
                    batch = []
        except ConnectionClosed:
            await deliver(batch)

    def _forget_refused(self) -> None:
        """Of a refused message, let trio-websocket keep only the two ends, which hold its id."""
        if self._meter.skipping and self._all_parsed and self._parser:
            parts = self._parser._message_parts  # it has no public way to drop a message
            text = "".join(cast(list[str], parts))
            parts[:] = text[:EDGE_BYTES], text[max(EDGE_BYTES, len(text) - EDGE_BYTES) :]

    def on_handshake(self, data: bytes) -> None:
        """Take trio-websocket's side of the handshake."""
        self.outbox.send(data)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if stand_in := self.stand_in:
            self.stand_in = b""
            return stand_in
        if not self._shaken.is_set():
            await self._shaken.wait()  # a frame that came any sooner would be lost
        meter, data = self._meter, b""
        if not meter.fault:
            self._all_parsed = True
            self._forget_refused()
            if self._unread:
                await trio.lowlevel.checkpoint()
            arrived = self._unread or await self._listen()
            if self.reading.cancel_called:
                return b""
            before, self._all_parsed = meter.messages, False
            data = meter.admit(arrived)
            self._unread = arrived[len(data) :]
            # Pongs must not keep half of a large message in the budget for ever.
            if not meter.held_bytes or meter.messages != before:
                self._message_deadline = math.inf
            if meter.held_bytes and self._message_deadline == math.inf:
                self._message_deadline = trio.current_time() + self.limits.idle_timeout
        if meter.fault and not data:
            self.close(meter.fault)
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        if not self._shaken.is_set():
            self.on_handshake(bytes(data))
            self._shaken.set()
        elif not (self.backed_up and data[:1] == _PONG):  # a flood of pings must not fill memory
            self._write(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self.drained()

    async def aclose(self) -> None:
        """The stream is left to its owner, who first flushes the outbox."""

    async def _listen(self) -> bytes:
        """Wait for bytes. Ping a peer that is silent, and give up on one that stays so."""
        patience = self.limits.idle_timeout
        interval = min(self.limits.keepalive_interval, patience / 2)
        now = trio.current_time()
        silence_deadline = now + patience
        while now < (deadline := min(silence_deadline, self._message_deadline)):
            with trio.move_on_at(min(now + interval, deadline)):
                return bytes(await self.stream.receive_some())
            now = trio.current_time()
            if self.outbox.unsent_bytes:  # it cannot answer what it has yet to read
                silence_deadline = now + patience
            else:
                self._write(self._encoder.ping())
        fault = "A message came too slowly" if now < silence_deadline else "Pings got no answer"
        error = over_limit(fault, "idle_timeout", patience)
        self.close(Ending(CloseReason.GOING_AWAY, error.message))
        return b""

    def _write(self, control_frame: bytes | bytearray | memoryview) -> None:
        if not self._sent_close:
            self._sent_close = control_frame[:1] == _CLOSE
            self.outbox.send(bytes(control_frame))


def _text_frame(message: bytes, *, masked: bool) -> tuple[bytes, bytes]:
    """A frame's header and payload. wsproto takes only a `str`, and would copy it five times."""
    if not message.isascii():  # bytes that are not UTF-8 would cost the whole connection
        message = message.decode(errors="replace").encode()
    size = len(message)
    code, width = (size, 0) if size < 126 else (126, 2) if size < 2**16 else (127, 8)
    header = bytes([0x80 | Opcode.TEXT, masked << 7 | code])
    if width:
        header += size.to_bytes(width)
    if not masked:
        return header, message
    key = os.urandom(4)
    return header + key, bytes(XorMaskerSimple(key).process(message))  # type: ignore[arg-type]
