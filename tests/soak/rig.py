"""A server in a process of its own, and what /proc and the server itself say that it holds."""

import json
import os
import re
import resource
import sys
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import trio

from mcp_trio import connect
from mcp_trio._nursery import open_background
from tests.checkpoints import is_secure
from tests.processes import ROOT, listening
from tests.serving import text_of
from tests.tls.authority import client_tls, pem

MIB = 1 << 20
CLIENT_TLS = client_tls()


def app_argv(**settings):
    return [sys.executable, "-W", "error", "-m", "tests.soak.app", json.dumps(settings)]


class Process:
    def __init__(self, pid):
        self._directory = Path(f"/proc/{pid}")

    def memory(self, field="VmRSS"):
        """In MiB. "VmHWM" is the peak."""
        status = (self._directory / "status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024

    def descriptors(self):
        return len(os.listdir(self._directory / "fd"))

    def children(self):
        return sum(len(one.read_text().split()) for one in self._directory.glob("task/*/children"))


class Served(Process):
    def __init__(self, popen, urls):
        super().__init__(popen.pid)
        self.popen = popen
        self.urls = urls

    def connect(self, scheme="http", **options):
        tls = CLIENT_TLS if is_secure(scheme) else None
        return connect(self.urls[scheme], tls=tls, **options)

    async def dial(self, scheme="http"):
        if scheme == "unix":
            return await trio.open_unix_socket(urlsplit(self.urls[scheme]).path)
        return await trio.open_tcp_stream("127.0.0.1", urlsplit(self.urls[scheme]).port)

    async def holdings(self):
        """Its own connection and call are among them."""
        async with self.connect() as client:
            return (await client.call_tool("holdings")).structured_content

    async def until(self, condition, seconds=30):
        deadline = trio.current_time() + seconds
        while not condition(held := await self.holdings()):
            assert trio.current_time() < deadline, held
            await trio.sleep(0.05)
        return held


@contextmanager
def served(*schemes, descriptors=None, **settings):
    """HTTP is always served. Anything that the server logs as an error is a failure."""
    schemes = list(dict.fromkeys(["http", *schemes]))
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (descriptors, descriptors))
    with TemporaryDirectory() as directory:
        addresses = [
            f"unix://{directory}/mcp.sock" if scheme == "unix" else f"{scheme}://127.0.0.1:0"
            for scheme in schemes
        ]
        argv = [*app_argv(pem=pem().decode(), **settings), *addresses]
        with listening(*argv, cwd=ROOT, preexec_fn=limit if descriptors else None) as popen:
            while len(urls := re.findall(r"listening on (\S+)\n", popen.read_log())) < len(schemes):
                assert popen.poll() is None, popen.read_log()
            try:
                yield Served(popen, dict(zip(schemes, urls, strict=True)))
            finally:
                log = popen.read_log()
                assert not re.search(r"Traceback|^ERROR|Warning:", log, re.MULTILINE), log[-4000:]


class Bystander:
    """A well-behaved client, which has no patience with a refusal."""

    def __init__(self):
        self.calls = 0
        self.longest_wait = 0

    async def call(self, server, size=10):
        text, began = "x" * size, trio.current_time()
        async with server.connect() as client:
            assert text_of(await client.call_tool("echo", {"text": text})) == text
        self.calls += 1
        self.longest_wait = max(self.longest_wait, trio.current_time() - began)

    def __str__(self):
        return f"{self.calls} other calls served, the slowest in {self.longest_wait:.2f} s"


@asynccontextmanager
async def standing_by(server):
    """Make small calls, each on a new connection, for the length of a block."""
    bystander = Bystander()

    async def keep_calling():
        while True:
            await bystander.call(server)
            await trio.sleep(0.05)

    async with open_background() as nursery:
        nursery.start_soon(keep_calling)
        yield bystander
        await bystander.call(server)
