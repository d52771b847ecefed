import pytest

from mcp_trio import CacheHint, Context, InputRequired, RpcError, connect, types
from mcp_trio.auth import FixedTokens, Principal, ResourceServer
from tests.auth.support import SCHEMES, bearer, raw_call

INSUFFICIENT_SCOPE = -31403
TOKENS = FixedTokens(
    {
        "reader": Principal("reader", scopes="read"),
        "reader-renewed": Principal("reader", scopes="read more"),
        "reader-elsewhere": Principal("reader", client_id="another", scopes="read"),
        "writer": Principal("writer", scopes="read write"),
        "admin": Principal("admin", scopes="admin"),
    }
)


@pytest.fixture
def guarded(server, ran):
    @server.resource("notes://diary", scopes=["write"], cache=CacheHint(60, "public"))
    async def diary() -> str:
        ran.append("diary")
        return "private"

    @server.resource("drafts://{name}", scopes=["write"])
    async def draft(name: str) -> str:
        ran.append("draft")
        return name

    @server.prompt(scopes=["write"])
    async def rewrite(text: str) -> str:
        ran.append("rewrite")
        return text

    @server.completion
    async def suggest(value: str) -> list[str]:
        ran.append("suggest")
        return [value]


async def listed(client):
    lists = (
        client.list_tools,
        client.list_resources,
        client.list_resource_templates,
        client.list_prompts,
    )
    return {item.name for every in lists for item in await every()}


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("scheme", SCHEMES)
async def test_what_a_caller_may_not_use_is_not_listed(serve, scheme):
    url = await serve(TOKENS, scheme)
    async with connect(url, auth="writer") as writer, connect(url, auth="reader") as reader:
        assert await listed(writer) == {"whoami", "erase", "diary", "draft", "rewrite"}
        assert await listed(reader) == {"whoami"}


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("scheme", SCHEMES)
async def test_scopes_guard_every_way_in(serve, ran, scheme):
    async def listen(client, uri):
        async with client.listen(resources=[uri]):
            pass

    uses = [
        lambda client: client.call_tool("erase"),
        lambda client: client.read_resource("notes://diary"),
        lambda client: client.read_resource("drafts://one"),
        lambda client: client.get_prompt("rewrite", {"text": "a"}),
        lambda client: client.complete("rewrite", "text", "a"),
        lambda client: client.complete("drafts://{name}", "name", "a"),
        lambda client: listen(client, "notes://diary"),
        lambda client: listen(client, "drafts://one"),
    ]
    url = await serve(TOKENS, scheme)
    async with connect(url, auth="reader") as reader, connect(url, auth="writer") as writer:
        for use in uses:
            with pytest.raises(RpcError) as caught:
                await use(reader)
            assert (caught.value.code, caught.value.data) == (
                INSUFFICIENT_SCOPE,
                {"scopes": ["write"]},
            )
        assert not ran
        for use in uses:
            await use(writer)


async def test_the_challenge_names_every_scope_that_the_call_needs(serve):
    url = await serve(ResourceServer(TOKENS, scopes=["read"]))
    reply = await raw_call(url, bearer("reader"), "erase")
    assert reply.status == 403
    assert 'error="insufficient_scope"' in reply.headers["www-authenticate"]
    assert 'scope="read write"' in reply.headers["www-authenticate"]


async def test_a_broad_scope_implies_narrower_ones(serve, ran):
    implied = {"admin": ["write"], "write": ["read", "admin"]}
    url = await serve(ResourceServer(TOKENS, scopes=["read"], implied_scopes=implied))
    assert (await raw_call(url, bearer("admin"), "erase")).status == 200
    assert ran[0].scopes == {"admin", "write", "read"}


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("server", [{"cache": CacheHint(60, "public")}], indirect=True)
async def test_nothing_that_scopes_guard_is_publicly_cacheable(serve):
    kinds = [
        types.ListToolsResult,
        types.ListResourcesResult,
        types.ListResourceTemplatesResult,
        types.ListPromptsResult,
    ]
    url = await serve(TOKENS)
    for token in "reader", "writer":
        async with connect(url, auth=token) as client:
            assert {(await client.page(kind)).cache_scope for kind in kinds} == {"private"}
    async with connect(url, auth="writer") as client:
        assert (await client.read_resource("notes://diary")).cache_scope == "private"


async def test_sealed_state_belongs_to_its_principal(server, serve):
    @server.tool
    async def confirm(ctx: Context) -> str | InputRequired:
        return ctx.request_state or InputRequired(state="sealed")

    async def call(token, **more):
        async with connect(url, auth=token) as client:
            return await client.request("tools/call", {"name": "confirm", **more})

    url = await serve(TOKENS)
    state = (await call("reader"))["requestState"]
    for other in "writer", "reader-elsewhere":
        with pytest.raises(RpcError, match="Invalid requestState"):
            await call(other, requestState=state)
    assert (await call("reader-renewed", requestState=state))["content"][0]["text"] == "sealed"


@pytest.mark.parametrize("server", [{"cache": CacheHint(60, "public")}], indirect=True)
async def test_scopes_guard_what_a_function_lists_and_a_result_that_calls_itself_public(server):
    public = types.ReadResourceResult(
        [types.ResourceContents("drafts://a", "")], cache_scope="public"
    )
    server.add_resource(
        "drafts://{name}",
        lambda name: public,
        name="draft",
        scopes=["write"],
        lister=lambda: ["drafts://a"],
    )
    async with connect(server, auth=Principal("writer", scopes="write")) as writer:
        page = await writer.page(types.ListResourcesResult)
        assert (len(page.resources), page.cache_scope) == (1, "private")
        assert (await writer.read_resource("drafts://a")).cache_scope == "private"
        async with connect(server) as stranger:
            assert await stranger.list_resources() == []
