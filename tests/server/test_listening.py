"""Listen streams: who hears what, and what a slow listener costs."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from mcp_trio import Limits, Principal, RpcError, Server, connect, types
from mcp_trio.testing import Harness, request

SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"


def make_server(**limits):
    server = Server("test", limits=Limits(**limits))
    server.add_tool(lambda: server.notify_resource_updated("n://a"), name="touch")
    server.add_resource("n://{name}", lambda name: name, name="note")
    return server


def listen(id=1, **wanted):
    return request("subscriptions/listen", {"notifications": wanted}, id=id)


async def test_the_acknowledgement_comes_first_and_only_granted_events_follow():
    server = make_server()
    async with Harness(server) as harness:
        wanted = {"toolsListChanged": True, "resourceSubscriptions": ["n://a"]}
        await harness.send(listen("s", promptsListChanged=True, **wanted))
        stamp = {"_meta": {SUBSCRIPTION: "s"}}
        assert (await harness.receive())["params"] == {**stamp, "notifications": wanted}
        server.add_prompt(lambda: "", name="unwanted")
        server.add_resource("n://new", lambda: "", name="unwanted")
        server.notify_resource_updated("n://b")
        server.notify_resource_updated("n://a")
        server.remove_tool("touch")
        heard = [await harness.receive() for _ in range(2)]
    assert [(event["method"], event["params"]) for event in heard] == [
        ("notifications/resources/updated", {"uri": "n://a", **stamp}),
        ("notifications/tools/list_changed", stamp),
    ]


async def test_a_def_handler_can_notify_from_its_thread():
    async with connect(make_server()) as client, client.listen(resources=["n://a"]) as events:
        await client.call_tool("touch")
        assert await anext(events) == types.ResourceUpdated("n://a")


async def test_every_one_of_many_listeners_hears_each_event_in_order():
    server = make_server()
    async with Harness(server) as harness:
        for id in range(600):
            await harness.send(listen(id, resourceSubscriptions=["n://a", "n://b"]))
            await harness.receive()
        server.notify_resource_updated("n://a")
        server.notify_resource_updated("n://b")
        heard = {id: [] for id in range(600)}
        for _ in range(1200):
            params = (await harness.receive())["params"]
            heard[params["_meta"][SUBSCRIPTION]].append(params["uri"])
    assert all(uris == ["n://a", "n://b"] for uris in heard.values())


async def test_a_slow_listener_has_repeats_merged_and_loses_no_change():
    server = make_server(max_unsent_bytes=1)
    async with Harness(server) as harness:
        await harness.send(listen(resourceSubscriptions=["n://a", "n://b"]))
        await wait_all_tasks_blocked()
        for uri in ["n://a"] * 1000 + ["n://b"]:
            server.notify_resource_updated(uri)
        _, *events = [await harness.receive() for _ in range(3)]
    assert [event["params"]["uri"] for event in events] == ["n://a", "n://b"]


async def test_a_listener_too_far_behind_is_ended_with_an_error_and_a_cancellation():
    server, uris = (
        make_server(max_unsent_bytes=1, max_pending_events=2),
        ["n://a", "n://b", "n://c"],
    )
    async with Harness(server) as harness:
        await harness.send(listen(resourceSubscriptions=uris))
        await wait_all_tasks_blocked()
        for uri in uris:
            server.notify_resource_updated(uri)
            await wait_all_tasks_blocked()
        with trio.fail_after(5):
            while "error" not in (response := await harness.receive()):
                pass
        assert "max_pending_events" in response["error"]["message"]
        assert (await harness.receive())["method"] == "notifications/cancelled"


@pytest.mark.parametrize(
    ("limit", "value", "uris"),
    [
        ("max_subscriptions", 1, ["n://a"]),
        ("max_subscription_uris", 1, ["n://a", "n://b"]),
        ("max_filter_bytes", 100, ["n://" + "a" * 100]),
    ],
)
async def test_a_listen_past_a_limit_is_refused_by_name(limit, value, uris):
    async with connect(make_server(**{limit: value})) as client, client.listen(resources=["n://a"]):
        with pytest.raises(RpcError, match=limit):
            async with client.listen(resources=uris):
                pass


async def test_a_resource_that_gains_scopes_is_not_reported_to_an_earlier_listener():
    server = make_server()
    async with connect(server, auth=Principal("eve")) as client:
        async with client.listen(resources=["diary://a", "n://a"]) as events:
            server.add_resource("diary://a", lambda: "", name="diary", scopes=["read"])
            server.notify_resource_updated("diary://a")
            server.notify_resource_updated("n://a")
            assert await anext(events) == types.ResourceUpdated("n://a")


@pytest.mark.parametrize(
    ("change", "wanted", "event"),
    [
        (lambda s: s.add_tool(lambda: "", name="new"), "tools", types.ToolListChanged()),
        (lambda s: s.add_prompt(lambda: "", name="new"), "prompts", types.PromptListChanged()),
        (lambda s: s.remove_prompt("old"), "prompts", types.PromptListChanged()),
        (
            lambda s: s.add_resource("n://", lambda: "", name="new"),
            "resource_list",
            types.ResourceListChanged(),
        ),
        (lambda s: s.remove_resource("n://{name}"), "resource_list", types.ResourceListChanged()),
        (Server.notify_resource_list_changed, "resource_list", types.ResourceListChanged()),
    ],
    ids=range(6),
)
async def test_each_change_to_a_list_is_heard(autojump_clock, change, wanted, event):
    server = make_server()
    server.add_prompt(lambda: "", name="old")
    async with connect(server) as client, client.listen(**{wanted: True}) as events:
        change(server)
        with trio.fail_after(1):
            assert await anext(events) == event
