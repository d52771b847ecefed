import asyncio
import json
import math
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial
from urllib.parse import urlsplit

import pytest
import trio
import trio.testing
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from mcp_trio import (
    Context,
    InputRequired,
    Limits,
    Principal,
    RpcError,
    Server,
    connect,
    portal,
    types,
)
from mcp_trio.asgi import AsgiApp
from mcp_trio.auth import FixedTokens, JwtVerifier, ResourceServer
from tests.auth.provider import Provider, http
from tests.auth.support import META, machine
from tests.embedding.asgi_servers import hosted, run_hypercorn, run_uvicorn
from tests.embedding.sample import Sample
from tests.serving import eventually, text_of

JSON = [("content-type", "application/json"), ("accept", "*/*")]


hypercorn = partial(hosted, run_hypercorn)


@pytest.fixture(params=[run_hypercorn, run_uvicorn])
def host(request):
    return partial(hosted, request.param)


def site(running, *routes):
    @asynccontextmanager
    async def lifespan(app):
        async with running():
            yield

    home = Route("/", lambda request: PlainTextResponse("home"))
    return Starlette(routes=[home, *routes], lifespan=lifespan)


@asynccontextmanager
async def mounted(server, host=hypercorn, **options):
    app = AsgiApp(server, **options)
    async with host(site(app.running, Mount("/api", app))) as origin:
        yield app, f"{origin}/api/mcp"


async def test_the_root_app_runs_the_lifespan(host):
    sample = Sample()
    async with host(AsgiApp(sample.server)) as origin, connect(f"{origin}/mcp") as client:
        assert (await client.call_tool("state")).content[0].text == "ready"
    assert sample.lifespan_events == ["start", "stop"]


async def test_a_mounted_app_shares_the_lifespan_and_leaves_other_routes_alone():
    sample = Sample()
    async with mounted(sample.server) as (_, url):
        async with connect(url) as remote, connect(sample.server) as local:
            for client in remote, local:
                assert (await client.call_tool("state")).content[0].text == "ready"
        assert (await http("GET", url.replace("/api/mcp", "/"), [])).body == b"home"
        missing = await http("GET", url.replace("/mcp", "/other"), [])
        assert (missing.status, missing.body) == (404, b"Not found. MCP is at /api/mcp\n")
    assert sample.lifespan_events == ["start", "stop"]


@pytest.mark.parametrize("path", ["/mcp", "/a/b/mcp/", "/tenants/t%C3%A9/"])
async def test_it_works_as_a_route_and_under_any_mount(path):
    server = Sample().server
    routes = (
        Route("/mcp", AsgiApp(server)),
        Mount("/a", routes=[Mount("/b", AsgiApp(server))]),
        Mount("/tenants/{name}", AsgiApp(server, "/")),
    )
    async with hypercorn(site(server.running, *routes)) as origin, connect(origin + path) as client:
        assert (await client.call_tool("echo", {"text": "hi"})).content[0].text == "hi"


async def test_progress_questions_tasks_and_large_messages_work(host):
    reports, large = [], "é" * 1_000_000
    async with mounted(Sample().server, host) as (_, url):
        async with connect(url, on_elicit=lambda _: {"name": "Ada"}) as client:
            await client.call_tool("count", {"to": 3}, on_progress=reports.append)
            assert (await client.call_tool("greet")).content[0].text == "Hello, Ada"
            assert (await client.call_tool("background")).content[0].text == "done"
            assert (await client.call_tool("echo", {"text": large})).content[0].text == large
    assert [report.progress for report in reports] == [1, 2, 3]


async def test_a_disconnect_cancels_the_call():
    sample = Sample()
    async with mounted(sample.server) as (app, url), connect(url) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "hang")
            await sample.until(sample.hanging)
            assert (app.statistics().connections, app.statistics().calls) == (1, 1)
            nursery.cancel_scope.cancel()
        await sample.until(sample.cancelled)


