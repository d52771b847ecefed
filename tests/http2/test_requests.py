"""Streamable HTTP over HTTP/2: replies, flow control, timeouts and shutdown."""

import json

import pytest
import trio
from h2.errors import ErrorCodes

from mcp_trio import Principal
from tests.grpc.served import App
from tests.http2.peer import connected

EITHER = pytest.mark.parametrize("send", ["post", "call"])


def text_of(reply):
    return json.loads(reply.body)["result"]["content"][0]["text"]


async def test_a_slow_call_holds_up_no_other(autojump_clock):
    app = App()
    async with connected(app) as client:
        slow = client.post("wait")
        reply = await client.answer(client.post("add", {"a": 1, "b": 2}))
        assert (reply.headers[":status"], text_of(reply)) == ("200", "3")
        assert reply.headers["content-length"] == str(len(reply.body))
        app.release.set()
        assert text_of(await client.answer(slow)) == "released"


async def test_progress_makes_the_reply_a_stream_of_events(autojump_clock):
    async with connected(App()) as client:
        reply = await client.answer(client.post("report", {"steps": 2}, progressToken=1))
    assert reply.headers["content-type"] == "text/event-stream"
    assert (reply.body.count(b"event: message"), reply.ended) == (3, True)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({":authority": "evil.example"}, "403"),
        ({"origin": "https://evil.example"}, "403"),
        ({":path": "/other"}, "404"),
        ({"mcp-name": "other"}, "400"),
        ({"x-padding": "x" * 17_000}, "431"),
    ],
)
async def test_a_refusal_costs_only_its_own_stream(autojump_clock, headers, status):
    async with connected(App()) as client:
        refused = client.post("echo", {"text": "a"}, headers=headers)
        assert text_of(await client.answer(client.post("echo", {"text": "b"}))) == "b"
        assert client.replies[refused].headers[":status"] == status


async def test_a_body_over_the_limit_is_refused_before_it_ends(autojump_clock):
    async with connected(App(max_message_bytes=1000)) as client:
        reply = await client.answer(client.post("echo", {"text": "x" * 1000}, end=False))
        assert (reply.headers[":status"], reply.ended) == ("413", True)
        await trio.sleep(2)
    assert reply.reset == ErrorCodes.NO_ERROR
    assert b"max_message_bytes" in reply.body


async def test_a_head_request_gets_no_body(autojump_clock):
    async with connected(App()) as client:
        reply = await client.answer(client.open("/healthz", {}, method="HEAD"))
    assert (reply.headers[":status"], reply.body, reply.ended) == ("200", b"", True)


async def test_the_same_header_bytes_are_read_afresh_once_the_table_has_moved(autojump_clock):
    async with connected(App()) as client:
        for value in "aabbaaccbb":
            reply = await client.answer(client.post("whoami", headers={"x-value": value}))
            assert json.loads(text_of(reply))["x-value"] == value


@EITHER
async def test_a_reset_cancels_its_call_and_a_lost_connection_the_rest(autojump_clock, send):
    app = App()
    async with connected(app) as client:
        first, _ = getattr(client, send)("wait"), getattr(client, send)("wait")
        await client.settle()
        client.h2.reset_stream(first, ErrorCodes.CANCEL)
        await client.settle()
        assert (app.started, app.cancelled) == (2, 1)
        await client.stream.send_eof()
        await trio.sleep(1)
        assert app.cancelled == 2


@EITHER
async def test_a_closed_window_paces_the_handler(autojump_clock, send):
    app = App()
    async with connected(app) as client:
        client.gives_window = False
        id = getattr(client, send)("report", {"steps": 100, "size": 10_000}, progressToken=1)
        reply = await client.answer(id)
        assert (len(reply.body), app.reported) == (65_535, 6)
        client.gives_window = True
        client.h2.acknowledge_received_data(65_535, id)
        await client.settle()
        assert (reply.ended, app.reported) == (True, 100)


@EITHER
async def test_a_window_that_stays_closed_ends_the_stream_and_frees_its_reply(autojump_clock, send):
    app = App()
    async with connected(app) as client:
        client.gives_window = False
        reply = await client.answer(getattr(client, send)("repeat", {"times": 500_000}))
        await trio.sleep(59)
        assert app.running.statistics().buffered_bytes > 400_000
        await trio.sleep(2)
        assert (reply.reset, app.running.statistics().buffered_bytes) == (ErrorCodes.CANCEL, 0)


@EITHER
async def test_a_token_is_checked_before_the_body_is_acted_on(autojump_clock, send):
    async def verify(token):
        await trio.sleep(1)
        return Principal("ada") if token == "good" else None

    app = App()
    async with connected(app, auth=verify) as client:
        send = getattr(client, send)
        good = send("whoami", headers={"authorization": "Bearer good"})
        bad = send("wait", headers={"authorization": "Bearer bad"})
        withdrawn = send("wait", headers={"authorization": "Bearer good"})
        await client.settle()
        client.h2.reset_stream(withdrawn)
        await client.settle()
        await trio.sleep(2)
    assert b"ada" in client.replies[good].body
    assert "invalid_token" in client.replies[bad].headers["www-authenticate"]
    assert app.started == 0


async def test_a_quiet_call_is_kept_alive_past_the_idle_timeout(autojump_clock):
    async with connected(App()) as client:
        reply = await client.answer(client.post("wait"))
        await trio.sleep(100)
        assert (reply.body, client.pings) == (b": keepalive\n\n" * 6, 6)
        assert not client.closed


async def test_a_body_that_never_ends_times_out(autojump_clock):
    async with connected(App()) as client:
        post, call = client.post("wait", end=False), client.call("wait", body=b"\0", end=False)
        await client.settle()
        await trio.sleep(61)
    assert client.replies[post].headers[":status"] == "408"
    assert "idle_timeout" in client.replies[call].headers["grpc-message"]


async def test_an_idle_connection_is_closed(autojump_clock):
    async with connected(App()) as client:
        await trio.sleep(50)
        await client.answer(client.post("echo", {"text": ""}))
        await trio.sleep(59)
        assert not client.closed
        await trio.sleep(2)
        assert (client.closed, client.goaway.error_code) == (True, ErrorCodes.NO_ERROR)


@EITHER
async def test_shutdown_refuses_new_streams_and_says_goaway_after_the_last(autojump_clock, send):
    app = App()
    async with connected(app) as client:
        busy = await client.answer(getattr(client, send)("wait"))
        app.running.shutdown()
        await trio.sleep(1)
        late = await client.answer(getattr(client, send)("wait"))
        probe = await client.answer(client.open("/healthz", {}, method="GET"))
        assert (late.reset, probe.headers[":status"]) == (ErrorCodes.REFUSED_STREAM, "503")
        assert client.goaway is None
        app.release.set()
        await client.settle()
        assert b"released" in busy.body
        assert (busy.ended, client.closed) == (True, True)
        assert client.goaway.error_code == ErrorCodes.NO_ERROR


async def test_shutdown_closes_an_idle_connection_at_once(autojump_clock):
    app = App()
    async with connected(app) as client:
        app.running.shutdown()
        await trio.sleep(0.1)
        assert (client.closed, app.running.statistics().connections) == (True, 0)


async def test_calls_that_outlast_the_grace_are_told_so(autojump_clock):
    app = App()
    async with connected(app) as client:
        post, call = client.post("wait"), client.call("wait")
        await client.settle()
        app.running.shutdown()
        await trio.sleep(6)
    assert client.replies[post].headers[":status"] == "503"
    assert client.replies[call].headers["grpc-status"] == "1"
