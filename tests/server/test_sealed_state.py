"""Asking with `InputRequired`: the server keeps nothing, so it must trust nothing."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trio import run

from mcp_trio import Context, Elicit, InputRequired, Principal, RpcError, Server, connect
from tests.serving import text_of

OLD_KEY, NEW_KEY = "o" * 32, "n" * 32
SURE = Elicit("Sure?", bool)
YES = {"sure": {"action": "accept", "content": {"value": True}}}


def make_server(**options):
    server = Server("test", **options)

    @server.tool(name="other")
    @server.tool
    async def drop(table: str, ctx: Context):
        if "sure" not in ctx.responses:
            return InputRequired({"sure": SURE}, state={"plan": f"drop {table}"})
        return (
            f"{ctx.request_state and ctx.request_state['plan']}: {SURE.read(ctx.responses['sure'])}"
        )

    return server


async def send(server, auth=None, **params):
    async with connect(server, on_elicit=dict, auth=auth) as client:
        return await client.request(
            "tools/call", {"name": "drop", "arguments": {"table": "t"}, **params}
        )


async def assert_refused(server, **params):
    with pytest.raises(RpcError) as caught:
        await send(server, inputResponses=YES, **params)
    assert (caught.value.code, caught.value.data) == (-32602, {"reason": "invalid_request_state"})


async def test_the_state_comes_back_and_cannot_be_read_on_the_way():
    server = make_server()
    assert "drop" not in (await send(server))["requestState"]
    async with connect(server, on_elicit=lambda question: {"value": True}) as client:
        assert text_of(await client.call_tool("drop", {"table": "t"})) == "drop t: True"


async def test_responses_with_no_state_are_accepted():
    assert (await send(make_server(), inputResponses=YES))["content"][0]["text"] == "None: True"


@pytest.mark.parametrize(
    "change", [{"name": "other"}, {"arguments": {"table": "users"}}, {"auth": Principal("eve")}]
)
async def test_state_is_bound_to_its_request_and_its_principal(change):
    server = make_server()
    await assert_refused(server, requestState=(await send(server))["requestState"], **change)


async def test_state_expires(monkeypatch):
    server, later = make_server(), time.time() + 700
    state = (await send(server))["requestState"]
    monkeypatch.setattr(time, "time", lambda: later)
    await assert_refused(server, requestState=state)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.integers(0, 100), st.integers(0, 3), st.text(max_size=3))
def test_any_alteration_is_refused(position, removed, inserted):
    server = make_server()
    state = run(send, server)["requestState"]
    altered = state[:position] + inserted + state[position + removed :]
    run(lambda: assert_refused(server, requestState=altered if altered != state else 5))


async def test_keys_are_shared_and_rotated():
    state = (await send(make_server(state_keys=[OLD_KEY])))["requestState"]
    rotated = make_server(state_keys=[NEW_KEY, OLD_KEY])
    assert "content" in await send(rotated, requestState=state, inputResponses=YES)
    await assert_refused(make_server(state_keys=[NEW_KEY]), requestState=state)
    await assert_refused(make_server(), requestState=state)


async def test_state_sealed_in_format_1_still_opens(monkeypatch):
    sealed = (
        "v1.wpnm4aHnBA5ww5YVL_s844nd7mSA44dXx_BZ8NU_y4-QV1JlTNi5kzcBj"
        "PfGoTpYnnZJu5udR6i4ZOGr0WF7_AbsPu5JhA"
    )
    monkeypatch.setattr(time, "time", lambda: 0)
    result = await send(make_server(state_keys=[OLD_KEY]), requestState=sealed, inputResponses=YES)
    assert result["content"][0]["text"] == "drop t: True"


async def test_a_stateless_server_needs_keys_to_seal():
    with pytest.raises(RpcError, match="state_keys="):
        await send(make_server(stateless=True))
    assert "requestState" in await send(make_server(stateless=True, state_keys=OLD_KEY))


@pytest.mark.parametrize("keys", [[], ["short"]])
def test_weak_keys_are_refused(keys):
    with pytest.raises(ValueError, match="state_keys"):
        Server("test", state_keys=keys)


async def test_a_client_is_never_asked_what_it_cannot_answer():
    async with connect(make_server()) as client:
        with pytest.raises(RpcError) as caught:
            await client.call_tool("drop", {"table": "t"})
    assert caught.value.code == -32021
    assert "elicitation" in caught.value.data["requiredCapabilities"]


@pytest.mark.parametrize("responses", [5, {"sure": 5}, {"sure": {"action": "shrug"}}])
async def test_malformed_responses_are_named(responses):
    with pytest.raises(RpcError, match="inputResponses"):
        await send(make_server(), inputResponses=responses)


async def test_state_does_not_open_on_another_server_with_the_same_keys():
    state = (await send(make_server(state_keys=OLD_KEY)))["requestState"]
    other = Server("other", state_keys=OLD_KEY)
    other.include(make_server())
    await assert_refused(other, requestState=state)


async def test_a_result_that_asks_nothing_still_has_a_state():
    server = Server("test")
    server.add_tool(lambda table: InputRequired(), name="drop")
    assert (await send(server))["requestState"]


async def test_a_method_that_cannot_ask_does_not_show_its_state():
    server = Server("test")
    server.add_method("mine/ask", lambda: InputRequired(state="secret"))
    async with connect(server) as client:
        with pytest.raises(RpcError, match="failed unexpectedly"):
            await client.request("mine/ask")


async def test_no_two_states_share_a_salt():
    server = make_server()
    assert len({(await send(server))["requestState"][:20] for _ in range(3)}) == 3
