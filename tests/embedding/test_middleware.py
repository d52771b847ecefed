import pytest
import trio

from mcp_trio import Context, RpcError, Server, ToolError, connect, types
from tests.embedding.sample import Person, Sample
from tests.serving import text_of


@pytest.fixture
def server():
    return Sample().server


def ada(_):
    return {"name": "Ada"}


@pytest.mark.parametrize("address", [None, "http://127.0.0.1:0", "ws://127.0.0.1:0"])
async def test_the_first_is_outermost_on_every_transport(server, nursery, address):
    steps = []
    for label in "ab":

        @server.middleware
        async def trace(request, call_next, label=label):
            if request.method == "server/discover":
                return await call_next(request)
            steps.append((label, request.method, request.name))
            result = await call_next(request)
            steps.append((label, text_of(result)))
            return result

    target = (await nursery.start(server.serve, address)).urls[0] if address else server
    async with connect(target) as client:
        await client.call_tool("echo", {"text": "hi"})
    assert steps == [(x, "tools/call", "echo") for x in "ab"] + [("b", "hi"), ("a", "hi")]


async def test_changing_a_list_does_not_change_it_for_the_next_caller(server):
    @server.middleware
    async def hide(request, call_next):
        result = await call_next(request)
        if request.ctx.meta.get("hide"):
            del result.tools[1:]
        return result

    async with connect(server) as client:
        assert len(await client.list_tools(meta={"hide": True})) == 1
        assert len(await client.list_tools()) > 1


async def test_it_can_answer_or_refuse_by_itself(server, caplog):
    @server.middleware
    async def decide(request, call_next):
        match request.name:
            case "cached":
                return types.CallToolResult([types.TextContent("kept")])
            case "refused":
                raise RpcError(9, "no")
            case "blocked":
                raise ToolError("not today")
            case "wrong":
                return "text"

    async with connect(server) as client:
        assert text_of(await client.call_tool("cached")) == "kept"
        blocked = await client.call_tool("blocked")
        assert (blocked.is_error, text_of(blocked)) == (True, "not today")
        with pytest.raises(RpcError, match=r"no \(9\)"):
            await client.call_tool("refused")
        for name in "wrong", "forgotten":
            with pytest.raises(RpcError, match="failed unexpectedly"):
                await client.call_tool(name)
    assert caplog.text.count("return what call_next gives") >= 2


async def test_changed_arguments_reach_a_tool_that_asks_a_question(server):
    @server.tool
    async def welcome(greeting: str, ctx: Context) -> str:
        return f"{greeting}, {(await ctx.elicit('Who?', Person)).name}"

    @server.middleware
    async def supply(request, call_next):
        return await call_next(
            request.with_params(request.params | {"arguments": {"greeting": "Hi"}})
        )

    async with connect(server, on_elicit=ada) as client:
        assert text_of(await client.call_tool("welcome")) == "Hi, Ada"


async def test_it_can_run_a_call_again_after_a_question(server, nursery):
    @server.middleware
    async def twice(request, call_next):
        await call_next(request)
        return await call_next(request)

    [url] = (await nursery.start(server.serve, "http://127.0.0.1:0")).urls
    async with connect(url, on_elicit=ada) as client:
        assert text_of(await client.call_tool("greet")) == "Hello, Ada"


async def test_it_stays_around_a_task_and_sees_its_result(server):
    @server.middleware
    async def shout(request, call_next):
        result = await call_next(request)
        if request.method == "tools/call":
            result.content[0].text = text_of(result).upper()
        return result

    async with connect(server) as client:
        assert text_of(await (await client.start_tool("background")).result()) == "DONE"


async def test_its_own_deadline_cancels_the_handler(autojump_clock):
    sample = Sample()

    @sample.server.middleware
    async def hurry(request, call_next):
        with trio.move_on_after(1):
            return await call_next(request)
        raise ToolError("too slow")

    async with connect(sample.server) as client:
        assert text_of(await client.call_tool("hang")) == "too slow"
    assert sample.cancelled.is_set()


async def test_an_included_servers_middleware_sees_its_own_names_and_state():
    async def lifespan():
        yield "outer"

    inner, outer, seen = Sample().server, Server("outer", lifespan=lifespan), []
    outer.add_tool(lambda: "mine", name="own")
    outer.include(inner, prefix="in")

    async def watch(request, call_next):
        before = request.ctx.state
        result = await call_next(request)
        seen.append((request.name, before, request.ctx.state))
        return result

    inner.middleware(watch)
    outer.middleware(watch)
    async with connect(outer) as client:
        await client.call_tool("own")
        await client.call_tool("in_state")
    assert seen == [
        ("own", "outer", "outer"),
        ("state", "ready", "ready"),
        ("in_state", "outer", "outer"),
    ]
