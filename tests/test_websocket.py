"""The WebSocket server against raw frames. What all transports share is in test_contract.py."""

import json
import math
import tracemalloc

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_trio import Context, Limits, Server, WebSocket, connect
from mcp_trio._protocol.budget import Budget
from mcp_trio._transports.websocket.meter import Meter
from mcp_trio.testing import request
from tests.raw_websocket import (
    BINARY,
    CLOSE,
    CONTINUATION,
    PING,
    PONG,
    TEXT,
    frame,
    header,
    upgrading,
)
from tests.serving import eventually, serving, text_of

ADDRESS = "ws://127.0.0.1:0/mcp"
NO_ROOM = "max_buffered_bytes"
INITIALIZE = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "old", "version": "1"},
    },
}


def app(**limits):
    server = Server("ws", limits=Limits(**limits))

    @server.tool
    async def echo(text: str, times: int = 1) -> str:
        return text * times

    @server.tool
    async def tenant(ctx: Context) -> str:
        return ctx.headers["x-tenant"]

    server.add_tool(trio.sleep_forever, name="wait")
    return server


def echo(text, id=1, **more):
    return request("tools/call", {"name": "echo", "arguments": {"text": text, **more}}, id=id)


async def echoed(raw):
    return (await raw.message())["result"]["content"][0]["text"]


async def skip(clock, seconds):
    await trio.testing.wait_all_tasks_blocked()
    clock.jump(seconds)


@pytest.fixture(autouse=True)
def no_failure_is_logged(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if each.levelname == "ERROR"]


async def test_the_upgrade_gives_the_accept_key_of_rfc_6455_and_no_extension():
    changes = {
        "Upgrade": "WebSocket",
        "Connection": "keep-alive, upgrade",
        "Sec-WebSocket-Protocol": "chat, mcp",
        "Sec-WebSocket-Extensions": "permessage-deflate",
        "Origin": "http://localhost:5173",
    }
    async with serving(app(), ADDRESS) as running:
        async with upgrading(running.url, changes, line="GET /mcp/?a=b HTTP/1.1") as raw:
            assert raw.status == 101
            assert "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=" in raw.received_head
            assert "Sec-WebSocket-Protocol: mcp\r\n" in raw.received_head
            assert "deflate" not in raw.received_head


@pytest.mark.parametrize(
    ("line", "changes", "status", "words"),
    [
        ("GET /other HTTP/1.1", {}, 404, "/mcp"),
        ("POST /mcp HTTP/1.1", {}, 405, "WebSocket"),
        ("GET /mcp HTTP/1.0", {}, 400, "HTTP/1.1"),
        (None, {"Origin": "https://example.com"}, 403, "allowed_origins"),
        (None, {"Origin": "null"}, 403, "allowed_origins"),
        (None, {"Host": "example.com"}, 403, "allowed_hosts"),
        (None, {"Host": None}, 400, "Host"),
        (None, {"Upgrade": None}, 426, "ws://"),
        (None, {"Connection": "keep-alive"}, 400, "Connection"),
        (None, {"Sec-WebSocket-Version": "8"}, 426, "13"),
        (None, {"Sec-WebSocket-Key": "short"}, 400, "Key"),
        (None, {"Sec-WebSocket-Protocol": None}, 400, "subprotocol"),
        (None, {"Sec-WebSocket-Protocol": "mcp2"}, 400, "subprotocol"),
        (None, {"Padding": "x" * 20_000}, 431, "max_head_bytes"),
    ],
)
async def test_a_refused_upgrade_says_why(line, changes, status, words):
    async with serving(app(), ADDRESS) as running:
        async with upgrading(running.url, changes, line=line or "GET /mcp HTTP/1.1") as raw:
            assert raw.status == status
            length = raw.received_head.partition("content-length: ")[2].split()[0]
            assert words in (await raw.read(int(length))).decode()


async def test_a_listed_origin_is_admitted_and_handlers_see_the_upgrades_headers():
    endpoint = WebSocket(ADDRESS, allowed_origins=["https://example.com"])
    headers = {"Origin": "https://example.com", "X-Tenant": "blue"}
    async with serving(app(), endpoint) as running, connect(running.url, headers=headers) as client:
        assert text_of(await client.call_tool("tenant")) == "blue"


