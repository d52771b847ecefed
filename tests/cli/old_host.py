"""A host of the handshake era, which starts its server on stdio."""

import json
import subprocess
from contextlib import asynccontextmanager

import trio

HELLO = {"protocolVersion": "2025-11-25", "clientInfo": {"name": "host", "version": "1"}}


class OldHost:
    def __init__(self, process):
        self.process = process
        self._unread = b""

    async def send(self, **message):
        await self.process.stdin.send_all(
            json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"
        )

    async def receive(self):
        with trio.fail_after(30):
            while b"\n" not in self._unread:
                data = await self.process.stdout.receive_some()
                assert data, "the server has closed its output"
                self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)

    async def ask(self, method, **params):
        await self.send(id=1, method=method, params=params)
        return await self.receive()


@asynccontextmanager
async def old_host(*argv):
    """Leaving closes the server's input, on which it must exit with status 0."""
    process = await trio.lowlevel.open_process(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        async with process.stdout:
            async with process.stdin:
                yield OldHost(process)
            with trio.fail_after(30):
                assert await process.wait() == 0
    finally:
        process.kill()
        await process.wait()
