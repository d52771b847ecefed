"""What the engine makes of a request before any handler sees it."""

import json

import pytest
import trio

from mcp_trio import Context, Limits, RateLimit, Server, connect
from mcp_trio.testing import Harness, request

VERSION = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"


def make_server(**options):
    server = Server("test", "1.0", **options)

    @server.tool
    async def echo(value: object = None) -> object:
        return {"value": value}

    @server.tool
    async def wait() -> None:
        await trio.sleep_forever()

    return server


def call(name, arguments=None, **options):
    return request("tools/call", {"name": name, "arguments": arguments or {}}, **options)


def with_meta(meta):
    return {"jsonrpc": "2.0", "id": 7, "method": "tools/list", "params": {"_meta": meta}}


@pytest.mark.parametrize(
    ("frame", "code", "id", "cause"),
    [
        (b"\xff\xfe", -32700, None, "utf-8"),
        (b'{"jsonrpc":"2.0","id":7,"method":"x","params":{"a":"\xff"}}', -32700, None, "utf-8"),
        (b'{"jsonrpc":"2.0","id":7', -32700, None, "truncated"),
        (b'{"jsonrpc":1,"id":7,]', -32700, None, "malformed"),
        (b'{"jsonrpc":"2.0","id":7,"method":"x","params":{"a":NaN}}', -32700, None, "malformed"),
        (b'{"a":' + b"[" * 100_000, -32700, None, "nested too deeply"),
        (b'{"id":7,"method":"tools/list"}', -32600, 7, "jsonrpc"),
        (b'{"jsonrpc":"1.0","id":"a","method":"tools/list"}', -32600, "a", "jsonrpc"),
        (b'{"jsonrpc":"2.0","id":7}', -32600, 7, "method"),
        (b'{"jsonrpc":"2.0","id":null,"method":"tools/list"}', -32600, None, "id"),
        (b'{"jsonrpc":"2.0","id":true,"method":"tools/list"}', -32600, None, "id"),
        (b'{"jsonrpc":"2.0","id":7,"method":"tools/list","params":[]}', -32600, 7, "params"),
        (b"[]", -32600, None, "object"),
        (b"5", -32600, None, "object"),
        (b'{"jsonrpc":"2.0","id":7,"method":"tools/list"}', -32602, 7, "_meta"),
        (with_meta({CAPABILITIES: {}}), -32602, 7, "protocolVersion"),
        (with_meta({VERSION: "2026-07-28"}), -32602, 7, "clientCapabilities"),
        (with_meta({VERSION: "2026-07-28", CAPABILITIES: 5}), -32602, 7, "clientCapabilities"),
        (with_meta({VERSION: "1999-01-01", CAPABILITIES: {}}), -32022, 7, "1999-01-01"),
        (request("x", {"_meta": {"io.modelcontextprotocol/logLevel": "loud"}}), -32602, 1, "loud"),
        (request("nothing/here"), -32601, 1, "nothing/here"),
        (request("initialize"), -32601, 1, "initialize"),
        (request("prompts/list"), -32601, 1, "prompts/list"),
        (request("tools/call"), -32602, 1, "name"),
        (request("tools/call", {"name": 5}), -32602, 1, "name"),
        (request("tools/call", {"name": "echo", "arguments": [1]}), -32602, 1, "arguments"),
        (call("missing"), -32602, 1, "missing"),
        (request("tools/list", {"cursor": "nonsense"}), -32602, 1, "cursor"),
        (request("subscriptions/listen"), -32602, 1, "notifications"),
    ],
    ids=lambda value: repr(value)[:30],
)
async def test_a_bad_request_gets_its_error_and_the_next_one_works(frame, code, id, cause):
    async with Harness(make_server()) as harness:
        (response,) = await harness.exchange(frame)
        assert (response["error"]["code"], response.get("id")) == (code, id)
        assert cause in response["error"]["message"]
        assert "result" in (await harness.exchange(call("echo", id=2)))[-1]


async def test_an_unsupported_version_lists_the_supported_ones():
    async with Harness(make_server()) as harness:
        (response,) = await harness.exchange(with_meta({VERSION: "1999", CAPABILITIES: {}}))
    assert response["error"]["data"] == {"supported": ["2026-07-28"], "requested": "1999"}


@pytest.mark.parametrize("id", [0, -1, "", "1", 2**70, "é\u2028"])
async def test_the_id_comes_back_as_it_was_sent(id):
    async with Harness(make_server()) as harness:
        (response,) = await harness.exchange(call("echo", id=id))
    assert response["id"] == id
    assert response["result"]["_meta"]["io.modelcontextprotocol/serverInfo"]["name"] == "test"


async def test_two_hundred_levels_of_nesting_and_a_byte_order_mark_work():
    value = json.loads("[" * 196 + "]" * 196)
    frame = b"\xef\xbb\xbf" + json.dumps(call("echo", {"value": value})).encode()
    async with Harness(make_server()) as harness:
        (response,) = await harness.exchange(frame)
    assert json.loads(response["result"]["content"][0]["text"]) == {"value": value}