async def test_a_message_sent_with_the_upgrade_is_not_lost():
    async with serving(app(), ADDRESS) as running:
        async with upgrading(running.url, then=frame(TEXT, echo("early"))) as raw:
            assert await echoed(raw) == "early"


async def test_fragments_may_split_characters_and_have_pings_between_them():
    message = json.dumps(echo("é🦉"), ensure_ascii=False, indent=2).encode()
    async with serving(app(), ADDRESS) as running, upgrading(running.url) as raw:
        await raw.send(frame(TEXT, last=False) + frame(PING, b"between"))
        assert await raw.frame() == (PONG, b"between")
        for byte in message:
            await raw.send(frame(CONTINUATION, bytes([byte]), last=False))
        await raw.send(frame(CONTINUATION))
        assert await echoed(raw) == "é🦉"


async def test_thousands_of_frames_in_one_read_all_arrive():
    calls = b"".join(frame(PONG) * 9 + frame(TEXT, echo("x", id)) for id in range(300))
    async with serving(app(), ADDRESS) as running, upgrading(running.url, then=calls) as raw:
        assert {(await raw.message())["id"] for _ in range(300)} == set(range(300))


async def test_bad_json_gets_an_error_and_the_connection_goes_on():
    async with serving(app(), ADDRESS) as running, upgrading(running.url) as raw:
        await raw.send(frame(TEXT, b"{") + frame(TEXT) + frame(TEXT, echo("next")))
        assert [(await raw.message())["error"]["code"] for _ in range(2)] == [-32700, -32700]
        assert await echoed(raw) == "next"


@pytest.mark.parametrize(
    ("data", "code"),
    [
        pytest.param(frame(CLOSE, (1000).to_bytes(2)), 1000, id="close"),
        pytest.param(frame(TEXT, b"{}", masked=False), 1002, id="no mask"),
        pytest.param(frame(3), 1002, id="unknown opcode"),
        pytest.param(frame(0x40 | TEXT), 1002, id="compressed"),
        pytest.param(frame(CONTINUATION), 1002, id="stray continuation"),
        pytest.param(header(PING, 2**40), 1002, id="long ping"),
        pytest.param(frame(BINARY, b"{}"), 1003, id="binary"),
        pytest.param(frame(TEXT, b'"\xff"'), 1007, id="not UTF-8"),
        pytest.param(header(TEXT, 2**40), 1009, id="only the header"),
        pytest.param(frame(TEXT, "é".encode() * 501), 1009, id="bytes, not characters"),
        pytest.param((frame(TEXT, b"x" * 1001) + frame(PING)) * 2, 1009, id="then a ping"),
        pytest.param(
            frame(TEXT, b"x" * 600, last=False) + frame(CONTINUATION, b"x" * 600), 1009, id="parts"
        ),
        pytest.param(
            frame(TEXT, last=False) + frame(CONTINUATION, last=False) * 5000, 1009, id="empty parts"
        ),
    ],
)
async def test_a_close_has_its_code_and_ends_only_that_connections_calls(data, code):
    async with serving(app(max_message_bytes=1000), ADDRESS) as running:
        async with upgrading(running.url) as other:
            async with upgrading(running.url) as raw:
                await raw.send(frame(TEXT, request("tools/call", {"name": "wait"})))
                await eventually(lambda: running.statistics().calls)
                await raw.send(data)
                assert (await raw.closing())[0] == code
                await eventually(lambda: not running.statistics().calls)
                assert await raw.stream.receive_some() == b""
            await other.send(frame(TEXT, echo("fine")))
            assert await echoed(other) == "fine"


async def test_a_message_of_exactly_the_limit_is_served():
    async with serving(app(max_message_bytes=1000), ADDRESS) as running:
        async with upgrading(running.url) as raw:
            await raw.send(frame(TEXT, json.dumps(echo("fits")).ljust(1000).encode()))
            assert await echoed(raw) == "fits"


