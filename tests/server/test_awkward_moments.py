"""Cancellation, threads and second runs, each at the worst moment."""

import asyncio
import gc
import threading
from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from mcp_trio import Context, Limits, Principal, RequestTimeout, RpcError, Server, connect, types
from mcp_trio.testing import Harness, request
from tests.server.test_lifespan import make_server
from tests.serving import serving, text_of


@pytest.mark.parametrize("turns", range(8))
async def test_cancelling_the_start_at_any_turn_tears_down_what_was_set_up(turns, autojump_clock):
    server = make_server(events := [], teardown_takes=1)
    server.include(make_server(events, teardown_takes=1), prefix="inner")

    async def hold():
        async with server.running():
            await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(hold)
        for _ in range(turns):
            await trio.lowlevel.checkpoint()
        nursery.cancel_scope.cancel()
    assert events.count("up") == events.count("down")


async def test_a_lifespan_is_torn_down_when_the_next_is_cancelled_as_it_starts(autojump_clock):
    @asynccontextmanager
    async def slow():
        yield await trio.sleep_forever()

    server = make_server(events := [], teardown_takes=1)
    server.include(Server("slow", lifespan=slow))
    with trio.move_on_after(1):
        await server.serve("http://127.0.0.1:0")
    assert events == ["up", "down"]


async def test_one_failure_during_a_cancellation_is_not_in_a_group(autojump_clock):
    async def fail_in_cleanup():
        async with connect(trio.testing.memory_stream_pair()[0]):
            try:
                await trio.sleep_forever()
            finally:
                raise KeyError

    with pytest.raises(KeyError), trio.move_on_after(1):
        await fail_in_cleanup()


async def test_a_client_does_not_take_the_lifespan_from_a_server_that_is_starting(autojump_clock):
    server, (stream, _) = make_server(events := []), trio.testing.memory_stream_pair()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(server.serve, stream)
        with trio.fail_after(60):
            async with connect(server) as client:
                await client.call_tool("state")
        assert events == ["up"]
        nursery.cancel_scope.cancel()


def test_a_thread_that_outlived_one_run_takes_no_place_in_the_next():
    server, release = Server("test", limits=Limits(max_threads=1)), threading.Event()
    server.add_tool(lambda: release.wait(), name="stuck")
    server.add_tool(lambda: "done", name="quick")

    async def call(name, seconds):
        async with connect(server) as client:
            return await client.call_tool(name, timeout=seconds)

    with pytest.raises(RequestTimeout):
        trio.run(call, "stuck", 0.1)
    release.set()
    assert text_of(trio.run(call, "quick", 5)) == "done"


async def test_a_second_event_loop_is_refused_while_the_first_runs():
    async def visit():
        async with connect(server):
            pass

    async with (server := Server("test")).running():
        with pytest.raises(RuntimeError, match="another event loop"):
            await trio.to_thread.run_sync(trio.run, visit)


def test_asyncio_is_told_what_to_use():
    async def visit():
        async with connect(Server("test")):
            pass

    for work in visit, Server("test").serve:
        with pytest.raises(RuntimeError, match=r"mcp_trio\.portal"):
            asyncio.run(work())


def test_shutting_down_after_the_loop_has_ended_does_nothing():
    async def serve_briefly():
        async with serving(Server("test")) as running:
            return running

    running = trio.run(serve_briefly)
    running.shutdown()
    assert running.statistics().connections == 0


async def test_what_a_thread_waits_for_is_cancelled_with_its_call():
    server, began, ended = Server("test"), trio.Event(), trio.Event()

    async def wait():
        began.set()
        try:
            await trio.sleep_forever()
        finally:
            ended.set()

    @server.tool
    def block(ctx: Context) -> None:
        ctx.from_thread(wait)

    async with connect(server) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "block")
            await began.wait()
            nursery.cancel_scope.cancel()
        with trio.fail_after(5):
            await ended.wait()


async def test_a_def_handler_may_give_a_coroutine_or_lazy_values():
    async def double(number):
        return 2 * number

    server = Server("test")
    server.add_tool(lambda: double(2), name="wrapped")
    server.add_tool(lambda: (trio.lowlevel.in_trio_run() for _ in "ab"), name="lazy")
    async with connect(server) as client:
        assert text_of(await client.call_tool("wrapped")) == "4"
        assert text_of(await client.call_tool("lazy")) == "[false,false]"


