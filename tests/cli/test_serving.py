"""`run` and `config`."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import jwt
import pytest
import trio

from mcp_trio import Command, Diagnostics, McpError, connect
from tests.auth.provider import Provider, http, new_key, public_pem
from tests.auth.support import bearer, raw_call
from tests.cli.running import APP, MCP_TRIO, cli, environment
from tests.processes import listening
from tests.tls.authority import CA_PEM, pem

HTTP = ("--listen", "http://127.0.0.1:0/mcp")
INITIALIZE = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "host", "version": "1"},
}


def serving(*options, **variables):
    return listening(
        *MCP_TRIO, "run", APP, *options, env=environment(**variables), stdout=subprocess.DEVNULL
    )


async def test_stdio_carries_only_the_protocol_and_loads_nothing_heavy():
    request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": INITIALIZE}
    done = await cli("run", APP, stdin=json.dumps(request).encode(), PYTHONPROFILEIMPORTTIME="1")
    assert (done.status, json.loads(done.out)["result"]["serverInfo"]["name"]) == (0, "demo")
    loaded = {line.rpartition("|")[2].strip() for line in done.err.splitlines()}
    assert "click" in loaded
    assert not loaded & {"rich", "h11", "httptools", "OpenSSL", "jwt", "jsonschema_rs"}


async def test_the_entry_for_a_host_works_from_anywhere(tmp_path):
    entry = json.loads((await cli("config", APP, "--host", "cursor")).out)["mcpServers"]["demo"]
    async with connect(Command([entry["command"], *entry["args"]], cwd=tmp_path)) as client:
        assert (await client.call_tool("add", {"a": 1, "b": 2})).structured_content == {"result": 3}


async def test_tls_and_fixed_tokens(tmp_path):
    (cert := tmp_path / "cert.pem").write_bytes(pem())
    (ca := tmp_path / "ca.pem").write_bytes(CA_PEM)
    (tokens := tmp_path / "tokens").write_bytes(
        b"\xef\xbb\xbf# ours\r\na-secret-of-some-length ada read\r\nanother-long-secret\r\n"
    )
    options = "--listen", "https://127.0.0.1:0", "--tls-cert", cert, "--tokens-file", tokens
    headers = "-H", "Authorization: Bearer a-secret-of-some-length", "--header", "X-Team: red"
    with serving(*options) as server:
        done = await cli("call", server.url, "whoami", "--ca", ca, *headers)
        assert json.loads(done.out) == ["ada", ["read"], "red"]
        untrusting = await cli("call", server.url, "whoami", *headers)
        assert untrusting.status == 1
        assert "certificate" in untrusting.complaint


async def test_jwts_with_a_secret_from_the_environment_and_the_handshake_era():
    issuer, secret = "https://issuer.example.test", "s" * 32
    claims = {"iss": issuer, "aud": "demo", "sub": "ada", "exp": time.time() + 600}
    options = *HTTP, "--jwt-issuer", issuer, "--jwt-audience", "demo", "--legacy"
    with serving(*options, MCP_TRIO_JWT_SECRET=secret) as server:
        async with connect(server.url, auth=jwt.encode(claims, secret)) as client:
            assert (await client.call_tool("whoami")).structured_content["result"][0] == "ada"
        async with connect(server.url, auth=jwt.encode(claims, "t" * 32)) as client:
            with pytest.raises(McpError) as raised:
                await client.call_tool("whoami")
        assert raised.value.http_status == 401
        request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": INITIALIZE}
        headers = [
            ("authorization", f"Bearer {jwt.encode(claims, secret)}"),
            ("content-type", "application/json"),
            ("accept", "application/json, text/event-stream"),
        ]
        reply = await http("POST", server.url, headers, json.dumps(request).encode())
        assert b'"protocolVersion":"2025-11-25"' in reply.body


async def test_no_word_of_a_remark_becomes_a_token():
    words = first, second, third, remark = [letter * 16 for letter in "abcd"]
    tokens = f"{first} bob  # for CI, {remark}\n{second},{third}"
    with serving(*HTTP, MCP_TRIO_TOKENS=tokens) as server:
        replies = [await raw_call(server.url, bearer(word)) for word in words]
    assert [reply.status for reply in replies] == [200, 200, 200, 401]
    assert replies[0].json()["result"]["structuredContent"]["result"][:2] == ["bob", []]


@pytest.mark.parametrize("source", ["--jwt-keys", "--jwks-url"])
async def test_jwts_with_keys_that_are_named_and_a_public_url(source, nursery, tmp_path):
    provider, public = await Provider().start(nursery), "https://mcp.example.test/notes"
    (keys := tmp_path / "keys").write_bytes(
        public_pem(new_key()) + public_pem(provider.keys["first"])
    )
    options = "--jwt-issuer", provider.issuer, "--jwt-audience", provider.AUDIENCE
    place = keys if source == "--jwt-keys" else f"{provider.url}/keys"
    with serving(*HTTP, *options, source, place, "--public-url", public) as server:
        assert (await raw_call(server.url, bearer(provider.token()))).status == 200
        path = "/.well-known/oauth-protected-resource/notes"
        challenge = (await raw_call(server.url, [])).headers["www-authenticate"]
        assert f'"https://mcp.example.test{path}"' in challenge
        assert (await http("GET", server.url.replace("/mcp", path))).json()["resource"] == public
    assert [path for path, _, _ in provider.requests] == ["/keys"] * (source == "--jwks-url")


async def test_hosts_origins_and_proxies():
    options = "--allow-host", "app.test", "--allow-origin", "https://page.test"

    async def status(host="app.test", origin="https://page.test", caller="192.0.2.1"):
        headers = {"host": host, "origin": origin, "x-forwarded-for": caller}
        diagnostics = Diagnostics()
        async with connect(server.url, headers=headers) as client:
            with suppress(McpError):
                await client.call_tool("once", diagnostics=diagnostics)
        return diagnostics.http_status

    with serving(*HTTP, *options, "--trusted-proxy", "127.0.0.0/8") as server:
        assert [await status(host="other.test"), await status(origin="http://localhost")] == [
            403
        ] * 2
        assert [await status(), await status(), await status(caller="192.0.2.2")] == [200, 429, 200]


@pytest.mark.parametrize(
    ("options", "variables", "said"),
    [
        (("--listen", "https://127.0.0.1:0"), {}, "--tls-cert"),
        (("--tokens-file", APP), {}, "only on the network"),
        (HTTP, {"MCP_TRIO_TOKENS": ""}, "MCP_TRIO_TOKENS is empty"),
        (("--jwt-keys", APP), {}, "only on the network"),
        (HTTP, {"MCP_TRIO_TOKENS": f"{'s' * 16} ada read,{'w' * 16}"}, "spaces between scopes"),
        (HTTP, {"MCP_TRIO_TOKENS": f"Bearer {'s' * 16}"}, "Token 1 in the list has under 16"),
        ((*HTTP, "--jwt-audience", "demo"), {}, "--jwt-issuer"),
    ],
)
async def test_protection_that_would_not_take_effect_is_a_usage_error(options, variables, said):
    done = await cli("run", APP, *options, **variables)
    assert done.status == 2
    assert said in done.complaint


async def test_a_busy_port_is_one_line():
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener:
        port = listener.socket.getsockname()[1]
        done = await cli("run", APP, "--listen", f"http://127.0.0.1:{port}")
    assert done.status == 1
    assert str(port) in done.complaint


async def test_a_fault_in_the_file_shows_its_own_traceback(tmp_path):
    (tmp_path / "helper.py").write_text("ZERO = 0\n")
    (app := tmp_path / "my app.py").write_text("from helper import ZERO\n1 / ZERO\n")
    done = await cli("run", app)
    assert done.status == 1
    assert done.err.count('File "') == 1
    assert "ZeroDivisionError" in done.err


@pytest.mark.parametrize(("host", "key"), [("vscode", "servers"), ("claude", "mcpServers")])
async def test_each_host_gets_the_entry_under_its_own_key(host, key):
    entry = json.loads((await cli("config", APP, "--host", host)).out)[key]["demo"]
    assert entry["command"] == sys.executable


async def test_hosts_and_origins_are_allowed_with_no_change_to_the_code():
    allowed = {"host": "mcp.example", "origin": "https://app.example"}
    with serving(
        *HTTP, "--allow-origin", allowed["origin"], MCP_TRIO_ALLOW_HOST="a mcp.example"
    ) as server:
        async with connect(server.url, headers=allowed) as client:
            assert await client.list_tools()
            with pytest.raises(McpError, match="--allow-host"):
                await client.list_tools(headers={"host": "other.example"})


async def test_a_file_that_runs_its_server_is_still_served_as_the_command_says(tmp_path):
    source = "from mcp_trio import Server\nserver = Server('bare')\nserver.run(%r)\n"
    (app := tmp_path / "bare.py").write_text(source % HTTP[1])
    variables = environment(MCP_TRIO_TOKENS="s" * 16)
    with listening(*MCP_TRIO, "run", app, *HTTP, env=variables) as server:
        assert (await raw_call(server.url, [])).status == 401
