"""Ways to call a protected server: with our client, and without it."""

import json
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import h2.config
import h2.connection
import trio
import trio_websocket

from mcp_trio import connect
from mcp_trio._nursery import open_background
from mcp_trio.auth import ClientCredentials
from tests.auth.provider import CLIENT_ID, CLIENT_SECRET, Reply, http

SCHEMES = ["http", "ws", "grpc", "grpc+typed"]


async def whoami(url, auth, **options):
    async with connect(url, auth=auth, **options) as client:
        return (await client.call_tool("whoami")).content[0].text


def machine(provider, **changes):
    settings = {"issuer": provider.issuer, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
    return ClientCredentials(**settings | changes)


META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}
_GRPC_STATUSES = {"0": 200, "3": 400, "7": 403, "14": 503, "16": 401}


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def web_form(url):
    return f"http://{url.partition('://')[2]}"


async def raw_call(url, headers, tool="whoami"):
    """Call a tool with exactly these headers, using none of our client. Gives HTTP's status."""
    params = {"name": tool, "_meta": META}
    call = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    mirrored = [
        ("mcp-protocol-version", "2026-07-28"),
        ("mcp-method", "tools/call"),
        ("mcp-name", tool),
    ]
    match url.partition(":")[0]:
        case "http":
            kinds = [("content-type", "application/json"), ("accept", "*/*")]
            return await http("POST", url, [*kinds, *mirrored, *headers], call.encode())
        case "ws":
            return await _over_websocket(url, headers, call)
        case "grpc":
            path = "/mcp.zig.transport.v1.Mcp/Call"
            return await _over_grpc(url, path, [*mirrored, *headers], _field(1, call.encode()))
        case _:
            path = "/model_context_protocol.Mcp/CallTool"
            return await _over_grpc(url, path, headers, _field(2, _field(1, tool.encode())))


@asynccontextmanager
async def open_websocket(url, headers):
    """The library's own opener leaves the socket open when the handshake is refused."""
    address = urlsplit(url)
    options = {
        "subprotocols": ["mcp"],
        "extra_headers": [(name.encode(), value.encode()) for name, value in headers],
    }
    async with await trio.open_tcp_stream("127.0.0.1", address.port) as stream:
        async with open_background() as nursery:
            yield await trio_websocket.wrap_client_stream(
                nursery, stream, address.netloc, address.path, **options
            )


async def _over_websocket(url, headers, call):
    try:
        async with open_websocket(url, headers) as websocket:
            await websocket.send_message(call)
            return Reply(200, {}, (await websocket.get_message()).encode())
    except trio_websocket.ConnectionRejected as rejected:
        fields = {name.decode(): value.decode() for name, value in rejected.headers}
        return Reply(rejected.status_code, fields, rejected.body or b"")


def _field(number, data):
    """A length-delimited protobuf field, of under 16 KiB."""
    return bytes([number << 3 | 2, len(data) & 127 | 128, len(data) >> 7]) + data


async def _over_grpc(url, path, headers, message):
    address = urlsplit(url)
    connection = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="ascii"))
    connection.initiate_connection()
    pseudo = {":method": "POST", ":scheme": "http", ":authority": address.netloc, ":path": path}
    connection.send_headers(
        1, [*pseudo.items(), ("content-type", "application/grpc"), ("te", "trailers"), *headers]
    )
    connection.send_data(1, len(message).to_bytes(5) + message, end_stream=True)
    fields, body = {}, b""
    async with await trio.open_tcp_stream("127.0.0.1", address.port) as stream:
        await stream.send_all(connection.data_to_send())
        async for data in stream:
            for event in connection.receive_data(data):
                fields.update(getattr(event, "headers", None) or ())
                body += getattr(event, "data", None) or b""
            if "grpc-status" in fields:
                break
    return Reply(_GRPC_STATUSES[fields["grpc-status"]], fields, body)
