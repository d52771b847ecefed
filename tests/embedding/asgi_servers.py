"""Real ASGI servers for an application: Hypercorn on Trio, and uvicorn on asyncio."""

import asyncio
import logging
import socket
from contextlib import asynccontextmanager
from functools import partial

import trio
import uvicorn
from hypercorn.config import Config
from hypercorn.trio import serve


async def run_hypercorn(app, stop, before_stopping=None, *, task_status):
    config = Config()
    config.bind, config.errorlog = ["127.0.0.1:0"], logging.getLogger("hypercorn")

    async def stopped():
        await stop.wait()
        if before_stopping:
            await before_stopping()

    async with trio.open_nursery() as nursery:
        [origin] = await nursery.start(partial(serve, app, config, shutdown_trigger=stopped))
        task_status.started(origin)


async def run_uvicorn(app, stop, before_stopping=None, *, task_status):
    """It has a thread of its own. Cancelling this drops its connections."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop, stopping, ended = runner.get_loop(), asyncio.Event(), trio.Event()

    async def stop_when_asked():
        await stopping.wait()
        if before_stopping:
            await before_stopping()
        server.should_exit = True

    async def main():
        stopper = asyncio.create_task(stop_when_asked())
        await server.serve([listener])
        stopper.cancel()

    def stop_at_once():
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        server.should_exit = True

    def run():
        with runner:
            runner.run(main())

    async def run_in_thread():
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(run)
        ended.set()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_in_thread)
            try:
                task_status.started(f"http://127.0.0.1:{listener.getsockname()[1]}")
                await stop.wait()
                loop.call_soon_threadsafe(stopping.set)
                await ended.wait()
            except trio.Cancelled:
                loop.call_soon_threadsafe(stop_at_once)
                raise


@asynccontextmanager
async def hosted(run, app):
    stop = trio.Event()
    async with trio.open_nursery() as nursery:
        yield await nursery.start(run, app, stop)
        stop.set()
