"""The WebSocket client against scripted servers, and through changes of server and of token."""

import itertools
import time
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing

from mcp_trio import (
    ConnectionLost,
    Context,
    InvalidResponse,
    Limits,
    Principal,
    RequestTimeout,
    RpcError,
    Server,
    WebSocket,
    connect,
)
from mcp_trio._nursery import open_background
from mcp_trio.auth import ClientCredentials, JwtVerifier, ResourceServer
from tests.auth.provider import CLIENT_ID, CLIENT_SECRET, Provider
from tests.client.scripted import serve_tcp
from tests.raw_websocket import BINARY, CLOSE, PING, PONG, TEXT, RawSocket, frame, header
from tests.serving import eventually, serving, text_of

ADDRESS = "ws://127.0.0.1:0/mcp"
DISCOVERY = {"resultType": "complete", "supportedVersions": ["2026-07-28"], "capabilities": {}}


@asynccontextmanager
async def scripted(script, path="/mcp", **options):
    """A client of `script(raw)`, which runs for each connection."""

    async def converse(stream):
        await script(RawSocket(stream))
        async for _ in stream:
            pass

    async with open_background() as nursery:
        port = await nursery.start(serve_tcp, converse)
        async with connect(f"ws://127.0.0.1:{port}{path}", **options) as client:
            yield client


def result(id, value):
    return frame(TEXT, {"jsonrpc": "2.0", "id": id, "result": value}, masked=False)


async def next_call(raw):
    while (message := await raw.message())["method"] == "server/discover":
        await raw.send(result(message["id"], DISCOVERY))
    return message


def app():
    server = Server("ws")
    server.add_tool(lambda: "hello", name="hello")
    return server


async def test_the_client_asks_for_its_url_answers_pings_and_closes_with_1000():
    seen = []

    async def script(raw):
        await raw.accept(then=frame(PING, b"early", masked=False))
        frames = [await raw.frame(), await raw.frame()]
        frames.remove((PONG, b"early"))
        await raw.send(result(0, DISCOVERY))
        await raw.send(result((await next_call(raw))["id"], {"content": []}))
        seen.extend([raw.received_head, await raw.closing()])

    async with scripted(script, "/a b?key=1", headers={"Host": "example.com"}) as client:
        await client.call_tool("any")
    head, closing = seen
    assert head.startswith("GET /a%20b?key=1 HTTP/1.1\r\nhost: example.com\r\n")
    assert "origin" not in head.lower()
    assert closing == (1000, "")


@pytest.mark.parametrize(
    ("reply", "kind", "words", "status"),
    [
        (b"", ConnectionLost, "no reply", None),
        (b"HTTP/1.1 404 No\r\ncontent-length: 2\r\n\r\nno", InvalidResponse, "404.*path", 404),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n[]", InvalidResponse, "200", 200),
        (b"HTTP/1.0 502 Bad\r\n\r\nuntil the end", InvalidResponse, "502", 502),
        (b"HTTP/1.1 503 No\r\n\r\n" + b"x" * 500_000, InvalidResponse, "503", 503),
        (b"HTTP/1.1 101 OK\r\nupgrade: websocket\r\n\r\n", InvalidResponse, "not valid", 101),
        (b"HTTP/1.1 101 OK\r\nconnection: \xff\r\n\r\n", InvalidResponse, "not valid", 101),
        (b"HTTP/1.1 101 OK\r\nx: " + b"x" * 20_000, InvalidResponse, "max_head_bytes", None),
        (b"HTTP/1.1 101", ConnectionLost, "middle of its reply", None),
        (b"HTTP/1.1 503 No\r\nretry-after: 1\r\n\r\n", ConnectionLost, "unavailable", 503),
        (b"SSH-2.0-OpenSSH\r\n\r\n", InvalidResponse, "SSH", None),
    ],
    ids=range(11),
)
async def test_a_failed_upgrade_is_one_clear_error(reply, kind, words, status):
    async def script(raw):
        await raw.head()
        await raw.send(reply)
        await raw.stream.send_eof()

    async with scripted(script) as client:
        with pytest.raises(kind, match=words) as caught:
            await client.call_tool("any")
    assert caught.value.http_status == status


async def test_a_refusal_shows_the_servers_reason():
    async with serving(app(), ADDRESS) as running:
        async with connect(running.url, headers={"origin": "https://example.com"}) as client:
            with pytest.raises(InvalidResponse, match=r"403.*allowed_origins"):
                await client.list_tools()


