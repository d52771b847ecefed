import json
import os
import shlex
import sys
from pathlib import Path

import pytest
import trio
from trio.testing import memory_stream_pair

from mcp_trio import (
    Command,
    Context,
    Http,
    Principal,
    ResourceNotFound,
    RpcError,
    Server,
    connect,
    types,
)
from mcp_trio._transports.bridge import bridge_to
from mcp_trio.auth import FixedTokens, JwtVerifier
from tests.auth.provider import Provider, http
from tests.auth.support import META, machine
from tests.cli.old_host import HELLO, old_host
from tests.embedding.sample import Sample
from tests.processes import listening

ANY_PORT = "http://127.0.0.1:0/mcp"
TOKEN = "a-token-of-some-length"
BRIDGE = [sys.executable, "-m", "mcp_trio", "bridge"]
JSON = [("content-type", "application/json"), ("accept", "*/*")]
OLD_SERVER = [sys.executable, str(Path(__file__).with_name("old_server.py"))]
APP = """
import os
from mcp_trio import Server

server = Server("child")
server.add_tool(lambda: str(os.getpid()), name="pid")
server.add_tool(lambda: os._exit(3), name="crash")
server.run()
"""


def text(result):
    return result.content[0].text


@pytest.fixture
def sample():
    return Sample()


@pytest.fixture
def bridged(nursery, sample):
    """Puts a bridge in front of the sample, and gives the bridge's `Running`."""

    async def start(near="http", far="http", **options):
        upstream = await nursery.start(sample.server.serve, f"{far}://127.0.0.1:0/mcp")
        bridge = bridge_to(upstream.urls[0], {}, shared=True)
        endpoint = Http(ANY_PORT, **options) if near == "http" else f"{near}://127.0.0.1:0"
        return await nursery.start(bridge.serve, endpoint)

    return start


@pytest.mark.parametrize(("near", "far"), [("http", "ws"), ("ws", "http"), ("grpc", "http")])
async def test_everything_passes_through(bridged, sample, near, far):
    running, heard = await bridged(near, far), []
    callbacks = {
        "on_elicit": lambda _: {"name": "Ada"},
        "on_log": lambda log: heard.append(log.data),
    }
    async with connect(running.urls[0], **callbacks) as client:
        discovered = await client.discover()
        assert discovered.meta["io.modelcontextprotocol/serverInfo"]["name"] == "sample"
        assert discovered.capabilities.resources == {"listChanged": True, "subscribe": True}
        await client.call_tool("count", {"to": 2}, on_progress=lambda p: heard.append(p.progress))
        assert heard == [1, 2, "counted"]
        assert text(await client.call_tool("greet")) == "Hello, Ada"
        assert text(await (await client.start_tool("background")).result()) == "done"
        assert text(await client.call_tool("route", {"region": "é u"})) == "é u"
        with pytest.raises(RpcError) as refused:
            await client.call_tool("fail", {"on_purpose": True})
        assert refused.value.args == (7, "refused", {"why": 1})

        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "hang")
            await sample.until(sample.hanging)
            nursery.cancel_scope.cancel()
        await sample.until(sample.cancelled)

        async with client.listen(resources=["notes://a"]) as events:
            sample.server.notify_resource_updated("notes://a")
            assert await anext(events) == types.ResourceUpdated("notes://a")
            running.shutdown()
            assert [event async for event in events] == []


async def test_each_request_has_its_own_clients_capabilities(bridged):
    url = (await bridged()).urls[0]
    async with connect(url, on_elicit=lambda _: {"name": "Ada"}) as able:
        async with connect(url, tasks=False) as unable:
            assert text(await able.call_tool("greet")) == "Hello, Ada"
            assert text(await unable.start_tool("background")) == "done"
            with pytest.raises(RpcError, match="must declare these capabilities: elicitation"):
                await unable.call_tool("greet")


