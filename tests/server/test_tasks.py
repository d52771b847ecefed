"""The Tasks extension, from both sides."""

import re
from contextlib import AsyncExitStack, suppress

import pytest
import trio

from mcp_trio import (
    Context,
    InputRequired,
    Limits,
    Principal,
    RpcError,
    Server,
    TaskHandle,
    ToolError,
    connect,
)
from mcp_trio.testing import Harness, request
from tests.serving import serving, text_of


def make_server(events=None, **limits):
    server, events = Server("test", limits=Limits(**limits)), [] if events is None else events

    async def job(ctx: Context, seconds: float = 0) -> str:
        try:
            await ctx.progress(1)
            await trio.sleep(seconds)
            return "done"
        finally:
            events.append("ended")

    server.add_tool(job, task="optional")
    server.add_tool(job, name="needs_task", task="required")
    server.add_tool(job, name="hurried", task="optional", timeout=5)

    @server.tool(task="optional")
    async def fail(code: int = 0) -> None:
        raise RpcError(code, "broken") if code else ToolError("no luck")

    @server.tool(task="optional")
    async def ask_inside(ctx: Context) -> int:
        return await ctx.elicit("First?", int) + await ctx.elicit("Second?", int)

    @server.tool
    async def ask_first(ctx: Context) -> str:
        number = await ctx.elicit("Which?", int)
        return f"{number} {await ctx.start_task()}"

    return server


async def test_call_tool_follows_a_task_far_past_the_request_timeout(autojump_clock):
    seen = []
    async with connect(make_server()) as client:
        result = await client.call_tool("job", {"seconds": 3600}, on_progress=seen.append)
    assert (text_of(result), seen) == ("done", [])


async def test_a_client_without_the_extension_runs_inline_or_is_refused():
    async with connect(make_server(), tasks=False, on_elicit=lambda _: {"value": 1}) as client:
        assert text_of(await client.start_tool("job")) == "done"
        assert text_of(await client.start_tool("ask_first")) == "1 False"
        for attempt in (lambda: client.call_tool("needs_task"), client.task("x").status):
            with pytest.raises(RpcError) as caught:
                await attempt()
            assert caught.value.code == -32021


async def test_a_tools_failure_completes_the_task_and_a_protocol_error_fails_it():
    async with connect(make_server()) as client:
        assert (await client.call_tool("fail")).is_error
        task = await client.start_tool("fail", {"code": 4001})
        with pytest.raises(RpcError, match="broken") as caught:
            await task.result()
        assert (caught.value.code, (await task.status()).status) == (4001, "failed")


async def test_questions_inside_a_task_and_before_it():
    answers = iter([{"value": "no number"}, {"value": 2}, {"value": 3}, {"value": 4}])
    async with connect(make_server(), on_elicit=lambda _: next(answers)) as client:
        assert (await client.call_tool("ask_inside")).structured_content == {"result": 5}
        task = await client.start_tool("ask_first")
        assert isinstance(task, TaskHandle)
        assert text_of(await task.result()) == "4 True"


async def test_cancelling_the_handle_or_the_caller_stops_the_task(autojump_clock):
    async with connect(make_server(events := [])) as client:
        task = await client.start_tool("job", {"seconds": 100})
        await task.cancel()
        assert (await task.status()).status == "cancelled"
        with trio.move_on_after(1):
            await client.call_tool("job", {"seconds": 100})
        await trio.sleep(1)
        assert events == ["ended", "ended"]


async def test_a_task_belongs_to_its_principal_and_not_to_its_client(autojump_clock):
    server = make_server()
    async with server.running():
        async with connect(server, auth=Principal("ann")) as client:
            id = (await client.start_tool("job", {"seconds": 5})).id
        async with connect(server, auth=Principal("eve")) as client:
            for method in (client.task(id).status, client.task(id).cancel):
                with pytest.raises(RpcError, match="Unknown"):
                    await method()
            async with client.listen(tasks=[id]) as events:
                assert events.granted.task_ids is None
        async with connect(server, auth=Principal("ann")) as client:
            async with client.listen(tasks=[id]) as events:
                event = await anext(events)
            assert (event.task_id, event.status) == (id, "completed")
            assert event.result["content"][0]["text"] == text_of(await client.task(id).result())


async def test_running_time_and_results_are_bounded(autojump_clock):
    async with connect(make_server(task_timeout=100, task_result_ttl=50)) as client:
        assert "timed out" in text_of(await client.call_tool("hurried", {"seconds": 10}))
        task = await client.start_tool("job", {"seconds": 1000})
        with pytest.raises(RpcError, match="task_timeout"):
            await task.result()
        await trio.sleep(51)
        with pytest.raises(RpcError, match="expired"):
            await task.status()


