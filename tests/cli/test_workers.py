"""`run --workers`, with a stateless server. tests/cluster has the same with a backend."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
import trio

from mcp_trio import McpError, connect
from tests.cli.running import MCP_TRIO
from tests.processes import listening
from tests.serving import eventually

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="--workers needs POSIX")

APP = """
import os
from pathlib import Path

import trio
from mcp_trio import Context, InputRequired, Server

async def lifespan():
    if Path("broken").exists():
        raise RuntimeError("no database")
    Path(f"{os.getpid()}.up").touch()
    try:
        yield
    finally:
        Path(f"{os.getpid()}.up").unlink()

server = Server("pool", stateless=True, lifespan=lifespan)
stateful = Server("stateful")

@server.tool
async def process(ctx: Context, wait: float = 0) -> int:
    await ctx.progress(1)
    await trio.sleep(wait)
    return os.getpid()

@server.tool
async def sealed(ctx: Context) -> str:
    return ctx.request_state or InputRequired({}, state=f"sealed by {os.getpid()}")
"""
RUN = [*MCP_TRIO, "run", "--workers", "2"]
HTTP = ["--listen", "http://127.0.0.1:0/mcp"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    return tmp_path


@contextmanager
def supervised(folder, *options):
    with listening(*RUN, "app.py", *HTTP, *options, cwd=folder) as process, trio.fail_after(60):
        yield process


def workers_in(folder):
    return {int(path.stem) for path in folder.glob("*.up")}


def is_closed(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) != 0


async def ask(url, **params):
    async with connect(url) as client:
        return await client.request("tools/call", params)


async def test_workers_share_addresses_and_keys_and_a_dead_one_is_replaced(folder):
    path = folder / "s"
    more = ("--listen", "ws://127.0.0.1:0/mcp", "--listen", f"unix://{path}")
    with supervised(folder, *more) as supervisor:
        await eventually(lambda: supervisor.read_log().count("listening on") == 3)
        http, websocket, unix = supervisor.urls()
        assert urlsplit(http).port == urlsplit(websocket).port
        first, second = workers_in(folder)

        os.kill(second, signal.SIGSTOP)  # so that the first takes every connection
        state = (await ask(http, name="sealed"))["requestState"]
        os.kill(second, signal.SIGCONT)
        os.kill(first, signal.SIGKILL)
        await eventually(lambda: "ended by signal 9" in supervisor.read_log())
        for url in http, websocket, unix:
            result = await ask(url, name="sealed", requestState=state)
            assert result["content"][0]["text"] == f"sealed by {first}"

        await eventually(lambda: len(workers_in(folder)) == 3)
        (third,) = workers_in(folder) - {first, second}
        os.kill(second, signal.SIGSTOP)
        assert (await ask(http, name="process"))["structuredContent"] == {"result": third}
        os.kill(second, signal.SIGCONT)

        supervisor.terminate()
        assert supervisor.wait(30) == 0
        assert supervisor.read_log().count("listening on") == 3
        assert not path.exists()


async def test_sigterm_lets_busy_calls_finish(folder):
    with supervised(folder) as supervisor:
        workers = workers_in(folder)

        async def stop(report):
            supervisor.terminate()
            await eventually(lambda: is_closed(supervisor.url))

        async with connect(supervisor.url) as client:
            result = await client.call_tool("process", {"wait": 0.5}, on_progress=stop)
        assert result.structured_content["result"] in workers
        assert supervisor.wait(30) == 0
        assert not workers_in(folder)
        assert supervisor.read_log() == f"listening on {supervisor.url}\n"


async def test_a_second_signal_stops_at_once(folder):
    with supervised(folder) as supervisor:

        async def stop(report):
            supervisor.send_signal(signal.SIGINT)
            await eventually(lambda: len(workers_in(folder)) == 1)
            supervisor.send_signal(signal.SIGINT)

        async with connect(supervisor.url) as client:
            with pytest.raises(McpError):  # the grace would have been long enough
                await client.call_tool("process", {"wait": 4}, on_progress=stop)
        assert supervisor.wait(30) == 0
        assert not workers_in(folder)


async def test_a_killed_supervisor_leaves_no_orphan(folder):
    with supervised(folder) as supervisor:
        assert len(workers_in(folder)) == 2
        supervisor.kill()
        await eventually(lambda: not workers_in(folder) and is_closed(supervisor.url))


async def test_a_worker_that_keeps_failing_is_started_less_often(folder):
    with supervised(folder) as supervisor:
        (folder / "broken").touch()
        os.kill(min(workers_in(folder)), signal.SIGKILL)
        await eventually(lambda: supervisor.read_log().count("Starting another") >= 3)
        assert re.findall(r"another in (\S+) s", supervisor.read_log())[:3] == ["0.1", "0.2", "0.4"]
        assert not (await ask(supervisor.url, name="process")).get("isError")


def test_a_failure_at_start_is_reported_once(folder):
    (folder / "broken").touch()
    ended = subprocess.run([*RUN, "app.py", *HTTP], cwd=folder, capture_output=True, text=True)
    assert ended.returncode == 1
    assert ended.stderr.count("RuntimeError: no database") == 1
    assert ended.stderr.endswith("exited with status 1 before it was ready\n")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["app.py:stateful", *HTTP], r"--backend redis://.*stateless=True"),
        (["app.py"], "cannot share stdio"),
        (["app.py", *HTTP, "--reload"], "cannot go with --workers"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(folder, arguments, reason):
    ended = subprocess.run([*RUN, *arguments], cwd=folder, capture_output=True, text=True)
    assert ended.returncode == 2
    assert re.fullmatch(f"Error: .*{reason}.*\n", ended.stderr)
