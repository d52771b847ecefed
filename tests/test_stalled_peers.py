"""Peers that stall cannot keep the byte budget, or lose a reply that they are still reading."""

import json
from urllib.parse import urlsplit

import pytest
import trio
import trio.testing

from mcp_trio import Limits, RpcError, Server, connect
from mcp_trio._protocol import budget
from mcp_trio._transports import listener
from mcp_trio.testing import request
from tests.http.raw import call, dial, post
from tests.serving import eventually, serving, text_of
from tests.soak.wire import calls, crowd, framed

MB = 1_000_000
ADDRESSES = [f"{scheme}://127.0.0.1:0" for scheme in ("http", "ws", "grpc")]  # on one port


@pytest.fixture
def clock(monkeypatch):
    """The budget's clock, which moves only when a test adds to it."""
    now = [0]
    monkeypatch.setattr(budget, "monotonic", lambda: now[0])
    return now


def make_server(**limits):
    server = Server("test", limits=Limits(**limits))
    server.add_tool(lambda text="", times=1: text * times, name="echo", thread=False)
    return server


class Dialer:
    def __init__(self, running):
        self._port = urlsplit(running.url).port

    async def dial(self, scheme):
        return await trio.open_tcp_stream("127.0.0.1", self._port)


async def is_served(running, size):
    async with connect(running.url) as client:
        try:
            return text_of(await client.call_tool("echo", {"text": "x" * size})) == "x" * size
        except RpcError as error:
            return {"max_buffered_bytes": False}[error.data["limit"]]


@pytest.mark.parametrize(
    ("scheme", "fault"),
    [(scheme, "never reads") for scheme in ("http", "h2", "ws", "grpc")]
    + [(scheme, "never finishes") for scheme in ("http", "ws")],
)
async def test_a_stalled_peer_makes_room_for_a_large_call(clock, scheme, fault):
    if fault == "never reads":
        data = calls(scheme, 1, "echo", text="x", times=15 * MB)
    else:
        data = framed(scheme, call(text="x" * 15 * MB))[:-1]
    async with serving(make_server(max_buffered_bytes=16 * MB), *ADDRESSES) as running:
        async with crowd(Dialer(running)) as peers:
            await peers.join(scheme, data)
            await eventually(lambda: running.statistics().buffered_bytes >= 15 * MB)
            await trio.testing.wait_all_tasks_blocked(0.02)
            assert not await is_served(running, 2 * MB)
            clock[0] += 2
            assert await is_served(running, 2 * MB)
            await eventually(lambda: running.statistics().buffered_bytes == 0)


async def test_the_only_peer_of_a_stream_is_not_evicted(clock):
    server, (ours, theirs) = make_server(max_buffered_bytes=MB), trio.testing.lockstep_stream_pair()
    async with serving(server, "http://127.0.0.1:0", theirs) as running:
        await ours.send_all(calls("unix", 1, "echo", text="x", times=900_000))
        await eventually(lambda: running.statistics().buffered_bytes)
        clock[0] += 2
        assert not await is_served(running, 200_000)
        assert await ours.receive_some()


async def test_small_replies_that_nobody_reads_are_bounded(clock, monkeypatch):
    monkeypatch.setattr(budget, "_OVERDRAFT_BYTES", MB)
    async with serving(make_server(max_buffered_bytes=MB)) as running:
        async with crowd(Dialer(running)) as peers:
            for _ in range(5):
                await peers.join("http", calls("http", 200, "echo", text="x", times=60_000))
            await trio.testing.wait_all_tasks_blocked(0.05)
            assert MB < running.statistics().buffered_bytes <= 2 * MB


async def test_requests_behind_the_last_one_do_not_destroy_its_reply():
    async with serving(make_server()) as running, dial(running) as wire:
        await wire.send(post(call(text="x", times=8 * MB), connection="close"))
        reply = await wire.head()
        await wire.send(post())
        assert len((await wire.read_until(reply)).body) > 8 * MB


async def test_a_pipelining_client_gets_every_reply_however_late_it_reads():
    server = make_server(max_unsent_bytes=1000, head_timeout=0.5)
    async with serving(server) as running, dial(running) as wire:
        await wire.send(calls("http", 12, "echo", text="x", times=MB))
        await trio.sleep(0.6)
        assert running.statistics().buffered_bytes < 3 * MB
        assert [(await wire.reply()).json["id"] for _ in range(12)] == list(range(12))


async def test_a_socket_that_fails_just_after_accept_is_closed(monkeypatch):
    def refuse(accepted):
        kept.append(accepted)
        raise OSError("Invalid argument")

    kept = []
    monkeypatch.setattr(listener, "SocketStream", refuse)
    async with serving(make_server()) as running, dial(running) as wire:
        assert await wire.is_closed()


async def test_a_flood_of_replies_is_counted_while_it_is_made():
    server, counted = Server("flood"), []

    @server.tool
    async def reply() -> str:
        counted.append(running.statistics().buffered_bytes)
        return "x" * 60_000

    ours, theirs = trio.testing.lockstep_stream_pair()
    async with serving(server, theirs) as running:
        lines = (json.dumps(request("tools/call", {"name": "reply"}, id=n)) for n in range(300))
        await ours.send_all("".join(f"{line}\n" for line in lines).encode())
        await eventually(lambda: len(counted) == 300)
        await ours.aclose()
    assert max(counted) > 150 * 60_000
