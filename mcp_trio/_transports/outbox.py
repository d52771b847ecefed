"""The one writer of a connection.

Anyone may queue whole messages, without waiting and without a chance of being cancelled halfway.
A task runs only while there is something that the peer has not taken.
"""

import math
from collections import deque
from collections.abc import Callable

import trio

from .._batch import Batch
from .._protocol.budget import Budget
from .._protocol.limits import KIB, Limits
from .streams import STREAM_ERRORS, EagerStream

# Small pieces are joined up to this size, and `write_timeout` is for one block of it.
_BLOCK_BYTES = 256 * KIB


def spent_bytes(queue: deque[bytes | memoryview]) -> int:
    """What has gone of the first piece. It stays in memory until the rest has gone too."""
    if queue and isinstance(rest := queue[0], memoryview):
        return memoryview(rest.obj).nbytes - len(rest)
    return 0


class Outbox:
    """Output on its way to a stream. If the stream breaks or stalls, `on_broken` is called.

    A stall is `write_timeout` long, or less if the peer is `expendable` and the budget runs out.
    """

    def __init__(
        self,
        stream: trio.abc.SendStream,
        nursery: trio.Nursery,
        limits: Limits,
        on_broken: Callable[[], object],
        budget: Budget | None = None,
        *,
        expendable: bool = True,
        paused: bool = False,
        batch: Batch | None = None,
    ) -> None:
        self._stream = stream
        self._send_nowait = stream.send_nowait if isinstance(stream, EagerStream) else None
        self._nursery = nursery
        self._limits = limits
        self._on_broken = on_broken
        self._budget = budget or Budget(math.inf)
        self._expendable = expendable
        self._paused = paused
        self._taken_bytes = 0
        self._pinned_bytes = 0
        self._queue: deque[bytes | memoryview] = deque()
        self._batch = Batch() if batch is None else batch
        self._writer: trio.CancelScope | None = None
        self._progress: trio.lowlevel.ParkingLot | None = None
        self.unsent_bytes = 0
        self.backed_up = False
        self.closed = False

    def send(self, *pieces: bytes) -> None:
        """Queue a message, and write at once as much as the stream takes."""
        if not self.closed:
            self._queue += pieces
            self._count(sum(map(len, pieces)))
            self._write_now()

    def send_soon(self, *pieces: bytes) -> None:
        """Queue a message, to be written once the tasks that are ready have had their turn."""
        if not self.closed:
            self._queue += pieces
            self._count(sum(map(len, pieces)))
            self._batch.add(self._write_now, self._nursery)

    def resume(self, nursery: trio.Nursery) -> None:
        """Begin to write what a `paused` outbox has only queued, with this nursery for its task."""
        self._paused, self._nursery = False, nursery
        self._write_now()

    async def drained(self) -> None:
        """Wait until the outbox is no longer backed up."""
        while self.backed_up:
            await self._wait_for_progress()

    async def flushed(self) -> None:
        """Wait until everything has been written, or never will be."""
        while self.unsent_bytes:
            await self._wait_for_progress()

    def close(self) -> None:
        """Drop what is queued, and all that comes later. The stream is left to its owner."""
        self._drop_all()
        if self._writer:
            self._writer.cancel()

    def _drop_all(self) -> None:
        self.closed = True
        self._queue.clear()
        self._count(-self.unsent_bytes)
        self._stop_waiting()

    def _evict(self) -> None:
        # A cancellation from here would keep the evicting call's frames, and its result, alive.
        self._drop_all()
        self._nursery.start_soon(self._end_evicted, name="mcp_trio writer")

    async def _end_evicted(self) -> None:
        self.close()
        self._on_broken()

    async def _wait_for_progress(self) -> None:
        self._progress = self._progress or trio.lowlevel.ParkingLot()
        await self._progress.park()

    def _count(self, change: int) -> None:
        self.unsent_bytes += change
        self._budget.used += change
        self.backed_up = self.unsent_bytes > self._limits.max_unsent_bytes
        if self._progress is not None and change < 0:
            self._progress.unpark_all()

    def _write_now(self) -> None:
        if self._writer:
            self._wait_on_peer()
            return
        try:
            while self._queue and self._send_nowait:
                block = self._next_block()
                sent = self._send_nowait(block)
                self._count(-sent)
                if sent < len(block):
                    self._pin(spent_bytes(self._queue))
                    self._queue.appendleft(memoryview(block)[sent:])
                    break
        except STREAM_ERRORS:
            self._break()
        if self._queue and not self._paused:
            self._writer = trio.CancelScope()
            self._nursery.start_soon(self._write_slowly, self._writer, name="mcp_trio writer")
            self._wait_on_peer()

    async def _write_slowly(self, scope: trio.CancelScope) -> None:
        try:
            with scope:
                while self._queue:
                    scope.relative_deadline = self._limits.write_timeout
                    block = bytes(self._next_block())  # a view would keep it all, past `close`
                    self._pin(spent_bytes(self._queue))
                    self._wait_on_peer()
                    await self._stream.send_all(block)
                    if not self.closed:
                        self._taken_bytes += len(block)
                        self._count(-len(block))
        except STREAM_ERRORS:
            pass
        finally:
            self._writer = None
            self._stop_waiting()
            if self.unsent_bytes:  # part of a message may be out, so nothing can follow it
                self._break()

    def _wait_on_peer(self) -> None:
        if self._expendable and not self.closed:
            self._budget.wait_on(self._evict, self._taken_bytes)

    def _stop_waiting(self) -> None:
        self._budget.stop_waiting(self._evict)
        self._pin(0)

    def _pin(self, size: int) -> None:
        self._budget.used += size - self._pinned_bytes
        self._pinned_bytes = size

    def _next_block(self) -> bytes | memoryview:
        queue = self._queue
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

    def _break(self) -> None:
        if not self.closed:
            self.close()
            self._on_broken()