async def test_responses_and_unknown_notifications_get_no_answer():
    async with Harness(make_server()) as harness:
        await harness.send({"jsonrpc": "2.0", "id": 5, "result": {}})
        await harness.send({"jsonrpc": "2.0", "method": "notifications/unheard_of"})
        for params in ({}, {"requestId": 99}, {"requestId": [1]}):
            await harness.send(
                {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}
            )
        assert [message["id"] for message in await harness.exchange(call("echo"))] == [1]


async def test_an_id_that_is_in_use_is_refused_and_cancelling_frees_it():
    async with Harness(make_server()) as harness:
        await harness.send(call("wait"))
        assert (await harness.exchange(call("echo")))[0]["error"]["code"] == -32600
        assert "result" in (await harness.exchange(call("echo", id="1")))[0]
        cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
        await harness.send(cancel)
        assert "result" in (await harness.exchange(call("echo")))[0]


@pytest.mark.parametrize("limit", ["max_in_flight", "max_calls"])
async def test_calls_past_a_limit_are_refused_by_name(limit):
    async with Harness(make_server(limits=Limits(**{limit: 2}))) as harness:
        await harness.send(call("wait", id=1))
        assert "result" in (await harness.exchange(call("echo", id=2)))[0]
        await harness.send(call("wait", id=3))
        (response,) = await harness.exchange(call("echo", id=4))
    assert limit in response["error"]["message"]


async def test_large_requests_share_a_budget_and_small_ones_still_get_through():
    server = make_server(limits=Limits(max_buffered_bytes=300_000))
    padding = {"_meta": {"padding": "x" * 200_000}}
    async with Harness(server) as harness:
        await harness.send(request("tools/call", {"name": "wait", **padding}, id=1))
        (refused,) = await harness.exchange(
            request("tools/call", {"name": "echo", **padding}, id=2)
        )
        assert "max_buffered_bytes" in refused["error"]["message"]
        assert "result" in (await harness.exchange(call("echo", id=3)))[0]


async def test_a_result_that_is_too_large_becomes_an_error():
    async with Harness(make_server(limits=Limits(max_message_bytes=1000))) as harness:
        (response,) = await harness.exchange(call("echo", {"value": "x" * 600}))
    assert "max_message_bytes" in response["error"]["message"]


async def test_progress_and_logs_are_sent_only_as_asked():
    server = Server("test")

    @server.tool
    async def work(ctx: Context) -> None:
        for step in (1, 1, 0.5, float("nan"), 2, float("inf")):
            await ctx.progress(step)
        await ctx.log("debug", "detail")
        await ctx.log("error", {"code": 1}, logger="db")

    asked = {"progressToken": "t", "io.modelcontextprotocol/logLevel": "warning"}
    async with Harness(server) as harness:
        assert len(await harness.exchange(call("work"))) == 1
        *told, _ = await harness.exchange(request("tools/call", {"name": "work", "_meta": asked}))
    assert [message["params"] for message in told] == [
        {"progressToken": "t", "progress": 1},
        {"progressToken": "t", "progress": 2},
        {"level": "error", "data": {"code": 1}, "logger": "db"},
    ]


@pytest.mark.parametrize("limit", ["max_calls", "head_timeout"])
def test_a_limit_must_be_positive(limit):
    with pytest.raises(ValueError, match=limit):
        Limits(**{limit: 0})


async def test_nothing_is_sent_for_a_request_that_has_ended(autojump_clock):
    server, kept = Server("test"), []

    @server.tool
    async def keep(ctx: Context, seconds: float = 0) -> None:
        kept.append(ctx)
        await trio.sleep(seconds)

    asked = {"progressToken": "t", "io.modelcontextprotocol/logLevel": "debug"}
    async with Harness(server) as harness:
        await harness.exchange(request("tools/call", {"name": "keep", "_meta": asked}))
        await harness.send(
            request(
                "tools/call", {"name": "keep", "arguments": {"seconds": 5}, "_meta": asked}, id=2
            )
        )
        await trio.sleep(1)
        await harness.send(
            {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 2}}
        )
        await trio.sleep(10)
        for ctx in kept:
            await ctx.progress(1)
            await ctx.log("error", "late")
        assert len(await harness.exchange(request("tools/list", id=3))) == 1


async def test_a_request_inherits_nothing_from_the_one_before():
    server = Server("test")
    server.add_tool(lambda: None, name="picky", requires=["sampling"])
    async with Harness(server) as harness:
        assert "result" in (await harness.exchange(call("picky", capabilities={"sampling": {}})))[0]
        assert (await harness.exchange(call("picky")))[0]["error"]["code"] == -32021


async def test_log_messages_over_their_rate_are_dropped_and_counted(autojump_clock):
    server, heard = Server("test", log_rate_limit=RateLimit(2)), []

    @server.tool
    async def chatter(ctx: Context) -> None:
        for number in range(5):
            await ctx.log("info", number)
        await trio.sleep(1)
        await ctx.log("info", "later")

    async with connect(server, on_log=lambda message: heard.append(message.data)) as client:
        await client.call_tool("chatter")
    assert heard == [0, 1, {"reason": "rate_limited", "dropped": 3}, "later"]
