"""Each of a server's limits on a size or a count, at its value and just past it."""

import json

import trio

from mcp_trio import Limits
from mcp_trio.testing import request
from tests.http.raw import Wire, call, post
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


CHECKS = [
    *(max_message_bytes, max_buffered_bytes, max_head_bytes, max_in_flight, max_calls),
    *(max_threads, max_subscriptions, max_subscription_uris, max_filter_bytes),
    *(max_parked_calls, max_tasks, max_connections),
]


async def each_limit(short, seed, row):
    for check in CHECKS:
        name = check.__name__
        related = {name, "max_message_bytes"} if check is max_buffered_bytes else {name}
        settings = {key: SMALL[key] for key in SMALL.keys() & related if short}
        settings |= {"idle_timeout": 600, "keepalive_interval": 600}  # no timer plays a part
        limits = Limits(**settings)
        with served("ws", "unix", limits=settings) as server, trio.fail_after(300):
            async with crowd(server) as peers:
                await check(server, peers, getattr(limits, name), limits)
    row("Limits at their value and just past it", f"{len(CHECKS)} limits hold exactly")
