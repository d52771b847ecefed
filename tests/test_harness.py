"""`mcp_trio.testing` itself: the harness, and that the contract's checks can fail."""

import dataclasses
import json
from functools import partial

import pytest
import trio
import trio.testing

from docs.examples.length_prefixed import Framed, LengthPrefixedClient, LengthPrefixedServer
from mcp_trio import Context, Limits, Principal, Server, connect
from mcp_trio.testing import CHECKS, Harness, Served, _endings, _trial, request
from mcp_trio.transport import MultiplexedPeer


@pytest.fixture
def server():
    server = Server("harness", limits=Limits(max_message_bytes=2000, max_unsent_bytes=1000))
    server.steps = 0

    @server.tool
    async def count(steps: int, ctx: Context) -> int:
        for server.steps in range(1, steps + 1):
            await ctx.progress(server.steps)
        return steps

    @server.tool
    async def caller(ctx: Context) -> str:
        return f"{ctx.principal.subject} {ctx.headers['x-tenant']}"

    @server.tool(requires=["sampling"])
    async def wait() -> None:
        try:
            await trio.sleep_forever()
        finally:
            server.steps = "cleaned up"

    return server


def count(steps, id=1):
    params = {"name": "count", "arguments": {"steps": steps}, "_meta": {"progressToken": "p"}}
    return request("tools/call", params, id=id)


@pytest.mark.parametrize("form", [dict, json.dumps, lambda sent: json.dumps(sent).encode()])
async def test_an_exchange_is_every_message_up_to_the_response(server, form):
    async with Harness(server) as harness:
        *reports, response = await harness.exchange(form(count(2, id="a")))
    assert [report["params"]["progress"] for report in reports] == [1, 2]
    assert (response["id"], response["result"]["structuredContent"]) == ("a", {"result": 2})


async def test_another_requests_response_does_not_end_an_exchange(server):
    async with Harness(server) as harness:
        await harness.send(count(0, id=1))
        messages = await harness.exchange(count(3, id=2))
    assert [message["id"] for message in messages if "id" in message] == [1, 2]


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        (b"\xff", -32700),
        ("{", -32700),
        ([], -32600),
        ({"jsonrpc": "2.0", "id": 1.5, "method": "tools/list"}, -32600),
        ({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}, -32602),
        (request("tools/list", {"padding": "x" * 2000}), -32600),
        (request("tools/call", {"name": "wait"}), -32021),
    ],
)
async def test_a_bad_frame_gets_its_error(server, frame, code):
    async with Harness(server) as harness:
        [response] = await harness.exchange(frame)
    assert response["error"]["code"] == code


async def test_handlers_see_the_given_caller(server):
    async with Harness(server, principal=Principal("ada"), headers={"X-Tenant": "blue"}) as harness:
        [response] = await harness.exchange(request("tools/call", {"name": "caller"}))
    assert response["result"]["content"][0]["text"] == "ada blue"


async def test_unread_messages_hold_a_call_back_and_none_is_lost(server):
    async with Harness(server) as harness:
        await harness.send(count(100))
        await trio.testing.wait_all_tasks_blocked()
        assert server.steps < 20
        with trio.move_on_after(0):
            await harness.receive()
        reports = [await harness.receive() for _ in range(100)]
    assert [report["params"]["progress"] for report in reports] == list(range(1, 101))


async def test_leaving_cancels_the_calls_and_lets_an_error_out_unchanged(server):
    harness = Harness(server)

    async def fail_inside():
        async with harness:
            call = request("tools/call", {"name": "wait"}, capabilities={"sampling": {}})
            await harness.send(call)
            await trio.testing.wait_all_tasks_blocked()
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await fail_inside()
    assert server.steps == "cleaned up"
    with pytest.raises(trio.ClosedResourceError):
        await harness.send(count(0))


async def start(nursery, subject):
    running = await nursery.start(subject.server.serve, LengthPrefixedServer())
    return Served(partial(connect, LengthPrefixedClient(running.urls[0])), running.shutdown)


def altering(change):
    def send(self, frame, more=False, send=Framed.send):
        if frame := change(frame):
            send(self, frame)

    return Framed, "send", send


def dropping(words):
    return altering(lambda frame: None if words in frame else frame)


def through_floats(frame):
    return json.dumps(json.loads(frame, parse_int=lambda text: int(float(text)))).encode()


def without_a_size_limit(self, stream, limits, init=Framed.__init__):
    init(self, stream, dataclasses.replace(limits, max_message_bytes=2**30))


FAULTS = {
    "unicode": altering(lambda frame: frame.replace(rb"\r\n", rb"\n")),
    "big_integers": altering(through_floats),
    "progress": dropping(b'"progress":7,'),
    "logs": dropping(b"notifications/message"),
    "listen": dropping(b"resources/updated"),
    "cancel": dropping(b"notifications/cancelled"),
    "message_limits": (Framed, "__init__", without_a_size_limit),
    "disconnect": (MultiplexedPeer, "_notice", lambda self, notification: None),
    "graceful_shutdown": (MultiplexedPeer, "idle", False),
    "nothing_leaks": dropping(b"notifications/cancelled"),
}


@pytest.mark.parametrize("name", FAULTS)
async def test_a_check_fails_for_a_transport_with_that_fault(monkeypatch, name):
    monkeypatch.setattr(_trial, "_PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(_endings, "_SETTLE_SECONDS", 0.1)
    monkeypatch.setattr(*FAULTS[name])
    if name == "disconnect":
        monkeypatch.setattr(MultiplexedPeer, "close", lambda self: None)
    with pytest.RaisesGroup(AssertionError, allow_unwrapped=True, flatten_subgroups=True):
        await CHECKS[name](start)
