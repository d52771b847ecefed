"""Our client through tinyproxy, and curl and `openssl s_client` against our HTTPS server."""

import json
import socket
import subprocess
from functools import partial

import pytest
import trio

from mcp_trio import ConnectionLost, Grpc, Http, Proxy, Server, ServerTls, WebSocket, connect
from tests.tls.authority import CA_PEM, client_tls, pem, server_tls

META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}
PARAMS = {"name": "add", "arguments": {"a": 2, "b": 3}, "_meta": META}
BODY = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": PARAMS})
HEADERS = [
    "Content-Type: application/json",
    "Accept: application/json, text/event-stream",
    "MCP-Protocol-Version: 2026-07-28",
    "Mcp-Method: tools/call",
    "Mcp-Name: add",
]


@pytest.fixture
def serve(nursery):
    server = Server("calc")

    @server.tool
    async def add(a: int, b: int) -> int:
        return a + b

    async def serve(tls, kind=Http):
        address = {Http: "http{}://{}/mcp", WebSocket: "ws{}://{}/mcp", Grpc: "grpc{}://{}"}[kind]
        endpoint = kind(address.format("s" if tls else "", "127.0.0.1:0"), tls=tls)
        return (await nursery.start(server.serve, endpoint)).urls[0]

    return serve


@pytest.fixture
def ca_file(tmp_path):
    (tmp_path / "ca.pem").write_bytes(CA_PEM)
    return str(tmp_path / "ca.pem")


@pytest.fixture
async def tinyproxy(nursery, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    config, log = tmp_path / "tinyproxy.conf", tmp_path / "tinyproxy.log"
    config.write_text(f'Listen 127.0.0.1\nPort {port}\nBasicAuth me secret\nLogFile "{log}"\n')
    await nursery.start(partial(trio.run_process, ["tinyproxy", "-d", "-c", config], check=False))
    with trio.fail_after(20):
        while True:
            try:
                await (await trio.open_tcp_stream("127.0.0.1", port)).aclose()
            except OSError:
                await trio.sleep(0.02)
            else:
                return f"127.0.0.1:{port}", log


def authority_of(url):
    return url.split("/")[2]


async def run(*argv, stdin=b""):
    done = await trio.run_process(
        argv, stdin=stdin, capture_stdout=True, stderr=subprocess.STDOUT, check=False
    )
    return done.returncode, done.stdout.decode()


async def curl(url, *options):
    headers = [part for header in HEADERS for part in ("-H", header)]
    return await run("curl", "-q", "-sS", "--noproxy", "*", *headers, "-d", BODY, *options, url)


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("kind", [Http, WebSocket, Grpc])
async def test_calls_go_through_a_real_proxy(serve, tinyproxy, secure, kind):
    address, log = tinyproxy
    url = await serve(server_tls() if secure else None, kind)
    proxy = Proxy(f"http://me:secret@{address}", loopback=True)
    async with connect(url, proxy=proxy, tls=client_tls()) as client:
        for number in range(3):
            result = await client.call_tool("add", {"a": number, "b": 1})
            assert result.structured_content == {"result": number + 1}
    assert log.read_text().count(f"CONNECT {authority_of(url)} ") == 1


@pytest.mark.parametrize(("user", "message"), [("", "no user and password"), ("me:x@", "40[17]")])
async def test_a_real_proxy_that_refuses_is_explained(serve, tinyproxy, user, message):
    proxy = Proxy(f"http://{user}{tinyproxy[0]}", loopback=True)
    async with connect(await serve(None), proxy=proxy) as client:
        with pytest.raises(ConnectionLost, match=f"refused a tunnel.*{message}"):
            await client.list_tools()


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
async def test_curl_calls_a_tool_over_https(serve, ca_file, version):
    status, output = await curl(await serve(server_tls()), "--cacert", ca_file, version)
    assert status == 0, output
    assert json.loads(output)["result"]["structuredContent"] == {"result": 5}


async def test_curl_needs_its_certificate_when_the_server_asks(serve, ca_file, tmp_path):
    url = await serve(ServerTls(pem(), client_ca=ca_file))
    (tmp_path / "me.pem").write_bytes(pem("me"))
    assert (await curl(url, "--cacert", ca_file))[0] != 0
    _, output = await curl(url, "--cacert", ca_file, "--cert", str(tmp_path / "me.pem"))
    assert json.loads(output)["result"]["structuredContent"] == {"result": 5}


async def test_s_client_gets_tls_13_alpn_the_named_certificate_and_a_reply(serve, ca_file):
    host = authority_of(await serve(ServerTls(pem(), others=[(pem("named.test"), None)])))
    head = ["POST /mcp HTTP/1.1", f"Host: {host}", "Connection: close", *HEADERS]
    request = "\r\n".join([*head, f"Content-Length: {len(BODY)}", "", BODY])
    status, output = await run(
        *("openssl", "s_client", "-connect", host, "-CAfile", ca_file, "-verify_return_error"),
        *("-servername", "named.test", "-verify_hostname", "named.test"),
        *("-alpn", "http/1.1", "-ign_eof"),
        stdin=request.encode(),
    )
    assert status == 0, output
    for expected in "TLSv1.3", "ALPN protocol: http/1.1", "Verification: OK", '{"result":5}':
        assert expected in output


async def test_s_client_is_refused_tls_12(serve):
    host = authority_of(await serve(server_tls()))
    status, output = await run("openssl", "s_client", "-connect", host, "-tls1_2")
    assert status != 0
    assert "alert protocol version" in output
