"""Every verb on every form of address, against a server that `run` or `bridge` serves."""

import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import trio

from mcp_trio import ClientTls, Command, connect
from tests.cli.running import APP, MCP_TRIO, cli, environment, read_until, start
from tests.processes import listening
from tests.tls.authority import CA_PEM, pem

SOCKETS = ["http", "https", "ws", "wss", "grpc", "grpcs", "grpc+typed", "grpcs+typed", "unix"]
SCRIPT = [sys.executable, APP]
VERBS = [["list", "prompts"], ["call", "add", "a=2", "b=3"], ["read", "notes://a"]]
VERBS += [["prompt", "review", "code=it"]]
RESULTS = b"prompt\treview\tcode, tone?\t\n5\nnote a\r\nuser: Review it kindly\n"
# Most of a command's time goes in starting Python, so these are forks of one process.
EACH = """
import json, os, sys
from mcp_trio._cli import call, main

for arguments in json.loads(sys.argv[1]):
    if os.fork() == 0:
        main(arguments)
    assert os.wait()[1] == 0
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs fork and Unix sockets")


@pytest.fixture(scope="module")
def files():
    with tempfile.TemporaryDirectory() as name:  # short enough for a socket's path
        folder = Path(name)
        (folder / "ca").write_bytes(CA_PEM)
        (folder / "cert").write_bytes(pem())
        yield folder


@pytest.fixture(scope="module")
def served(files):
    """By verb and by scheme, the URLs of one process. With TLS it wants a client certificate."""
    urls = {}
    with ExitStack() as stack:
        for verb, target in ("run", APP), ("bridge", shlex.join(SCRIPT)):
            argv = [verb, target, "--tls-cert", files / "cert", "--tls-client-ca", files / "ca"]
            for scheme in SOCKETS:
                place = files / verb if scheme == "unix" else "127.0.0.1:0"
                argv += "--listen", f"{scheme}://{place}"
            process = stack.enter_context(
                listening(*MCP_TRIO, *argv, env=environment(), stdout=subprocess.DEVNULL)
            )
            while len(found := process.urls()) < len(SOCKETS):
                time.sleep(0.02)
            urls[verb] = dict(zip(SOCKETS, found, strict=True))
        yield urls


def tls_for(url, files):
    secure = re.match("https|wss|grpcs", url)
    return ClientTls(ca=files / "ca", cert=files / "cert") if secure else None


@pytest.mark.parametrize("form", [*SOCKETS, "file", "command"])
async def test_every_verb_reaches(form, served, files):
    target = {**served["run"], "file": APP, "command": shlex.join(SCRIPT)}[form]
    options = [f"--ca={files / 'ca'}", f"--cert={files / 'cert'}"] * bool(tls_for(target, files))
    commands = json.dumps([[verb, target, *rest, *options] for verb, *rest in VERBS])
    argv = [sys.executable, "-c", EACH, commands]
    assert (await trio.run_process(argv, capture_stdout=True, env=environment())).stdout == RESULTS

    bridge = Command([*MCP_TRIO, "bridge", target, *options], env=environment())
    async with trio.open_nursery() as nursery, connect(bridge) as client:
        listener = await start(nursery, "listen", target, "notes://a", *options)
        async with listener.stdout, listener.stderr:
            await read_until(listener.stderr, "listening for changes")
            assert not (await client.call_tool("touch", {"uri": "notes://a"})).is_error
            if form in SOCKETS:  # otherwise each has a server of its own
                await read_until(listener.stdout, "resources/updated notes://a")
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("scheme", SOCKETS)
async def test_a_bridge_serves(scheme, served, files):
    url = served["bridge"][scheme]
    async with connect(url, tls=tls_for(url, files)) as client:
        assert (await client.call_tool("add", {"a": 2, "b": 3})).structured_content == {"result": 5}
        assert (await client.read_resource("notes://a")).contents[0].text == "note a\r\n"
        assert [prompt.name for prompt in await client.list_prompts()] == ["review"]
        assert len((await client.get_prompt("review", {"code": "it"})).messages) == 1
        async with client.listen(resources=["notes://a"]) as events:
            await client.call_tool("touch", {"uri": "notes://a"})
            assert (await anext(events)).uri == "notes://a"


@pytest.mark.parametrize("scheme", ["https", "wss", "grpcs"])
async def test_a_missing_client_certificate_is_one_line(scheme, served, files):
    done = await cli("list", served["run"][scheme], "--ca", files / "ca")
    assert (done.status, "certificate" in done.complaint) == (1, True), done.err