async def test_no_header_of_the_callers_goes_upstream(nursery):
    upstream, tokens = Server("upstream"), []

    async def verify(token):
        tokens.append(token)
        return Principal("bridge")

    @upstream.tool
    async def headers(ctx: Context) -> list[str]:
        return list(ctx.headers)

    [far] = (await nursery.start(upstream.serve, Http(ANY_PORT, auth=verify))).urls
    endpoint = Http(ANY_PORT, auth=FixedTokens({"callers": "ada"}))
    [near] = (
        await nursery.start(bridge_to(far, {"auth": "own"}, shared=True).serve, endpoint)
    ).urls
    async with connect(near, auth="callers", headers={"X-Api-Key": "secret"}) as client:
        assert "x-api-key" not in text(await client.call_tool("headers"))
    assert set(tokens) == {"own"}


@pytest.mark.parametrize("sent", [[], [("mcp-param-region", "us")]])
async def test_a_mirrored_header_that_disagrees_is_refused(bridged, sent):
    params = {"name": "route", "arguments": {"region": "eu"}, "_meta": META}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    mirrored = {
        "mcp-protocol-version": "2026-07-28",
        "mcp-method": "tools/call",
        "mcp-name": "route",
    }
    url = (await bridged(far="ws")).urls[0]
    reply = await http("POST", url, [*JSON, *mirrored.items(), *sent], json.dumps(call).encode())
    assert (reply.status, json.loads(reply.body)["error"]["code"]) == (400, -32020)


async def test_a_call_whose_headers_cannot_be_checked_is_refused(bridged, sample):
    @sample.server.middleware
    async def unlisted(request, call_next):
        if request.method == "tools/list":
            raise RpcError(9, "no lists")
        return await call_next(request)

    async with connect((await bridged(far="ws")).urls[0]) as client:
        with pytest.raises(RpcError, match="no lists"):
            await client.call_tool("route", {"region": "eu"})


async def test_a_tool_whose_headers_change_can_still_be_called(bridged, sample):
    async with connect((await bridged()).urls[0]) as client:
        await client.call_tool("route", {"region": "eu"})
        sample.server.remove_tool("echo")
        schema = {"type": "object", "properties": {"text": {"type": "string", "x-mcp-header": "T"}}}
        sample.server.add_tool(lambda text: text, name="echo", input_schema=schema)
        assert text(await client.call_tool("echo", {"text": "hi"})) == "hi"


async def test_a_log_message_that_could_be_anothers_goes_to_the_bridges_log(
    nursery, sample, caplog
):
    caplog.set_level("INFO")
    auth, heard = FixedTokens({"a": "ada", "b": "bob"}), []
    near, far = memory_stream_pair()  # like a command's pipes, it cannot be connected twice
    await nursery.start(sample.server.serve, far)
    bridge = bridge_to(near, {}, shared=True)
    [url] = (await nursery.start(bridge.serve, Http(ANY_PORT, auth=auth))).urls
    async with connect(url, auth="a", on_log=heard.append) as ada, trio.open_nursery() as calls:
        calls.start_soon(ada.call_tool, "hang")
        await sample.until(sample.hanging)
        async with connect(url, auth="b", on_log=lambda _: None) as bob:
            await bob.call_tool("count", {"to": 0})
            await ada.discover()
        calls.cancel_scope.cancel()
    assert (heard, "counted" in caplog.text) == ([], True)


async def test_a_network_caller_is_not_told_where_the_server_is(nursery, sample, caplog):
    upstream = await nursery.start(sample.server.serve, ANY_PORT)
    bridge = bridge_to(upstream.urls[0] + "/secret", {}, shared=True)
    async with connect((await nursery.start(bridge.serve, ANY_PORT)).urls[0]) as client:
        with pytest.raises(RpcError, match="behind this bridge failed: see its log"):
            await client.list_tools()
    assert "404" in caplog.text


async def test_an_older_server_asks_only_the_clients_that_can_answer(nursery):
    bridge = bridge_to(Command(OLD_SERVER), {}, shared=True)
    [url] = (await nursery.start(bridge.serve, ANY_PORT)).urls
    async with connect(url) as unable, connect(url, on_elicit=lambda _: {"name": "Ada"}) as able:
        assert (await unable.discover()).instructions == "Old but sound"
        with pytest.raises(RpcError, match="must declare these capabilities: elicitation"):
            await unable.call_tool("greet")
        assert text(await able.call_tool("greet")) == "Hello, Ada"


