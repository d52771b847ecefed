"""Our client against our server, on both services."""

import subprocess
import sys
import threading
from functools import partial

import pytest
import trio

from mcp_trio import (
    ConnectionLost,
    Context,
    Grpc,
    InvalidResponse,
    Limits,
    RequestTimeout,
    ResourceNotFound,
    RpcError,
    connect,
    types,
)
from mcp_trio._nursery import open_background, open_nursery
from mcp_trio._transports.grpc.rpcs import Rpc
from tests.client.scripted import serve_tcp
from tests.grpc.served import App, text_of
from tests.serving import eventually
from tests.tls.authority import client_tls, server_tls

TUNNEL, TYPED = "grpc://127.0.0.1:0", "grpc+typed://127.0.0.1:0"
BOTH = pytest.mark.parametrize("address", [TUNNEL, TYPED])


@BOTH
async def test_every_method_gives_what_it_gives_in_memory(address):
    app = App(page_size=2)

    @app.server.completion
    async def complete(argument: str, value: str) -> list[str]:
        return [argument, value]

    async def everything(target):
        async with connect(target, on_elicit=lambda _: {"sure": True}) as client:
            return [
                await client.discover(),
                await client.list_tools(),
                await client.list_prompts(),
                await client.list_resources(),
                await client.list_resource_templates(),
                await client.call_tool("add", {"a": 2**53 - 1, "b": 1}),
                await client.call_tool("routed", {"region": "é"}),
                await client.call_tool("ask"),
                await client.get_prompt("review", {"code": "x"}),
                await client.read_resource("notes://fixed"),
                await client.read_resource("notes://by/é"),
                await client.complete("review", "code", "x"),
            ]

    async with app.serving(address) as url:
        assert await everything(url) == await everything(app.server)


@BOTH
async def test_errors_keep_their_code_message_and_data(address):
    async with App().serving(address) as url, connect(url) as client:
        with pytest.raises(RpcError) as caught:
            await client.call_tool("refuse", {"code": 7})
        with pytest.raises(ResourceNotFound):
            await client.read_resource("absent://x")
    assert caught.value.args == (7, "No: 100% é", {"why": "because"})


@pytest.mark.parametrize("scheme", ["grpcs", "grpcs+typed"])
async def test_large_messages_cross_in_both_directions_at_once_over_tls(scheme):
    async def echo(text):
        assert await text_of(client, "echo", {"text": text}) == text

    app = App()
    async with app.serving(Grpc(f"{scheme}://127.0.0.1:0", tls=server_tls())) as url:
        async with connect(url, tls=client_tls()) as client, open_nursery() as nursery:
            for letter in "abcdef":
                nursery.start_soon(echo, letter * 3_000_000)
        assert app.running.statistics().buffered_bytes == 0


@BOTH
async def test_a_message_over_either_limit_fails_alone(address):
    app = App(max_message_bytes=100_000)
    async with app.serving(address) as url:
        async with connect(url, limits=Limits(max_message_bytes=50_000)) as client:
            with pytest.raises(RpcError, match="max_message_bytes is 100000"):
                await client.call_tool("echo", {"text": "x" * 3_000_000})
            with pytest.raises(InvalidResponse, match="max_message_bytes is 50000"):
                await client.call_tool("repeat", {"times": 60_000})
            assert await text_of(client, "echo", {"text": "fine"}) == "fine"
            assert app.running.statistics().connections == 1


@BOTH
async def test_cancelling_or_timing_out_cancels_the_handler(address):
    app = App()
    async with app.serving(address) as url, connect(url) as client:
        async with open_background() as nursery:
            nursery.start_soon(client.call_tool, "wait")
            await eventually(lambda: app.started)
        await eventually(lambda: app.cancelled)
        with pytest.raises(RequestTimeout):
            await client.call_tool("wait", timeout=0.05)
        await eventually(lambda: app.cancelled == app.started)


async def test_many_cancellations_do_not_look_like_a_flood():
    app = App(max_in_flight=200)
    async with app.serving(TUNNEL) as url, connect(url) as client, open_nursery() as outer:
        outer.start_soon(client.call_tool, "wait")
        for batch in range(1, 16):
            async with open_background() as nursery:
                for _ in range(150):
                    nursery.start_soon(client.call_tool, "wait")
                await eventually(lambda batch=batch: app.started == 1 + 150 * batch)
        await eventually(lambda: app.cancelled == app.started - 1)
        app.release.set()


