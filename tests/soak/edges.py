"""Each limit on a size or a count, at its value and just past it."""

import dataclasses
import json

import pytest
import trio

from mcp_trio import InvalidResponse, Limits, types
from mcp_trio.testing import request
from tests.http.raw import Wire, call, post
from tests.legacy.older import initialize
from tests.legacy.test_http_sessions import old
from tests.raw_websocket import RawSocket
from tests.soak.rig import served
from tests.soak.wire import LISTEN, crowd, framed

SMALL = {
    "max_message_bytes": 1 << 20,
    "max_buffered_bytes": 4 << 20,
    "max_in_flight": 64,
    "max_calls": 256,
    "max_subscriptions": 256,
    "max_connections": 256,
    "max_parked_calls": 64,
    "max_tasks": 64,
    "max_sessions": 64,
    "max_list_pages": 64,
}
# What other limits must be, for one to be reached.
_ROOM = {
    "max_pending_events": {"max_subscription_uris": 2048},
    "max_list_pages": {"page_size": 1},
}
_CAPABLE = {"elicitation": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}


def _nap(size=None):
    """A call that never ends, of exactly `size` bytes."""
    padding = size - len(json.dumps(_nap())) if size else 0
    return call("nap", text="x" * padding, seconds=3600)


def _listen(uris):
    return request("subscriptions/listen", {"notifications": {"resourceSubscriptions": uris}})


async def _send_lines(peers, messages, per_connection):
    lines = [framed("unix", message | {"id": id}) for id, message in enumerate(messages)]
    starts = range(0, len(lines), per_connection)
    return [await peers.join("unix", b"".join(lines[i : i + per_connection])) for i in starts]


async def _first_answer(peers, scheme, message):
    stream = await peers.join(scheme, framed(scheme, message))
    if scheme == "http":
        return (await Wire(stream).reply()).body
    return (await RawSocket(stream).frame())[1] if scheme == "ws" else await stream.receive_some()


async def _call(server, name, **arguments):
    async with server.connect() as client:
        assert not (await client.call_tool(name, arguments)).is_error


async def _read_until(stream, wanted):
    received = bytearray()
    while wanted not in received:
        received += (data := await stream.receive_some())
        assert data
    return received


async def _reply_overhead(peers):
    return len(await _first_answer(peers, "unix", call(text="")))


async def _leave_unsent(server, peers, stream, size):
    """Have the server hold exactly `size` bytes for a peer, beyond what the kernel takes."""
    overhead, held = await _reply_overhead(peers), 0
    while held < size:
        more = min(size - held, 60_000 if size - held > 61_000 else size)
        await stream.send_all(framed("unix", call(text="x", times=more - overhead)))
        await trio.sleep(0.05)
        held = (await server.holdings())["buffered_bytes"]
    assert held == size


async def max_message_bytes(server, peers, limit, limits):
    for scheme in ("http", "ws", "unix"):
        for size, expected in (limit, b'"text":""'), (limit + 1, b"max_message_bytes"):
            padding = size - len(json.dumps(call(text="", times=0)))
            assert expected in await _first_answer(peers, scheme, call(text="x" * padding, times=0))


