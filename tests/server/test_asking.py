"""Asking from inside a handler: the call parks, and the client's retry resumes it."""

import threading
from dataclasses import dataclass

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from mcp_trio import (
    Context,
    Declined,
    Elicit,
    Limits,
    Principal,
    RateLimit,
    Roots,
    RpcError,
    Sample,
    Server,
    connect,
    types,
)
from mcp_trio.testing import Harness, request
from tests.serving import eventually, serving, text_of


@dataclass
class Age:
    years: int


def make_server(events, timeout=None, **options):
    server = Server("test", **options)

    async def ask(ctx: Context, topic: str = "") -> str:
        events.append("began")
        try:
            return str((await ctx.elicit("How old?", Age)).years)
        finally:
            events.append("ended")

    server.add_tool(ask, **({"timeout": timeout} if timeout else {}))
    server.add_tool(ask, name="other")
    server.add_prompt(ask)
    server.add_resource("a://ask", ask)
    return server


def as_client(server, who=None, answer=None):
    return connect(server, auth=who and Principal(who), on_elicit=lambda _: answer or {"years": 7})


async def park(client):
    return await client.request("tools/call", {"name": "ask"})


async def resume(client, asked, years=7, **changes):
    responses = {
        key: {"action": "accept", "content": {"years": years}} for key in asked["inputRequests"]
    }
    retry = {"name": "ask", "requestState": asked["requestState"], "inputResponses": responses}
    return await client.request("tools/call", retry | changes)


async def assert_refused(client, asked, **changes):
    with pytest.raises(RpcError) as caught:
        await resume(client, asked, **changes)
    assert caught.value.data == {"reason": "invalid_request_state"}


async def test_tools_prompts_and_resources_each_run_once():
    async with as_client(make_server(events := [])) as client:
        assert text_of(await client.call_tool("ask")) == "7"
        assert (await client.get_prompt("ask")).messages[0].content.text == "7"
        assert (await client.read_resource("a://ask")).contents[0].text == "7"
    assert events == ["began", "ended"] * 3


async def test_a_lock_stays_held_and_progress_follows_the_retry():
    server, lock, seen = Server("test"), trio.Lock(), []

    @server.tool
    async def guarded(ctx: Context) -> None:
        async with lock:
            await ctx.progress(1)
            await ctx.elicit("Go on?")
            await ctx.progress(2)

    async with connect(server, on_elicit=lambda _: seen.append(lock.locked()) or {}) as client:
        await client.call_tool("guarded", on_progress=lambda report: seen.append(report.progress))
    assert seen == [1, True, 2]


@pytest.mark.parametrize("style", ["ask", "nursery"])
async def test_several_questions_go_in_one_round(style):
    server = Server("test")

    @server.tool
    async def ask(ctx: Context) -> list:
        if style == "ask":
            age, said, roots = await ctx.ask(Elicit("Age?", Age), Sample("Hi"), Roots())
            return [age.years, said.content.text, roots[0].uri]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.elicit, "Age?", Age)
            nursery.start_soon(ctx.sample, "Hi")
            nursery.start_soon(ctx.roots)
        return [7, "Hello", "file:///a"]

    callbacks = {"on_sample": lambda _: "Hello", "on_roots": lambda: ["file:///a"]}
    one_round = Limits(max_input_rounds=1)
    async with connect(
        server, on_elicit=lambda _: {"years": 7}, limits=one_round, **callbacks
    ) as client:
        assert (await client.call_tool("ask")).structured_content["result"] == [
            7,
            "Hello",
            "file:///a",
        ]


async def test_a_missing_or_invalid_answer_is_asked_again():
    async with as_client(make_server(events := [])) as client:
        first = await park(client)
        second = await resume(client, first, inputResponses={})
        third = await resume(client, second, years="many")
        assert first["inputRequests"] == second["inputRequests"] == third["inputRequests"]
        assert (await resume(client, third, years="8"))["content"][0]["text"] == "8"
    assert events == ["began", "ended"]


@pytest.mark.parametrize("action", ["decline", "cancel"])
async def test_a_refusal_raises_declined_in_the_handler(action):
    server = make_server([])

    @server.tool
    async def polite(ctx: Context) -> str:
        try:
            return await ctx.elicit("Sign in", url="https://example.com/in")
        except Declined as refusal:
            return refusal.action

    async with as_client(server, answer=types.ElicitResult(action)) as client:
        assert text_of(await client.call_tool("polite")) == action
        assert (await client.call_tool("ask")).is_error


async def test_a_client_without_the_capability_gets_32021():
    async with connect(make_server(events := [])) as client:
        with pytest.raises(RpcError) as caught:
            await client.call_tool("ask")
    assert (caught.value.code, events) == (-32021, ["began", "ended"])


