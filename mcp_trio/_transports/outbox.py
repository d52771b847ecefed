"""The one writer of a connection.

Anyone may queue whole messages, without waiting and without a chance of being cancelled halfway.
A task runs only while there is something that the peer has not taken.
"""

import math
from collections import deque
from collections.abc import Callable

import trio

from .._protocol.budget import Budget
from .._protocol.limits import KIB, Limits
from .streams import STREAM_ERRORS, EagerStream

# Small pieces are joined up to this size, and `write_timeout` is for one block of it.
_BLOCK_BYTES = 256 * KIB


class Outbox:
    """Output on its way to a stream. If the stream breaks or stalls, `on_broken` is called."""

    def __init__(
        self,
        stream: trio.abc.SendStream,
        nursery: trio.Nursery,
        limits: Limits,
        on_broken: Callable[[], object],
        budget: Budget | None = None,
    ) -> None:
        self._stream = stream
        self._send_nowait = stream.send_nowait if isinstance(stream, EagerStream) else None
        self._nursery = nursery
        self._limits = limits
        self._on_broken = on_broken
        self._budget = budget or Budget(math.inf)
        self._queue: deque[bytes | memoryview] | None = None  # a deque is large when idle
        self._writer: trio.CancelScope | None = None
        self._in_write = False
        self._progress = trio.lowlevel.ParkingLot()
        self.unsent_bytes = 0
        self.closed = False

    @property
    def backed_up(self) -> bool:
        return self.unsent_bytes > self._limits.max_unsent_bytes

    def send(self, *pieces: bytes) -> None:
        """Queue a message, and write at once as much as the stream takes."""
        self._enqueue(pieces)
        if self._send_nowait and not self._in_write:
            try:
                while self._queue and self._write_block(self._send_nowait, self._queue):
                    pass
            except STREAM_ERRORS:
                self._break()
        self._start_writer()

    def send_soon(self, *pieces: bytes) -> None:
        """Queue a message, to share one write with the others that are about to be ready."""
        self._enqueue(pieces)
        self._start_writer()

    async def drained(self) -> None:
        """Wait until the outbox is no longer backed up."""
        while self.backed_up:
            await self._progress.park()

    async def flushed(self) -> None:
        """Wait until everything has been written, or never will be."""
        while self.unsent_bytes:
            await self._progress.park()

    def close(self) -> None:
        """Drop what is queued, and all that comes later. The stream is left to its owner."""
        self.closed = True
        self._queue = None
        self._count(-self.unsent_bytes)
        if self._writer:
            self._writer.cancel()

    def _enqueue(self, pieces: tuple[bytes, ...]) -> None:
        if not self.closed:
            if self._queue is None:
                self._queue = deque()
            self._queue += pieces
            self._count(sum(map(len, pieces)))

    def _count(self, change: int) -> None:
        self.unsent_bytes += change
        self._budget.used += change
        if change < 0 and self._progress:
            self._progress.unpark_all()

    def _write_block(
        self, send_nowait: Callable[[bytes | memoryview], int], queue: deque[bytes | memoryview]
    ) -> bool:
        block = self._next_block(queue)
        sent = send_nowait(block)
        self._count(-sent)
        if sent < len(block):
            queue.appendleft(memoryview(block)[sent:])
        return sent == len(block)

    def _next_block(self, queue: deque[bytes | memoryview]) -> bytes | memoryview:
        if self.unsent_bytes <= _BLOCK_BYTES:
            block = b"".join(queue)
            queue.clear()
            return block
        pieces, room = [], _BLOCK_BYTES
        while room:
            piece = queue.popleft()
            if len(piece) > room:
                view = memoryview(piece)
                piece = view[:room]
                queue.appendleft(view[room:])
            pieces.append(piece)
            room -= len(piece)
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def _start_writer(self) -> None:
        if not self._queue:
            self._queue = None
        elif not self._writer:
            self._writer = trio.CancelScope()
            self._nursery.start_soon(self._write_queue, self._writer, name="mcp_trio writer")

    async def _write_queue(self, scope: trio.CancelScope) -> None:
        if self._send_nowait:
            self.send()
        try:
            if self._queue:
                with scope:
                    while self._queue:
                        scope.relative_deadline = self._limits.write_timeout
                        block = self._next_block(self._queue)
                        self._in_write = True
                        await self._stream.send_all(block)
                        self._in_write = False
                        if not self.closed:
                            self._count(-len(block))
        except STREAM_ERRORS:
            pass
        finally:
            self._writer = None
            if self._in_write:  # part of a message may be out, so nothing can follow it
                self._break()

    def _break(self) -> None:
        if not self.closed:
            self.close()
            self._on_broken()