async def test_a_disconnect_is_no_error_to_middleware(host, caplog):
    sample, statuses = Sample(), []
    app = AsgiApp(sample.server)

    async def record(request, call_next):
        statuses.append(None)
        response = await call_next(request)
        statuses[-1] = response.status_code
        return response

    async with host(site(app.running, Mount("/api", BaseHTTPMiddleware(app, record)))) as origin:
        async with connect(f"{origin}/api/mcp") as client, trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "hang")
            await sample.until(sample.hanging)
            nursery.cancel_scope.cancel()
        await eventually(lambda: not app.statistics().connections)
    assert statuses[-1] == 503
    assert "Traceback" not in caplog.text


async def test_draining_ends_listen_streams_and_fails_the_health_check():
    sample = Sample()
    async with mounted(sample.server) as (app, url), connect(url) as client:
        health = url.replace("/mcp", "/healthz")
        assert (await http("GET", health, [])).status == 200
        async with client.listen(resources=["notes://a"]) as events:
            sample.server.notify_resource_updated("notes://a")
            await app.drain()
            assert [event async for event in events] == [types.ResourceUpdated("notes://a")]
        assert (await http("GET", health, [])).status == 503


async def test_the_guard_and_the_size_limit_apply(host):
    server = Sample(limits=Limits(max_message_bytes=1000)).server
    async with mounted(server, host) as (_, url):
        foreign = await http("POST", url, [*JSON, ("origin", "https://example.com")], b"{}")
        assert (foreign.status, b"allowed_origins" in foreign.body) == (403, True)
        large = await http("POST", url, JSON, b" " * 2000)
        assert (large.status, b"max_message_bytes" in large.body) == (413, True)
    async with mounted(server, host, allowed_hosts=["mcp.example.com"]) as (_, url):
        assert b"allowed_hosts" in (await http("POST", url, JSON, b"{}")).body


async def test_a_client_signs_in_through_metadata_under_the_prefix(host, nursery):
    provider, server = await Provider().start(nursery), Sample().server
    auth = ResourceServer(
        FixedTokens({"secret": Principal("ada")}), authorization_servers=[provider.issuer]
    )
    async with mounted(server, host, auth=auth) as (_, url):
        challenge = (await http("POST", url, JSON, b"{}")).headers["www-authenticate"]
        address = challenge.partition('resource_metadata="')[2].partition('"')[0]
        assert urlsplit(address).path.startswith("/api/")
        assert json.loads((await http("GET", address, [])).body)["resource"] == url
    auth = JwtVerifier(provider.issuer, provider.AUDIENCE)
    async with mounted(server, host, auth=auth) as (_, url):
        async with connect(url, auth=machine(provider)) as client:
            assert (await client.call_tool("whoami")).content[0].text


async def test_the_host_can_route_the_origins_metadata_to_the_app():
    public, well_known = "https://example.com/api/mcp", "/.well-known/oauth-protected-resource"
    auth = ResourceServer(
        FixedTokens({"secret": "ada"}), url=public, authorization_servers=["https://example.com"]
    )
    server = Sample().server
    app = AsgiApp(server, auth=auth)
    routes = Mount("/api", app), Route(well_known + "/{rest:path}", app)
    async with hypercorn(site(server.running, *routes)) as origin:
        reply = await http("GET", f"{origin}{well_known}/api/mcp")
    assert json.loads(reply.body)["resource"] == public


async def test_a_handshake_era_session_is_kept_between_requests(host):
    def message(method, **params):
        return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()

    async with mounted(Sample().server, host, legacy=True) as (_, url):
        hello = await http("POST", url, JSON, message("initialize", protocolVersion="2025-11-25"))
        session = ("mcp-session-id", hello.headers["mcp-session-id"])
        reply = await http("POST", url, [*JSON, session], message("tools/call", name="state"))
    assert json.loads(reply.body)["result"]["content"][0]["text"] == "ready"


