"""Results that the protocol allows and servers seldom send, and those that it forbids."""

import pytest
import trio

from mcp_trio import InvalidResponse, Limits, RequestTimeout, Server, connect, types
from tests.client.scripted import EVENTS_HEAD, calls_only, tool, tools_page

EVERYTHING = {
    "content": [],
    "contents": [],
    "messages": [],
    "completion": {"values": []},
    **tools_page(),
}


TASK = {
    "taskId": "t",
    "status": "working",
    "createdAt": "2026-07-28T00:00:00Z",
    "lastUpdatedAt": "2026-07-28T00:00:00Z",
    "ttlMs": 1,
}


REQUESTS = {
    "tool": lambda client: client.call_tool("work"),
    "prompt": lambda client: client.get_prompt("work"),
    "resource": lambda client: client.read_resource("n://a"),
    "list": lambda client: client.list_tools(),
    "completion": lambda client: client.complete("work", "a"),
}


@pytest.mark.parametrize("kind", REQUESTS)
async def test_no_result_type_means_complete_and_an_unknown_one_is_invalid(scripted, kind):
    results = [EVERYTHING, EVERYTHING | {"resultType": "novel"}]

    async def script(request):
        if request.method == "server/discover":
            await request.answer({"supportedVersions": ["2026-07-28"], "capabilities": {}})
        else:
            await request.json(request.response() | {"result": results.pop(0)})

    server = await scripted(script)
    async with connect(server.url) as client:
        await REQUESTS[kind](client)
        with pytest.raises(InvalidResponse, match="novel"):
            await REQUESTS[kind](client)


@pytest.mark.parametrize("kind", ["prompt", "resource", "list"])
async def test_only_a_tool_call_can_become_a_task(scripted, kind):
    server = await scripted(lambda r: r.answer(EVERYTHING | TASK | {"resultType": "task"}))
    async with connect(server.url) as client:
        with pytest.raises(InvalidResponse, match="task"):
            await REQUESTS[kind](client)


async def test_an_empty_cursor_leads_to_another_page(scripted):
    pages = {None: tools_page(tool("a")) | {"nextCursor": ""}, "": tools_page(tool("b"))}
    server = await scripted(lambda request: request.answer(pages[request.params.get("cursor")]))
    async with connect(server.url) as client:
        assert [listed.name for listed in await client.list_tools()] == ["a", "b"]


async def test_a_list_of_too_many_pages_names_the_limit(scripted):
    server = await scripted(lambda r: r.answer(tools_page() | {"nextCursor": str(r.message["id"])}))
    async with connect(server.url, limits=Limits(max_list_pages=3)) as client:
        with pytest.raises(InvalidResponse, match="max_list_pages"):
            await client.list_tools()
    assert len(server.requests) == 3


async def test_a_list_is_kept_for_an_hour_at_most(scripted, mock_clock):
    server = await scripted(lambda request: request.answer(tools_page(ttl=10**9)))
    async with connect(server.url) as client:
        for seconds, requests in (0, 1), (3599, 1), (2, 2):
            mock_clock.jump(seconds)
            await client.list_tools()
            assert len(server.requests) == requests


async def test_each_retry_has_a_new_id_and_only_the_last_state_until_the_rounds_run_out(scripted):
    asking = {"resultType": "input_required", "inputRequests": {"q": {"method": "roots/list"}}}
    states = [{"requestState": " é\n"}, {}, {"requestState": ""}, {}]
    server = await scripted(lambda request: request.answer(asking | states.pop(0)))
    async with connect(server.url, on_roots=list, limits=Limits(max_input_rounds=3)) as client:
        with pytest.raises(InvalidResponse, match="max_input_rounds"):
            await client.call_tool("work")
    sent = [request.params.get("requestState", "absent") for request in server.requests]
    assert sent == ["absent", " é\n", "absent", ""]
    assert len({request.message["id"] for request in server.requests}) == 4


async def test_a_question_with_no_mode_is_a_form(scripted):
    params = {"message": "?", "requestedSchema": {"type": "object", "properties": {}}}
    question = {"q": {"method": "elicitation/create", "params": params}}
    results = [{"resultType": "input_required", "inputRequests": question}, {"content": []}]
    server = await scripted(lambda request: request.answer(results.pop(0)))
    async with connect(server.url, on_elicit=lambda _: {"a": 1}) as client:
        await client.call_tool("work")
    assert server.requests[1].params["inputResponses"] == {
        "q": {"action": "accept", "content": {"a": 1}}
    }


async def test_a_task_is_named_in_the_header_of_each_of_its_methods(scripted):
    server = await scripted(lambda request: request.answer(TASK))
    async with connect(server.url) as client:
        task = client.task("t")
        await task.status()
        await task.answer({})
        await task.cancel()
    assert [request.headers["mcp-name"] for request in server.requests] == ["t"] * 3


async def test_a_listen_that_is_not_acknowledged_times_out(scripted):
    async def script(request):
        await request.send(EVENTS_HEAD)
        await request.stall()

    server = await scripted(script)
    async with connect(server.url, limits=Limits(listen_ack_timeout=0.05)) as client:
        with trio.fail_after(20), pytest.raises(RequestTimeout, match="acknowledged"):
            async with client.listen(tools=True):
                pass


async def test_a_listen_outlasts_the_request_timeout(autojump_clock):
    server = Server("test")
    server.add_tool(lambda: None, name="work")
    async with connect(server) as client, client.listen(tools=True) as events:
        await trio.sleep(3600)
        server.remove_tool("work")
        assert await anext(events) == types.ToolListChanged()


async def test_a_schema_is_read_in_its_own_dialect_and_an_unknown_one_is_named(scripted):
    old = {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "string"}]}
    tools = tool("old", outputSchema=old), tool("odd", outputSchema={"$schema": "urn:odd"})
    script = calls_only(lambda r: r.answer({"content": [], "structuredContent": [1]}), *tools)
    async with connect((await scripted(script)).url) as client:
        await client.list_tools()
        with pytest.raises(InvalidResponse, match="breaks its output schema"):
            await client.call_tool("old")
        with pytest.raises(InvalidResponse, match="urn:odd"):
            await client.call_tool("odd")
