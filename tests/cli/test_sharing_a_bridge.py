"""On a shared connection, a target's logs and an older one's questions name no call."""

import sys
from pathlib import Path

import pytest
import trio

from mcp_trio import Command, Http, Principal, RpcError, connect
from mcp_trio._transports.bridge import bridge_to
from tests.embedding.sample import Sample

ANY_PORT = "http://127.0.0.1:0/mcp"
OLD_ASKER = Command([sys.executable, Path(__file__).with_name("old_asker.py")])


async def anyone(token):
    return Principal(token)


async def bridged(nursery, target, auth=anyone):
    bridge = bridge_to(target, {}, shared=True)
    return (await nursery.start(bridge.serve, Http(ANY_PORT, auth=auth))).urls[0]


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


async def test_a_second_question_follows_its_own_call(nursery):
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
        result = await ada.call_tool("confide", {"secret": "ada"}, timeout=30)
    assert result.content[0].text == "ada"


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
    monkeypatch.setattr("mcp_trio._transports.bridge.sharing.MAX_SESSIONS", 2)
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