async def test_a_server_must_choose_the_subprotocol():
    async with scripted(lambda raw: raw.accept(subprotocol=None)) as client:
        with pytest.raises(InvalidResponse, match="subprotocol mcp"):
            await client.list_tools()


async def test_a_silent_upgrade_is_bounded_by_the_requests_timeout():
    async with scripted(RawSocket.head) as client:
        with pytest.raises(RequestTimeout):
            await client.list_tools(timeout=0.05)


async def test_a_header_cannot_smuggle_another():
    with pytest.raises(ValueError, match="x-key") as caught:
        async with scripted(RawSocket.head, headers={"x-key": "secret\r\nevil: 1"}):
            pass
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("data", "kind", "words", "code"),
    [
        (frame(CLOSE, b"\x03\xf3oops\x1b", masked=False), ConnectionLost, r"oops\\x1b.*1011", 1011),
        (frame(TEXT, b"{}"), InvalidResponse, "masked", 1002),
        (frame(BINARY, b"{}", masked=False), InvalidResponse, "binary", 1003),
        (frame(TEXT, b"\xff", masked=False), InvalidResponse, "utf-8", 1007),
        (header(TEXT, 2**40, masked=False), InvalidResponse, "max_message_bytes", 1009),
    ],
    ids=range(5),
)
async def test_a_bad_connection_fails_its_call_and_the_next_call_makes_another(
    data, kind, words, code
):
    numbers, codes = itertools.count(), []

    async def script(raw):
        await raw.accept()
        call = await next_call(raw)
        await raw.send(result(call["id"], {"content": []}) if next(numbers) else data)
        codes.append((await raw.closing())[0])

    async with scripted(script) as client:
        with pytest.raises(kind, match=words):
            await client.call_tool("any")
        await eventually(lambda: codes)
        assert (await client.call_tool("any")).content == []
    assert codes == [code, 1000]


async def test_an_answer_just_ahead_of_a_bad_frame_is_kept():
    async def script(raw):
        await raw.accept()
        call = await next_call(raw)
        await raw.send(result(call["id"], {"content": []}) + frame(BINARY, masked=False))

    async with scripted(script) as client:
        assert (await client.call_tool("any")).content == []


async def test_a_server_that_answers_no_pings_is_given_up(mock_clock):
    called = trio.Event()

    async def script(raw):
        await raw.accept()
        await next_call(raw)
        called.set()

    async def pass_time():
        await called.wait()
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(60)
        mock_clock.rate = 10

    async with scripted(script) as client, open_background() as nursery:
        nursery.start_soon(pass_time)
        with pytest.raises(ConnectionLost, match="idle_timeout"):
            await client.call_tool("any", timeout=3600)


async def test_concurrent_first_calls_share_one_connection():
    async with serving(app(), ADDRESS) as running, connect(running.url) as client:
        assert running.statistics().connections == 0
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(client.call_tool, "hello")
        assert running.statistics().connections == 1


async def test_a_request_over_the_limit_costs_no_other_call():
    limits = Limits(max_message_bytes=10_000)
    server = Server("small", limits=limits)
    server.add_tool(trio.sleep_forever, name="wait")
    async with serving(server, ADDRESS) as running, connect(running.url, limits=limits) as client:
        async with open_background() as nursery:
            nursery.start_soon(client.call_tool, "wait")
            await eventually(lambda: running.statistics().calls)
            with pytest.raises(ConnectionLost, match="max_message_bytes"):
                await client.call_tool("wait", {"padding": "x" * 10_000})
            await eventually(lambda: running.statistics().connections == 1)
            assert running.statistics().calls == 1


async def test_the_client_outlives_a_restart_of_the_server():
    async with open_background() as first:
        url = (await first.start(app().serve, ADDRESS)).urls[0]
    async with connect(url) as client:
        for _ in range(2):
            with pytest.raises(ConnectionLost):
                await client.call_tool("hello")
            async with serving(app(), url):
                assert text_of(await client.call_tool("hello")) == "hello"


async def test_an_expired_token_cancels_the_open_calls(mock_clock):
    async def verify(token):
        return Principal("someone", expires_at=time.time() + 10)

    async def wait() -> None:
        mock_clock.jump(10)
        await trio.sleep_forever()

    server = app()
    server.add_tool(wait)
    async with serving(server, WebSocket(ADDRESS, auth=verify)) as running:
        async with connect(running.url, auth="token") as client:
            with pytest.raises(ConnectionLost, match=r"expired.*1008"):
                await client.call_tool("wait")
            assert text_of(await client.call_tool("hello")) == "hello"
            assert running.statistics().calls == 0


