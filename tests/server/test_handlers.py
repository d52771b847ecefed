"""How a user's function is run, and what becomes of its failures."""

import contextvars
import gc
import threading
import time
from typing import Annotated

import anyio.from_thread
import pytest
import trio

from mcp_trio import (
    CacheHint,
    Context,
    Header,
    Limits,
    RateLimit,
    ResourceNotFound,
    RpcError,
    Server,
    ToolError,
    connect,
    types,
)
from mcp_trio.testing import Harness, request
from tests.serving import eventually, text_of


def test_decorators_return_the_function_unchanged():
    server = Server("test")

    def function() -> str: ...

    decorators = [server.tool, server.tool(name="b"), server.prompt, server.resource("a://b")]
    assert all(decorate(function) is function for decorate in [*decorators, server.completion])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"name": "has space"}, "cannot name a tool"),
        ({"name": "x" * 129}, "cannot name a tool"),
        ({"name": "taken"}, "already has a tool"),
        ({"timeuot": 1}, "timeuot"),
        ({"timeout": 0}, "timeout"),
        ({"task": "maybe"}, "maybe"),
        ({"requires": ["telepathy"]}, "telepathy"),
    ],
)
def test_a_bad_registration_fails_at_once(options, complaint):
    server = Server("test")
    server.add_tool(lambda: None, name="taken")
    with pytest.raises((TypeError, ValueError), match=complaint):
        server.add_tool(lambda: None, **{"name": "new", **options})


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[float, Header("A")],
        Annotated[str, Header("a b")],
        list[Annotated[str, Header("A")]],
    ],
)
def test_an_invalid_header_annotation_fails_at_registration(annotation):
    def tool(value: annotation) -> None: ...

    with pytest.raises(ValueError, match="x-mcp-header"):
        Server("test").add_tool(tool)


async def in_group(error):
    async def fail():
        raise error

    async with trio.open_nursery() as nursery:
        nursery.start_soon(fail)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("error", "shown"),
    [
        (ToolError("secret"), True),
        (LookupError("secret"), True),
        (ValueError("secret"), False),
        (SystemExit("secret"), False),
    ],
    ids=repr,
)
async def test_only_deliberate_errors_reach_the_model(error, shown, grouped, caplog):
    server = Server("test", show_errors=[LookupError])

    @server.tool
    async def fail() -> None:
        if grouped:
            await in_group(error)
        raise error

    async with connect(server) as client:
        result = await client.call_tool("fail")
    assert result.is_error
    assert ("secret" in text_of(result)) == shown
    assert ("secret" in caplog.text) != shown
    if not shown:
        assert text_of(result).split()[-1].rstrip(".") in caplog.text


async def test_a_handlers_own_rpc_error_goes_out_and_a_nested_clients_is_masked():
    inner, outer = Server("inner"), Server("outer")

    @inner.tool
    async def refuse() -> None:
        raise RpcError(4001, "secret", {"why": 1})

    @outer.tool
    async def relay() -> None:
        async with connect(inner) as client:
            await client.call_tool("refuse")

    async with connect(inner) as client:
        with pytest.raises(RpcError) as caught:
            await client.call_tool("refuse")
    assert (caught.value.code, caught.value.message, caught.value.data) == (
        4001,
        "secret",
        {"why": 1},
    )
    async with connect(outer) as client:
        result = await client.call_tool("relay")
    assert result.is_error
    assert "secret" not in text_of(result)


async def test_an_error_that_cannot_be_encoded_costs_only_its_call():
    server = Server("test")

    @server.tool
    async def fail() -> None:
        raise RpcError(1, "no", object())

    async with connect(server) as client:
        with pytest.raises(RpcError, match="failed unexpectedly"):
            await client.call_tool("fail")
        assert await client.list_tools()


async def test_a_failure_during_cancellation_does_not_stop_the_server(caplog):
    server, began = Server("test"), trio.Event()

    @server.tool
    async def messy() -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            try:
                began.set()
                await trio.sleep_forever()
            finally:
                raise ValueError("in cleanup")

    async with Harness(server) as harness:
        await harness.send(request("tools/call", {"name": "messy"}))
        await began.wait()
    assert "in cleanup" in caplog.text


async def test_a_timeout_cancels_the_handler_and_tells_the_model(autojump_clock):
    server, ended = Server("test"), []

    @server.tool(timeout=2)
    async def slow() -> None:
        try:
            await trio.sleep(3)
        finally:
            ended.append(trio.current_time())

    async with connect(server) as client:
        result = await client.call_tool("slow")
    assert (result.is_error, text_of(result), ended) == (True, "slow timed out after 2 s", [2])


