"""Nurseries that put no exception group around a single error, and ways into their event loop."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio


@asynccontextmanager
async def open_nursery() -> AsyncIterator[trio.Nursery]:
    """Like Trio's, except that a lone exception comes out unchanged."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        # A cancelled scope stays cancelled, so nothing is lost when a failure takes its place.
        failures = [error for error in group.exceptions if not _is_cancellation(error)]
        if len(failures) > 1:
            raise
        error = failures[0] if failures else group.exceptions[0]
    else:
        return
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context  # raising it here would chain it to itself or to the group


@asynccontextmanager
async def open_background() -> AsyncIterator[trio.Nursery]:
    """A nursery for tasks that only serve the block: they are cancelled when it ends."""
    async with open_nursery() as nursery:
        yield nursery
        nursery.cancel_scope.cancel()


def require_trio() -> None:
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("mcp_trio runs on Trio: use trio.run, or from asyncio mcp_trio.portal")


def runs_here(token: trio.lowlevel.TrioToken) -> bool:
    return trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is token


def call_soon(token: trio.lowlevel.TrioToken, function: Callable[..., object], *args: Any) -> None:
    """From any thread, have an event loop call a function, unless that loop has ended."""
    with suppress(trio.RunFinishedError):
        token.run_sync_soon(function, *args)


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1] is None
    return isinstance(error, trio.Cancelled)