@pytest.fixture
async def protected(nursery):
    """A server whose `wait` tool answers once released, its provider, and a client."""
    provider, server = await Provider().start(nursery), app()
    provider.started, provider.released = trio.Event(), trio.Event()

    @server.tool
    async def wait(ctx: Context) -> list[str]:
        provider.started.set()
        await provider.released.wait()
        return sorted(ctx.principal.scopes)

    server.add_tool(lambda: "erased", name="erase", scopes=["write"])
    auth = ResourceServer(JwtVerifier(provider.issuer, provider.AUDIENCE), scopes=["read"])
    flow = ClientCredentials(
        issuer=provider.issuer, client_id=CLIENT_ID, client_secret=CLIENT_SECRET
    )
    async with serving(server, WebSocket(ADDRESS, auth=auth)) as running:
        async with connect(running.url, auth=flow) as client:
            yield running, provider, client


@pytest.mark.parametrize("cause", ["step-up", "renewal"])
async def test_a_new_token_takes_a_new_connection_and_loses_no_call(protected, monkeypatch, cause):
    running, provider, client = protected

    async def wait():
        assert (await client.call_tool("wait")).structured_content == {"result": ["read"]}

    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait)
        await provider.started.wait()
        if cause == "renewal":
            nearly_expired = time.time() + 3590
            monkeypatch.setattr(time, "time", lambda: nearly_expired)
        await client.call_tool("erase" if cause == "step-up" else "hello")
        assert (len(provider.grants), running.statistics().connections >= 2) == (2, True)
        provider.released.set()
    await eventually(lambda: running.statistics().connections == 1)


async def test_a_scope_that_cannot_be_had_is_the_servers_own_error(protected):
    _, provider, client = protected
    provider.withheld = {"write"}
    with pytest.raises(RpcError) as caught:
        await client.call_tool("erase")
    assert (caught.value.code, caught.value.data) == (-31403, {"scopes": ["write"]})
    assert text_of(await client.call_tool("hello")) == "hello"


async def test_a_calls_own_headers_reach_the_server_and_no_other_call():
    async def verify(token):
        return Principal(token)

    async def whoami(ctx: Context) -> str:
        return ctx.principal.subject

    server = app()
    server.add_tool(whoami)
    async with serving(server, WebSocket(ADDRESS, auth=verify)) as running:
        async with connect(running.url, auth="admin") as client:
            guest = {"Authorization": "Bearer guest"}
            assert text_of(await client.call_tool("whoami", headers=guest)) == "guest"
            assert text_of(await client.call_tool("whoami")) == "admin"
            await eventually(lambda: running.statistics().connections == 1)


@pytest.mark.parametrize("smaller", ["server", "client"])
async def test_with_unequal_limits_a_message_over_one_costs_no_other_call(smaller):
    limits = {smaller: Limits(max_message_bytes=10_000)}
    server = Server("unequal", limits=limits.get("server") or Limits())
    server.add_tool(trio.sleep_forever, name="wait")
    server.add_tool(lambda text, times: text * times, name="repeat")
    text, times = ("x" * 10_000, 0) if smaller == "server" else ("x", 10_000)
    async with serving(server, ADDRESS) as running:
        async with connect(running.url, limits=limits.get("client")) as client:
            async with open_background() as nursery:
                nursery.start_soon(client.call_tool, "wait")
                await eventually(lambda: running.statistics().calls)
                kind = ConnectionLost if smaller == "server" else InvalidResponse
                with pytest.raises(kind, match="max_message_bytes is 10000"):
                    await client.call_tool("repeat", {"text": text, "times": times})
                await client.list_tools()
                assert running.statistics().calls == 1


async def test_a_notification_over_the_clients_limit_costs_no_call(caplog):
    server, heard = Server("talkative"), []

    @server.tool
    async def talk(ctx: Context) -> str:
        await ctx.log("info", "x" * 10_000)
        await ctx.log("info", "short")
        return "done"

    options = {"limits": Limits(max_message_bytes=10_000), "on_log": heard.append}
    async with serving(server, ADDRESS) as running, connect(running.url, **options) as client:
        assert text_of(await client.call_tool("talk")) == "done"
    assert [log.data for log in heard] == ["short"]
    assert "over its client's limit" in caplog.text
