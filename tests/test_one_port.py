"""HTTP, WebSocket and gRPC addresses with one host and port share a listener."""

from urllib.parse import urlsplit

import pytest
import trio

from mcp_trio import (
    ConnectionLost,
    Grpc,
    Http,
    InvalidResponse,
    Limits,
    McpError,
    Server,
    WebSocket,
    connect,
    start_client,
)
from mcp_trio.auth import FixedTokens
from tests.raw_websocket import upgrading
from tests.serving import serving, text_of
from tests.tls.authority import client_tls, server_tls

HERE = "127.0.0.1:0"


@pytest.fixture
def server():
    server = Server("one port", limits=Limits(shutdown_grace=600))
    server.add_tool(lambda: "hello", name="hello")
    return server


async def hello(url, **options):
    async with connect(url, **options) as client:
        assert text_of(await client.call_tool("hello")) == "hello"


def ports(running):
    return {urlsplit(url).port for url in running.urls}


@pytest.mark.parametrize("s", ["", "s"], ids=["plain", "TLS"])
async def test_every_transport_works_at_once_on_one_port(server, s):
    tls, trust = (server_tls(), client_tls()) if s else (None, None)
    endpoints = [
        WebSocket(f"ws{s}://{HERE}/mcp", tls=tls),
        Grpc(f"grpc{s}+typed://{HERE}", tls=tls),
        Http(f"http{s}://{HERE}/mcp", tls=tls),
    ]
    async with serving(server, *endpoints) as running, trio.open_nursery() as nursery:
        assert len(ports(running)) == 1
        assert [url.partition(":")[0] for url in running.urls] == [e.scheme for e in endpoints]
        for url in [*running.urls, running.urls[1].replace("+typed", "")]:
            nursery.start_soon(lambda url=url: hello(url, tls=trust))


async def test_each_endpoint_keeps_its_own_guard(server):
    tokens = FixedTokens({"key": "someone"})
    endpoints = f"http://{HERE}", WebSocket(f"ws://{HERE}", auth=tokens), f"ws://{HERE}/open"
    async with serving(server, *endpoints, Grpc(f"grpc://{HERE}", auth=tokens)) as running:
        http, websocket, open_websocket, grpc = running.urls
        assert len(ports(running)) == 1
        for url in http, open_websocket:
            await hello(url)
        for url in websocket, grpc:
            await hello(url, auth="key")
            with pytest.raises(McpError) as caught:
                await hello(url, auth="wrong")
            assert caught.value.http_status == 401


async def test_a_transport_that_was_not_asked_for_is_not_served(server):
    async with serving(server, f"http://{HERE}") as running:
        async with upgrading(running.url) as raw:
            assert raw.status == 405
        with pytest.raises(McpError):
            await hello(running.url.replace("http", "grpc").removesuffix("/mcp"))
    async with serving(server, f"ws://{HERE}") as running:
        with pytest.raises(McpError, match="WebSocket"):
            await hello(running.url.replace("ws", "http"))
    async with serving(server, f"grpc://{HERE}") as running:
        with pytest.raises(InvalidResponse, match="404"):
            await hello(running.url.replace("grpc", "ws"))


async def test_addresses_that_cannot_share_get_two_ports_or_an_error(server):
    def endpoints(place):
        return f"http://{place}", WebSocket(f"wss://{place}", tls=server_tls())

    async with serving(server, *endpoints(HERE)) as running:
        port, _ = ports(running)
    with pytest.raises(ValueError, match="cannot share the port"):
        await server.serve(*endpoints(f"127.0.0.1:{port}"))
    async with serving(server, f"http://127.0.0.1:{port}", f"ws://127.0.0.1:{port}") as running:
        await hello(running.urls[1])  # the failure left nothing bound


async def test_shutdown_closes_the_idle_connections_of_every_transport(server, nursery):
    stopped = trio.Event()

    async def serve(task_status):
        addresses = [f"{scheme}://{HERE}" for scheme in ("http", "ws", "grpc")]
        await server.serve(*addresses, task_status=task_status)
        stopped.set()

    running = await nursery.start(serve)
    clients = [await start_client(nursery, url) for url in running.urls]
    for client in clients:
        await client.call_tool("hello")
    assert running.statistics().connections == 3
    running.shutdown()
    with trio.fail_after(60):
        await stopped.wait()
    for client in clients:
        with pytest.raises(ConnectionLost):
            await client.call_tool("hello")
