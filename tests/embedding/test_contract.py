"""The transports' contract, for the ASGI application and for a bridge."""

import logging
from functools import partial

import pytest
import trio
from hypercorn.config import Config
from hypercorn.trio import serve

from mcp_trio import connect
from mcp_trio._transports.bridge import bridge_to
from mcp_trio.asgi import AsgiApp
from mcp_trio.testing import CHECKS, Served


async def asgi(nursery, subject):
    app, config, stop = AsgiApp(subject.server), Config(), trio.Event()
    config.bind, config.errorlog = ["127.0.0.1:0"], logging.getLogger("hypercorn")

    async def drained():
        await stop.wait()
        await app.drain()

    [origin] = await nursery.start(partial(serve, app, config, shutdown_trigger=drained))
    return Served(partial(connect, f"{origin}/mcp"), stop.set)


async def bridge(nursery, subject):
    limits = subject.server._core.limits
    server = bridge_to(subject.server, {"limits": limits}, shared=True)
    running = await nursery.start(server.serve, "ws://127.0.0.1:0")
    return Served(partial(connect, running.urls[0]), running.shutdown)


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("start", [asgi, bridge])
async def test_contract(start, name):
    await CHECKS[name](start)