async def test_a_full_connection_gets_another_beside_it():
    app = App(max_in_flight=2)
    async with app.serving(TUNNEL) as url, connect(url) as client, open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(client.call_tool, "wait")
        await eventually(lambda: app.started == 5)
        assert app.running.statistics().connections == 3
        app.release.set()


async def test_a_slow_callback_slows_only_its_own_call():
    app, go_on, seen = App(), trio.Event(), []

    async def on_progress(progress):
        seen.append(progress.progress)
        await go_on.wait()

    async def report():
        await client.call_tool("report", {"steps": 100, "size": 100_000}, on_progress=on_progress)

    async with app.serving(TUNNEL) as url, connect(url) as client, open_nursery() as nursery:
        nursery.start_soon(report)
        await eventually(lambda: seen)
        for _ in range(50):
            assert await text_of(client, "echo", {"text": "hi"}) == "hi"
        assert app.reported < 30
        go_on.set()
    assert seen == list(range(1, 101))


@BOTH
async def test_listening_ends_cleanly_at_shutdown(address):
    app = App()
    async with app.serving(address) as url, connect(url) as client:
        async with client.listen(resources=["notes://fixed"]) as events:
            app.server.notify_resource_updated("notes://fixed")
            assert (await anext(events)).uri == "notes://fixed"
            app.running.shutdown()
            assert [event async for event in events] == []


async def test_the_client_reconnects_for_the_next_request():
    app = App()
    async with open_background() as nursery:
        first = await nursery.start(app.server.serve, TUNNEL)
        async with connect(first.urls[0]) as client:
            await client.discover()
            first.shutdown()
            await eventually(lambda: not first.statistics().connections)
            with pytest.raises(ConnectionLost, match="Cannot connect"):
                await client.discover()
            await nursery.start(app.server.serve, first.urls[0])
            assert await text_of(client, "echo", {"text": "back"}) == "back"


async def test_metadata_reaches_the_handler_and_cannot_break_the_head():
    async with App().serving(TUNNEL) as url, connect(url, headers={"X-One": "1"}) as client:
        seen = (await client.call_tool("whoami", headers={"x-two": "2"})).structured_content
        assert (seen["x-one"], seen["x-two"]) == ("1", "2")
        with pytest.raises(ValueError, match="'x-bad' cannot be sent"):
            await client.call_tool("whoami", headers={"x-bad": "a\r\nb"})


