"""What a client sends, remembers and lets go of, when its caller or its server is awkward."""

import dataclasses
import math
import time
from typing import Annotated

import pydantic
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from mcp_trio import (
    CacheHint,
    ConnectionLost,
    Context,
    Header,
    Http,
    InvalidResponse,
    Principal,
    RequestTimeout,
    RpcError,
    Server,
    connect,
    start_client,
)
from mcp_trio.auth import FixedTokens
from mcp_trio.transport import Interrupted, Message
from tests.client.scripted import calls_only, tool, tools_page
from tests.client.test_cache_and_schemas import Switching, echo_result
from tests.serving import serving


class Model(pydantic.BaseModel):
    size: float


@dataclasses.dataclass
class Place:
    region: Annotated[str, Header("Region")]


def make_server(**options):
    server = Server("test", **options)

    @server.tool
    async def measure(model: Model, place: Place | None = None) -> float:
        return model.size

    @server.tool
    async def ask(ctx: Context) -> float:
        return (await ctx.elicit("How large?", Model)).size

    @server.tool(task="required")
    async def ask_in_task(ctx: Context) -> float:
        return await ask(ctx)

    @server.tool(task="required")
    async def linger() -> None:
        await trio.sleep_forever()

    return server


async def test_models_and_records_travel_as_arguments_and_answers():
    server = make_server()

    @server.tool
    async def route(place: Place) -> str:
        return place.region

    async with (
        serving(server) as running,
        connect(running.url, on_elicit=lambda question: Model(size=3)) as client,
    ):
        assert (await client.call_tool("measure", {"model": Model(size=2)})).text == "2.0"
        assert (await client.call_tool("route", {"place": Place("eu")})).text == "eu"
        assert (await client.call_tool("ask")).text == "3.0"


@pytest.mark.parametrize("model", [{"size": math.nan}, Model(size=math.inf)])
async def test_a_number_that_json_cannot_hold_is_named_and_not_sent(model):
    async with connect(make_server(), on_elicit=lambda question: model) as client:
        with pytest.raises(ValueError, match=r"arguments\.model\.size"):
            await client.call_tool("measure", {"model": model})
        with pytest.raises(ValueError, match=r"answer\.size"):
            await client.call_tool("ask")


def returns(kind):
    return tool(outputSchema={"type": "object", "properties": {"sum": {"type": kind}}})


async def test_a_tool_that_was_never_listed_is_checked_after_one_listing(scripted):
    server = await scripted(calls_only(echo_result, returns("integer")))
    async with connect(server.url) as client:
        with pytest.raises(InvalidResponse, match="output schema"):
            await client.call_tool("work", {"structuredContent": {"sum": "3"}})
        for _ in range(3):
            await client.call_tool("work", {"structuredContent": {"sum": 3}})
    assert len(server.asked("tools/list")) == 1


async def test_a_result_is_not_held_to_a_schema_that_has_changed(scripted):
    async def script(request):
        if request.method != "tools/list":
            await echo_result(request)
        else:
            first = len(server.requests) == 1
            await request.answer(tools_page(returns("integer" if first else "string"), ttl=9999))

    server = await scripted(script)
    async with connect(server.url) as client:
        await client.list_tools()
        result = await client.call_tool("work", {"structuredContent": {"sum": "3"}})
    assert result.structured_content == {"sum": "3"}


async def test_a_list_that_cannot_be_had_does_not_hide_a_result(scripted):
    server = await scripted(lambda r: r.http(500) if r.method == "tools/list" else echo_result(r))
    async with connect(server.url) as client:
        for _ in range(2):
            assert not (await client.call_tool("work", {"structuredContent": {}})).is_error
    assert len(server.asked("tools/list")) == 1


async def test_a_list_that_never_comes_holds_results_up_only_briefly(autojump_clock):
    server = make_server()

    @server.middleware
    async def stall_lists(request, call_next):
        await trio.sleep(3600 if request.method == "tools/list" else 0)
        return await call_next(request)

    async with connect(server) as client, trio.open_nursery() as nursery:
        for name in "abc":
            server.add_tool(lambda: 1, name=name, thread=False)
            nursery.start_soon(client.call_tool, name)
    assert trio.current_time() == 2


async def test_a_change_makes_a_list_stale_before_its_event_is_read():
    server = make_server(cache=CacheHint(60))
    async with connect(server) as client:
        async with client.listen(tools=True):
            count = len(await client.list_tools())
            server.remove_tool("ask")
            assert len(await client.list_tools()) == count - 1
            server.remove_tool("linger")
        assert len(await client.list_tools()) == count - 2


async def test_a_list_stays_cached_while_a_task_waits_for_changes(nursery):
    server, methods = make_server(cache=CacheHint(60)), []

    @server.middleware
    async def record(request, call_next):
        methods.append(request.method)
        return await call_next(request)

    async def read(events):
        methods.extend([event async for event in events])
        methods.append("the loop ended")

    async with connect(server) as client:
        async with client.listen(tools=True) as events:
            nursery.start_soon(read, events)
            await wait_all_tasks_blocked()
            for _ in range(3):
                await client.list_tools()
        await wait_all_tasks_blocked()
    assert methods == ["subscriptions/listen", "tools/list", "the loop ended"]


