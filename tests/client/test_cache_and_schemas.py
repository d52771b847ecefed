"""What the client keeps from lists, and what it checks with it."""

import subprocess

import pytest
import trio
import trio.testing

from mcp_trio import ConnectionLost, InvalidResponse, connect, types
from tests.client.scripted import EVENTS_HEAD, calls_only, tool, tools_page
from tests.serving import eventually

TREE = {"type": "object", "properties": {"child": {"$ref": "#"}}}
SLOW = {"anyOf": [{"pattern": "(?i)" + r"\p{Any}" * 500 + str(n)} for n in range(20)]}
EMPTY = {"structuredContent": {}}


@pytest.mark.parametrize(("ttl", "requests"), [(0, [1, 2, 3]), (-5, [1, 2, 3]), (2000, [1, 1, 2])])
async def test_a_list_is_kept_for_its_ttl(scripted, mock_clock, ttl, requests):
    server = await scripted(lambda request: request.answer(tools_page(tool(), ttl=ttl)))
    counts = []
    async with connect(server.url) as client:
        for _ in range(3):
            (listed,) = await client.list_tools()
            assert listed.name == "work"
            listed.name = "changed by the caller"
            counts.append(len(server.requests))
            mock_clock.jump(1.5)
    assert counts == requests


class Switching:
    """A flow whose credential changes when a test says so."""

    generation = 0

    def credentials_for(self, url, options):
        return self

    def attempt(self, method, pause=None):
        return self

    async def headers(self, url=None):
        return {"authorization": f"Bearer user{self.generation}"}

    async def should_retry(self, status, headers):
        return False


@pytest.mark.parametrize(("scope", "requests"), [("private", 2), ("public", 1)])
async def test_a_private_list_is_not_kept_for_another_credential(scripted, scope, requests):
    server = await scripted(lambda request: request.answer(tools_page(ttl=60_000, scope=scope)))
    auth = Switching()
    async with connect(server.url, auth=auth) as client:
        await client.list_tools()
        auth.generation += 1
        await client.list_tools()
        assert len(server.requests) == requests
        await client.list_tools(headers={"authorization": "Bearer someone else"})
        assert len(server.requests) == requests + 1


async def test_a_change_event_makes_the_list_stale(scripted):
    async def script(request):
        if request.method == "tools/list":
            await request.answer(tools_page(tool(f"v{len(server.requests)}"), ttl=60_000))
        else:
            await request.send(EVENTS_HEAD)
            await notify("notifications/subscriptions/acknowledged", request.params)

    async def notify(method, params):
        (listen,) = server.asked("subscriptions/listen")
        stamp = {"io.modelcontextprotocol/subscriptionId": listen.message["id"]}
        await listen.events(
            {"jsonrpc": "2.0", "method": method, "params": {**params, "_meta": stamp}}
        )

    server = await scripted(script)
    async with connect(server.url) as client, client.listen(tools=True) as events:
        before = await client.list_tools()
        await notify("notifications/tools/list_changed", {})
        await anext(events)
        assert await client.list_tools() != before


async def test_the_cache_is_bounded(scripted):
    server = await scripted(lambda request: request.answer(tools_page(ttl=60_000)))
    async with connect(server.url) as client:
        for cursor in [*range(300), 299, 0]:
            await client.page(types.ListToolsResult, str(cursor))
    assert len(server.requests) == 301


async def test_a_list_that_never_ends_is_invalid(scripted):
    server = await scripted(lambda request: request.answer({**tools_page(), "nextCursor": "more"}))
    async with connect(server.url) as client:
        with pytest.raises(InvalidResponse, match="never ends"):
            await client.list_tools()


async def echo_result(request):
    await request.answer({"content": [], **request.params["arguments"]})


