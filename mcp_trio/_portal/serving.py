"""A server that serves on the Trio thread for the length of a block."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import final

import trio

from .._nursery import open_nursery
from .._server.running import Running, Statistics
from .._server.server import Server
from .._transports.table import Servable


@final
class Serving:
    """A server that is serving on the Trio thread: a `Running` that can be waited for."""

    def __init__(self, running: Running, stopped: trio.Event) -> None:
        self.urls: list[str] = running.urls
        """The bound addresses, in the order given."""
        self._running = running
        self._stopped = stopped

    def shutdown(self) -> None:
        """Begin a graceful shutdown, from any task or thread."""
        if not self._stopped.is_set():
            self._running.shutdown()

    def statistics(self) -> Statistics:
        """What the server holds just now."""
        return self._running.statistics()

    async def wait(self) -> None:
        """Wait until the server has stopped: after `shutdown`, or when a stdio host has gone."""
        await self._stopped.wait()


@asynccontextmanager
async def open_serving(server: Server, endpoints: tuple[Servable, ...]) -> AsyncIterator[Serving]:
    stopped = trio.Event()

    async def serve(task_status: trio.TaskStatus[Running]) -> None:
        try:
            await server.serve(*endpoints, task_status=task_status)
        finally:
            stopped.set()

    async with open_nursery() as nursery:
        serving = Serving(await nursery.start(serve), stopped)
        yield serving
        serving.shutdown()
