"""Small helpers for tests that need a server running."""

from contextlib import asynccontextmanager, suppress
from inspect import isawaitable

import trio

from mcp_trio._nursery import open_background


@asynccontextmanager
async def serving(server, *endpoints):
    """Serve for the length of a block, by default over HTTP, and give the `Running`."""
    async with open_background() as nursery:
        running = await nursery.start(server.serve, *(endpoints or ["http://127.0.0.1:0/mcp"]))
        running.url = running.urls[0]
        yield running


async def eventually(attempt, ignoring=()):
    """Repeat a function, `def` or `async def`, until it gives something true, and give that."""
    with trio.fail_after(30):
        while True:
            with suppress(ignoring):
                outcome = attempt()
                if outcome := await outcome if isawaitable(outcome) else outcome:
                    return outcome
            await trio.sleep(0.005)


def text_of(result):
    (block,) = result.content
    return block.text