async def test_fetched_results_make_room_and_one_caller_cannot_fill_the_table(autojump_clock):
    server = make_server(max_tasks=4)
    async with server.running(), connect(server) as greedy, connect(server) as other:
        for _ in range(10):
            assert text_of(await greedy.call_tool("job")) == "done"
        for _ in range(3):
            await greedy.start_tool("job", {"seconds": 100})
        with pytest.raises(RpcError, match="max_tasks"):
            await greedy.start_tool("job")
        assert text_of(await other.call_tool("job")) == "done"


async def test_ids_are_long_and_unrelated():
    async with connect(make_server()) as client:
        first, second = [(await client.start_tool("job")).id for _ in range(2)]
    assert re.fullmatch("[0-9a-f]{32}", first[-32:])
    assert sum(a != b for a, b in zip(first, second, strict=True)) > 16


async def test_a_key_is_never_used_for_a_second_question(autojump_clock):
    keys = []
    async with connect(make_server(), on_elicit=dict) as client:
        task = await client.start_tool("ask_inside")
        for value in "no number", 1, 2:
            await trio.sleep(1)
            keys += (await task.status()).input_requests
            await task.answer({keys[-1]: {"action": "accept", "content": {"value": value}}})
        assert (await task.result()).structured_content == {"result": 3}
    assert len(set(keys)) == 3


async def test_only_its_principal_can_answer_a_task(autojump_clock):
    server = make_server()
    async with connect(server, auth=Principal("ann"), on_elicit=dict) as ann:
        task = await ann.start_tool("ask_inside")
        await trio.sleep(1)
        asked = (await task.status()).input_requests
        async with connect(server, auth=Principal("ann", issuer="elsewhere")) as namesake:
            with pytest.raises(RpcError, match="Unknown"):
                await namesake.task(task.id).answer({key: {"action": "decline"} for key in asked})
        assert (await task.status()).input_requests == asked


async def test_a_cancellation_notice_does_not_stop_a_task(autojump_clock):
    able, events = {"extensions": {"io.modelcontextprotocol/tasks": {}}}, []
    params = {"name": "job", "arguments": {"seconds": 5}}
    async with Harness(make_server(events)) as harness:
        await harness.exchange(request("tools/call", params, capabilities=able))
        await harness.send(
            {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
        )
        await trio.sleep(1)
        assert events == []


async def test_listening_to_a_task_needs_the_extension():
    async with connect(make_server(), tasks=False) as client:
        with pytest.raises(RpcError, match="-32021"):
            async with client.listen(tasks=["any"]):
                pass


async def test_a_task_that_ends_during_a_long_broadcast_is_reported_once(monkeypatch):
    monkeypatch.setattr("mcp_trio._server.subscriptions._STREAMS_PER_TURN", 1)
    async with connect(make_server()) as client, AsyncExitStack() as streams:
        tasks = [await client.start_tool("job", {"seconds": 3600}) for _ in range(3)]
        crowded, first, second = tasks
        for _ in range(50):
            await streams.enter_async_context(client.listen(tasks=[crowded.id, first.id]))
        await crowded.cancel()
        await first.cancel()  # its change waits behind the one before
        async with client.listen(tasks=[first.id, second.id]) as events:
            await second.cancel()
            assert [event.task_id async for event in events] == [first.id, second.id]


async def test_kept_results_stay_within_the_servers_budget():
    server = Server("test", limits=Limits(max_buffered_bytes=500_000))
    server.add_tool(lambda: "x" * 100_000, name="job", task="required", thread=False)
    async with serving(server) as running, connect(running.url) as client:
        for _ in range(20):
            with suppress(RpcError):
                await client.start_tool("job")
        assert running.statistics().buffered_bytes < 700_000


async def test_a_task_needs_its_tools_scopes_on_every_request():
    server = Server("test")
    server.add_tool(lambda: "secret", name="job", task="required", scopes=["read"])
    async with connect(server, auth=Principal("ann", scopes={"read"})) as before:
        task = await before.start_tool("job")
        async with connect(server, auth=Principal("ann")) as after:
            with pytest.raises(RpcError, match="scope"):
                await after.task(task.id).result()


async def test_a_task_cannot_end_by_asking():
    server = Server("test")
    server.add_tool(lambda: InputRequired(state=1), name="job", task="required")
    async with connect(server) as client:
        assert (await client.call_tool("job")).is_error
