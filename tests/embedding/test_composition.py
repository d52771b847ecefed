from dataclasses import dataclass

import pytest

from mcp_trio import Context, Principal, RpcError, Server, connect, types
from tests.embedding.sample import Sample
from tests.serving import text_of


async def test_names_get_the_prefix_and_uris_stay():
    sample, root = Sample(), Server("root")
    root.include(sample.server, prefix="s")
    root.include(other := Server("other"), prefix="o.")
    other.add_tool(lambda: "later", name="late")
    async with connect(root) as client:
        assert text_of(await client.call_tool("s_state")) == "ready"
        assert text_of(await client.call_tool("s_route", {"region": "eu"})) == "eu"
        assert text_of(await client.call_tool("o.late")) == "later"
        assert (await client.get_prompt("s_review")).messages[0].content.text == "Review it"
        assert (await client.read_resource("notes://a")).contents[0].text == "note a"
    assert sample.lifespan_events == ["start", "stop"]


async def test_changes_in_a_nested_server_reach_the_roots_listeners():
    leaf, middle, root = Sample().server, Server("middle"), Server("root")
    root.include(middle, prefix="m")
    middle.include(leaf, prefix="l")
    async with connect(root) as client:
        async with client.listen(tools=True, resources=["notes://a"]) as events:
            leaf.notify_resource_updated("notes://a")
            assert await anext(events) == types.ResourceUpdated("notes://a")
            leaf.remove_tool("echo")
            assert await anext(events) == types.ToolListChanged()
        names = [tool.name for tool in await client.list_tools()]
    assert ("m_l_state" in names, "m_l_echo" in names) == (True, False)


async def test_completions_follow_an_included_prompt():
    inner, root = Server("inner"), Server("root")
    inner.add_prompt(lambda language: language, name="review")
    inner.completion(prompt="review")(lambda value: [value + "thon"])
    root.include(inner, prefix="in")
    async with connect(root) as client:
        assert (await client.complete("in_review", "language", "py")).values == ["python"]


async def test_a_clash_fails_at_once_and_adds_nothing():
    root, other = Server("root"), Server("other")
    root.add_prompt(lambda: "mine", name="review")
    with pytest.raises(ValueError, match="root already has a prompt 'review'"):
        root.include(Sample().server)
    root.include(other)
    with pytest.raises(ValueError, match="root already has a prompt 'review'"):
        other.add_prompt(lambda: "theirs", name="review")
    with pytest.raises(ValueError, match="cannot include itself"):
        other.include(root)
    async with connect(root) as client:
        assert (await client.discover()).capabilities.tools is None


async def test_a_server_with_a_lifespan_cannot_join_one_that_is_serving():
    root, middle = Server("root"), Server("middle")
    root.include(middle)
    async with connect(root):
        for server in root, middle:
            with pytest.raises(RuntimeError, match="include it before serving"):
                server.include(Sample().server)
    root.include(Sample().server)


@dataclass
class Hits:
    hits: list[str]


async def test_an_extension_adds_a_capability_and_a_method():
    extension, root = Server("search"), Server("root")
    extension.add_extension("com.example/search", {"fuzzy": True})
    root.include(extension)

    async def query(text: str, ctx: Context, limit: int = 1) -> Hits:
        await ctx.progress(1)
        return Hits([text] * limit)

    extension.add_method("search/query", query)
    reports = []
    async with connect(root) as client:
        extensions = (await client.discover()).capabilities.extensions
        assert extensions == {"com.example/search": {"fuzzy": True}}
        params = {"text": "a", "limit": "2"}
        result = await client.request("search/query", params, on_progress=reports.append)
        assert (result["hits"], result["resultType"], len(reports)) == (["a", "a"], "complete", 1)
        with pytest.raises(RpcError, match=r"text.*\(-32602\)"):
            await client.request("search/query")


async def test_a_method_checks_scopes_and_capabilities():
    server = Server("admin")
    server.add_method("admin/reset", lambda: None, scopes=["admin"], requires=["com.example/admin"])
    admin = Principal("ada", scopes={"admin"})
    able = types.ClientCapabilities(extensions={"com.example/admin": {}})
    for options, refusal in ({"capabilities": able}, "scope"), ({"auth": admin}, "must declare"):
        async with connect(server, **options) as client:
            with pytest.raises(RpcError, match=refusal):
                await client.request("admin/reset")
    async with connect(server, auth=admin, capabilities=able) as client:
        assert (await client.request("admin/reset"))["resultType"] == "complete"


@pytest.mark.parametrize("name", ["tools/call", "mine", "initialize", "notifications/x", ""])
def test_a_method_that_could_never_be_called_is_refused(name):
    server = Server("any")
    server.add_method("mine", lambda: None)
    with pytest.raises(ValueError, match="method"):
        server.add_method(name, lambda: None)


async def test_meta_and_icons_are_listed():
    server, ui, icons = Server("apps"), {"ui": {"resourceUri": "ui://a"}}, [types.Icon("data:,")]
    server.add_tool(lambda: 1, name="chart", meta=ui, icons=icons)
    server.add_resource("ui://a", lambda: "<p>", name="page", meta={"ui": {"prefersBorder": True}})
    async with connect(server) as client:
        [tool], [page] = await client.list_tools(), await client.list_resources()
    assert (tool.meta, tool.icons, page.meta) == (ui, icons, {"ui": {"prefersBorder": True}})


async def test_an_included_server_cannot_remove_the_tool_that_replaced_its_own():
    root, part = Server("root"), Server("part")
    part.add_tool(lambda: "part", name="who")
    root.include(part)
    root.remove_tool("who")
    root.add_tool(lambda: "root", name="who")
    part.remove_tool("who")
    async with connect(root) as client:
        assert text_of(await client.call_tool("who")) == "root"