async def test_a_required_capability_is_checked_before_the_handler_runs():
    server, ran = Server("test"), []
    server.add_tool(lambda: ran.append(1), name="t", requires=["sampling.tools", "roots"])
    async with connect(server, on_sample=str, on_roots=list) as client:
        with pytest.raises(RpcError) as caught:
            await client.call_tool("t")
    assert caught.value.code == -32021
    assert caught.value.data == {"requiredCapabilities": {"sampling": {"tools": {}}}}
    assert not ran


async def test_the_context_tells_of_the_client_and_hides_credentials():
    server = Server("test")

    @server.tool
    async def look(ctx: Context) -> dict:
        return {"name": ctx.client.info.name, "trace": ctx.meta["trace"], **ctx.headers}

    meta = {"trace": 1, "io.modelcontextprotocol/clientInfo": {"name": "me", "version": "1"}}
    headers = {"Authorization": "Bearer x", "Cookie": "x", "DPoP": "x", "X-Tenant": "a"}
    async with Harness(server, headers=headers) as harness:
        (response,) = await harness.exchange(request("tools/call", {"name": "look", "_meta": meta}))
    assert response["result"]["structuredContent"] == {"name": "me", "trace": 1, "x-tenant": "a"}


async def test_def_handlers_run_in_bounded_threads_and_stall_nothing():
    server = Server("test", limits=Limits(max_threads=2))
    release, inside = threading.Event(), []
    server.add_tool(lambda: inside.append(1) or release.wait(20), name="block")

    @server.tool(thread=False)
    def on_the_loop() -> bool:
        return threading.current_thread() is threading.main_thread()

    async with connect(server) as client, trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(client.call_tool, "block")
        await eventually(lambda: len(inside) == 2)
        assert (await client.call_tool("on_the_loop")).structured_content == {"result": True}
        assert len(inside) == 2
        release.set()
    assert len(inside) == 3


async def test_a_thread_has_context_variables_and_can_reach_the_loop():
    server, variable, seen = Server("test"), contextvars.ContextVar("variable"), []

    @server.tool
    def work(ctx: Context) -> str:
        ctx.from_thread(ctx.progress, 1, message="ours")
        anyio.from_thread.run(ctx.progress, 2)
        trio.from_thread.run(ctx.progress, 3)
        return variable.get()

    variable.set("carried")
    async with connect(server) as client:
        result = await client.call_tool("work", on_progress=seen.append)
    assert (text_of(result), [report.progress for report in seen]) == ("carried", [1, 2, 3])


async def test_a_thread_can_see_that_it_was_cancelled():
    server, events = Server("test"), []

    @server.tool
    def spin(ctx: Context) -> None:
        events.append("began")
        try:
            for _ in range(20_000):
                ctx.check_cancelled()
                time.sleep(0.001)
        except trio.Cancelled:
            events.append("cancelled")
            raise

    async with connect(server) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "spin")
            await eventually(lambda: events)
            nursery.cancel_scope.cancel()
        await eventually(lambda: "cancelled" in events)


async def test_nothing_outlives_its_request():
    server = Server("test")

    @server.tool
    async def step(ctx: Context) -> int:
        await ctx.progress(1)
        return 1

    async def objects_after(calls):
        for _ in range(calls):
            await client.call_tool("step", on_progress=id)
            await client.discover()
        gc.collect()
        return len(gc.get_objects())

    async with connect(server) as client:
        before = await objects_after(50)
        assert await objects_after(1000) - before < 100


async def test_each_kind_of_prompt_result():
    server, image = Server("test"), types.ImageContent(b"\x89", "image/png")
    said = types.PromptMessage("assistant", types.TextContent("b"))

    @server.prompt
    def review(code: str, depth: int = 1):
        """Review code.

        Args:
            code: What to review.
        """
        return [code * depth, said, image]

    async with connect(server) as client:
        (listed,) = await client.list_prompts()
        assert [(a.name, a.description, a.required) for a in listed.arguments] == [
            ("code", "What to review.", True),
            ("depth", None, False),
        ]
        result = await client.get_prompt("review", {"code": "a", "depth": 2})
        assert result.description == "Review code."
        assert result.messages == [
            types.PromptMessage("user", types.TextContent("aa")),
            said,
            types.PromptMessage("user", image),
        ]
        with pytest.raises(RpcError, match="code") as caught:
            await client.get_prompt("review")
        assert caught.value.code == -32602