async def test_a_mount_without_set_up_says_what_to_do(host, caplog):
    app = Starlette(routes=[Mount("/api", AsgiApp(Sample().server))])
    async with host(app) as origin, connect(f"{origin}/api/mcp") as client:
        with pytest.raises(RpcError, match=r"async with app\.running\(\)"):
            await client.list_tools()
    assert "app.running()" in caplog.text


async def test_a_handler_on_asyncio_reaches_that_loop_and_sees_its_variables():
    server, tenant = Server("web"), ContextVar("tenant")
    app = AsgiApp(server)

    @server.tool
    async def whose(seconds: float) -> str:
        return await portal.call_asyncio(asyncio.sleep, seconds, tenant.get())

    async def with_tenant(scope, receive, send):
        tenant.set("acme")
        await app(scope, receive, send)

    async with hosted(run_uvicorn, with_tenant) as origin, connect(f"{origin}/mcp") as client:
        for seconds in 0, 0.2:
            assert text_of(await client.call_tool("whose", {"seconds": seconds})) == "acme"


async def test_replies_that_come_just_as_a_call_is_attended_are_not_lost(host):
    server, replies = Server("slow"), {}

    @server.tool
    async def wait(milliseconds: int) -> str:
        await trio.sleep(milliseconds / 1000)
        return str(milliseconds)

    async def call(milliseconds):
        result = await client.call_tool("wait", {"milliseconds": milliseconds})
        replies[milliseconds] = text_of(result)

    async with mounted(server, host) as (app, url), connect(url) as client:
        async with trio.open_nursery() as nursery:
            for milliseconds in range(30, 70):
                nursery.start_soon(call, milliseconds)
        assert app.statistics().calls == 0
    assert replies == {milliseconds: str(milliseconds) for milliseconds in range(30, 70)}


async def test_a_body_that_never_begins_is_refused(host):
    async with mounted(Server("quiet", limits=Limits(idle_timeout=0.1)), host) as (_, url):
        async with await trio.open_tcp_stream("127.0.0.1", urlsplit(url).port) as stream:
            head = b"POST /api/mcp HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n"
            await stream.send_all(head + b"content-type: application/json\r\n\r\n")
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 408")


async def test_a_failing_lifespan_stops_the_asgi_server():
    async def lifespan():
        raise OSError("no database")
        yield

    with pytest.raises(ExceptionGroup) as caught:
        async with hypercorn(AsgiApp(Server("broken", lifespan=lifespan))):
            pass
    assert caught.group_contains(Exception, match="no database")


async def test_a_lifespan_that_fails_later_on_asyncio_is_reported_at_once(caplog):
    crash = trio.Event()

    async def work():
        await crash.wait()
        raise OSError("the worker died")

    async def lifespan():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work)
            yield

    server = Server("fragile", lifespan=lifespan)

    @server.tool
    async def stop() -> None:
        crash.set()

    async with hosted(run_uvicorn, AsgiApp(server)) as origin, connect(f"{origin}/mcp") as client:
        await client.call_tool("stop")
        await eventually(lambda: "the worker died" in caplog.text)
        with pytest.raises(RpcError, match="has stopped"):
            await client.list_tools()


async def test_an_older_clients_call_keeps_its_own_variables_through_its_rounds():
    server, tenant = Server("web", stateless=True, state_keys=["k" * 32]), ContextVar("tenant")
    app, busy = AsgiApp(server, legacy=True), trio.Event()

    @server.tool
    async def hang() -> None:
        busy.set()
        await trio.sleep_forever()

    @server.tool
    async def whose(ctx: Context) -> str | InputRequired:
        return tenant.get("nobody") if ctx.request_state else InputRequired({}, state="again")

    async def with_tenant(scope, receive, send):
        tenant.set(scope.get("query_string", b"").decode())
        await app(scope, receive, send)

    def call(name):
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name}}
        return json.dumps(message).encode()

    async with hypercorn(site(server.running, Mount("/api", with_tenant))) as origin:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(http, "POST", f"{origin}/api/mcp?first", JSON, call("hang"))
            await busy.wait()
            reply = await http("POST", f"{origin}/api/mcp?second", JSON, call("whose"))
            nursery.cancel_scope.cancel()
    assert json.loads(reply.body)["result"]["content"][0]["text"] == "second"


