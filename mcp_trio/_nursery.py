"""Nurseries that put no exception group around a single error."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio


@asynccontextmanager
async def open_nursery() -> AsyncIterator[trio.Nursery]:
    """Like Trio's, except that a lone exception comes out unchanged."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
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
