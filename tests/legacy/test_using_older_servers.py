"""The client, against a scripted server of the handshake era."""

import json
from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import memory_stream_pair, wait_all_tasks_blocked

from mcp_trio import ResourceNotFound, connect, types
from mcp_trio._nursery import open_background
from tests.legacy.older import message
from tests.serving import text_of

FORM = {
    "type": "object",
    "properties": {"a": {"type": "integer", "default": 1}, "b": {"type": "integer"}},
}
GREETING = {
    "protocolVersion": "2025-06-18",
    "serverInfo": {"name": "old", "version": "1"},
    "capabilities": {
        "tools": {"listChanged": True},
        "resources": {"subscribe": True},
        "logging": {},
    },
}


class OldServer:
    def __init__(self, stream, probe_reply):
        self.stream, self.probe_reply, self.received = stream, probe_reply, []

    async def send(self, body):
        await self.stream.send_all(json.dumps({"jsonrpc": "2.0", **body}).encode() + b"\n")

    async def serve(self):
        async for data in self.stream:
            for line in data.splitlines():
                self.received.append(sent := json.loads(line))
                if reply := self.reply_to(sent):
                    await self.send({"id": sent["id"], **reply})

    def reply_to(self, sent):
        match sent.get("method"):
            case "server/discover":
                return self.probe_reply
            case "initialize":
                return {"result": GREETING}
            case "resources/read":
                return {"error": {"code": -32002, "message": "gone"}}
            case "tools/call":
                self.call_id = sent["id"]
                return message("elicitation/create", "q", message="Numbers?", requestedSchema=FORM)
            case None if sent["id"] == "q" and "result" in sent:
                block = {"type": "text", "text": json.dumps(sent["result"]["content"])}
                return {"id": self.call_id, "result": {"content": [block]}}
            case str() if "id" in sent:
                return {"result": {"tools": []}}
        return None

    @property
    def methods(self):
        return [sent.get("method") for sent in self.received]


@asynccontextmanager
async def talking(probe_reply=None, **options):
    ours, theirs = memory_stream_pair()
    async with open_background() as nursery:
        server = OldServer(theirs, probe_reply)
        nursery.start_soon(server.serve)
        async with connect(ours, **options) as client:
            yield client, server


@pytest.mark.parametrize(
    "probe_reply",
    [
        {"error": {"code": -32601, "message": "?"}},
        {"error": {"code": -32602, "message": "?"}},
        {"error": {"code": -32022, "message": "?", "data": {"supported": ["2025-06-18"]}}},
        {"result": {}},
        None,
    ],
)
async def test_anything_but_todays_discovery_leads_to_a_handshake(probe_reply, autojump_clock):
    async with talking(probe_reply, on_log=print) as (client, server):
        assert await client.list_tools() == []
        assert (await client.discover()).supported_versions == ["2025-06-18"]
    assert server.methods[1:4] == [
        "initialize",
        "notifications/initialized",
        "logging/setLevel",
    ]
    assert server.received[-1] == message("tools/list")


async def test_a_modern_error_does_not():
    error = {"code": -32022, "message": "?", "data": {"supported": ["2031-01-01"]}}
    async with talking({"error": error}) as (client, server):
        await client.list_tools()
    assert "initialize" not in server.methods


async def test_questions_reach_the_callers_callback_outside_the_timeout(autojump_clock):
    async def think(question):
        await trio.sleep(3600)
        return {"b": 2}

    async with talking(on_elicit=think) as (client, _):
        assert json.loads(text_of(await client.call_tool("ask"))) == {"a": 1, "b": 2}
        with pytest.raises(ResourceNotFound):
            await client.read_resource("n://a")


async def test_a_failing_callback_cancels_the_call_on_the_server(autojump_clock):
    async with talking(on_elicit=lambda question: 1 / 0) as (client, server):
        with pytest.raises(ZeroDivisionError):
            await client.call_tool("ask")
        await wait_all_tasks_blocked()
        assert "notifications/cancelled" in server.methods
        assert any("error" in sent for sent in server.received)


async def test_requests_outside_any_call_are_answered(autojump_clock):
    async with talking(on_roots=lambda: ["file:///a"]) as (client, server):
        await client.list_tools()
        for id, method in enumerate(["ping", "roots/list", "unheard/of"]):
            await server.send(message(method, id))
        await wait_all_tasks_blocked()
    answers = {sent["id"]: sent.get("result") for sent in server.received[-3:]}
    assert answers == {0: {}, 1: {"roots": [{"uri": "file:///a"}]}, 2: None}


async def test_listening_subscribes_and_filters(autojump_clock):
    async with talking() as (client, server):
        async with client.listen(tools=True, prompts=True, resources=["n://a"]) as events:
            assert events.granted == types.SubscriptionFilter(True, None, None, ["n://a"])
            for uri in ("n://other", "n://a"):
                await server.send(message("notifications/resources/updated", None, uri=uri))
            await server.send({"method": "notifications/tools/list_changed"})
            assert await anext(events) == types.ResourceUpdated("n://a")
            assert await anext(events) == types.ToolListChanged()
        await wait_all_tasks_blocked()
        assert server.methods[-2:] == ["resources/subscribe", "resources/unsubscribe"]
