"""Serving endpoints until shutdown."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import final

import trio

from .._nursery import call_soon, open_background, open_nursery, runs_here
from .core import Core
from .engine import Engine
from .lifetime import Lifetime

# After the grace, for connections to tell their peers that their calls were cancelled.
FAREWELL_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class Statistics:
    """What a server holds at one moment. `calls` includes parked calls and running tasks."""

    connections: int
    calls: int
    subscriptions: int
    parked_calls: int
    tasks: int
    buffered_bytes: int


@final
class Running:
    """A server that is serving. `urls` are its bound addresses, in the order given."""

    def __init__(self, engine: Engine, urls: list[str]) -> None:
        self._engine = engine
        self._token = trio.lowlevel.current_trio_token()
        self.urls = urls

    def shutdown(self) -> None:
        """Begin a graceful shutdown, from any task or thread.

        Listen streams get their final result, idle connections close, and busy requests have
        `shutdown_grace` to finish. Cancel the scope around `serve` to stop at once.
        """
        if runs_here(self._token):
            self._engine.drain()
        else:
            call_soon(self._token, self._engine.drain)

    def statistics(self) -> Statistics:
        """What the server holds just now."""
        core = self._engine.core
        return Statistics(
            connections=self._engine.connections,
            calls=core.running_calls,
            subscriptions=core.subscriptions.count,
            parked_calls=len(core.parked),
            tasks=len(core.tasks),
            buffered_bytes=core.budget.used,
        )


@asynccontextmanager
async def open_engine(core: Core, *, share: bool = False) -> AsyncIterator[Engine]:
    """An engine for the length of a block. Requests still open at its end are cancelled."""
    async with Lifetime.hold(core, share=share) as lifetime:
        engine = Engine(lifetime)
        lifetime.on_close.add(engine.drain)
        try:
            yield engine
        finally:
            lifetime.on_close.discard(engine.drain)
            engine.abort()


async def serve(
    core: Core,
    start_endpoints: Callable[[trio.Nursery, Engine], Awaitable[list[str]]],
    task_status: trio.TaskStatus[Running],
) -> None:
    """Run until every endpoint has ended, which each does by itself once it is drained."""
    async with open_engine(core) as engine, open_background() as background:
        async with open_nursery() as endpoints:
            urls = await start_endpoints(endpoints, engine)
            background.start_soon(_enforce_grace, engine, endpoints.cancel_scope)
            task_status.started(Running(engine, urls))


async def _enforce_grace(engine: Engine, endpoints: trio.CancelScope) -> None:
    await engine.wait_for_drain()
    await trio.sleep_until(engine.grace_deadline)
    engine.abort()
    endpoints.deadline = trio.current_time() + FAREWELL_SECONDS