async def test_half_a_large_message_counts_against_the_servers_budget():
    half = header(TEXT, 400_000) + b" " * 200_000
    async with serving(app(max_buffered_bytes=300_000), ADDRESS) as running:
        async with upgrading(running.url, then=half):
            await eventually(lambda: running.statistics().buffered_bytes == 200_000)
            async with connect(running.url) as small:
                assert text_of(await small.call_tool("echo", {"text": "hi"})) == "hi"
        await eventually(lambda: running.statistics().buffered_bytes == 0)


@pytest.mark.parametrize("id_first", [True, False])
@pytest.mark.parametrize("fragment", [1_000_000, 50_001])
async def test_a_message_that_finds_no_room_is_refused_alone(id_first, fragment):
    large = {key: value for key, value in echo("é" * 400_000).items() if key != "id"}
    large = {"id": 7} | large if id_first else large | {"id": 7}
    data = json.dumps(large, ensure_ascii=False).encode()
    frames = b"".join(
        frame(TEXT * (at == 0), data[at : at + fragment], last=at + fragment >= len(data))
        for at in range(0, len(data), fragment)
    )
    async with serving(app(max_buffered_bytes=300_000), ADDRESS) as running:
        async with upgrading(running.url) as raw:
            await raw.send(frame(TEXT, request("tools/call", {"name": "wait"}, id=0)))
            await raw.send(frames * 2 + frame(TEXT, echo("x" * 100_000)))
            for _ in range(2):
                refusal = await raw.message()
                assert (refusal["id"], refusal["error"]["data"]["limit"]) == (7, NO_ROOM)
            assert await echoed(raw) == "x" * 100_000
            assert (running.statistics().calls, running.statistics().buffered_bytes) == (1, 0)


async def test_a_message_that_stalls_gives_up_its_memory_and_not_its_connection(monkeypatch):
    monkeypatch.setattr("mcp_trio._protocol.budget._PATIENCE_SECONDS", 0)
    stalled = frame(TEXT, echo("x" * 2_000_000, 7))
    async with serving(app(max_buffered_bytes=2_100_000), ADDRESS) as running:
        async with upgrading(running.url) as raw, connect(running.url) as other:
            await other.discover()
            tracemalloc.start()
            try:
                await raw.send(stalled[:-1])
                await eventually(lambda: running.statistics().buffered_bytes > 2_000_000)
                await other.call_tool("echo", {"text": "x" * 150_000, "times": 0})
                assert tracemalloc.get_traced_memory()[0] < 1_500_000
            finally:
                tracemalloc.stop()
            await raw.send(stalled[-1:] + frame(TEXT, echo("next")))
            refusal = await raw.message()
            assert (refusal["id"], refusal["error"]["data"]["limit"]) == (7, NO_ROOM)
            assert await echoed(raw) == "next"


async def test_a_peer_that_does_not_read_is_not_read_either():
    async with serving(app(), ADDRESS) as running, upgrading(running.url) as raw:
        for id in range(40):
            await raw.send(frame(TEXT, echo("x", id, times=1_000_000)))
            await trio.testing.wait_all_tasks_blocked()
        assert 0 < running.statistics().buffered_bytes < 3_000_000
        assert {(await raw.message())["id"] for _ in range(40)} == set(range(40))


async def test_pongs_do_not_pile_up_for_a_peer_that_does_not_read():
    async with serving(app(), ADDRESS) as running, upgrading(running.url) as raw:
        await raw.send(frame(TEXT, echo("x", times=15_000_000)))
        await eventually(lambda: running.statistics().buffered_bytes)
        await trio.testing.wait_all_tasks_blocked()
        held = running.statistics().buffered_bytes
        await raw.send(frame(PING, b"x" * 125) * 500)
        await trio.testing.wait_all_tasks_blocked()
        assert running.statistics().buffered_bytes <= held


