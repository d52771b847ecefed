"""A client that opens with `initialize`, on a shared connection."""

from contextlib import asynccontextmanager

import pytest
from trio.testing import wait_all_tasks_blocked

from mcp_trio import Limits
from mcp_trio.testing import Harness, request
from tests.legacy.older import accept, call, initialize, make_server, message


@asynccontextmanager
async def initialized(server, version="2025-11-25"):
    async with Harness(server) as harness:
        (response,) = await harness.exchange(initialize(version))
        harness.greeting = response["result"]
        await harness.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
        yield harness


@pytest.mark.parametrize(
    ("asked", "settled"),
    [(version, version) for version in ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")]
    + [("2023-01-01", "2025-11-25")],
)
async def test_the_handshake(asked, settled):
    async with initialized(make_server(), asked) as harness:
        greeting = harness.greeting
        assert (await harness.exchange(message("ping")))[0]["result"] == {}
    assert (greeting["protocolVersion"], greeting["instructions"]) == (settled, "Be brief.")
    assert greeting["serverInfo"] == {"name": "test", "version": "1.0"}
    assert "extensions" not in greeting["capabilities"]


async def test_discovery_fixes_no_era_and_both_can_share_a_connection():
    async with Harness(make_server()) as harness:
        assert "result" in (await harness.exchange(request("server/discover")))[0]
        assert "result" in (await harness.exchange(initialize()))[0]
        (old,) = await harness.exchange(call("job"))
        (new,) = await harness.exchange(request("tools/list"))
    assert old["result"] == {"content": [{"type": "text", "text": "host"}], "isError": False}
    assert new["result"]["resultType"] == "complete"


async def test_without_legacy_the_refusal_names_the_switch(caplog):
    async with Harness(make_server(), legacy=False) as harness:
        error = (await harness.exchange(initialize()))[0]["error"]
    assert (error["code"], error["data"]["supported"]) == (-32022, ["2026-07-28"])
    assert "--legacy" in error["message"]
    assert "--legacy" in caplog.text


@pytest.mark.parametrize("tool", ["ask_twice", "ask_twice_statelessly"])
async def test_both_forms_of_asking_become_requests_to_the_client(tool):
    async with initialized(server := make_server()) as harness:
        await harness.send(call(tool))
        for value in (2, 3):
            question = await harness.receive()
            assert question["method"] == "elicitation/create"
            await harness.send(accept(question, value))
        assert (await harness.receive())["result"]["structuredContent"] == {"result": 5}
    assert server.events == (["began", "ended"] if tool == "ask_twice" else [])


@pytest.mark.parametrize("how", ["cancel", "error"])
async def test_a_parked_call_ends_as_soon_as_the_client_gives_up(how):
    async with initialized(server := make_server()) as harness:
        await harness.send(call("ask_twice"))
        id = (await harness.receive())["id"]
        if how == "cancel":
            await harness.send(message("notifications/cancelled", None, requestId=1))
            assert (await harness.receive())["params"] == {"requestId": id}
        else:
            await harness.send({"jsonrpc": "2.0", "id": id, "error": {"code": -1, "message": "no"}})
            assert (await harness.receive())["result"]["isError"]
        await wait_all_tasks_blocked()
        assert server.events == ["began", "ended"]


async def test_the_log_level_is_remembered():
    async with initialized(make_server()) as harness:
        assert len(await harness.exchange(call("chatter"))) == 2
        await harness.exchange(message("logging/setLevel", level="debug"))
        assert len(await harness.exchange(call("chatter"))) == 3
        (refused,) = await harness.exchange(message("logging/setLevel", level="loud"))
        assert refused["error"]["code"] == -32602


async def test_changes_come_unasked_and_updates_while_subscribed():
    async with initialized(server := make_server()) as harness:
        await harness.exchange(message("resources/subscribe", uri="n://a"))
        server.notify_resource_updated("n://a")
        assert await harness.receive() == message(
            "notifications/resources/updated", None, uri="n://a"
        )
        await harness.exchange(message("resources/unsubscribe", uri="n://a"))
        server.notify_resource_updated("n://a")
        server.remove_tool("job")
        assert await harness.receive() == {
            "jsonrpc": "2.0",
            "method": "notifications/tools/list_changed",
        }


async def test_results_and_errors_are_those_of_the_clients_revision():
    async with initialized(make_server(), "2024-11-05") as harness:
        blocks = (await harness.exchange(call("media")))[0]["result"]["content"]
        (missing,) = await harness.exchange(message("resources/read", uri="other://x"))
    assert [block["type"] for block in blocks] == ["text", "text"]
    assert missing["error"]["code"] == -32002


async def test_batches_belong_to_one_revision():
    batch = [call("job", 1), message("notifications/initialized", None), message("ping", 2), 5]
    async with initialized(make_server(), "2025-03-26") as harness:
        (replies,) = await harness.exchange(batch)
        assert {reply.get("id"): "result" in reply for reply in replies} == {
            1: True,
            2: True,
            None: False,
        }
        await harness.send([message("notifications/initialized", None)])
        (smuggled,) = await harness.exchange([request("tools/list")])
        assert smuggled[0]["error"]["code"] == -32600
    async with initialized(make_server(), "2025-06-18") as harness:
        assert (await harness.exchange(batch))[0]["error"]["code"] == -32600


async def test_an_older_client_has_the_same_limits():
    limits = Limits(max_in_flight=2, max_subscription_uris=2)
    async with initialized(make_server(limits=limits), "2025-03-26") as harness:
        [refused] = await harness.exchange([message("ping", id) for id in range(3)])
        assert "max_in_flight" in refused["error"]["message"]
        for number in range(3):
            [reply] = await harness.exchange(message("resources/subscribe", uri=f"n://{number}"))
        assert "max_subscription_uris" in reply["error"]["message"]
