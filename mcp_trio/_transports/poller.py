"""Reading for many connections at once, where the system has epoll.

To wake a task and have it wait again costs Trio a system call and a tenth of a small request's
time. So the connections' tasks stay asleep, and one task waits on a set of their sockets.
"""

import select
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import trio

from .._batch import Batch, Job
from .._nursery import open_background
from .streams import EagerStream

Deliver = Callable[[bytes], object]

# What is read in one turn is in memory all at once, and holds up every other task.
_SOCKETS_PER_TURN = 64
_READABLE = 1  # EPOLLIN


class _Reader:
    """One connection's part. A failure ends it, and is raised in that connection's task."""

    __slots__ = ("_data", "_deliver", "_stream", "ended", "failure")

    def __init__(self, stream: EagerStream, deliver: Deliver) -> None:
        self._stream = stream
        self._deliver = deliver
        self._data: bytes | None = None
        self.failure: Exception | None = None
        self.ended = trio.Event()

    def receive(self) -> Job:
        """Read now, and return the job that delivers what was read."""
        try:
            self._data = self._stream.receive_nowait()
        except Exception as failure:
            self._end(failure)
        return self._hand_over

    def _hand_over(self) -> None:
        data, self._data = self._data, None
        try:
            if data:
                self._deliver(data)
            if data == b"" or self._stream.ended:
                self.ended.set()
        except Exception as failure:
            self._end(failure)

    def _end(self, failure: Exception) -> None:
        self.failure = failure
        self.ended.set()


class Poller:
    def __init__(self, sockets: Any) -> None:
        """`sockets` is a `select.epoll`, a name that only Linux has."""
        self._sockets = sockets
        self._readers: dict[int, _Reader] = {}

    async def read(self, stream: EagerStream, deliver: Deliver) -> None:
        """Deliver each piece until the stream ends. Cancelling this loses nothing."""
        if stream.ended:
            return
        descriptor = stream.fileno()
        self._sockets.register(descriptor, _READABLE)
        reader = self._readers[descriptor] = _Reader(stream, deliver)
        try:
            await reader.ended.wait()
        finally:
            del self._readers[descriptor]
            self._sockets.unregister(descriptor)
        if reader.failure:
            raise reader.failure

    async def run(self, batch: Batch) -> None:
        sockets, readers = self._sockets, self._readers
        while True:
            await trio.lowlevel.wait_readable(sockets)
            batch.run([readers[ready].receive() for ready, _ in sockets.poll(0, _SOCKETS_PER_TURN)])


@asynccontextmanager
async def open_poller(batch: Batch) -> AsyncIterator[Poller | None]:
    if sys.platform != "linux":
        yield None
    else:
        with select.epoll() as sockets:
            async with open_background() as nursery:
                poller = Poller(sockets)
                nursery.start_soon(poller.run, batch, name="mcp_trio poller")
                yield poller