async def test_pongs_keep_a_quiet_connection_open_and_silence_closes_it(mock_clock):
    async with serving(app(), ADDRESS) as running, upgrading(running.url) as raw:
        for _ in range(10):
            await skip(mock_clock, 15)
            assert await raw.frame() == (PING, b"")
            await raw.send(frame(PONG))
        await skip(mock_clock, 59)
        assert await raw.frame() == (PING, b"")
        await skip(mock_clock, 1)
        assert await raw.closing() == (1001, "Pings got no answer: the limit idle_timeout is 60")


async def test_a_large_message_must_be_whole_within_the_idle_timeout(mock_clock):
    async with serving(app(), ADDRESS) as running, upgrading(running.url) as raw:
        await raw.send(frame(TEXT, b" " * 100_000, last=False))
        while running.statistics().buffered_bytes < 100_000:
            await trio.testing.wait_all_tasks_blocked(0.001)
        for _ in range(6):
            await raw.send(frame(PONG))
            await skip(mock_clock, 10)
        code, reason = await raw.closing()
        assert (code, "too slowly" in reason) == (1001, True)
        await trio.testing.wait_all_tasks_blocked()
        assert running.statistics().buffered_bytes == 0


async def test_shutdown_ends_listen_streams_and_then_closes_with_1001():
    listen = request("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
    async with serving(app(), ADDRESS) as running:
        async with upgrading(running.url) as idle, upgrading(running.url) as raw:
            await raw.send(frame(TEXT, listen))
            await raw.message()
            running.shutdown()
            assert "result" in await raw.message()
            assert (await raw.message())["params"]["reason"] == "server shutdown"
            assert [(await each.closing())[0] for each in (idle, raw)] == [1001, 1001]


async def test_an_idle_connection_makes_room_and_a_busy_one_does_not():
    async with serving(app(max_connections=2), ADDRESS) as running:
        async with upgrading(running.url) as busy, upgrading(running.url) as idle:
            await busy.send(frame(TEXT, request("tools/call", {"name": "wait"}, id=0)))
            await eventually(lambda: running.statistics().calls)
            async with upgrading(running.url) as newcomer:
                assert newcomer.status == 101
            assert await idle.stream.receive_some() == b""
            assert running.statistics().calls == 1


@pytest.mark.parametrize("legacy", [False, True])
async def test_the_handshake_era_needs_the_switch(legacy):
    async with serving(app(), WebSocket(ADDRESS, legacy=legacy)) as running:
        async with upgrading(running.url, then=frame(TEXT, INITIALIZE)) as raw:
            answer = await raw.message()
    if legacy:
        assert answer["result"]["protocolVersion"] == "2025-11-25"
    else:
        assert answer["error"]["code"] == -32022


fragments = st.lists(st.sampled_from([0, 1, 125, 126, 300, 65535, 65536]), min_size=1, max_size=3)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(fragments, max_size=4), st.booleans(), st.lists(st.integers(1, 300), max_size=30))
def test_the_meter_finds_each_message_however_the_bytes_are_cut(messages, masked, cuts):
    data = b"".join(
        frame(TEXT * (index == 0), b"\x82" * size, last=index == len(sizes) - 1, masked=masked)
        + frame(PING, b"\x82", masked=masked)
        for sizes in messages
        for index, size in enumerate(sizes)
    )
    budget = Budget(math.inf)
    meter = Meter(max(map(sum, messages), default=0), budget, pytest.fail)
    for cut in [*cuts, len(data)]:
        piece, data = data[:cut], data[cut:]
        assert meter.admit(piece) == piece
    assert (meter.messages, meter.fault, budget.used) == (len(messages), None, 0)


pieces = st.binary(max_size=12) | st.builds(
    frame, st.integers(0, 15), st.binary(max_size=6), last=st.booleans()
)


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.lists(st.lists(pieces, max_size=5), min_size=5, max_size=5))
def test_no_bytes_break_the_server_or_stay_held(connections):
    async def main():
        async with serving(app(), ADDRESS) as running:
            for sent in connections:
                async with upgrading(running.url, then=b"".join(sent)) as raw:
                    await raw.stream.send_eof()
                    async for _ in raw.stream:
                        pass
            await eventually(lambda: not running.statistics().connections)
            assert running.statistics().buffered_bytes == 0

    trio.run(main)