@pytest.mark.parametrize(
    ("value", "text", "blob", "mime_type"),
    [
        ("é", "é", None, "text/plain"),
        ("", "", None, "text/plain"),
        (b"\x00\xff", None, b"\x00\xff", "application/octet-stream"),
        ({"a": [1]}, '{"a":[1]}', None, "application/json"),
        ([], "[]", None, "application/json"),
        ([types.ResourceContents("a://b", "x", mime_type="text/x")], "x", None, "text/x"),
    ],
)
async def test_each_kind_of_resource_result(value, text, blob, mime_type):
    server = Server("test")
    server.add_resource("a://b", lambda: value, name="b")
    async with connect(server) as client:
        result = await client.read_resource("a://b")
    assert result.contents == [types.ResourceContents("a://b", text, blob, mime_type)]


@pytest.mark.parametrize("uri", ["other://x", "notes://raises", "notes://none"])
async def test_a_missing_resource_is_named_in_its_error(uri):
    server = Server("test")

    @server.resource("notes://{name}")
    async def note(name: str):
        if name == "raises":
            raise ResourceNotFound

    async with connect(server) as client:
        with pytest.raises(ResourceNotFound) as caught:
            await client.read_resource(uri)
    assert (caught.value.code, caught.value.data) == (-32602, {"uri": uri})


@pytest.mark.parametrize("uri", ["a://{other}", "a://fixed", "a://x{?name}"])
def test_a_template_must_fit_its_function(uri):
    def read(name: str) -> str: ...

    with pytest.raises(ValueError, match=r"name|other"):
        Server("test").add_resource(uri, read)


async def test_completion_goes_to_the_most_specific_handler_and_is_capped():
    server = Server("test")
    server.add_prompt(lambda language, style: "", name="review")
    server.add_resource("db://{table}/{row}", lambda table, row: "", name="row")

    @server.completion(prompt="review", argument="language")
    async def languages(value: str) -> list[str]:
        return [name for name in ("python", "perl", "go") if name.startswith(value)]

    @server.completion
    def anything(argument: str, arguments: dict) -> list[str]:
        return [f"{arguments.get('table')}.{argument}{n}" for n in range(150)]

    async with connect(server) as client:
        assert (await client.complete("review", "language", "p")).values == ["python", "perl"]
        rows = await client.complete("db://{table}/{row}", "row", arguments={"table": "t"})
        assert (rows.values[0], len(rows.values), rows.total, rows.has_more) == (
            "t.row0",
            100,
            150,
            True,
        )
        for unknown in ("missing", "missing://{x}"):
            with pytest.raises(RpcError, match="Unknown"):
                await client.complete(unknown, "x")


async def test_an_abandoned_thread_still_counts_against_max_threads():
    server = Server("test", limits=Limits(max_threads=1))
    release, inside = threading.Event(), []
    server.add_tool(lambda: inside.append(1) or release.wait(20), name="block")
    async with connect(server) as client:
        for _ in range(2):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(client.call_tool, "block")
                await eventually(lambda: inside)
                await trio.sleep(0.05)
                nursery.cancel_scope.cancel()
        assert len(inside) == 1
        release.set()


def test_a_header_name_is_used_once_whatever_its_case():
    def tool(a: Annotated[str, Header("Zone")], b: Annotated[str, Header("ZONE")]) -> None: ...

    with pytest.raises(ValueError, match="used twice"):
        Server("test").add_tool(tool)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda server: server.add_extension("search"), "prefix"),
        (lambda server: server.resource(lambda: ""), "URI"),
        (
            lambda server: server.add_resource("a://b", lambda: "", name="b", lister=list),
            "templates",
        ),
        (lambda server: server.add_resource("a://" + "b" * 70_000, lambda: "", name="b"), "65536"),
        (lambda server: server.completion(lambda typed: []), "not typed"),
        (lambda server: server.add_tool(lambda: (yield), name="t"), "generator"),
        (lambda server: server.add_tool(lambda: None, name="t", task="required"), "stateless"),
        (lambda server: CacheHint(-1), "ttl"),
        (lambda server: RateLimit(0), "positive"),
    ],
    ids=range(9),
)
def test_what_could_never_work_is_refused_before_serving(mistake, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        mistake(Server("test", stateless=True))


@pytest.mark.parametrize("header", ["Proxy-Authorization", "Mcp-Session-Id"])
async def test_what_lets_a_caller_through_a_proxy_or_into_a_session_is_hidden_too(header):
    server = Server("test")

    @server.tool
    async def look(ctx: Context) -> dict:
        return dict(ctx.headers)

    async with Harness(server, headers={header: "secret"}) as harness:
        (response,) = await harness.exchange(request("tools/call", {"name": "look"}))
    assert response["result"]["structuredContent"] == {}
