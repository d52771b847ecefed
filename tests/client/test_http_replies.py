"""What the client makes of replies, good and bad, and what it leaves behind."""

import json
import logging
import socket
import struct

import pytest
import trio

from mcp_trio import (
    ConnectionLost,
    Diagnostics,
    InvalidResponse,
    Limits,
    RequestTimeout,
    RpcError,
    Server,
    connect,
    start_client,
)
from tests.client.scripted import EVENTS_HEAD, Names, leaves_no_task, serve_tcp
from tests.serving import eventually, serving

JSON_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n"
SMALL = Limits(max_message_bytes=2000)


async def test_each_event_is_delivered_as_it_arrives(scripted):
    seen = []

    async def script(request):
        await request.send(EVENTS_HEAD)
        for step in (1, 2, 3):
            await request.events(request.progress(step))
            await eventually(lambda step=step: len(seen) == step)
        await request.events(request.response())

    async with connect((await scripted(script)).url) as client:
        await client.call_tool("work", on_progress=seen.append)
    assert [report.progress for report in seen] == [1, 2, 3]


async def test_the_size_limit_is_not_for_the_whole_stream(scripted):
    async def script(request):
        await request.send(EVENTS_HEAD)
        await request.chunk(b": keepalive\n\n" * 1000)
        await request.events(*(request.progress(step) for step in range(200)), request.response())

    seen = []
    async with connect((await scripted(script)).url, limits=SMALL) as client:
        await client.call_tool("work", on_progress=seen.append)
    assert len(seen) == 200


async def test_events_before_an_oversized_one_come_first_and_nothing_is_repeated(scripted, caplog):
    async def script(request):
        await request.send(EVENTS_HEAD)
        await request.events(request.progress(1), request.progress(2, message="x" * 2000))

    server, seen = await scripted(script), []
    async with connect(server.url, limits=SMALL) as client:
        with pytest.raises(InvalidResponse, match="max_message_bytes is 2000"):
            await client.read_resource("notes://a", on_progress=seen.append)
    assert (len(seen), len(server.requests)) == (1, 1)
    assert "max_message_bytes" in caplog.text


@pytest.mark.parametrize("as_events", [False, True])
async def test_a_large_request_and_a_large_result_go_through(scripted, as_events):
    async def echo(request):
        result = {"content": [{"type": "text", "text": request.params["arguments"]["text"]}]}
        if as_events:
            await request.send(EVENTS_HEAD)
            await request.events(request.response(result))
        else:
            await request.answer(result)

    text = "0123456789" * 600_000
    async with connect((await scripted(echo)).url) as client:
        assert (await client.call_tool("echo", {"text": text})).content[0].text == text


@pytest.mark.parametrize(
    "template",
    [
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + JSON_HEAD + b"\r\n%s",
        b"HTTP/1.0 200 OK\r\nContent-Type: application/json; charset=utf-8\r\n\r\n"
        b"\xef\xbb\xbf%s\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Type: TEXT/event-stream;charset=UTF-8\r\n\r\n"
        b"\xef\xbb\xbfid: 1\r\ndata: \r\n\r\nevent: ping\r\ndata: hi\r\n\r\ndata:%s\r\n\r\n",
    ],
)
async def test_replies_as_real_servers_write_them_are_read(scripted, template):
    async def script(request):
        await request.send(template % json.dumps(request.response()).encode())
        request.stream.close()

    async with connect((await scripted(script)).url) as client:
        assert (await client.call_tool("work")).content[0].text == "done"


@pytest.mark.parametrize(
    ("status", "content_type", "body"),
    [
        (404, "text/plain", b"Not found"),
        (502, "text/html", b"<h1>Bad gateway</h1>"),
        (202, "application/json", b""),
        (500, "application/json", b'{"detail": "oops"}'),
        (200, "application/json", b'{"jsonrpc": "2.0", "id": 1}'),
        (200, "application/json", b'{"jsonrpc": "2.0", "method": "notifications/message"}'),
        (200, "application/json", b"\xff\xfe"),
        pytest.param(200, "application/json", b'{"result":' + b"[" * 100_000, id="deep"),
        (200, "text/event-stream", b"data: junk\n\n"),
    ],
)
async def test_a_reply_that_is_not_json_rpc_is_invalid(
    scripted, caplog, status, content_type, body
):
    server = await scripted(lambda r: r.http(status, body, {"content-type": content_type}))
    diagnostics = Diagnostics()
    async with connect(server.url) as client:
        with pytest.raises(InvalidResponse) as caught:
            await client.call_tool("work", diagnostics=diagnostics)
    assert caught.value.http_status == diagnostics.http_status == status
    assert f"status {status}, content type {content_type}" in caplog.text