async def test_only_the_same_request_from_the_same_principal_resumes_and_only_once():
    server = make_server(events := [])
    async with server.running(), as_client(server, "ann") as ann, as_client(server, "eve") as eve:
        asked = await park(ann)
        await assert_refused(eve, asked)
        await assert_refused(ann, asked, name="other")
        await assert_refused(ann, asked, arguments={"topic": "else"})
        assert events == ["began"]
        assert "content" in await resume(ann, asked)
        await assert_refused(ann, asked)
    assert events == ["began", "ended"]


async def test_a_retry_is_authorized_afresh():
    server = Server("test")

    @server.tool(scopes=["write"])
    async def ask(ctx: Context) -> Age:
        return await ctx.elicit("Age?", Age)

    scoped = connect(server, auth=Principal("ann", scopes={"write"}), on_elicit=dict)
    async with server.running(), scoped as before, as_client(server, "ann") as after:
        with pytest.raises(RpcError, match="scope"):
            await resume(after, await park(before))


async def test_a_parked_call_outlives_its_connection_but_not_the_server():
    async with serving(make_server(events := [])) as running:
        async with as_client(running.url) as client:
            asked, _ = await park(client), await park(client)
        async with as_client(running.url) as client:
            assert "content" in await resume(client, asked)
        assert running.statistics().parked_calls == 1
    assert events.count("ended") == 2


async def test_an_abandoned_call_is_cancelled_at_its_age_limit(autojump_clock):
    async with as_client(make_server(events := [])) as client:
        asked = await park(client)
        await trio.sleep(599)
        assert events == ["began"]
        await trio.sleep(2)
        assert events == ["began", "ended"]
        await assert_refused(client, asked)


async def test_a_retry_cannot_resume_a_call_that_has_just_been_cancelled(autojump_clock):
    server = Server("test", limits=Limits(max_parked_age=10))

    @server.tool
    async def ask(ctx: Context) -> int:
        try:
            return (await ctx.elicit("How old?", Age)).years
        finally:
            with trio.move_on_after(2, shield=True):
                await trio.sleep_forever()

    async with as_client(server) as client:
        asked = await park(client)
        await trio.sleep(11)
        with pytest.raises(RpcError, match="Invalid requestState"):
            await resume(client, asked)


async def test_a_retry_that_is_cancelled_just_as_it_resumes_leaves_the_call_parked(monkeypatch):
    events, retrying = [], trio.CancelScope()
    server = make_server(events, rate_limit=RateLimit(100))

    async def take(charges):
        """Like a shared backend, whose answer comes in the same turn as the cancellation."""
        retrying.cancel()
        with trio.CancelScope(shield=True):
            await wait_all_tasks_blocked()

    async with as_client(server) as client:
        asked = await park(client)
        with monkeypatch.context() as patch, retrying:
            patch.setattr(server._core.backend, "take", take)
            await resume(client, asked, years=1)
        await wait_all_tasks_blocked(0.001)
        assert (retrying.cancelled_caught, events) == (True, ["began"])
        assert "7" in str((await resume(client, asked))["content"])


async def test_the_timeout_stands_still_while_a_person_thinks(autojump_clock):
    server = Server("test")

    @server.tool(timeout=10)
    async def ask(ctx: Context) -> None:
        await trio.sleep(6)
        await ctx.elicit("Go on?")
        await trio.sleep_forever()

    async def think(question):
        await trio.sleep(300)
        return {}

    async with connect(server, on_elicit=think) as client:
        assert "timed out" in text_of(await client.call_tool("ask"))
    assert trio.current_time() == pytest.approx(310)


async def test_a_handler_that_stops_waiting_still_gets_its_result_delivered(autojump_clock):
    server = Server("test")

    @server.tool
    async def ask(ctx: Context) -> str:
        with trio.move_on_after(5):
            await ctx.elicit("Quick!", Age)
        return "went ahead"

    async with as_client(server) as client:
        asked = await park(client)
        await trio.sleep(10)
        assert (await resume(client, asked))["content"][0]["text"] == "went ahead"


async def test_cancelling_the_retry_cancels_the_resumed_call():
    server, events = Server("test"), []

    @server.tool
    async def ask(ctx: Context) -> None:
        await ctx.elicit("Age?", Age)
        try:
            await trio.sleep_forever()
        finally:
            events.append("ended")

    async with as_client(server) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "ask")
            await wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
        await wait_all_tasks_blocked()
        assert events == ["ended"]


async def test_one_caller_cannot_fill_the_table():
    server = make_server([], limits=Limits(max_parked_calls=8))
    async with server.running(), as_client(server, "eve") as eve, as_client(server, "ann") as ann:
        for _ in range(6):
            await park(eve)
        with pytest.raises(RpcError, match="max_parked_calls"):
            await park(eve)
        assert text_of(await ann.call_tool("ask")) == "7"


