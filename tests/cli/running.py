"""The command, run as a user runs it."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trio

APP = str(Path(__file__).with_name("app.py"))
MCP_TRIO = [sys.executable, "-m", "mcp_trio"]


class Outcome(NamedTuple):
    status: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    @property
    def complaint(self):
        """The one line of an expected failure."""
        [line] = [line for line in self.err.splitlines() if not line.startswith("stray output")]
        return line


def environment(**changes):
    """Ours, without the settings of whoever runs the tests."""
    personal = ("mcp_trio_", "browser", "http_proxy", "https_proxy", "all_proxy", "no_proxy")
    return {k: v for k, v in os.environ.items() if not k.lower().startswith(personal)} | changes


async def cli(*arguments, stdin=b"", **variables):
    process = await trio.run_process(
        [*MCP_TRIO, *map(str, arguments)],
        stdin=stdin,
        capture_stdout=True,
        capture_stderr=True,
        check=False,
        env=environment(**variables),
    )
    return Outcome(process.returncode, process.stdout, process.stderr.decode())


async def start(nursery, *arguments, variables=None, **options):
    """The command as a process that ends with the test."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    argv, env = [*MCP_TRIO, *arguments], environment(**variables or {})
    return await nursery.start(partial(trio.run_process, argv, check=False, env=env, **options))


async def read_until(stream, text):
    seen = b""
    while text.encode() not in seen:
        data = await stream.receive_some()
        assert data, seen
        seen += data
    return seen.decode()