class Flapping:
    """A connector whose listen streams break as soon as they are acknowledged."""

    mirrors_headers = False
    opened = 0

    def open_link(self, options):
        return self

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        pass

    async def send(self, request):
        self.opened += 1
        method = "notifications/subscriptions/acknowledged"
        self.unread = [Message("2.0", None, method, request.params)]
        return self

    async def receive(self):
        if not self.unread:
            raise Interrupted("gone")
        return self.unread.pop()

    def close(self):
        pass


async def test_a_stream_that_keeps_breaking_is_opened_less_and_less_often(autojump_clock):
    async with connect(link := Flapping()) as client, client.listen(tools=True) as events:
        for _ in range(12):
            await anext(events)
    assert link.opened == 13
    assert 30 < trio.current_time() < 60


async def test_a_stream_whose_server_stays_down_ends_in_an_error(autojump_clock):
    async def refuse(request):
        raise Interrupted("still down")

    async with connect(link := Flapping()) as client, client.listen(tools=True) as events:
        link.send = refuse
        with pytest.raises(ConnectionLost, match="still down"):
            await anext(events)
    assert 5 < trio.current_time() < 10


async def test_a_stream_goes_on_with_a_new_token_when_the_old_one_expires(mock_clock):
    server, auth = make_server(), Switching()
    tokens = {"user0": Principal("ada", expires_at=time.time() + 3), "user1": Principal("ada")}
    endpoint = Http("http://127.0.0.1:0/mcp", auth=FixedTokens(tokens))
    async with (
        serving(server, endpoint) as running,
        connect(running.url, auth=auth) as client,
        client.listen(tools=True) as events,
    ):
        auth.generation += 1
        mock_clock.jump(4)
        assert await anext(events, None)
        server.remove_tool("ask")
        assert await anext(events, None)


@pytest.mark.parametrize("name", ["ask", "ask_in_task"])
async def test_an_answer_that_never_fits_ends_in_an_error_that_names_the_form(name):
    asked = []

    def answer(question):
        asked.append(question)
        assert len(asked) < 20
        return {"wrong": 1}

    async with connect(make_server(), on_elicit=answer) as client:
        with pytest.raises(InvalidResponse, match=r"max_input_rounds.*size"):
            await client.call_tool(name)


async def test_a_missing_callback_is_named():
    async with connect(make_server()) as client:
        with pytest.raises(RpcError, match="on_elicit="):
            await client.call_tool("ask")


@pytest.mark.parametrize("target", ["shop.py", ["python", "shop.py"]])
async def test_a_program_as_the_target_points_to_command(target):
    with pytest.raises((TypeError, ValueError), match="Command"):
        await connect(target).__aenter__()


@pytest.mark.parametrize("name", ["ask", "ask_in_task", "linger"])
async def test_closing_fails_a_call_at_once_between_its_round_trips(name, nursery, autojump_clock):
    async def think(question):
        await trio.sleep(3600)

    client = await start_client(nursery, make_server(), on_elicit=think)

    async def close_later():
        await trio.sleep(60.001)
        await client.aclose()

    nursery.start_soon(close_later)
    with pytest.raises(ConnectionLost, match="closed"):
        await client.call_tool(name)
    assert trio.current_time() == 60.001


async def test_any_error_from_a_callback_cancels_the_task():
    def fail(question):
        raise RpcError(1, "from a call of the callback's own")

    async with serving(make_server()) as running:
        async with connect(running.url, on_elicit=fail) as client:
            with pytest.raises(RpcError, match="callback's own"):
                await client.call_tool("ask_in_task")
        await wait_all_tasks_blocked()
        assert running.statistics().calls == 0


async def test_in_memory_a_cancelled_caller_or_no_time_sends_nothing(autojump_clock):
    server, calls = Server("test"), []
    server.add_tool(lambda: calls.append(1), name="count", thread=False)
    async with connect(server) as client:
        with pytest.raises(RequestTimeout):
            await client.call_tool("count", timeout=0)
        with trio.CancelScope() as scope:
            scope.cancel()
            await client.call_tool("count")
        await wait_all_tasks_blocked()
    assert scope.cancelled_caught
    assert calls == []


async def test_a_tool_that_refuses_with_400_is_not_run_again_as_an_older_call():
    server, runs = Server("test"), []

    @server.tool
    async def charge() -> None:
        runs.append(1)
        raise RpcError(-32600, "declined")

    async with (
        serving(server, Http("http://127.0.0.1:0/mcp", legacy=True)) as running,
        connect(running.url) as client,
    ):
        with pytest.raises(RpcError, match="declined"):
            await client.call_tool("charge")
        assert (await client.discover()).supported_versions == ["2026-07-28"]
    assert runs == [1]
