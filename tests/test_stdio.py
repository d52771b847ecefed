"""A real server process on standard input and output."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager

import pytest

from mcp_trio.testing import request

APP = """
import os, subprocess, sys, time
import trio
from mcp_trio import Context, Limits, Server

async def lifespan():
    print("starting", flush=True)
    try:
        yield
    finally:
        await trio.sleep(0.01)
        print("torn down")

limits = Limits(max_message_bytes=100_000, shutdown_grace=GRACE)
server = Server("app", lifespan=lifespan, limits=limits)
server.add_resource("n://a", lambda: "", name="a")

@server.tool
async def echo(ctx: Context, text: str = "", seconds: float = 0) -> str:
    await ctx.progress(1)
    await trio.sleep(seconds)
    return text

@server.tool
async def file_name() -> str:
    return "a\\udcff"

@server.tool
def noisy() -> str:
    print("from print")
    os.write(1, b"from C\\n")
    child = "import sys; print('from a child', repr(sys.stdin.read()))"
    return str(subprocess.run([sys.executable, "-c", child]).returncode)

@server.tool
def stuck(ctx: Context) -> None:
    ctx.from_thread(ctx.progress, 1)
    time.sleep(600)

@server.tool
async def modules() -> list[str]:
    return sorted({name.partition(".")[0] for name in sys.modules} | set(sys.modules))

print("before serving")
server.run()
"""


def line(name, id=1, progress=False, **arguments):
    params = {
        "name": name,
        "arguments": arguments,
        "_meta": {"progressToken": id} if progress else {},
    }
    return json.dumps(request("tools/call", params, id=id), ensure_ascii=False).encode() + b"\n"


def command(grace=5):
    return [sys.executable, "-c", textwrap.dedent(APP).replace("GRACE", str(grace))]


ENVIRONMENT = {**os.environ, "PYTHONIOENCODING": "cp1252", "PYTHONUNBUFFERED": ""}


def run(data, **streams):
    streams = streams or {"input": data}
    done = subprocess.run(command(), capture_output=True, env=ENVIRONMENT, timeout=60, **streams)
    assert done.returncode == 0, done.stderr
    return done


def replies(done):
    return {reply.get("id"): reply for reply in map(json.loads, done.stdout.splitlines())}


def text_in(reply):
    return reply["result"]["content"][0]["text"]


@contextmanager
def started(first_line, grace):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command(grace), env=ENVIRONMENT, bufsize=0, **pipes) as process:
        try:
            process.stdin.write(first_line)
            assert "method" in json.loads(process.stdout.readline())
            yield process
        finally:
            process.kill()


def test_lines_as_hosts_really_send_them():
    data = b"".join(
        [
            b"\xef\xbb\xbf" + line("echo", 1, text="\U0001f600\u2028\u2029\x85")[:-1] + b"\r\n",
            b"\n  \r\n\xff\xfe\n",
            line("echo", 2, text="x" * 300_000),
            line("file_name", 3),
            line("echo", 4, text="unterminated")[:-1],
        ]
    )
    done = run(data)
    assert len(done.stdout.decode().splitlines()) == done.stdout.count(b"\n") == 5
    assert b"\r" not in done.stdout
    got = replies(done)
    assert text_in(got[1]) == "\U0001f600\u2028\u2029\x85"
    assert got[None]["error"]["code"] == -32700
    assert "max_message_bytes" in got[2]["error"]["message"]
    assert (text_in(got[3]), text_in(got[4])) == ("a\ufffd", "unterminated")


def test_stray_output_goes_to_stderr_and_children_do_not_get_the_wire():
    done = run(line("noisy") + line("echo", 2, seconds=0.1))
    assert (text_in(replies(done)[1]), len(replies(done))) == ("0", 2)
    for stray in (
        "before serving",
        "starting",
        "from print",
        "from C",
        "from a child ''",
        "torn down",
    ):
        assert stray in done.stderr.decode()


def test_input_from_a_file_is_answered_to_the_end_and_listens_end_at_once(tmp_path):
    listen = request("subscriptions/listen", {"notifications": {"toolsListChanged": True}}, id="s")
    (path := tmp_path / "requests").write_bytes(
        json.dumps(listen).encode() + b"\n" + line("echo", text="slow", seconds=0.3)
    )
    with path.open("rb") as file:
        messages = list(map(json.loads, run(None, stdin=file).stdout.splitlines()))
    assert [message.get("method", message.get("id")) for message in messages] == [
        "notifications/subscriptions/acknowledged",
        "s",
        "notifications/cancelled",
        1,
    ]


def test_no_heavy_code_is_loaded():
    loaded = set(replies(run(line("modules")))[1]["result"]["structuredContent"]["result"])
    heavy = {"anyio", "click", "cryptography", "google", "h11", "h2", "httptools", "jsonschema_rs"}
    heavy |= {"jwt", "OpenSSL", "pydantic", "rich", "mcp_trio._client", "mcp_trio._transports.http"}
    assert "trio" in loaded
    assert not loaded & heavy


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_calls_finish_and_runs_the_teardown(number):
    with started(line("echo", progress=True, text="done", seconds=0.3), grace=30) as process:
        process.send_signal(number)
        assert text_in(json.loads(process.stdout.readline())) == "done"
        assert process.wait(20) == 0
        assert b"torn down" in process.stderr.read()


def test_a_second_signal_does_not_wait():
    with started(line("echo", progress=True, seconds=600), grace=600) as process:
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0
        assert b"torn down" in process.stderr.read()


@pytest.mark.parametrize("closed", ["stdin", "stdout"])
def test_the_server_exits_when_its_host_goes_even_with_a_thread_stuck(closed):
    with started(line("stuck", progress=True), grace=0.1) as process:
        getattr(process, closed).close()
        if closed == "stdout":
            process.stdin.write(line("echo", 2))
        assert process.wait(20) == 0
        assert b"Traceback" not in process.stderr.read()


def test_a_byte_order_mark_may_be_split_across_reads():
    with started(line("echo", progress=True), grace=5) as process:
        process.stdout.readline()
        for piece in b"\xef", b"\xbb", b"\xbf" + line("echo", 2, text="marked"):
            process.stdin.write(piece)
            time.sleep(0.02)
        assert text_in(json.loads(process.stdout.readline())) == "marked"
