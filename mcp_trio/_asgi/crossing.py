"""The way between the ASGI server's event loop and Trio, which may be the same loop.

anyio could wait on either loop, but that would make a small call take half as long again.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import copy_context
from typing import Any, TypeVar

import trio

from .._portal.aio import AsyncioCaller, asyncio_loop, call_asyncio
from .._portal.jobs import Portal, open_portal
from .._server.failures import logger

T = TypeVar("T")

Signal = tuple[Callable[[], None], Callable[[float], Awaitable[None]]]
"""A function for Trio to call, and one with which the server's task waits so long for that."""


class Crossing:
    """For an ASGI server that runs on Trio, where there is nothing to cross."""

    def signal(self) -> Signal:
        event = trio.Event()
        return event.set, lambda seconds: self.within(seconds, event.wait())

    async def within(self, seconds: float, work: Awaitable[T]) -> T | None:
        """In the ASGI server's task, the result of some work, or `None` if it takes too long."""
        with trio.move_on_after(seconds):
            return await work
        return None

    def call_on_trio(self, function: Callable[..., object], *arguments: object) -> None:
        function(*arguments)

    async def await_on_trio(self, work: Callable[[], Awaitable[None]]) -> None:
        await work()

    async def await_on_server(self, work: Callable[..., Awaitable[T]], *arguments: object) -> T:
        return await work(*arguments)

    def hold_on_trio(self, manager: AbstractAsyncContextManager[None]) -> Any:
        return manager


class _AsyncioCrossing(Crossing):
    """Trio has the portal's thread. Plain calls are made soon, in the order they were asked for."""

    def __init__(self, portal: Portal) -> None:
        self._loop = asyncio.get_running_loop()
        self._portal = portal
        self._caller = AsyncioCaller(portal)

    def signal(self) -> Signal:
        loop = self._loop
        given = loop.create_future()

        def give() -> None:
            if not given.done():
                given.set_result(None)

        def give_from_trio() -> None:
            if not given.done():  # if it is, the loop may have closed
                loop.call_soon_threadsafe(give)

        async def wait(seconds: float) -> None:
            timer = loop.call_later(seconds, give)
            await given
            timer.cancel()

        return give_from_trio, wait

    async def within(self, seconds: float, work: Awaitable[T]) -> T | None:
        try:
            async with asyncio.timeout(seconds):
                return await work
        except TimeoutError:
            return None

    def call_on_trio(self, function: Callable[..., object], *arguments: object) -> None:
        context = copy_context()
        context.run(asyncio_loop.set, self._loop)
        self._portal.run_soon(context.run, function, *arguments)

    async def await_on_trio(self, work: Callable[[], Awaitable[None]]) -> None:
        await self._caller.call(work)

    async def await_on_server(self, work: Callable[..., Awaitable[T]], *arguments: object) -> T:
        return await call_asyncio(work, *arguments)

    def hold_on_trio(self, manager: AbstractAsyncContextManager[None]) -> Any:
        return self._caller.hold(_log_early_failure(manager))


@asynccontextmanager
async def _log_early_failure(manager: AbstractAsyncContextManager[None]) -> AsyncIterator[None]:
    """Trio cannot interrupt the block on asyncio, which learns of a failure only at its end."""
    in_block = False
    try:
        async with manager:
            in_block = True
            yield
            in_block = False
    except Exception:
        if in_block:
            logger.exception("The MCP server has stopped")
        raise


@asynccontextmanager
async def open_crossing() -> AsyncIterator[Crossing]:
    if trio.lowlevel.in_trio_task():
        yield Crossing()
    else:
        with open_portal() as portal:
            yield _AsyncioCrossing(portal)
