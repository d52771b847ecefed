"""Our client against servers that refuse, vanish or break the protocol."""

import struct
from contextlib import asynccontextmanager

import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes

from mcp_trio import ConnectionLost, InvalidResponse, connect
from mcp_trio._nursery import open_background
from mcp_trio._transports.grpc.wire import framed, wrap
from tests.client.scripted import serve_tcp

HEAD = [(":status", "200"), ("content-type", "application/grpc")]
OK = [("grpc-status", "0")]
RESULT = wrap(b'{"jsonrpc":"2.0","id":1,"result":{"content":[]}}')


@asynccontextmanager
async def client_of(*script, scheme="grpc"):
    """Each request is answered by the next step, which may return raw bytes to send as well."""
    steps = list(script)

    async def serve(stream):
        h2 = H2Connection(H2Configuration(client_side=False))
        h2.initiate_connection()
        async for data in stream:
            ended = [e for e in h2.receive_data(data) if isinstance(e, events.StreamEnded)]
            raw = b"".join(steps.pop(0)(h2, event.stream_id) or b"" for event in ended)
            await stream.send_all(h2.data_to_send() + raw)

    async with open_background() as nursery:
        port = await nursery.start(serve_tcp, serve)
        async with connect(f"{scheme}://127.0.0.1:{port}") as client:
            yield client
    assert steps == []


def answer(body, trailers=OK):
    def step(h2, id):
        h2.send_headers(id, HEAD)
        h2.send_data(id, body, end_stream=not trailers)
        if trailers:
            h2.send_headers(id, trailers, end_stream=True)

    return step


def reset(error_code):
    return lambda h2, id: h2.reset_stream(id, error_code)


def go_away_before_it(h2, id):
    return b"\0\0\x08\x07\0" + struct.pack(">III", 0, 0, 0)


def flood_with_pings(h2, id):
    return (b"\0\0\x08\x06\x01" + bytes(12)) * 4000


@pytest.mark.parametrize("refuse", [reset(ErrorCodes.REFUSED_STREAM), go_away_before_it])
async def test_a_request_that_was_refused_unread_is_sent_again(refuse):
    async with client_of(refuse, answer(RESULT)) as client:
        assert (await client.call_tool("t")).content == []


@pytest.mark.parametrize(
    ("script", "kind", "text"),
    [
        ([reset(ErrorCodes.REFUSED_STREAM)] * 4, ConnectionLost, "REFUSED_STREAM"),
        ([reset(ErrorCodes.INTERNAL_ERROR)], ConnectionLost, "INTERNAL_ERROR"),
        ([flood_with_pings], ConnectionLost, "too many frames"),
        ([answer(b"")], InvalidResponse, "status OK and no response"),
        ([answer(b"", trailers=None)], InvalidResponse, "no gRPC status"),
        ([answer(RESULT[:-1])], InvalidResponse, "middle of a message"),
        ([answer(b"\1" + RESULT[1:])], InvalidResponse, "Compressed"),
        ([answer(framed(b"\xff"))], InvalidResponse, "not JSON-RPC"),
        ([answer(wrap(b"<html>"))], InvalidResponse, "not JSON-RPC"),
        ([answer(RESULT.replace(b":1", b":2"))], InvalidResponse, "this request's result"),
    ],
)
async def test_a_call_that_cannot_be_answered_fails_with_its_cause(script, kind, text):
    async with client_of(*script) as client:
        with pytest.raises(kind, match=text):
            await client.call_tool("t")


@pytest.mark.parametrize(
    ("body", "text"),
    [(framed(b"\xff"), "no valid CallToolResponse"), (framed(b"") * 2, "two messages")],
)
async def test_a_typed_reply_must_be_one_valid_message(body, text):
    async with client_of(answer(body), scheme="grpc+typed") as client:
        with pytest.raises(InvalidResponse, match=text):
            await client.call_tool("t")


async def test_a_server_cannot_open_streams_of_its_own():
    def open_streams(h2, id):
        return b"".join(b"\0\0\1\1\4" + even.to_bytes(4) + b"\x88" for even in range(2, 200, 2))

    async with client_of(open_streams) as client:
        with pytest.raises(ConnectionLost, match="HTTP/2 error"):
            await client.call_tool("t", timeout=2)


async def test_a_typed_reply_of_too_many_values_is_refused(monkeypatch):
    monkeypatch.setattr("mcp_trio._transports.grpc.census.MAX_FIELDS", 100)
    async with client_of(answer(framed(b"\x12\0" * 101)), scheme="grpc+typed") as client:
        with pytest.raises(InvalidResponse, match="more than 100 fields"):
            await client.call_tool("t")
