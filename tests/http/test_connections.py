"""An HTTP/1.1 connection through time: streams, pipelining, deadlines, limits and shutdown."""

import json
import sys
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
import trio

from mcp_trio import Principal
from mcp_trio.testing import request
from tests.http.raw import call, dial, once, post, served
from tests.serving import eventually

LISTEN = request("subscriptions/listen", {"notifications": {"resourceSubscriptions": ["n://a"]}})


@pytest.fixture(autouse=True, params=["linux", "darwin"])
def platform(request, monkeypatch):
    """On Linux one task reads for all connections, and elsewhere each reads for itself."""
    if request.param != sys.platform:
        if request.param == "linux":
            pytest.skip("Only Linux has epoll")
        monkeypatch.setattr("mcp_trio._transports.poller.sys", SimpleNamespace(platform="darwin"))


def chunked(body, size, trailer=b""):
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    framed = b"".join(b"%x;x=y\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    return post(
        body=framed + b"0\r\n" + trailer + b"\r\n", content_length=None, transfer_encoding="chunked"
    )


def text_in(reply):
    return reply.json["result"]["content"][0]["text"]


async def test_a_notification_makes_the_reply_a_stream_and_the_connection_lives_on():
    async with served() as running, dial(running) as wire:
        reply = await wire.exchange(post(call(progress=True, text="\u2028\x85")))
        assert reply.headers["content-type"] == "text/event-stream"
        assert reply.headers["cache-control"] == "no-cache, no-transform"
        assert reply.headers["x-accel-buffering"] == "no"
        assert reply.body.count(b"event: message\n") == 2
        assert reply.body.isascii()
        assert [event.get("method") for event in reply.events] == ["notifications/progress", None]
        assert (await wire.exchange(post())).headers["content-type"] == "application/json"


async def test_a_silent_call_gets_keep_alives():
    async with served(limits={"keepalive_interval": 0.02, "idle_timeout": 0.05}) as running:
        reply = await once(running, post(call(seconds=0.3, text="late")))
    assert reply.body.startswith(b": keepalive\n\n")
    assert reply.events[0]["result"]["content"][0]["text"] == "late"


async def test_pipelined_requests_are_answered_in_order():
    slow, body = post(call(text="1", seconds=0.05)), json.dumps(call(text="3")).encode()
    many = post(call(text="4")) * 1000
    async with served() as running, dial(running) as wire, trio.open_nursery() as nursery:
        nursery.start_soon(wire.send, slow + post(call(text="2")) + chunked(body, 7) + many)
        assert "".join([text_in(await wire.reply()) for _ in range(1003)]) == "123" + "4" * 1000


async def test_requests_that_come_together_each_get_their_own_reply():
    async with served() as running, AsyncExitStack() as stack:
        wires = [await stack.enter_async_context(dial(running)) for _ in range(150)]
        for turn in range(3):
            async with trio.open_nursery() as nursery:
                for number, wire in enumerate(wires):
                    data = post(call(text=f"{turn} {number}")) if number % 7 else post(body=b"{")
                    nursery.start_soon(wire.send, data)
            for number, wire in enumerate(wires):
                reply = await wire.reply()
                assert text_in(reply) == f"{turn} {number}" if number % 7 else reply.status == 400


async def test_a_failure_while_reading_ends_only_its_own_connection(monkeypatch, caplog):
    def check_or_fail(guard, head):
        assert "x-fail" not in head.headers

    monkeypatch.setattr("mcp_trio._transports.guard.Guard.check_origin_and_host", check_or_fail)
    async with served() as running, dial(running) as sound, dial(running) as failing:
        for wire in sound, failing:
            await wire.exchange(post())
        await failing.send(post(x_fail="1"))
        assert await failing.is_closed()
        assert text_in(await sound.exchange(post(call(text="on")))) == "on"
    assert "A connection failed" in caplog.text


