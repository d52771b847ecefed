"""The lifespan runs once around everything that shares it, and its teardown always runs."""

from contextlib import asynccontextmanager

import pytest
import trio

from mcp_trio import ConnectionLost, Context, Server, connect, start_client
from tests.serving import serving, text_of


def make_server(events, teardown_takes=0):
    @asynccontextmanager
    async def lifespan(server):
        events.append("up")
        try:
            yield server.name
        finally:
            await trio.sleep(teardown_takes)
            events.append("down")

    server = Server("state", lifespan=lifespan)

    @server.tool
    async def state(ctx: Context[str]) -> str:
        return ctx.state

    @server.tool
    async def wait() -> None:
        events.append("waiting")
        try:
            await trio.sleep_forever()
        finally:
            events.append("call ended")

    return server


async def test_running_serve_and_connect_share_one_lifespan():
    server = make_server(events := [])
    async with server.running() as state, serving(server) as running:
        for target in (server, running.url, server):
            async with connect(target) as client:
                assert text_of(await client.call_tool("state")) == state == "state"
        assert events == ["up"]
    async with connect(server):
        pass
    assert events == ["up", "down"] * 2


async def test_the_first_client_can_close_before_the_second():
    server = make_server(events := [])
    async with trio.open_nursery() as nursery:
        first, second = [await start_client(nursery, server) for _ in range(2)]
        await first.aclose()
        assert text_of(await second.call_tool("state")) == "state"
        assert events == ["up"]
        await second.aclose()
    assert events == ["up", "down"]


async def test_teardown_runs_under_cancellation_after_the_calls_have_ended(autojump_clock):
    server = make_server(events := [], teardown_takes=1)
    with trio.move_on_after(1):
        async with connect(server) as client:
            await client.call_tool("wait")
    assert events == ["up", "waiting", "call ended", "down"]


async def test_a_teardown_that_hangs_is_cut_off(autojump_clock, caplog):
    async with make_server([], teardown_takes=3600).running():
        pass
    assert trio.current_time() == 5
    assert "teardown" in caplog.text


async def test_a_guest_fails_cleanly_when_its_host_is_cancelled():
    server = make_server([])

    async def host(task_status):
        with trio.CancelScope() as scope:
            async with server.running():
                task_status.started(scope)
                await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        scope = await nursery.start(host)
        async with connect(server) as client:
            scope.cancel()
            for _ in range(2):
                with pytest.raises(ConnectionLost):
                    await client.call_tool("wait")


async def test_errors_come_out_unwrapped():
    async def broken():
        raise OSError("no database")
        yield

    with pytest.raises(OSError, match="no database"):
        await Server("test", lifespan=broken).serve("http://127.0.0.1:0")
    with pytest.raises(KeyError):
        async with make_server(events := []).running():
            raise KeyError
    assert events == ["up", "down"]
