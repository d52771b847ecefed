"""On a shared connection, a target's logs and an older one's questions name no call."""

import sys
from pathlib import Path

import pytest
import trio
import trio.testing

from mcp_trio import Command, Context, Http, Principal, RpcError, Server, connect
from mcp_trio._transports.bridge import bridge_to
from tests.embedding.sample import Sample
from tests.serving import eventually

ANY_PORT = "http://127.0.0.1:0/mcp"
OLD_ASKER = Command([sys.executable, Path(__file__).with_name("old_asker.py")])


async def anyone(token):
    return Principal(token)


async def bridged(nursery, target, auth=anyone):
    bridge = bridge_to(target, {}, shared=True)
    endpoint = Http(ANY_PORT, auth=auth, trusted_proxies=["127.0.0.1"])
    return (await nursery.start(bridge.serve, endpoint)).urls[0]


async def pid(url, who):
    async with connect(url, auth=who) as client:
        return (await client.call_tool("pid")).content[0].text


@pytest.mark.parametrize("auth", [anyone, None])
async def test_each_caller_gets_its_own_question_and_log(nursery, auth):
    url, seen = await bridged(nursery, OLD_ASKER, auth), {}

    async def confide(name):
        heard = seen[name] = []
        callbacks = {
            "on_elicit": lambda question: heard.append(question.message) or {"name": name},
            "on_log": lambda log: heard.append(log.data),
        }
        async with connect(url, auth=name, **callbacks) as client:
            heard.append((await client.call_tool("confide", {"secret": name})).content[0].text)

    async def unable():
        async with connect(url, auth="eve") as client:
            with pytest.raises(RpcError, match="elicitation"):
                await client.call_tool("confide", {"secret": "eve"})

    async with trio.open_nursery() as calls:
        calls.start_soon(confide, "ada")
        calls.start_soon(unable)
        calls.start_soon(confide, "bob")
    assert seen == {"ada": ["ada"] * 3, "bob": ["bob"] * 3}


async def test_a_second_question_follows_its_own_call(nursery, monkeypatch):
    monkeypatch.setattr("mcp_trio._transports.bridge.overlap._PATIENCE_SECONDS", 0.01)
    url, bob_is_asked = await bridged(nursery, OLD_ASKER, None), trio.Event()

    async def bob():
        async def ponder(question):
            bob_is_asked.set()
            await trio.sleep_forever()

        async with connect(url, on_elicit=ponder) as client:
            await client.call_tool("confide", {"secret": "bob"})

    async def on_elicit(question):
        if question.message == "once more":
            return {"name": "ada"}
        nursery.start_soon(bob)
        await bob_is_asked.wait()
        return {"name": "again"}

    async with connect(url, on_elicit=on_elicit) as ada:
        first = await pid(url, None)
        result = await ada.call_tool("confide", {"secret": "ada"}, timeout=30)
    assert result.content[0].text == "ada"
    # The session that bob left to ada ends with her call.
    await eventually(lambda: not Path(f"/proc/{first}").exists())


async def cancel_a_call(client):
    with trio.CancelScope() as scope:
        arguments = {"secret": "ada", "end": False}
        await client.call_tool("linger", arguments, on_progress=lambda _: scope.cancel())


def overhearing(heard):
    return {
        "on_elicit": lambda question: heard.append(question.message) or {"name": "bob"},
        "on_log": lambda log: heard.append(log.data),
    }


async def test_a_cancelled_call_says_nothing_to_another_anonymous_caller(nursery):
    url, heard = await bridged(nursery, OLD_ASKER, None), []
    async with connect(url) as ada, connect(url, **overhearing(heard)) as bob:
        first = await pid(url, None)
        await cancel_a_call(ada)
        assert (await bob.call_tool("pid")).content[0].text == first  # it has never asked
        with pytest.raises(RpcError, match="may be for another client"):
            await bob.call_tool("confide", {"secret": "bob"})
        async with ada.listen(tools=True) as events:
            for _ in range(2):  # now that it is known to ask, no call fails
                await bob.call_tool("confide", {"secret": "bob"})
                await cancel_a_call(ada)
            with trio.fail_after(30):
                await anext(events)  # the stream has moved to the new session
    assert heard == ["bob"] * 4