@pytest.mark.parametrize(
    "step", ["_transports.http.exchange.check_headers", "_server.call.read_meta"]
)
async def test_a_failure_in_a_later_step_is_answered(step, monkeypatch, caplog):
    async with served() as running, dial(running) as wire:
        await wire.exchange(post())
        monkeypatch.setattr(f"mcp_trio.{step}", lambda *_: 1 / 0)
        with trio.fail_after(3):
            assert (await wire.exchange(post())).json["error"]["code"] == -32603
    assert "ZeroDivisionError" in caplog.text


async def test_a_request_may_arrive_a_byte_at_a_time():
    data = chunked(json.dumps(call(text="slow")).encode(), 50, b"mcp-name: other\r\n")
    async with served() as running, dial(running) as wire:
        for byte in data:
            await wire.send(bytes([byte]))
        assert text_in(await wire.reply()) == "slow"


async def test_continue_is_sent_only_for_a_body_that_is_wanted():
    head, _, body = post(expect="100-Continue").partition(b"\r\n\r\n")
    async with served() as running:
        async with dial(running) as wire:
            assert (await wire.exchange(head + b"\r\n\r\n")).status == 100
            assert (await wire.exchange(body)).status == 200
        too_long = post(expect="100-continue", body=b"", content_length=10**9)
        assert (await once(running, too_long)).status == 413


@pytest.mark.parametrize("frame", [lambda body: post(body=body), lambda body: chunked(body, 300)])
async def test_the_size_limit_is_exact_and_its_refusal_survives_a_long_upload(frame):
    body = json.dumps(call()).encode().ljust(1000)
    async with served(limits={"max_message_bytes": 1000}) as running:
        assert (await once(running, frame(body))).status == 200
        assert (await once(running, frame(body + b" "))).status == 413
        assert (await once(running, frame(body.ljust(5_000_000)))).status == 413


async def test_the_head_limit_is_exact_and_covers_trailers():
    size = post().index(b"\r\n\r\n") + 4
    async with served(limits={"max_head_bytes": size}) as running:
        assert (await once(running, post())).status == 200
        assert (await once(running, post(mcp_name="echo "))).status == 431
    async with served() as running:
        assert (await once(running, chunked(b"{}", 2, b"x: " + b"y" * 900_000))).status == 431


@pytest.mark.parametrize(
    ("sent", "limit"),
    [(b"", "head_timeout"), (b"POST /mcp HT", "head_timeout"), (post()[:-1], "idle_timeout")],
    ids=["nothing", "head", "body"],
)
async def test_a_late_request_gets_408(sent, limit):
    async with served(limits={limit: 0.1}) as running, dial(running) as wire:
        reply = await wire.exchange(sent)
        assert (reply.status, reply.json["error"]["data"]["limit"]) == (408, limit)
        assert await wire.is_closed()


async def test_a_later_head_is_timed_from_its_first_byte_and_an_idle_connection_just_closes():
    async with served(limits={"head_timeout": 0.3}) as running, dial(running) as wire:
        await wire.exchange(post())
        await trio.sleep(0.4)
        assert (await wire.exchange(post())).status == 200
        assert (await wire.exchange(b"POST /m")).status == 408
    async with served(limits={"idle_timeout": 0.1}) as running, dial(running) as wire:
        await wire.exchange(post())
        assert await wire.is_closed()


async def test_closing_cancels_a_silent_call_and_an_idle_listen():
    async with served() as running:
        async with dial(running) as caller, dial(running) as listener:
            await caller.send(post(call(seconds=60)))
            await listener.send(post(LISTEN))
            await eventually(lambda: running.events and running.statistics().subscriptions)
        await eventually(lambda: running.statistics().connections == 0)
        await eventually(lambda: running.statistics().subscriptions == 0)
        await eventually(lambda: running.events == ["began", "cancelled"])


