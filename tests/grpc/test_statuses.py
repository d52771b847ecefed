"""What the server says on the wire to calls that cannot run."""

import base64
import json

import pytest
import trio
from mcp_grpc_transport_proto import mcp_messages_pb2 as pb

from mcp_trio._transports.grpc.wire import TUNNEL_PATH, framed, wrap
from tests.grpc.served import App, tool_call
from tests.http2.peer import connected

GRPC = {"content-type": "application/grpc"}
WAIT = wrap(tool_call("wait")[1])
HEALTH = "/grpc.health.v1.Health/Check"


def outcome(reply):
    code = reply.headers.get("mcp-error-code")
    return int(reply.headers["grpc-status"]), code and int(code)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"headers": {":path": "/no.Such/Method"}}, (12, None)),
        ({"headers": {"grpc-encoding": "gzip"}}, (12, None)),
        ({"headers": {"grpc-timeout": "soon"}}, (3, None)),
        ({"headers": {":authority": "evil.example"}}, (7, -32600)),
        ({"headers": {"mcp-name": "other"}}, (3, -32020)),
        ({"body": b""}, (3, None)),
        ({"body": WAIT[:-1]}, (3, None)),
        ({"body": WAIT * 2}, (3, None)),
        ({"body": b"\1" + WAIT[1:]}, (12, None)),
        ({"body": b"\0\xff\xff\xff\xff"}, (8, -32600)),
        ({"body": framed(b"\xff")}, (3, None)),
        ({"body": wrap(b"{")}, (3, -32700)),
        ({"body": wrap(b'{"jsonrpc":"2.0","id":1,"method":"initialize"}')}, (3, -32022)),
        ({"body": wrap(b"[]")}, (3, -32600)),
        ({"body": wrap(b'{"jsonrpc":"2.0","method":"notifications/x"}')}, (0, None)),
    ],
)
async def test_the_tunnel_refuses_with_trailers_alone(autojump_clock, changes, expected):
    app = App()
    async with connected(app) as client:
        reply = await client.answer(client.call("wait", **changes))
    assert (outcome(reply), reply.body, reply.ended, app.started) == (expected, b"", True, 0)


@pytest.mark.parametrize(
    ("headers", "status"), [({":method": "PUT"}, "405"), ({"content-type": "text/plain"}, "415")]
)
async def test_what_is_not_grpc_gets_an_http_status(autojump_clock, headers, status):
    async with connected(App()) as client:
        reply = await client.answer(client.call("wait", headers=headers))
    assert reply.headers[":status"] == status


async def test_the_error_trailer_is_the_whole_response_in_padded_base64(autojump_clock):
    async with connected(App()) as client:
        reply = await client.answer(client.call("routed", {"region": "eu"}))
    response = json.loads(base64.b64decode(reply.headers["mcp-error-bin"], validate=True))
    assert (response["id"], response["error"]["code"]) == (1, -32020)


async def test_an_error_from_the_engine_is_an_ordinary_message(autojump_clock):
    async with connected(App()) as client:
        reply = await client.answer(client.call("absent"))
    assert outcome(reply) == (0, None)
    assert b'"code":-32602' in reply.body


async def test_each_call_is_cancelled_at_its_own_deadline(autojump_clock):
    app = App()
    async with connected(app) as client:
        late = await client.answer(client.call("wait", headers={"grpc-timeout": "2M"}))
        soon = await client.answer(client.call("wait", headers={"grpc-timeout": "1500m"}))
        await trio.sleep(2)
        assert (outcome(soon), late.ended, app.cancelled) == ((4, None), False, 1)
        await trio.sleep(119)
        assert (outcome(late), app.cancelled) == ((4, None), 2)


def typed_call(name, arguments=None, **common):
    request = pb.CallToolRequest(common=common, request={"name": name, "arguments": arguments})
    return request.SerializeToString()


@pytest.mark.parametrize(
    ("message", "headers", "expected"),
    [
        (typed_call("whoami"), {}, (0, None)),
        (typed_call("whoami"), {"mcp_tool": "whoami"}, (0, None)),
        (typed_call("whoami"), {"mcp_tool": "other"}, (3, -32020)),
        (typed_call("whoami"), {"mcp-protocol-version": "2025-11-25"}, (3, -32022)),
        (
            typed_call("whoami", metadata={"io.modelcontextprotocol/protocolVersion": "x"}),
            {"mcp-protocol-version": "2026-07-28"},
            (3, -32020),
        ),
        (b"", {}, (3, -32602)),
        (b"\xff", {}, (3, -32700)),
        (typed_call("add", {"a": float(2**60), "b": 0}), {}, (3, -32602)),
        (typed_call("add", {"a": float("inf"), "b": 0}), {}, (3, -32602)),
        (typed_call("ask"), {}, (3, -32021)),
        (typed_call("refuse", {"code": -32601}), {}, (12, -32601)),
        (typed_call("refuse", {"code": 7}), {}, (13, 7)),
    ],
)
async def test_the_typed_service_gives_every_error_as_a_status(
    autojump_clock, message, headers, expected
):
    async with connected(App()) as client:
        id = client.open("/model_context_protocol.Mcp/CallTool", GRPC | headers, framed(message))
        assert outcome(await client.answer(id)) == expected


async def test_the_health_check_needs_no_token_and_tells_of_shutdown(autojump_clock):
    async def verify(token):
        return None

    async with connected(App(), auth=verify) as client:
        id = client.open(HEALTH, GRPC | {":authority": "10.1.2.3"}, framed(b""))
        assert (await client.answer(id)).body == framed(b"\x08\x01")
        assert outcome(await client.answer(client.open(HEALTH, GRPC, framed(b"\n\1x")))) == (
            5,
            None,
        )

    app = App()
    async with connected(app) as client:
        await client.answer(client.call("wait"))
        app.running.shutdown()
        await trio.sleep(1)
        assert (await client.answer(client.open(HEALTH, GRPC, framed(b"")))).body == framed(
            b"\x08\x02"
        )


@pytest.mark.parametrize("path", [TUNNEL_PATH, "/model_context_protocol.Mcp/CallTool"])
@pytest.mark.parametrize(
    "header", [{"origin": "https://evil.example"}, {":authority": "evil.example"}]
)
async def test_both_services_check_the_origin_and_the_host(autojump_clock, path, header):
    async with connected(App()) as client:
        reply = await client.answer(client.open(path, GRPC | header, framed(typed_call("wait"))))
    assert outcome(reply) == (7, -32600)


@pytest.mark.parametrize("name", ["mcp-protocol-version", "mcp-method", "mcp-name"])
async def test_the_tunnel_needs_each_mirrored_header(autojump_clock, name):
    headers = {key: value for key, value in tool_call("wait")[0].items() if key != name}
    async with connected(App()) as client:
        id = client.open(TUNNEL_PATH, GRPC | headers, WAIT)
        assert outcome(await client.answer(id)) == (3, -32020)