async def test_a_def_handler_cannot_take_an_unasked_question_for_consent(caplog):
    server = Server("test")

    @server.tool
    def delete(ctx: Context) -> str:
        return "deleted" if ctx.elicit("Sure?", bool) else "kept"

    async with connect(server, on_elicit=lambda question: None) as client:
        assert (await client.call_tool("delete")).is_error
    assert "ctx.from_thread(ctx.elicit" in caplog.text


def test_common_mistakes_are_refused_at_registration():
    with pytest.raises(ValueError, match="scheme"):
        Server("test").add_resource("schema", lambda: "", name="schema")
    with pytest.raises(TypeError, match="leave out the call"):
        Server("test", lifespan=Server("other").running())


async def test_a_call_whose_question_cannot_be_sent_does_not_stay_parked():
    server, events = Server("test", limits=Limits(max_message_bytes=2000)), []

    @server.tool
    async def ask(ctx: Context) -> None:
        try:
            await ctx.elicit("?" * 3000)
        finally:
            events.append("ended")

    async with connect(server, on_elicit=lambda question: {}) as client:
        with pytest.raises(RpcError, match="max_message_bytes"):
            await client.call_tool("ask")
        await wait_all_tasks_blocked()
        assert events == ["ended"]


async def test_a_refused_reply_is_freed_without_the_garbage_collector():
    server, freed = Server("test", limits=Limits(max_message_bytes=2000)), []

    class Watched(dict):
        def __del__(self):
            freed.append(True)

    @server.tool
    async def large():
        return types.CallToolResult([types.TextContent("x" * 3000, meta=Watched())])

    async with Harness(server) as harness:
        gc.disable()
        try:
            (response,) = await harness.exchange(request("tools/call", {"name": "large"}))
            await wait_all_tasks_blocked()
            assert freed
        finally:
            gc.enable()
    assert "max_message_bytes" in response["error"]["message"]


async def test_a_whole_number_with_a_fraction_is_an_id():
    async with Harness(Server("test")) as harness:
        assert (await harness.exchange(request("server/discover", id=7.0)))[0]["id"] == 7
        assert "error" in (await harness.exchange(request("server/discover", id=7.5)))[0]


async def test_a_listener_hears_nothing_of_a_resource_that_gained_scopes_later():
    server = Server("test")
    server.add_resource("n://open", lambda: "", name="open")
    wanted = {"resources": ["n://secret", "n://open"]}
    async with (
        connect(server) as stranger,
        connect(server, auth=Principal("root", scopes="admin")) as admin,
        stranger.listen(**wanted) as overheard,
        admin.listen(**wanted) as heard,
    ):
        server.add_resource("n://secret", lambda: "", name="secret", scopes="admin")
        for uri in wanted["resources"]:
            server.notify_resource_updated(uri)
        assert await anext(overheard) == types.ResourceUpdated("n://open")
        assert await anext(heard) == types.ResourceUpdated("n://secret")


@pytest.mark.parametrize("delay", [0, 5])
async def test_listening_to_a_task_gives_its_outcome_and_then_ends(delay, autojump_clock):
    server = Server("test")

    @server.tool(task="required")
    async def job() -> None:
        await trio.sleep(1)

    async with connect(server) as client:
        task = await client.start_tool("job")
        await trio.sleep(delay)
        with trio.fail_after(60):
            async with client.listen(tasks=[task.id]) as events:
                assert [event.status async for event in events] == ["completed"]


async def test_a_guarded_tool_that_a_thread_adds_during_a_listing_stays_hidden():
    server = Server("test")
    server.add_tool(lambda: None, name="open")
    handler = server._core.tools.get("open").handler
    adder = threading.Thread(
        target=lambda: server.add_tool(lambda: None, name="secret", scopes="admin")
    )

    class Interrupting(type(handler)):
        @property
        def scopes(self):
            if adder.ident is None:
                adder.start()
                adder.join(0.05)
            return frozenset()

    handler.__class__ = Interrupting
    async with connect(server, auth=Principal("root", scopes="admin")) as admin:
        await admin.list_tools()
        adder.join()
        assert len(await admin.list_tools()) == 2
    async with connect(server) as stranger:
        assert [tool.name for tool in await stranger.list_tools()] == ["open"]