async def test_a_stateless_server_names_the_other_form():
    async with as_client(make_server([], stateless=True)) as client:
        with pytest.raises(RpcError, match="InputRequired"):
            await client.call_tool("ask")


async def test_threads_can_ask_but_only_half_may_wait_and_they_end_with_the_server():
    server, ended = Server("test", limits=Limits(max_threads=2)), threading.Event()
    server.add_tool(lambda: "free", name="other")

    @server.tool
    def ask(ctx: Context) -> Age:
        try:
            return ctx.from_thread(ctx.elicit, "Age?", Age)
        except trio.Cancelled:
            ended.set()
            raise

    async with as_client(server) as client:
        assert (await client.call_tool("ask")).structured_content == {"years": 7}
        await park(client)
        with pytest.raises(RpcError, match="max_threads"):
            await park(client)
        assert text_of(await client.call_tool("other")) == "free"
    await eventually(ended.is_set)


@pytest.mark.parametrize(
    ("question", "declared", "missing"),
    [
        (
            Elicit("Go", url="https://example.com"),
            {"elicitation": {}},
            {"elicitation": {"url": {}}},
        ),
        (Elicit("Age?", Age), {"elicitation": {"url": {}}}, {"elicitation": {"form": {}}}),
        (Sample("Hi"), {"elicitation": {}}, {"sampling": {}}),
        (Sample("Hi", tools=[types.Tool("t", {})]), {"sampling": {}}, {"sampling": {"tools": {}}}),
        (Roots(), {"sampling": {}}, {"roots": {}}),
    ],
)
async def test_each_kind_of_question_needs_its_own_capability(question, declared, missing):
    server = Server("test")

    @server.tool
    async def ask(ctx: Context) -> None:
        await ctx.ask(question)

    async with Harness(server) as harness:
        [response] = await harness.exchange(
            request("tools/call", {"name": "ask"}, capabilities=declared)
        )
    assert response["error"]["data"] == {"requiredCapabilities": missing}


async def test_cancelling_the_first_request_leaves_a_parked_call_for_a_retry_with_its_own_meta():
    server, able = Server("test"), {"elicitation": {}}

    @server.tool
    async def ask(ctx: Context) -> str:
        await ctx.elicit("Go on?")
        return ctx.meta["round"]

    async with Harness(server) as harness:
        params = {"name": "ask", "_meta": {"round": "first"}}
        [asked] = await harness.exchange(request("tools/call", params, capabilities=able))
        await harness.send(
            {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
        )
        answers = {key: {"action": "accept"} for key in asked["result"]["inputRequests"]}
        params = {
            "name": "ask",
            "_meta": {"round": "second"},
            "inputResponses": answers,
            "requestState": asked["result"]["requestState"],
        }
        [response] = await harness.exchange(request("tools/call", params, id=2, capabilities=able))
    assert (response["id"], response["result"]["content"][0]["text"]) == (2, "second")


async def test_a_tools_state_does_not_resume_through_a_prompt_of_the_same_name():
    async with as_client(make_server([])) as client:
        state = (await park(client))["requestState"]
        with pytest.raises(RpcError, match="Invalid requestState"):
            await client.request("prompts/get", {"name": "ask", "requestState": state})


async def test_a_page_to_visit_must_be_a_url():
    for url in "", "example.com/in":
        with pytest.raises(ValueError, match="URL"):
            Elicit("Sign in", url=url)


async def test_a_root_that_is_no_file_uri_is_not_sent():
    server = Server("test")

    @server.tool
    async def ask(ctx: Context) -> None:
        await ctx.roots()

    async with connect(server, on_roots=lambda: ["/home/ada"]) as client:
        with pytest.raises(ValueError, match="file://"):
            await client.call_tool("ask")


async def test_a_completion_cannot_ask():
    server = make_server([])

    @server.completion
    async def suggest(ctx: Context) -> list[str]:
        return [await ctx.elicit("Which?", str)]

    async with as_client(server) as client:
        with pytest.raises(RpcError, match="failed unexpectedly"):
            await client.complete("ask", "topic")


async def test_a_state_is_spent_while_the_call_that_it_resumed_is_still_running():
    server = Server("test")

    @server.tool
    async def ask(ctx: Context) -> None:
        await ctx.elicit("Age?", Age)
        await trio.sleep_forever()

    async with as_client(server) as client, trio.open_nursery() as nursery:
        nursery.start_soon(resume, client, asked := await park(client))
        await wait_all_tasks_blocked()
        with trio.fail_after(5):
            await assert_refused(client, asked)
        nursery.cancel_scope.cancel()