async def test_the_warning_shows_100_harmless_bytes_of_the_content_type(scripted, caplog):
    headers = {"content-type": "a\x1b[2J\x85\t" + "b" * 500}
    async with connect((await scripted(lambda r: r.http(500, b"", headers))).url) as client:
        with pytest.raises(InvalidResponse):
            await client.call_tool("work")
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert record.getMessage().endswith("content type a?[2J??" + "b" * 93)


@pytest.mark.parametrize("status", [401, 403])
async def test_a_demand_for_credentials_says_what_to_pass(scripted, caplog, status):
    async with connect((await scripted(lambda r: r.http(status))).url) as client:
        with pytest.raises(InvalidResponse, match="auth=") as caught:
            await client.call_tool("work")
    assert caught.value.http_status == status
    assert "give connect() auth=" in caplog.text


async def test_an_error_with_no_id_belongs_to_the_request(scripted):
    error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32600, "message": "too large"}}
    async with connect((await scripted(lambda r: r.json(error, 413))).url) as client:
        with pytest.raises(RpcError, match="too large") as caught:
            await client.call_tool("work")
    assert caught.value.http_status == 413


async def test_the_result_of_another_request_is_not_taken(scripted):
    server = await scripted(lambda r: r.json({**r.response(), "id": "other"}))
    async with connect(server.url) as client:
        with pytest.raises(InvalidResponse, match="another request"):
            await client.call_tool("work")


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


STAGES = {
    "before the head": b"",
    "in the head": JSON_HEAD,
    "before the body": JSON_HEAD + b"content-length: 50\r\n\r\n",
    "in the body": JSON_HEAD + b'content-length: 50\r\n\r\n{"jsonrpc"',
    "in a chunk's size": EVENTS_HEAD + b"1",
    "between events": EVENTS_HEAD + chunk(b": hello\n\n"),
    "in an event": EVENTS_HEAD + chunk(b'data: {"jsonrpc"'),
}


@pytest.mark.parametrize("stage", STAGES)
async def test_a_stall_ends_in_a_timeout_and_a_closed_connection(scripted, stage):
    async def script(request):
        await request.send(STAGES[stage])
        await request.stall()

    server = await scripted(script)
    with leaves_no_task():
        async with connect(server.url) as client:
            with pytest.raises(RequestTimeout):
                await client.call_tool("work", timeout=0.1)
            await eventually(lambda: all(stream.socket.fileno() < 0 for stream in server.streams))


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("stage", [*STAGES, "after the last chunk"])
async def test_a_cut_fails_the_call_at_once(scripted, stage, reset):
    async def script(request):
        await request.send(STAGES.get(stage, EVENTS_HEAD + chunk(b"")))
        if reset:
            linger = struct.pack("ii", 1, 0)
            request.stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        request.stream.close()

    server = await scripted(script)
    with leaves_no_task():
        async with connect(server.url) as client:
            with pytest.raises(ConnectionLost):
                await client.call_tool("work")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("start", "piece", "error", "message"),
    [
        (b"", b"\x00junk\r\n\r\n", InvalidResponse, "not HTTP"),
        (b"", b"x", InvalidResponse, "max_head_bytes"),
        (JSON_HEAD, b"x-more: 1\r\n", InvalidResponse, "max_head_bytes"),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n", InvalidResponse, "max_head_bytes"),
        (b"HTTP/1.1 101 Switching\r\n\r\n", b"x", InvalidResponse, "not HTTP"),
        (JSON_HEAD + b"\r\n", b" ", InvalidResponse, "max_message_bytes"),
        (JSON_HEAD + b"content-length: 2001\r\n\r\n", b"", InvalidResponse, "max_message_bytes"),
        (JSON_HEAD + b"content-length: %s\r\n\r\n" % (b"9" * 5000), b"", InvalidResponse, "Length"),
        (b"HTTP/1.1 500 Oops\r\n\r\n", b"x", InvalidResponse, "status 500"),
        (EVENTS_HEAD, b"junk\r\n", InvalidResponse, "not HTTP"),
        (EVENTS_HEAD, b"0", InvalidResponse, "max_head_bytes"),
        (EVENTS_HEAD, chunk(b"data: x"), InvalidResponse, "max_message_bytes"),
        (EVENTS_HEAD, chunk(b"data: x\n"), InvalidResponse, "max_message_bytes"),
        (EVENTS_HEAD, chunk(b": keepalive\n\n"), RequestTimeout, None),
        (EVENTS_HEAD, chunk(b'data: {"jsonrpc":"2.0","method":"x"}\n\n'), RequestTimeout, None),
    ],
    ids=lambda value: repr(value[-30:]) if isinstance(value, bytes) else None,
)
async def test_junk_and_endless_data_end_in_one_error(scripted, start, piece, error, message):
    async def script(request):
        await request.send(start)
        while piece:
            await request.send(piece * 500)

    server = await scripted(script)
    with leaves_no_task():
        async with connect(server.url, limits=SMALL) as client:
            with pytest.raises(error, match=message):
                await client.call_tool("work", timeout=20 if message else 0.1)
            await eventually(lambda: all(stream.socket.fileno() < 0 for stream in server.streams))


