"""The nursery that calls run in, and the lifespan around it.

Whoever needs a lifetime first is its host, and later holders are its guests. The tasks belong to
the host's scope, so a host that leaves waits for its guests, and one that is cancelled stops them.
"""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any

import trio

from .._nursery import open_background, require_trio
from .failures import logger

if TYPE_CHECKING:
    from .core import Core

# Teardown gets this long even when calls get no grace at all.
_MIN_TEARDOWN_SECONDS = 1.0


class Lifetime:
    nursery: trio.Nursery

    def __init__(self, core: Core) -> None:
        self.core = core
        self.open = False
        self.states: dict[Core, Any] = {}
        """What each lifespan gave: the server's own, and those of the servers it includes."""
        self.on_close: set[Callable[[], object]] = set()
        self.guests = 0
        self._changed = trio.lowlevel.ParkingLot()

    @classmethod
    @asynccontextmanager
    async def hold(cls, core: Core, *, share: bool = False) -> AsyncIterator[Lifetime]:
        """Join the server's lifetime, or host one. It is private if there is nothing to share."""
        require_trio()
        core.bind_to_this_loop()
        while core.lifetime and not core.lifetime.open:  # starting, or on its way down
            await core.lifetime._changed.park()
        if core.lifetime:
            async with core.lifetime._visit() as lifetime:
                yield lifetime
            return
        lifetime = cls(core)
        if share or core.has_lifespan:
            core.lifetime = lifetime
        core.runs += 1
        try:
            async with lifetime._host():
                yield lifetime
        finally:
            core.runs -= 1
            if core.lifetime is lifetime:
                core.lifetime = None
            lifetime._changed.unpark_all()

    @asynccontextmanager
    async def _visit(self) -> AsyncIterator[Lifetime]:
        self.guests += 1
        try:
            yield self
        finally:
            self.guests -= 1
            self._changed.unpark_all()

    @asynccontextmanager
    async def _host(self) -> AsyncIterator[None]:
        ready, calls_ended, teardown = trio.Event(), trio.Event(), trio.CancelScope()
        async with open_background() as lifespans:
            # Not `start`, which if cancelled would wait for the shielded task, and that for us.
            lifespans.start_soon(self._run_lifespans, ready, calls_ended, teardown)
            try:
                await ready.wait()
                async with open_background() as self.nursery:
                    self.open = True
                    self._changed.unpark_all()
                    try:
                        yield
                        while self.guests:
                            await self._changed.park()
                    finally:
                        self.open = False
                        for callback in list(self.on_close):
                            callback()
            finally:
                grace = self.core.limits.shutdown_grace
                teardown.deadline = trio.current_time() + max(grace, _MIN_TEARDOWN_SECONDS)
                calls_ended.set()

    async def _run_lifespans(
        self, ready: trio.Event, calls_ended: trio.Event, teardown: trio.CancelScope
    ) -> None:
        with teardown:
            async with AsyncExitStack() as stack:
                try:
                    await stack.enter_async_context(self.core.backend.serving(self.core))
                    for part in self.core.parts():
                        if part.lifespan and part not in self.states:
                            self.states[part] = await stack.enter_async_context(part.lifespan())
                except trio.Cancelled:
                    teardown.shield = True  # for those that have already started
                    raise
                teardown.shield = True  # the host gives it a deadline on its way out
                ready.set()
                await calls_ended.wait()
        if teardown.cancelled_caught:
            logger.warning("The lifespan's teardown was cancelled: it outlasted shutdown_grace")


def bind_lifespan(
    lifespan: Callable[..., Any], server: object
) -> Callable[[], AbstractAsyncContextManager[Any]]:
    """Accept a context manager's factory or an async generator, taking the server or nothing."""
    if isinstance(lifespan, AbstractAsyncContextManager):
        raise TypeError("lifespan= takes the function itself: leave out the call")
    arguments = (server,) if inspect.signature(lifespan).parameters else ()
    factory = asynccontextmanager(lifespan) if inspect.isasyncgenfunction(lifespan) else lifespan
    return lambda: factory(*arguments)