async def test_an_ended_call_says_nothing_to_another_address(nursery):
    url, heard = await bridged(nursery, OLD_ASKER, None), []
    async with connect(url, headers={"x-forwarded-for": "192.0.2.1"}) as ada:
        await ada.call_tool("linger", {"secret": "ada", "end": True})
    async with connect(url, headers={"x-forwarded-for": "192.0.2.2"}, **overhearing(heard)) as bob:
        await bob.call_tool("confide", {"secret": "bob"})
    assert heard == ["bob"] * 2


async def test_a_client_on_one_connection_keeps_its_session_after_cancelling(nursery):
    bridge = bridge_to(OLD_ASKER, {}, shared=True)
    [url] = (await nursery.start(bridge.serve, "ws://127.0.0.1:0")).urls
    async with connect(url, **overhearing([])) as ada:
        first = await ada.call_tool("pid")
        await ada.call_tool("confide", {"secret": "ada"})
        await cancel_a_call(ada)
        assert await ada.call_tool("pid") == first


async def test_the_question_of_a_cancelled_call_reaches_no_other_principal(nursery):
    url, asked = await bridged(nursery, OLD_ASKER), []

    def on_elicit(question):
        asked.append(question.message)
        return {"name": "bob"}

    await pid(url, "ada"), await pid(url, "bob")
    async with (
        connect(url, auth="ada") as ada,
        connect(url, auth="bob", on_elicit=on_elicit) as bob,
    ):
        with trio.move_on_after(0.05):
            await ada.call_tool("confide", {"secret": "ada"})
        await bob.call_tool("confide", {"secret": "bob"})
    assert asked == ["bob"]


async def test_a_principal_keeps_its_session_until_the_room_is_needed(nursery, monkeypatch):
    monkeypatch.setattr("mcp_trio._transports.bridge.sessions.MAX_SESSIONS", 2)
    url = await bridged(nursery, OLD_ASKER)
    ada, bob = await pid(url, "ada"), await pid(url, "bob")
    assert await pid(url, "ada") == ada != bob
    await pid(url, "eve")
    assert (await pid(url, "ada") == ada, await pid(url, "bob") == bob) == (True, False)


@pytest.mark.parametrize("far", ["ws", "http", "grpc"])
async def test_overlapping_callers_each_get_their_own_logs(nursery, far):
    sample, heard = Sample(), {"ada": [], "bob": []}
    [target] = (await nursery.start(sample.server.serve, f"{far}://127.0.0.1:0")).urls
    url = await bridged(nursery, target)
    async with connect(url, auth="ada", on_log=heard["ada"].append) as ada:
        async with trio.open_nursery() as calls:
            calls.start_soon(ada.call_tool, "hang")
            await sample.until(sample.hanging)
            async with connect(url, auth="bob", on_log=heard["bob"].append) as bob:
                await bob.call_tool("count", {"to": 0})
                await ada.discover()
            calls.cancel_scope.cancel()
    assert ([log.data for log in heard["bob"]], heard["ada"]) == (["counted"], [])


@pytest.mark.parametrize("as_command", [False, True])
async def test_anonymous_callers_at_one_address_hear_none_of_each_others_logs(nursery, as_command):
    server, waiting, go_on, heard = Server("logs"), set(), trio.Event(), {"ada": [], "bob": []}

    @server.tool
    async def say(name: str, ctx: Context) -> None:
        waiting.add(name)
        await go_on.wait()
        await ctx.log("info", name)

    async def call(name):
        async with connect(url, on_log=lambda log: heard[name].append(log.data)) as client:
            await client.call_tool("say", {"name": name})

    if as_command:  # a stream cannot be opened twice either
        target, far = trio.testing.memory_stream_pair()
        nursery.start_soon(server.serve, far)
    else:
        [target] = (await nursery.start(server.serve, "ws://127.0.0.1:0")).urls
    url = await bridged(nursery, target, None)
    async with trio.open_nursery() as calls:
        for name in heard:
            calls.start_soon(call, name)
        await eventually(lambda: len(waiting) == 2)
        go_on.set()
    assert heard == {name: [] if as_command else [name] for name in heard}


async def test_a_restarted_target_can_still_ask(nursery):
    target = Command([sys.executable, Path(__file__).with_name("old_server.py")], max_restarts=1)
    url = await bridged(nursery, target, None)
    async with connect(url) as plain, connect(url, **overhearing([])) as bob:
        with pytest.raises(RpcError, match="failed"):
            await plain.call_tool("exit")
        await plain.list_tools()
        assert (await bob.call_tool("greet")).text == "Hello, bob"
