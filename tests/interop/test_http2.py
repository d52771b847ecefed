"""curl and h2load, which are both built on nghttp2, against the HTTP/2 server."""

import json
import re

import pytest
import trio

from mcp_trio import Http
from mcp_trio._transports.grpc.wire import TUNNEL_PATH, wrap
from tests.grpc.served import App, tool_call
from tests.serving import eventually
from tests.tls.authority import CA_PEM, server_tls


def header_options(headers):
    return [word for name, value in headers.items() for word in ("-H", f"{name}: {value}")]


@pytest.fixture(params=["prior knowledge", "ALPN"])
def setting(request, tmp_path):
    """An endpoint, and the options that make curl reach it over HTTP/2."""
    if request.param == "prior knowledge":
        return Http("http://127.0.0.1:0/mcp"), ["--http2-prior-knowledge"]
    (tmp_path / "ca.pem").write_bytes(CA_PEM)
    endpoint = Http("https://127.0.0.1:0/mcp", tls=server_tls())
    return endpoint, ["--http2", "--cacert", str(tmp_path / "ca.pem")]


async def curl(url, options, name, arguments=None, **meta):
    """The body, and the HTTP version with the status."""
    headers, frame = tool_call(name, arguments, **meta)
    command = ["curl", "-sS", "--noproxy", "*", *options, "--data-binary", "@-", url]
    command += header_options(headers | {"content-type": "application/json"})
    command += ["-w", r"\n%{http_version} %{http_code}"]
    ran = await trio.run_process(command, stdin=frame, capture_stdout=True)
    body, _, summary = ran.stdout.decode().rpartition("\n")
    return body, summary


async def test_curl_echoes_three_megabytes(setting):
    endpoint, options = setting
    async with App().serving(endpoint) as url:
        body, summary = await curl(url, options, "echo", {"text": "x" * 3_000_000})
    assert summary == "2 200"
    assert json.loads(body)["result"]["content"][0]["text"] == "x" * 3_000_000


async def test_curl_reads_a_stream_of_events(setting):
    endpoint, options = setting
    async with App().serving(endpoint) as url:
        body, summary = await curl(url, options, "report", {"steps": 3}, progressToken="t")
    assert (summary, body.count("notifications/progress")) == ("2 200", 3)
    assert "reported" in body


async def test_curl_sees_a_refusal_that_comes_while_it_is_still_sending(setting):
    endpoint, options = setting
    async with App(max_message_bytes=1000).serving(endpoint) as url:
        body, summary = await curl(url, options, "echo", {"text": "x" * 3_000_000})
    assert summary == "2 413"
    assert "max_message_bytes" in body


async def test_stopping_curl_cancels_its_call(setting):
    (endpoint, options), app = setting, App()
    async with app.serving(endpoint) as url:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(curl, url, options, "wait")
            await eventually(lambda: app.started)
            nursery.cancel_scope.cancel()
        await eventually(lambda: app.cancelled)


@pytest.mark.parametrize("service", ["http", "grpc"])
async def test_h2load_gets_every_answer_from_one_shared_port(service, tmp_path):
    headers, body = tool_call("wait")
    path, headers["content-type"] = "/mcp", "application/json"
    if service == "grpc":
        path, headers["content-type"], body = TUNNEL_PATH, "application/grpc", wrap(body)
    (tmp_path / "body").write_bytes(body)
    app = App()
    app.release.set()
    async with app.serving("http://127.0.0.1:0/mcp", "grpc://127.0.0.1:0"):
        command = ["h2load", "-n2000", "-c4", "-m32", "-d", str(tmp_path / "body")]
        command += [*header_options(headers), f"http://127.0.0.1:{app.port}{path}"]
        ran = await trio.run_process(command, capture_stdout=True)
    assert re.search(rb"2000 succeeded, 0 failed.*2000 2xx", ran.stdout, re.DOTALL)
    assert (app.started, app.cancelled) == (2000, 0)