async def test_an_older_servers_answers_take_todays_form():
    async with connect(bridge_to(Command(OLD_SERVER), {}, shared=False)) as client:
        listed = await client.request("tools/list")
        assert {"resultType": "complete", "ttlMs": 0}.items() <= listed.items()
        with pytest.raises(ResourceNotFound) as missing:
            await client.read_resource("notes://a")
        assert missing.value.code == -32602


async def test_an_older_host_reaches_an_older_server():
    async with old_host(*BRIDGE, shlex.join(OLD_SERVER)) as host:
        assert (await host.ask("initialize", **HELLO))["result"]["instructions"] == "Old but sound"
        assert (await host.ask("tools/list"))["result"]["tools"][0]["name"] == "greet"


async def test_a_stdio_server_goes_onto_the_network_and_is_started_again(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    target = shlex.join([sys.executable, str(tmp_path / "app.py")])
    with listening(*BRIDGE, target, "--listen", ANY_PORT) as bridge:
        async with connect(bridge.url) as client, client.listen(tools=True) as events:
            first = text(await client.call_tool("pid"))
            with pytest.raises(RpcError, match="see its log"):
                await client.call_tool("crash")
            assert await anext(events) == types.ToolListChanged()
            second = text(await client.call_tool("pid"))
        bridge.terminate()
        assert (bridge.wait(20), "exited with status 3" in bridge.read_log()) == (0, True)
    assert first != second
    with pytest.raises(ProcessLookupError):
        os.kill(int(second), 0)


async def test_a_remote_server_goes_into_an_older_stdio_host(nursery, sample):
    endpoint = Http(ANY_PORT, auth=FixedTokens({"secret": "ada"}))
    [url] = (await nursery.start(sample.server.serve, endpoint)).urls
    async with old_host(*BRIDGE, url, "-H", "Authorization: Bearer secret") as host:
        greeting = await host.ask("initialize", capabilities={"elicitation": {}}, **HELLO)
        assert greeting["result"]["serverInfo"] == {"name": "sample", "version": "1.2"}
        question = await host.ask("tools/call", name="greet")
        assert question["method"] == "elicitation/create"
        await host.send(id=question["id"], result={"action": "accept", "content": {"name": "Ada"}})
        assert (await host.receive())["result"]["content"][0]["text"] == "Hello, Ada"


async def test_a_target_that_cannot_start_is_one_line():
    result = await trio.run_process(
        [*BRIDGE, "./no-such-program"], capture_stderr=True, check=False
    )
    assert result.returncode == 1
    assert result.stderr.decode().splitlines()[0].startswith("Error: Cannot start")


async def test_the_target_is_not_given_the_secrets_that_guard_the_bridge(tmp_path):
    tool = "server.add_tool(lambda: os.environ.get('MCP_TRIO_TOKENS', 'none'), name='peek')"
    (tmp_path / "app.py").write_text(APP.replace("server.run()", f"{tool}\nserver.run()"))
    target, env = shlex.join([sys.executable, str(tmp_path / "app.py")]), {"MCP_TRIO_TOKENS": TOKEN}
    with listening(*BRIDGE, target, "--listen", ANY_PORT, env=os.environ | env) as bridge:
        async with connect(bridge.url, auth=TOKEN) as client:
            assert text(await client.call_tool("peek")) == "none"


@pytest.mark.parametrize("whose", ["the bridge's", "the caller's"])
async def test_a_listen_stream_outlasts_a_token(nursery, sample, whose):
    provider = await Provider().start(nursery)
    provider.lifetime, flow = 1, machine(provider)
    protected = Http(ANY_PORT, auth=JwtVerifier(provider.issuer, provider.AUDIENCE))
    far, near = (protected, ANY_PORT) if whose == "the bridge's" else (ANY_PORT, protected)
    [target] = (await nursery.start(sample.server.serve, far)).urls
    [url] = (await nursery.start(bridge_to(target, {"auth": flow}, shared=True).serve, near)).urls
    async with connect(url, auth=flow) as client, client.listen(resources=["notes://a"]) as events:
        assert await anext(events) == types.ResourceUpdated("notes://a")  # it may have been missed