class Caller:
    """Plays the ASGI server for one call, so that the clock can be virtual."""

    def __init__(self, tool, *, reads=True, finishes_body=True):
        params = {"name": tool, "_meta": {**META, "progressToken": 1}}
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        body = json.dumps(call).encode()
        mirrored = {"mcp-protocol-version": "2026-07-28", "mcp-method": "tools/call"}
        fields = {**dict(JSON), **mirrored, "host": "localhost", "mcp-name": tool}
        headers = [(name.encode(), value.encode()) for name, value in fields.items()]
        self.scope = {"type": "http", "method": "POST", "path": "/mcp", "headers": headers}
        self.unread = [{"type": "http.request", "body": body, "more_body": not finishes_body}]
        self.reads, self.sent = reads, []

    async def call(self, app):
        await app(self.scope, self.receive, self.send)

    async def receive(self):
        return self.unread.pop() if self.unread else await trio.sleep_forever()

    async def send(self, message):
        self.sent.append(message)
        await trio.sleep(0 if self.reads else math.inf)


async def test_a_quiet_call_gets_keep_alives(autojump_clock):
    server, caller = Sample().server, Caller("hang")
    async with server.running():
        with trio.move_on_after(40):
            await caller.call(AsgiApp(server))
    assert (b"x-accel-buffering", b"no") in caller.sent[0]["headers"]
    assert [message["body"] for message in caller.sent[1:]] == [b": keepalive\n\n"] * 2


async def test_a_client_that_stops_reading_holds_its_call_back_and_then_ends_it(autojump_clock):
    server, reports = Server("flood", limits=Limits(max_unsent_bytes=10_000)), []

    @server.tool
    async def flood(ctx: Context) -> None:
        for step in range(10_000):
            reports.append(step)
            await ctx.progress(step)

    app = AsgiApp(server)
    async with server.running():
        await Caller("flood", reads=False).call(app)
        await trio.testing.wait_all_tasks_blocked()
        assert (app.statistics().calls, app.statistics().buffered_bytes) == (0, 0)
    assert len(reports) < 200
    assert trio.current_time() == pytest.approx(60, abs=1)


async def test_a_body_that_never_ends_is_refused(autojump_clock):
    server, caller = Sample().server, Caller("state", finishes_body=False)
    async with server.running():
        await caller.call(AsgiApp(server))
    assert caller.sent[0]["status"] == 408


async def test_draining_cancels_what_outlasts_the_grace(autojump_clock, nursery):
    sample, caller = Sample(), Caller("hang")
    app = AsgiApp(sample.server)
    async with sample.server.running():
        nursery.start_soon(caller.call, app)
        await trio.testing.wait_all_tasks_blocked()
        await app.drain()
        await trio.testing.wait_all_tasks_blocked()
        assert (trio.current_time(), sample.cancelled.is_set()) == (5, True)
        assert caller.sent[0]["status"] == 503


def test_leaving_the_block_on_asyncio_answers_what_outlasts_the_grace():
    sample, caller = Sample(limits=Limits(shutdown_grace=0.1)), Caller("hang")
    app = AsgiApp(sample.server)

    async def receive():
        return caller.unread.pop() if caller.unread else await asyncio.Future()

    async def send(message):
        caller.sent.append(message)

    async def main():
        async with app.running():
            request = asyncio.create_task(app(caller.scope, receive, send))
            await asyncio.to_thread(sample.hanging.wait, 20)
        await request

    asyncio.run(main())
    assert caller.sent[0]["status"] == 503