async def test_the_longest_idle_connection_makes_room_and_a_busy_one_never_does():
    async with served(limits={"max_connections": 3}) as running:
        async with dial(running) as busy, dial(running) as older, dial(running) as newer:
            await busy.send(post(LISTEN))
            stream = await busy.head()
            await older.exchange(post())
            await newer.exchange(post())
            assert (await once(running, post())).status == 200
            assert await older.is_closed()
            assert (await newer.exchange(post())).status == 200
            running.server.notify_resource_updated("n://a")
            await busy.read_until(stream, b"resources/updated")


async def test_unfinished_bodies_cannot_shut_out_small_requests():
    upload = post(call(text="x" * 400_000))
    async with served(limits={"max_buffered_bytes": 500_000}) as running:
        async with dial(running) as hog:
            await hog.send(upload[:-1])
            await eventually(lambda: running.statistics().buffered_bytes > 400_000)
            refused = await once(running, upload)
            assert (refused.status, refused.headers["retry-after"]) == (503, "1")
            assert (await once(running, post())).status == 200
        await eventually(lambda: running.statistics().buffered_bytes == 0)


async def test_a_peer_that_never_reads_is_dropped():
    async with served(limits={"write_timeout": 0.1}) as running, dial(running) as wire:
        await wire.send(post(call(text="x" * 15_000_000)))
        await eventually(lambda: running.events and running.statistics().connections == 0)
        assert running.statistics().buffered_bytes == 0


async def test_a_graceful_shutdown():
    async with served(limits={"shutdown_grace": 1}) as running:
        async with dial(running) as idle, dial(running) as listener:
            async with dial(running) as quick, dial(running) as stuck:
                await idle.exchange(post())
                await listener.send(post(LISTEN))
                stream = await listener.head()
                await quick.send(post(call(seconds=0.3, text="finished")))
                await stuck.send(post(call(seconds=60)))
                await eventually(lambda: len(running.events) == 3)
                running.shutdown()

                assert await idle.is_closed()
                final = (await listener.read_until(stream)).events[-1]["result"]
                assert final["_meta"]["io.modelcontextprotocol/subscriptionId"] == 1
                with pytest.raises(OSError, match="connect"):
                    await once(running, post())
                assert "cancelled" not in running.events
                finished = await quick.reply()
                assert (text_in(finished), finished.headers["connection"]) == ("finished", "close")
                assert (await stuck.reply()).status == 503
                assert await stuck.is_closed()


async def test_a_quiet_listen_gets_keep_alives_past_the_idle_timeout():
    limits = {"keepalive_interval": 0.02, "idle_timeout": 0.05}
    async with served(limits=limits) as running, dial(running) as wire:
        await wire.send(post(LISTEN))
        stream = await wire.read_until(await wire.head(), b": keepalive\n\n" * 6)
        running.server.notify_resource_updated("n://a")
        await wire.read_until(stream, b"resources/updated")


async def test_shutdown_can_be_asked_for_from_another_thread():
    async with served() as running, dial(running) as wire:
        await wire.exchange(post())
        await trio.to_thread.run_sync(running.shutdown)
        assert await wire.is_closed()


async def test_a_busy_server_reads_requests_of_every_shape():
    async def verify(token):
        await trio.lowlevel.checkpoint()
        return Principal(token)

    signed = {"authorization": "Bearer ann"}
    head, _, body = post(call(text="4"), expect="100-continue", **signed).partition(b"\r\n\r\n")
    async with served(auth=verify) as running, dial(running) as busy, dial(running) as wire:
        await busy.send(post(call(seconds=60), **signed))
        await eventually(lambda: running.events)
        assert text_in(await wire.exchange(post(call(text="1"), **signed))) == "1"
        await wire.send(post(call(text="2"), **signed) + post(call(text="3"), **signed))
        assert [text_in(await wire.reply()) for _ in range(2)] == ["2", "3"]
        assert (await wire.exchange(head + b"\r\n\r\n")).status == 100
        assert text_in(await wire.exchange(body)) == "4"
        assert (await wire.exchange(b"junk\r\n")).status == 400
        assert await wire.is_closed()
