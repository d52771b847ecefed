"""The transports' contract, for the ASGI application and for a bridge."""

from functools import partial

import pytest
import trio

from mcp_trio import connect
from mcp_trio._transports.bridge import bridge_to
from mcp_trio.asgi import AsgiApp
from mcp_trio.testing import CHECKS, Served
from tests.embedding.asgi_servers import run_hypercorn, run_uvicorn


async def asgi(run, nursery, subject):
    app, stop = AsgiApp(subject.server), trio.Event()
    origin = await nursery.start(run, app, stop, app.drain)
    return Served(partial(connect, f"{origin}/mcp"), stop.set)


async def bridge(nursery, subject):
    limits = subject.server._core.limits
    server = bridge_to(subject.server, {"limits": limits}, shared=True)
    running = await nursery.start(server.serve, "ws://127.0.0.1:0")
    return Served(partial(connect, running.urls[0]), running.shutdown)


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize(
    "start",
    [partial(asgi, run_hypercorn), partial(asgi, run_uvicorn), bridge],
    ids=["hypercorn", "uvicorn", "bridge"],
)
async def test_contract(start, name):
    await CHECKS[name](start)
