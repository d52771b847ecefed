"""Timeouts, cancellation and closing, against a real server."""

import sys

import pytest
import trio

from mcp_trio import (
    Command,
    ConnectionLost,
    Limits,
    RequestTimeout,
    RpcError,
    Server,
    connect,
    start_client,
)
from tests.client.scripted import leaves_no_task


def waiting_server(**options):
    server = Server("waiting", **options)
    server.started, server.cancelled = trio.Event(), trio.Event()

    @server.tool
    async def wait() -> str:
        server.started.set()
        try:
            await trio.sleep_forever()
        finally:
            server.cancelled.set()

    @server.tool
    async def ping() -> str:
        return "pong"

    return server


@pytest.fixture(params=["http", "memory"])
async def reachable(request, nursery):
    server = waiting_server()
    if request.param == "memory":
        return server, server
    return server, (await nursery.start(server.serve, "http://127.0.0.1:0/mcp")).urls[0]


async def test_the_default_timeout_is_60_seconds_and_cancels_the_call(autojump_clock):
    server = waiting_server()
    async with connect(server) as client:
        with pytest.raises(RequestTimeout):
            await client.call_tool("wait")
        assert trio.current_time() == 60
        await server.cancelled.wait()


@pytest.mark.parametrize("way", ["limits", "timeout", "scope"])
async def test_giving_up_cancels_the_call_on_the_server(reachable, mock_clock, nursery, way):
    server, target = reachable

    async def pass_time():
        await server.started.wait()
        mock_clock.jump(5)

    nursery.start_soon(pass_time)
    limits = Limits(request_timeout=5) if way == "limits" else Limits()
    async with connect(target, limits=limits) as client:
        with pytest.raises(trio.TooSlowError if way == "scope" else RequestTimeout):
            with trio.fail_after(5 if way == "scope" else 100):
                await client.call_tool("wait", timeout=5 if way == "timeout" else None)
        await server.cancelled.wait()
        assert (await client.call_tool("ping")).content[0].text == "pong"


async def raise_inside(target):
    error = KeyError("mine")
    with leaves_no_task(), pytest.raises(KeyError) as caught:
        async with connect(target):
            raise error
    assert caught.value is error


async def test_the_callers_exception_comes_out_unchanged(reachable):
    await raise_inside(reachable[1])


async def test_the_callers_exception_comes_out_past_a_child_process():
    await raise_inside(Command([sys.executable, "-S", "-c", "open(0).read()"]))


async def test_clients_close_in_any_order_from_any_task(reachable, nursery):
    server, target = reachable
    first, second = await start_client(nursery, target), await start_client(nursery, target)

    async def close_first():
        await server.started.wait()
        await first.aclose()

    nursery.start_soon(close_first)
    for tool in "wait", "ping":
        with pytest.raises(ConnectionLost, match="closed"):
            await first.call_tool(tool)
    await server.cancelled.wait()
    assert (await second.call_tool("ping")).content[0].text == "pong"
    await second.aclose()
    await second.aclose()


async def test_the_in_memory_link_obeys_max_in_flight():
    server = waiting_server(limits=Limits(max_in_flight=1))
    async with connect(server) as client, trio.open_nursery() as calls:
        calls.start_soon(client.call_tool, "wait")
        await server.started.wait()
        with pytest.raises(RpcError, match="max_in_flight"):
            await client.call_tool("ping")
        calls.cancel_scope.cancel()