async def test_a_structured_result_is_checked_against_the_output_schema(scripted):
    schema = {
        "type": "object",
        "properties": {"sum": {"$ref": "#/$defs/number"}},
        "$defs": {"number": {"type": "integer"}},
    }
    server = await scripted(calls_only(echo_result, tool(outputSchema=schema)))
    async with connect(server.url) as client:
        await client.list_tools()
        result = await client.call_tool("work", {"structuredContent": {"sum": 3}})
        assert result.structured_content == {"sum": 3}
        assert (await client.call_tool("work", {"isError": True})).is_error
        for wrong in {"structuredContent": {"sum": "3"}}, {}:
            with pytest.raises(InvalidResponse, match="output schema"):
                await client.call_tool("work", wrong)


async def test_a_result_that_is_costly_to_check_is_checked_all_the_same(scripted):
    schema = {"properties": {"text": {"pattern": "^(?!wrong)"}}}
    server = await scripted(calls_only(echo_result, tool(outputSchema=schema)))
    async with connect(server.url) as client:
        right, wrong = {"text": "right" * 10_000}, {"text": "wrong" * 10_000}
        result = await client.call_tool("work", {"structuredContent": right})
        assert result.structured_content == right
        with pytest.raises(InvalidResponse, match="breaks its output schema"):
            await client.call_tool("work", {"structuredContent": wrong})


@pytest.fixture
def children(monkeypatch):
    """The processes that have been started."""
    started, start = [], subprocess.Popen

    def record(*arguments, **options):
        started.append(start(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", record)
    return started


@pytest.fixture
async def costly(scripted):
    tools = tool("tree", outputSchema=TREE), tool("slow", outputSchema=SLOW)
    tools += (tool("list", outputSchema={"type": "array", "items": {"$ref": "#"}}),)
    return (await scripted(calls_only(echo_result, *tools))).url


async def test_one_child_makes_all_of_a_clients_costly_checks_and_ends_with_it(costly, children):
    async def call(name, right):
        assert await client.call_tool(name, {"structuredContent": right})
        with pytest.raises(InvalidResponse, match="breaks its output schema"):
            await client.call_tool(name, {"structuredContent": {"child": "é\n"}})

    async with connect(costly) as client, trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(call, "tree", {"child": {}})
            nursery.start_soon(call, "list", [[]])
    assert [child.returncode is None for child in children] == [False]


async def test_a_child_that_has_died_between_checks_is_replaced(costly, children):
    async with connect(costly) as client:
        await client.call_tool("tree", EMPTY)
        children[0].kill()
        children[0].wait()
        assert await client.call_tool("tree", EMPTY)


@pytest.mark.parametrize("ending", ["timeout", "cancellation", "closing", "crash"])
async def test_an_unfinished_check_ends_its_child(costly, children, mock_clock, ending):
    async def interrupt():
        await eventually(lambda: children)
        await trio.testing.wait_all_tasks_blocked(0.02)
        if ending == "closing":
            await client.aclose()
        else:
            ways = {"cancellation": nursery.cancel_scope.cancel, "crash": children[0].kill}
            ways.get(ending, lambda: mock_clock.jump(10))()

    async def call():
        said = {"timeout": "takes more than 10 s", "closing": "closed"}.get(ending, "check failed")
        with pytest.raises(ConnectionLost if ending == "closing" else InvalidResponse, match=said):
            await client.call_tool("slow", EMPTY)

    mock_clock.rate = 1
    async with connect(costly) as client:
        await client.list_tools()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call)
            nursery.start_soon(interrupt)
        assert children[0].returncode is not None
        if ending != "closing":
            assert await client.call_tool("tree", EMPTY)


async def test_a_ref_is_never_fetched(scripted, tmp_path):
    elsewhere = await scripted(lambda request: request.json({}))
    (tmp_path / "anything.json").write_text("{}")
    for ref in elsewhere.url, (tmp_path / "anything.json").as_uri():
        server = await scripted(calls_only(echo_result, tool(outputSchema={"$ref": ref})))
        async with connect(server.url) as client:
            await client.list_tools()
            with pytest.raises(InvalidResponse, match="unusable schema"):
                await client.call_tool("work", {"structuredContent": {}})
    assert elsewhere.streams == []