async def max_buffered_bytes(server, peers, limit, limits):
    size = limits.max_message_bytes
    for count in range(1, limit // size + 1):
        await peers.join("http", post(_nap(size)))
        await server.until(lambda held, count=count: held["calls"] == count + 1)
    assert (await server.holdings())["buffered_bytes"] == limit
    assert b"max_buffered_bytes" in await _first_answer(peers, "http", _nap(65_537))
    await peers.join("http", post(_nap(65_536)))
    await server.until(lambda held: held["calls"] == count + 2)


async def max_unsent_bytes(server, peers, limit, limits):
    for size, started in (limit, 1), (limit + 1, 0):
        stream = await peers.join("unix")
        await _leave_unsent(server, peers, stream, size)
        await stream.send_all(framed("unix", _nap()))
        await trio.sleep(0.1)
        assert (await server.holdings())["calls"] == 1 + started
        while (await server.holdings())["buffered_bytes"]:
            await stream.receive_some(limit)
        await server.until(lambda held: held["calls"] == 2)
        await stream.aclose()
        await server.until(lambda held: held["calls"] == 1)


async def max_head_bytes(server, peers, limit, limits):
    usual = post(padding="").index(b"\r\n\r\n") + 4
    for size, status in (limit, 200), (limit + 1, 431):
        stream = await peers.join("http", post(padding="x" * (size - usual)))
        assert (await Wire(stream).reply()).status == status


async def max_in_flight(server, peers, limit, limits):
    [stream] = await _send_lines(peers, [_nap()] * (limit + 1), limit + 1)
    refusal = json.loads(await stream.receive_some())
    assert (refusal["id"], refusal["error"]["data"]["limit"]) == (limit, "max_in_flight")
    assert (await server.holdings())["calls"] == limit + 1


async def max_calls(server, peers, limit, limits):
    await _send_lines(peers, [_nap()] * (limit - 1), limits.max_in_flight)
    await server.until(lambda held: held["calls"] == limit)
    [stream] = await _send_lines(peers, [_nap(), _nap()], 2)
    refusal = json.loads(await stream.receive_some())
    assert (refusal["id"], refusal["error"]["data"]["limit"]) == (1, "max_calls")


async def max_threads(server, peers, limit, limits):
    await _send_lines(peers, [call("block", seconds=3600)] * (limit + 1), limit + 1)
    await server.until(lambda held: held["calls"] == limit + 2 and held.get("threads") == limit)
    await trio.sleep(0.1)
    assert (await server.holdings())["threads"] == limit


async def max_subscriptions(server, peers, limit, limits):
    await _send_lines(peers, [LISTEN] * limit, limits.max_in_flight)
    await server.until(lambda held: held["subscriptions"] == limit)
    assert b"max_subscriptions" in await _first_answer(peers, "unix", LISTEN)


async def max_subscription_uris(server, peers, limit, limits):
    for count, expected in (limit, b"acknowledged"), (limit + 1, b"max_subscription_uris"):
        uris = [f"notes://{number}" for number in range(count)]
        assert expected in await _first_answer(peers, "unix", _listen(uris))


async def max_filter_bytes(server, peers, limit, limits):
    usual = len('{"resourceSubscriptions":[""]}')
    for size, expected in (limit, b"acknowledged"), (limit + 1, b"max_filter_bytes"):
        uri = "notes://".ljust(size - usual, "x")
        assert expected in await _first_answer(peers, "unix", _listen([uri]))


async def max_pending_events(server, peers, limit, limits):
    for count, expected in (limit, f'//{limit - 1}"'), (limit + 1, "max_pending_events"):
        uris = [f"notes://{number}" for number in range(count)]
        stream = await peers.join("unix", framed("unix", _listen(uris) | {"id": "listen"}))
        await _read_until(stream, b"\n")
        await _leave_unsent(server, peers, stream, limits.max_unsent_bytes + 1)
        await _call(server, "touch_all", uris=uris + uris)  # repeats are merged
        events = await _read_until(stream, expected.encode())
        assert (events.count(b"resources/updated") == limit) == (count == limit)
        await stream.aclose()


async def _one_callers_share(peers, limit, name, tool, **arguments):
    """One caller gets three quarters of a table, so that others still find room."""
    params = {"name": tool, "arguments": {"text": "", **arguments}}
    wire, message = (
        Wire(await peers.join("http")),
        request("tools/call", params, capabilities=_CAPABLE),
    )
    for _ in range(limit * 3 // 4):
        assert "result" in (await wire.exchange(post(message))).json
    assert name.encode() in (await wire.exchange(post(message))).body


async def max_parked_calls(server, peers, limit, limits):
    await _one_callers_share(peers, limit, "max_parked_calls", "ask")


async def max_tasks(server, peers, limit, limits):
    await _one_callers_share(peers, limit, "max_tasks", "nap_as_task", seconds=3600)


async def max_connections(server, peers, limit, limits):
    async def holdings():
        return (await asker.exchange(post(call("holdings")))).json["result"]["structuredContent"]

    oldest, asker = Wire(await peers.join("http")), Wire(await peers.join("http"))
    await oldest.exchange(post(call(text="")))
    for count in range(limit - 2, 0, -1):
        await peers.join("http", post(LISTEN))
        while count % 250 == 1 and (await holdings())["subscriptions"] < limit - 1 - count:
            pass  # each round trip gives the server time
    assert (await holdings())["connections"] == limit
    assert (await Wire(await peers.join("http")).exchange(post(call(text="")))).status == 200
    assert await oldest.is_closed()


async def max_sessions(server, peers, limit, limits):
    """One caller's share is three quarters. A session with a stream open is not idle."""
    wire, streams = Wire(await peers.join("http")), []
    for _ in range(limit * 3 // 4):
        session = (await wire.exchange(old(initialize()))).headers["mcp-session-id"]
        streams.append(await peers.join("http", old(None, session, "GET")))
        assert (await Wire(streams[-1]).head("GET")).status == 200
    refusal = await wire.exchange(old(initialize()))
    assert (refusal.status, b"max_sessions" in refusal.body) == (503, True)
    await streams[-1].aclose()
    await trio.sleep(0.1)
    for sent, status in (old(initialize()), 200), (old(None, session, "DELETE"), 404):
        assert (await Wire(await peers.join("http")).exchange(sent)).status == status


async def page_size(server, peers, limit, limits):
    for count in limit, limit + 1:
        await _call(server, "have_prompts", count=count)
        async with server.connect() as client:
            page = await client.page(types.ListPromptsResult)
        assert (len(page.prompts), page.next_cursor is None) == (limit, count == limit)


async def client_max_message_bytes(server, peers, limit, limits):
    limit //= 2  # or the server would refuse first
    times = limit - (await _reply_overhead(peers) - len("\n"))
    for scheme in ("http", "ws", "unix", "grpc"):
        async with server.connect(scheme, limits=Limits(max_message_bytes=limit)) as client:
            await client.call_tool("echo", {"text": "x", "times": times})
            with pytest.raises(InvalidResponse, match="max_message_bytes"):
                await client.call_tool("echo", {"text": "x", "times": times + 1})


async def client_max_pending_events(server, peers, limit, limits):
    """Another call shares the connection, so the client cannot just stop reading."""

    async def hear(count):
        uris = [f"notes://{number}" for number in range(count)]
        async with server.connect("unix") as client, client.listen(resources=uris) as events:
            await client.call_tool("touch_all", {"uris": uris})
            await client.call_tool("touch_all", {"uris": uris[:1]})
            with trio.move_on_after(0.5):
                return len([event async for event in events])

    assert await hear(limit) is None  # it goes on
    with pytest.raises(InvalidResponse, match="max_pending_events"):
        await hear(limit + 1)


async def client_max_input_rounds(server, peers, limit, limits):
    async with server.connect(on_elicit=lambda question: {"value": ""}) as client:
        assert not (await client.call_tool("ask", {"text": "", "times": limit})).is_error
        with pytest.raises(InvalidResponse, match="max_input_rounds"):
            await client.call_tool("ask", {"text": "", "times": limit + 1})


async def client_max_list_pages(server, peers, limit, limits):
    async with server.connect(limits=limits) as client:
        await _call(server, "have_prompts", count=limit)
        assert len(await client.list_prompts()) == limit
        await _call(server, "have_prompts", count=limit + 1)
        with pytest.raises(InvalidResponse, match="max_list_pages"):
            await client.list_prompts()


CHECKS = [
    *(max_message_bytes, max_buffered_bytes, max_unsent_bytes, max_head_bytes, max_in_flight),
    *(max_calls, max_threads, max_subscriptions, max_subscription_uris, max_filter_bytes),
    *(max_pending_events, max_parked_calls, max_tasks, max_connections, max_sessions, page_size),
    *(client_max_message_bytes, client_max_pending_events),
    *(client_max_input_rounds, client_max_list_pages),
]


async def each_limit(short, seed, row):
    names = [check.__name__.removeprefix("client_") for check in CHECKS]
    assert set(names) == {field.name for field in dataclasses.fields(Limits) if field.type is int}
    for check, name in zip(CHECKS, names, strict=True):
        related = {name, "max_message_bytes"} if check is max_buffered_bytes else {name}
        settings = {key: SMALL[key] for key in SMALL.keys() & related if short}
        settings |= {"idle_timeout": 600, "keepalive_interval": 600}  # no timer plays a part
        settings |= _ROOM.get(name, {})
        limits, older = Limits(**settings), check is max_sessions
        schemes = ("ws", "unix") if older else ("ws", "unix", "grpc")
        with served(*schemes, limits=settings, older=older) as server, trio.fail_after(300):
            async with crowd(server) as peers:
                await check(server, peers, getattr(limits, name), limits)
    row(
        "Limits at their value and just past it",
        f"{len(CHECKS)} checks of {len(set(names))} limits",
    )