async def test_a_port_that_serves_something_else_is_named_as_such():
    async def speak_http1(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    app = App()
    async with app.serving("http://127.0.0.1:0/mcp"), open_background() as nursery:
        async with connect(f"grpc://127.0.0.1:{app.port}") as client:
            with pytest.raises(InvalidResponse, match="not gRPC: status 404") as caught:
                await client.discover()
            assert caught.value.http_status == 404
        port = await nursery.start(serve_tcp, speak_http1)
        async with connect(f"grpc://127.0.0.1:{port}") as client:
            with pytest.raises(ConnectionLost, match="Cannot start HTTP/2"):
                await client.discover()


async def test_the_typed_service_is_off_unless_the_address_asks_for_it():
    app = App()
    async with app.serving(TUNNEL), connect(f"grpc+typed://127.0.0.1:{app.port}") as client:
        with pytest.raises(RpcError, match=r"no method.*ListTools.*-32601"):
            await client.list_tools()


async def test_an_integer_past_a_double_is_exact_in_the_tunnel_and_refused_when_typed():
    app, large = App(), 2**53 + 1
    async with app.serving(TYPED) as url:
        async with connect(url.replace("+typed", "")) as client:
            assert await text_of(client, "add", {"a": large, "b": 0}) == str(large)
        async with connect(url) as client:
            with pytest.raises(RpcError, match=r"this request.*arguments\.a.*2\^53"):
                await client.call_tool("add", {"a": large, "b": 0})
            with pytest.raises(RpcError, match=r"this result.*2\^53"):
                await client.call_tool("add", {"a": large - 1, "b": 1})


async def test_typed_input_rounds_carry_sampling_and_roots():
    app = App()

    @app.server.tool(task="optional")
    async def consult(ctx: Context) -> str:
        said = await ctx.sample("Hello?", max_tokens=5)
        return f"{said.content.text} {(await ctx.roots())[0].uri}"

    def on_sample(params):
        return types.CreateMessageResult("assistant", params.messages[0].content, "parrot")

    async with app.serving(TYPED) as url:
        options = {"on_sample": on_sample, "on_roots": lambda: [types.Root("file:///a")]}
        async with connect(url, **options) as client:
            assert await text_of(client, "consult") == "Hello? file:///a"


async def test_a_typed_list_with_too_many_pages_names_the_limit():
    async with App(page_size=1, max_list_pages=3).serving(TYPED) as url, connect(url) as client:
        with pytest.raises(RpcError, match="max_list_pages"):
            await client.list_tools()


def test_the_tunnel_needs_neither_grpcio_nor_the_extra_and_the_typed_service_names_it():
    program = """if True:
        import sys, trio, mcp_trio
        sys.modules["grpc"] = sys.modules["mcp_grpc_transport_proto"] = None
        async def main():
            async with trio.open_nursery() as nursery:
                running = await nursery.start(mcp_trio.Server("s").serve, "grpc://127.0.0.1:0")
                async with mcp_trio.connect(running.urls[0]) as client:
                    print((await client.discover()).supported_versions)
                running.shutdown()
            await mcp_trio.Server("s").serve("grpc+typed://127.0.0.1:0")
        trio.run(main)
    """
    ran = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    assert "2026-07-28" in ran.stdout
    assert "mcp-trio[grpc-typed]" in ran.stderr.splitlines()[-1]


async def test_a_typed_request_of_too_many_values_is_refused():
    async with App().serving(TYPED) as url, connect(url) as client:
        await client.call_tool("echo", {"text": "x" * 1_000_000, "more": [True] * 1000})
        with pytest.raises(RpcError, match=r"more than 262144 fields.*grpc://.*-32700"):
            await client.call_tool("echo", {"text": "x", "more": [True] * 140_000})


@pytest.mark.parametrize("header", ["mcp-method", "mcp-name", "mcp-param-region"])
async def test_a_typed_call_cannot_show_a_gateway_false_mirrored_headers(header):
    async with App().serving(TYPED) as url, connect(url) as client:
        with pytest.raises(RpcError, match="Header mismatch"):
            await client.call_tool("routed", {"region": "eu"}, headers={header: "other"})


async def test_a_header_is_trimmed_as_it_is_over_http():
    async with App().serving(TUNNEL) as url, connect(url, headers={"x-key": " 1\r\n"}) as client:
        assert (await client.call_tool("whoami")).structured_content["x-key"] == "1"


async def test_legacy_is_refused_since_it_would_do_nothing():
    with trio.fail_after(3), pytest.raises(ValueError, match="legacy=True"):
        await App().server.serve(Grpc(TUNNEL, legacy=True))


@pytest.mark.parametrize(
    "step", ["encode_params", "decode_params", "encode_result", "decode_result"]
)
async def test_other_calls_go_on_while_a_large_typed_message_is_converted(step, monkeypatch):
    convert, began, go_on = getattr(Rpc, step), threading.Event(), threading.Event()

    def slowly(rpc, message):
        if len(str(message)) > 40_000:
            began.set()
            assert go_on.wait(5)
        return convert(rpc, message)

    async def echo():
        assert await text_of(client, "echo", {"text": "x" * 40_000}) == "x" * 40_000

    monkeypatch.setattr(Rpc, step, slowly)
    app = App()
    async with app.serving(TYPED) as url, connect(url) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(echo)
            await eventually(began.is_set)
            assert await text_of(client, "echo", {"text": "small"}) == "small"
            go_on.set()
        await eventually(lambda: not app.running.statistics().buffered_bytes)


async def test_a_typed_call_that_is_cancelled_while_it_is_converted_never_runs(monkeypatch):
    convert, began, go_on = Rpc.decode_params, threading.Event(), threading.Event()

    def slowly(rpc, message):
        began.set()
        assert len(message) < 40_000 or go_on.wait(5)
        return convert(rpc, message)

    monkeypatch.setattr(Rpc, "decode_params", slowly)
    app = App()
    async with app.serving(TYPED) as url, connect(url) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(client.call_tool, "wait", meta={"padding": "x" * 40_000}))
            await eventually(began.is_set)
            assert app.running.statistics().buffered_bytes > 40_000
            nursery.cancel_scope.cancel()
        await client.list_tools()  # by now the server has read the cancellation
        go_on.set()
        await eventually(lambda: not app.running.statistics().buffered_bytes)
        await client.list_tools()
        assert app.started == 0