@pytest.mark.parametrize(
    ("reply", "closes", "error"),
    [
        (b"", False, RequestTimeout),
        (b"", True, ConnectionLost),
        (b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n", False, InvalidResponse),
        (b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n", True, InvalidResponse),
    ],
)
async def test_a_server_that_will_not_read_a_large_request(nursery, reply, closes, error):
    async def converse(stream):
        await stream.receive_some(100)
        await stream.send_all(reply)
        if not closes:
            await trio.sleep_forever()

    port = await nursery.start(serve_tcp, converse)
    timeout = 0.2 if error is RequestTimeout else 20
    async with connect(f"http://127.0.0.1:{port}/mcp") as client:
        with pytest.raises(error):
            await client.call_tool("work", {"text": "x" * 15_000_000}, timeout=timeout)


async def test_a_refused_connection_and_an_unknown_name_are_named():
    Names({})
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        for host, cause in ("127.0.0.1", "refused"), ("missing.test", "not known"):
            async with connect(f"http://{host}:{port}/mcp") as client:
                with pytest.raises(ConnectionLost, match=f"{host}:{port}: .*{cause}"):
                    await client.call_tool("work")


async def test_one_failed_call_leaves_another_alone(scripted):
    failed = trio.Event()

    async def script(request):
        if request.params["name"] == "bad":
            request.stream.close()
        else:
            await failed.wait()
            await request.answer()

    async with connect((await scripted(script)).url) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "good")
            with pytest.raises(ConnectionLost):
                await client.call_tool("bad")
            failed.set()


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_closing_the_client_fails_a_call_that_is_under_way(nursery, scheme):
    reached = trio.Event()

    async def converse(stream):
        async for _ in stream:
            reached.set()

    async def close_soon():
        await reached.wait()
        await client.aclose()

    port = await nursery.start(serve_tcp, converse)
    client = await start_client(nursery, f"{scheme}://127.0.0.1:{port}/mcp")
    nursery.start_soon(close_soon)
    with pytest.raises(ConnectionLost, match="closed"):
        await client.call_tool("work")


async def test_a_wrong_path_is_told_what_the_port_serves():
    async with serving(Server("s")) as running, connect(running.url + "/wrong") as client:
        with pytest.raises(InvalidResponse, match="This port serves /mcp"):
            await client.call_tool("work")


async def test_a_call_that_shutdown_cut_off_is_a_lost_connection(scripted):
    server = await scripted(lambda r: r.send(b"HTTP/1.1 503 X\r\nretry-after: 1\r\n\r\n"))
    async with connect(server.url) as client:
        with pytest.raises(ConnectionLost) as caught:
            await client.call_tool("work")
    assert caught.value.http_status == 503
