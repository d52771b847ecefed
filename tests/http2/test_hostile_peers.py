"""Malformed frames and floods cost their own connection, and nothing else."""

import logging

import pytest
import trio
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

from tests.grpc.served import App
from tests.http2.peer import connected

DATA, HEADERS, PRIORITY, RESET, SETTINGS, _, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
CALM = ErrorCodes.ENHANCE_YOUR_CALM


def frame(kind, body=b"", *, stream=0, flags=0, length=None):
    length = len(body) if length is None else length
    return length.to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + body


BAD_BYTES = {
    "pings": (frame(PING, bytes(8)) * 4000, CALM),
    "settings": (frame(SETTINGS) * 4000, CALM),
    "resets": (frame(RESET, bytes(4), stream=99) * 4000, CALM),
    "window updates": (frame(WINDOW_UPDATE, (1).to_bytes(4)) * 4000, CALM),
    "empty data": (frame(DATA, stream=1) * 4000, CALM),
    "unknown frames": (frame(200) * 4000, CALM),
    "long continuations": (
        frame(HEADERS, stream=3) + frame(CONTINUATION, bytes(16_000), stream=3) * 5,
        CALM,
    ),
    "empty continuations": (
        frame(HEADERS, stream=3) + frame(CONTINUATION, stream=3) * 100,
        ErrorCodes.PROTOCOL_ERROR,
    ),
    "a huge length": (frame(DATA, stream=1, length=2**24 - 1), ErrorCodes.FRAME_SIZE_ERROR),
    "a short goaway": (frame(GOAWAY, b"x"), ErrorCodes.FRAME_SIZE_ERROR),
    "bad hpack": (frame(HEADERS, b"\xff" * 9, stream=3, flags=4), ErrorCodes.PROTOCOL_ERROR),
    "an empty head": (frame(HEADERS, stream=3, flags=4), ErrorCodes.PROTOCOL_ERROR),
}


@pytest.mark.parametrize(("raw", "error_code"), BAD_BYTES.values(), ids=BAD_BYTES)
async def test_bad_frames_end_the_connection_and_its_calls(autojump_clock, raw, error_code):
    app = App()
    async with connected(app) as client:
        await client.answer(client.call("wait", end=False))
        await client.settle(raw)
        assert (client.goaway.error_code, client.closed) == (error_code, True)
        assert (app.cancelled, app.running.statistics().buffered_bytes) == (1, 0)


@pytest.mark.parametrize("headers", [{"x": "a\r\nb: c"}, {"host": "other"}, {"te": "gzip"}])
async def test_a_malformed_head_is_not_served(autojump_clock, headers):
    app = App()
    async with connected(app) as client:
        await client.answer(client.post("wait", headers=headers))
        assert (client.goaway.error_code, app.started) == (ErrorCodes.PROTOCOL_ERROR, 0)


async def test_requests_that_are_reset_at_once_never_start_and_are_soon_cut_off(autojump_clock):
    app = App(max_in_flight=10)
    async with connected(app) as client:
        for _ in range(11):
            for _ in range(100):
                client.h2.reset_stream(client.call("wait"))
            await client.settle()
        assert (client.goaway.error_code, app.started) == (CALM, 0)


async def test_a_steady_trickle_of_pings_is_no_flood(autojump_clock):
    async with connected(App(max_in_flight=1)) as client:
        for _ in range(30):
            await client.settle(frame(PING, bytes(8)) * 50)
            await trio.sleep(1)
        assert client.goaway is None


async def test_a_stream_over_the_limit_is_refused_alone(autojump_clock):
    app = App(max_in_flight=2)
    async with connected(app) as client:
        assert client.h2.remote_settings.pop(SettingCodes.MAX_CONCURRENT_STREAMS) == 2
        replies = [await client.answer(client.call("wait")) for _ in range(3)]
        assert [reply.reset for reply in replies] == [None, None, ErrorCodes.REFUSED_STREAM]
        assert (app.started, app.cancelled) == (2, 0)


async def test_a_peer_that_takes_no_replies_cannot_ask_for_more_than_the_budget(autojump_clock):
    app = App(max_buffered_bytes=2_000_000)
    async with connected(app) as client:
        client.gives_window = False
        for _ in range(60):
            reply = await client.answer(client.call("repeat", {"times": 50_000}))
        assert reply.reset == ErrorCodes.REFUSED_STREAM
        assert app.running.statistics().buffered_bytes < 2_100_000


async def test_a_head_that_trickles_in_times_out(autojump_clock):
    async with connected(App()) as client:
        await client.answer(client.call("wait"))
        await client.settle(frame(HEADERS, stream=3, length=100))
        for _ in range(3):
            assert client.goaway is None
            await client.settle(b"x")
            await trio.sleep(4)
        assert b"head_timeout" in client.goaway.additional_data


async def test_a_client_that_says_goaway_still_gets_its_answer(autojump_clock):
    app = App()
    async with connected(app) as client:
        reply = await client.answer(client.call("wait"))
        await client.settle(frame(GOAWAY, bytes(8)))
        app.release.set()
        await client.settle()
        assert b"released" in reply.body


FRAMES = st.builds(
    frame,
    st.integers(0, 10),
    st.binary(max_size=12) | st.sampled_from([bytes(4), bytes(8), b"\x7f\xff\xff\xff", b"\x83"]),
    stream=st.sampled_from([0, 1, 2, 3, 5]),
    flags=st.sampled_from([0, 1, 4, 5, 8, 32]),
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(FRAMES, max_size=4))
def test_any_frames_leave_nothing_behind(frames):
    async def main():
        app = App()
        async with connected(app) as client:
            client.call("wait", end=False)
            client.post("wait", end=False)
            await client.settle()
            client.deaf = True
            await client.settle(b"".join(frames))
            await client.stream.send_eof()
            await trio.sleep(5)
            statistics = app.running.statistics()
            assert (statistics.connections, statistics.calls, statistics.buffered_bytes) == (
                0,
                0,
                0,
            )

    logged = []
    logger = logging.getLogger("mcp_trio.server")
    logger.addFilter(logged.append)
    try:
        trio.run(main, clock=MockClock(autojump_threshold=0))
    finally:
        logger.removeFilter(logged.append)
    assert logged == []


async def test_the_heads_of_open_streams_count_against_the_budget():
    app = App(max_buffered_bytes=100_000)
    async with connected(app) as client:
        padding = {"x-padding": "x" * 3000}  # HPACK repeats it in one byte
        ids = [client.post("wait", headers=padding, end=False) for _ in range(100)]
        await client.settle()
        held = [id for id in ids if client.replies[id].reset != ErrorCodes.REFUSED_STREAM]
        assert 20 < len(held) < 40
        for id in held:
            client.h2.reset_stream(id)
        await client.settle()
        assert app.running.statistics().buffered_bytes == 0
