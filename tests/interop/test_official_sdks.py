"""The official SDKs' clients use our server, and our client uses theirs."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from mcp_trio import Command, connect, types
from tests.processes import NODE_BIN, ROOT, listening
from tests.serving import text_of

PEERS = Path(__file__).with_name("peers")
OURS = [sys.executable, str(PEERS / "ours.py")]
NEW, OLD = "2026-07-28", "2025-11-25"
CLIENTS = {
    "python": ([sys.executable, PEERS / "official_client.py"], NEW),
    "typescript": (["node", ROOT / "tests/node/client.js", "2"], NEW),
    "typescript 1.x": (["node", ROOT / "tests/node/client.js", "1"], OLD),
}
SERVERS = {
    "python": ([sys.executable, str(PEERS / "official_server.py")], NEW),
    "typescript": (["node", str(ROOT / "tests/node/server.js"), "2"], NEW),
    "typescript 1.x": (["node", str(ROOT / "tests/node/server.js"), "1"], OLD),
}

pytestmark = pytest.mark.parametrize("transport", ["stdio", "http"])


@contextmanager
def target_of(argv, transport):
    if transport == "stdio":
        yield argv
    else:
        with listening(*argv, "--http") as process:
            yield [process.url]


def output_of(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("peer", CLIENTS)
def test_their_client_uses_our_server(peer, transport):
    client, version = CLIENTS[peer]
    with target_of(OURS + ["--legacy"] * (version == OLD), transport) as target:
        seen = output_of(*client, *target)
    assert seen == {
        "version": version,
        "tools": ["add", "interview"],
        "sum": {"result": 5},
        "interview": "First? Second? runs=1",
        "note": "note a",
        "prompt": "review x",
        "progress": [1],
    }


@pytest.mark.parametrize("peer", SERVERS)
async def test_our_client_uses_their_server(peer, transport):
    (argv, version), progress = SERVERS[peer], []
    with target_of(argv, transport) as target:
        target = Command(target) if transport == "stdio" else target[0]
        async with connect(target, on_elicit=lambda asked: {"value": asked.message}) as client:
            assert (await client.list_tools())[0].name == "add"
            assert version in (await client.discover()).supported_versions
            added = await client.call_tool("add", {"a": 2, "b": 3}, on_progress=progress.append)
            assert (added.structured_content, progress[0].total) == ({"result": 5}, 2)
            assert (await client.read_resource("notes://a")).contents[0].text == "note a"
            prompt = await client.get_prompt("review", {"code": "x"})
            assert prompt.messages[0].content.text == "review x"
            async with client.listen(tools=True) as events:
                assert events.granted.tools_list_changed
                if version == OLD:
                    assert text_of(await client.call_tool("interview")) == "First?"
                    assert await anext(events) == types.ToolListChanged()


def test_the_inspector_lists_and_calls_our_tools(transport, tmp_path):
    with target_of([*OURS, "--legacy"], transport) as target:
        inspect = [NODE_BIN / "mcp-inspector", "--cli", *target[:2], "--method"]
        options = {"env": {**os.environ, "HOME": str(tmp_path)}}
        listed = output_of(*inspect, "tools/list", **options)
        arguments = ["--tool-name", "add", "--tool-arg", "a=2", "b=3"]
        called = output_of(*inspect, "tools/call", *arguments, **options)
    assert [tool["name"] for tool in listed["tools"]] == ["add", "interview"]
    assert called["structuredContent"] == {"result": 5}
