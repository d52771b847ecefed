"""The `websockets` package as a client of our server, and as a server for our client."""

import json
import threading
from contextlib import contextmanager

import pytest
import trio
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect as connect_theirs
from websockets.sync.server import serve

from mcp_trio import ConnectionLost, Context, Server, WebSocket, connect
from mcp_trio.testing import request
from tests.serving import eventually, serving, text_of
from tests.tls.authority import client_tls, server_tls

LARGE = "é🦉x" * 450_000


@pytest.fixture(params=["ws", "wss"])
def scheme(request):
    return request.param


@pytest.fixture
async def ours(scheme):
    server = Server("ours")

    @server.tool
    async def echo(text: str, ctx: Context) -> str:
        await ctx.progress(1)
        return text

    server.add_tool(trio.sleep_forever, name="wait")
    tls = server_tls() if scheme == "wss" else None
    async with serving(server, WebSocket(f"{scheme}://127.0.0.1:0/mcp", tls=tls)) as running:
        yield running


async def their_client(running, use, **options):
    """Run `use(websocket)` in a thread. It offers compression, as browsers do."""

    def run():
        tls = client_tls(stdlib=True) if running.url.startswith("wss") else None
        settings = {"subprotocols": ["mcp"], "max_size": None, "proxy": None} | options
        with connect_theirs(running.url, ssl=tls, **settings) as websocket:
            use(websocket)
        return websocket

    return await trio.to_thread.run_sync(run)


async def test_their_client_calls_pings_cancels_and_closes(ours):
    def wait_for_calls(count):
        trio.from_thread.run(eventually, lambda: ours.statistics().calls == count)

    def use(websocket):
        assert websocket.subprotocol == "mcp"
        websocket.send(json.dumps(request("tools/call", {"name": "wait"}, id="slow")))
        params = {"name": "echo", "arguments": {"text": LARGE}, "_meta": {"progressToken": 7}}
        text = json.dumps(request("tools/call", params), ensure_ascii=False)
        websocket.send(text[start : start + 100_000] for start in range(0, len(text), 100_000))
        assert json.loads(websocket.recv(20))["params"] == {"progressToken": 7, "progress": 1}
        assert json.loads(websocket.recv(20))["result"]["content"][0]["text"] == LARGE
        assert websocket.ping().wait(20)
        wait_for_calls(1)
        cancel = {"method": "notifications/cancelled", "params": {"requestId": "slow"}}
        websocket.send(json.dumps({"jsonrpc": "2.0", **cancel}))
        wait_for_calls(0)

    assert (await their_client(ours, use)).close_code == 1000


@pytest.mark.parametrize(
    ("message", "code"), [(None, 1001), (b"{}", 1003), ("x" * 17_000_000, 1009)], ids=range(3)
)
async def test_their_client_sees_our_close_codes(ours, message, code):
    def use(websocket):
        def provoke():
            websocket.send(message) if message else ours.shutdown()
            websocket.recv(20)

        with pytest.raises(ConnectionClosed):
            provoke()

    assert (await their_client(ours, use)).close_code == code


async def test_their_client_is_refused_for_its_origin(ours):
    with pytest.raises(InvalidStatus, match="403"):
        await their_client(ours, print, origin="https://example.com")


@contextmanager
def their_server(scheme, seen):
    """Serves `echo` in fragments after a ping, `restart` with a close, and `wait` never."""

    def answer(websocket, message):
        reply, params = {"jsonrpc": "2.0", "id": message["id"]}, message["params"]
        if message["method"] == "server/discover":
            result = {"supportedVersions": ["2026-07-28"], "capabilities": {}}
        elif params["name"] == "echo":
            assert websocket.ping().wait(20)
            result = {"content": [{"type": "text", "text": params["arguments"]["text"]}]}
        else:
            return params["name"] == "restart" and websocket.close(1012, "restarting")
        text = json.dumps(reply | {"result": {"resultType": "complete", **result}})
        return websocket.send([text[:10], text[10:]])

    def handle(websocket):
        try:
            while True:
                message = json.loads(websocket.recv())
                if "id" in message:
                    answer(websocket, message)
                else:
                    seen.append(message["method"])
        except ConnectionClosed as closed:
            seen.append(closed.rcvd.code)

    tls = server_tls(stdlib=True) if scheme == "wss" else None
    with serve(handle, "127.0.0.1", 0, ssl=tls, subprotocols=["mcp"], max_size=None) as server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        yield f"{scheme}://127.0.0.1:{server.socket.getsockname()[1]}/mcp"
    thread.join()


async def test_our_client_calls_cancels_reconnects_and_closes(scheme):
    seen = []
    with their_server(scheme, seen) as url:
        async with connect(url, tls=client_tls() if scheme == "wss" else None) as client:
            assert text_of(await client.call_tool("echo", {"text": LARGE})) == LARGE
            with trio.move_on_after(0.05):
                await client.call_tool("wait")
            with pytest.raises(ConnectionLost, match=r"restarting.*1012"):
                await client.call_tool("restart")
            await eventually(lambda: len(seen) == 2)
            assert text_of(await client.call_tool("echo", {"text": "again"})) == "again"
        await eventually(lambda: len(seen) == 3)
    assert seen == ["notifications/cancelled", 1012, 1000]
