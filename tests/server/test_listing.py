"""Discovery, pages and cache hints."""

import pytest

from mcp_trio import CacheHint, Limits, Server, connect, types


def with_tools(count, **options):
    server = Server("test", **options)
    for number in range(count):
        server.add_tool(lambda: None, name=f"t{number}")
    return server


async def test_discovery_advertises_only_what_the_server_has():
    server = with_tools(1, instructions="Be brief.")
    async with connect(server) as client:
        found = await client.discover()
        assert (found.supported_versions, found.instructions) == (["2026-07-28"], "Be brief.")
        assert found.capabilities == types.ServerCapabilities(
            tools={"listChanged": True}, logging={}
        )
        server.add_resource("a://b", lambda: "", name="b")
        offered = (await client.discover()).capabilities
        assert offered.resources == {"listChanged": True, "subscribe": True}


async def test_a_stateless_server_advertises_no_changes_and_no_tasks():
    server = with_tools(0, stateless=True)
    server.add_tool(lambda: "inline", name="job", task="optional")
    async with connect(server) as client:
        offered = (await client.discover()).capabilities
        assert offered == types.ServerCapabilities(tools={}, logging={})
        assert (await client.start_tool("job")).content[0].text == "inline"
        async with client.listen(tools=True) as events:
            assert events.granted == types.SubscriptionFilter()
            assert [event async for event in events] == []


@pytest.mark.parametrize("count", [1, 3, 4, 7])
async def test_pages_hold_every_tool_once_in_order(count):
    async with connect(with_tools(count, limits=Limits(page_size=3))) as client:
        assert [tool.name for tool in await client.list_tools()] == [f"t{n}" for n in range(count)]
        first = await client.page(types.ListToolsResult)
        assert (len(first.tools), first.next_cursor is None) == (min(count, 3), count <= 3)


async def test_a_removal_between_pages_skips_nothing():
    server = with_tools(4, limits=Limits(page_size=2))
    async with connect(server) as client:
        first = await client.page(types.ListToolsResult)
        server.remove_tool("t0")
        second = await client.page(types.ListToolsResult, first.next_cursor)
        assert [tool.name for tool in second.tools] == ["t2", "t3"]
        assert len(await client.list_tools()) == 3


async def test_a_function_can_list_a_templates_resources():
    server, names = Server("test", limits=Limits(page_size=2)), ["a", "b"]
    server.add_resource("notes://index", lambda: "", name="index")

    async def all_notes():
        return [f"notes://n/{name}" for name in names] + [types.Resource("notes://n/z", "z")]

    server.add_resource("notes://n/{name}", lambda name: name, name="note", lister=all_notes)
    async with connect(server) as client:
        names.append("c")
        uris = [resource.uri for resource in await client.list_resources()]
        assert uris == ["notes://index", *(f"notes://n/{name}" for name in "abcz")]
        assert [t.uri_template for t in await client.list_resource_templates()] == [
            "notes://n/{name}"
        ]
        server.remove_resource("notes://n/{name}")
        assert len(await client.list_resources()) == 1


async def test_cache_hints_are_set_for_lists_and_for_each_resource():
    server = with_tools(1, cache=CacheHint(60, "public"))
    server.add_resource("a://kept", lambda: "", name="kept", cache=CacheHint(1.5))
    server.add_resource("a://live", lambda: "", name="live")
    async with connect(server) as client:
        results = [
            await client.discover(),
            await client.page(types.ListToolsResult),
            await client.read_resource("a://kept"),
            await client.read_resource("a://live"),
        ]
    hints = [(result.ttl_ms, result.cache_scope) for result in results]
    assert hints == [(60_000, "public"), (60_000, "public"), (1500, "private"), (0, "private")]
