"""Where translating between the eras could lose, repeat or hoard something."""

import time
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from mcp_trio import Context, Declined, Elicit, InputRequired, Limits, Principal
from mcp_trio._nursery import open_background
from mcp_trio._server.running import open_engine
from mcp_trio._transports.legacy.session import Session
from mcp_trio.testing import Harness
from mcp_trio.transport import Peer, Request, decode_message
from tests.legacy.older import accept, call, initialize, make_server, message
from tests.legacy.test_serving_older_clients import initialized
from tests.legacy.test_using_older_servers import talking


@pytest.mark.parametrize(("code", "action"), [(-1, "decline"), (-32603, "cancel")])
@pytest.mark.parametrize("question", ["elicit", "sample"])
async def test_a_question_that_is_refused_with_an_error_raises_in_the_handler(
    question, code, action
):
    server, hello = make_server(), initialize()
    hello["params"]["capabilities"]["sampling"] = {}

    @server.tool
    async def cope(ctx: Context) -> str:
        try:
            return await getattr(ctx, question)("Well?")
        except Declined as refusal:
            return refusal.action

    async with Harness(server) as harness:
        await harness.exchange(hello)
        await harness.send(call("cope"))
        id = (await harness.receive())["id"]
        await harness.send({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": "no"}})
        assert (await harness.receive())["result"]["content"][0]["text"] == action


async def test_progress_never_goes_back_when_a_handler_is_run_again():
    server, reports = make_server(), []

    @server.tool
    async def count(ctx: Context) -> str | InputRequired:
        await ctx.progress(1)
        if not ctx.responses:
            return InputRequired({"n": Elicit("Next?", int)})
        await ctx.progress(2)
        return "done"

    async with initialized(server) as harness:
        await harness.send(message("tools/call", name="count", _meta={"progressToken": "t"}))
        while "method" in (sent := await harness.receive()):
            if "id" in sent:
                await harness.send(accept(sent, 1))
            else:
                reports.append(sent["params"]["progress"])
    assert reports == [1, 2]


@pytest.mark.parametrize("limit", ["max_message_bytes", "max_buffered_bytes"])
async def test_the_replies_to_a_batch_stay_within_the_limits(limit):
    server = make_server(limits=Limits(**{limit: 200_000}))
    server.add_tool(lambda: "x" * 60_000, name="large", thread=False)
    async with initialized(server, "2025-03-26") as harness:
        (replies,) = await harness.exchange([call("large", id) for id in range(10)])
    assert sorted(reply["id"] for reply in replies) == list(range(10))
    refusals = [reply["error"]["data"] for reply in replies if "error" in reply]
    assert refusals == [{"limit": limit}] * 7
    assert server._core.budget.used == 0


async def test_replies_that_are_evicted_from_a_slow_batch_are_refused_and_not_lost(monkeypatch):
    monkeypatch.setattr("mcp_trio._protocol.budget._PATIENCE_SECONDS", -1)
    server, go_on = make_server(limits=Limits(max_buffered_bytes=200_000)), trio.Event()
    server.add_tool(lambda: "x" * 150_000, name="large", thread=False)
    server.add_tool(go_on.wait, name="slow")
    async with initialized(server, "2025-03-26") as harness:
        await harness.send([call("large", 1), call("slow", 2)])
        await wait_all_tasks_blocked()
        assert "result" in (await harness.exchange(call("large", 3)))[0]
        go_on.set()
        replies = await harness.receive()
    assert sorted(reply["id"] for reply in replies) == [1, 2]
    assert server._core.budget.used == 0


async def test_a_session_does_not_keep_huge_capabilities():
    hello = initialize()
    hello["params"]["capabilities"]["experimental"] = {"a": {"b": "x" * 100_000}}
    async with Harness(make_server()) as harness:
        assert "capabilities" in (await harness.exchange(hello))[0]["error"]["message"]


class Recorder:
    """A `Reply` and an `Outlet`."""

    backed_up = False

    def __init__(self):
        self.methods = []

    def send(self, frame):
        self.methods.append(decode_message(frame).method)

    def finish(self, frame, error=None):
        pass


@pytest.mark.parametrize("renewed", ["before it expires", "after it expires"])
async def test_changes_go_on_under_a_renewed_token(renewed, mock_clock):
    server, outlet = make_server(), Recorder()
    first = Peer(principal=Principal("ada", expires_at=time.time() + 60))
    async with open_engine(server._core) as engine:
        session = Session(engine, outlet)
        session.start(Request.build(1, "initialize", initialize()["params"]), first, outlet)
        for seconds in (0, 61) if renewed == "before it expires" else (61,):
            await wait_all_tasks_blocked()
            mock_clock.jump(seconds)
            await wait_all_tasks_blocked()
            if seconds == 0 or renewed == "after it expires":
                session.renew_watches(Peer(principal=Principal("ada")))
        await wait_all_tasks_blocked()
        assert "notifications/tools/list_changed" in outlet.methods  # one may have been missed
        outlet.methods.clear()
        server.remove_tool("job")
        assert outlet.methods == ["notifications/tools/list_changed"]


async def test_the_end_of_one_stream_does_not_unsubscribe_the_next(autojump_clock):
    async with talking() as (client, server):
        async with client.listen(resources=["n://a"]):
            pass
        async with client.listen(resources=["n://a"]):
            await wait_all_tasks_blocked()
            assert server.methods[-1] == "resources/subscribe"


async def test_a_question_survives_the_cancellation_of_a_call_that_only_carried_it(autojump_clock):
    async def answer():
        await trio.sleep(5)
        return ["file:///a"]

    async def give_up():
        with trio.move_on_after(2):
            await client.call_tool("carrier")

    async with talking(on_roots=answer) as (client, server), open_background() as nursery:
        await client.list_tools()
        server.reply_to = lambda sent: None
        for work in partial(client.call_tool, "asker"), give_up:
            nursery.start_soon(work)
            await wait_all_tasks_blocked()
        await server.send(message("roots/list", "theirs"))
        await trio.sleep(10)
    (response,) = [sent for sent in server.received if sent.get("id") == "theirs"]
    assert response["result"] == {"roots": [{"uri": "file:///a"}]}


async def test_many_calls_questions_do_not_use_up_the_rounds_of_one(autojump_clock):
    def reply_to(sent):
        if sent.get("method") == "tools/call":
            return message("elicitation/create", f"q{sent['id']}", message="Sure?")
        asker = int(sent["id"][1:])
        answered.append(asker)
        return None

    answered, calls = [], 3 * Limits().max_input_rounds
    async with talking(on_elicit=lambda question: {}) as (client, server):
        await client.list_tools()
        server.reply_to = reply_to
        async with trio.open_nursery() as nursery:
            for _ in range(calls):
                nursery.start_soon(client.call_tool, "ask")
            await wait_all_tasks_blocked()
            for id in answered:
                await server.send({"id": id, "result": {"content": []}})
    assert len(set(answered)) == calls
