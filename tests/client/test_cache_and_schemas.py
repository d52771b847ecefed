"""What the client keeps from lists, and what it checks with it."""

import pytest

from mcp_trio import InvalidResponse, connect, types
from tests.client.scripted import EVENTS_HEAD, calls_only, tool, tools_page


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


async def test_a_result_that_takes_too_long_to_check_is_refused(scripted, monkeypatch):
    monkeypatch.setattr("mcp_trio._client.checking._MAX_SECONDS", 0.2)
    schema = {"anyOf": [{"pattern": "(?i)" + r"\p{Any}" * 500 + str(n)} for n in range(20)]}
    server = await scripted(calls_only(echo_result, tool(outputSchema=schema)))
    async with connect(server.url) as client:
        await client.list_tools()
        with pytest.raises(InvalidResponse, match="cannot be checked: it takes more"):
            await client.call_tool("work", {"structuredContent": {}})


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
