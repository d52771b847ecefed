"""`mcp-trio run --reload`: the same command in a child, which is replaced when its source changes.

The child binds the network addresses itself, so handlers see what they will in production. A stdio
host reaches it through a bridge, whose connection outlives it. The child always serves stdio, and
so it ends when its input does, even if this process is killed.
"""

import importlib.util
import math
import os
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import trio
import watchfiles

from .._client.link import Exchange, Interrupted, Link, LinkOptions, Outgoing
from .._nursery import open_background
from .._protocol.errors import ConnectionLost
from .._protocol.jsonrpc import Message
from .._protocol.limits import Limits
from .._protocol.methods import LISTEN
from .._server.engine import Engine
from .._transports.bridge import bridge_to
from .._transports.command import Command
from .terminal import Failure, note


def run_reloading(app: Path, addresses: Sequence[str]) -> None:
    arguments = [_with_fixed_port(word, addresses) for word in sys.argv[1:] if word != "--reload"]
    on_stdio = "stdio" in addresses
    if not on_stdio:
        arguments[1:1] = ["--listen", "stdio"]
    child = Command([sys.executable, "-P", "-m", "mcp_trio", *arguments], env=os.environ)
    reloader = _Reloader(child, app.resolve().parent)
    bridge = bridge_to(reloader, {"limits": Limits(request_timeout=math.inf)}, shared=False)
    bridge.run("stdio" if on_stdio else _NoTransport())


def _with_fixed_port(word: str, addresses: Sequence[str]) -> str:
    """Port 0 is settled here, or each child would pick another."""
    address = word.removeprefix("--listen=")
    if address not in addresses or (url := urlsplit(address)).port != 0:
        return word
    family = socket.AF_INET6 if "[" in url.netloc else socket.AF_INET
    try:
        with socket.create_server((url.hostname or "", 0), family=family) as probe:
            host, port = url.netloc.rpartition(":")[0], probe.getsockname()[1]
    except OSError as error:
        raise Failure(f"Cannot listen on {address}: {error}") from None
    return word.replace(url.netloc, f"{host}:{port}", 1)


class _NoTransport:
    async def serve(self, engine: Engine, task_status: trio.TaskStatus[str]) -> None:
        task_status.started("")
        await engine.wait_for_drain()


class _Reloader:
    """A connector, and the link to whichever child is the current one."""

    mirrors_headers = False

    def __init__(self, command: Command, folder: Path) -> None:
        self._command = command
        self._folder = folder
        self._link: Link | None = None
        self._started = trio.Event()
        self._outdated = trio.Event()

    @asynccontextmanager
    async def open_link(self, options: LinkOptions) -> AsyncIterator[Link]:
        closing = trio.Event()  # the watcher's thread cannot be cancelled
        async with open_background() as nursery:
            nursery.start_soon(self._watch, closing)
            nursery.start_soon(self._run_children, options)
            try:
                yield self
            finally:
                closing.set()

    async def send(self, request: Outgoing) -> Exchange:
        while self._link is None or self._outdated.is_set():
            await self._started.wait()
        exchange = _ReloadableExchange(request, self._outdated)
        try:
            exchange.inner = await self._link.send(request)
        except ConnectionLost as error:
            raise await exchange.explain(error) from None
        return exchange

    async def _run_children(self, options: LinkOptions) -> None:
        while True:
            self._outdated = trio.Event()
            async with self._command.open_link(options) as self._link:
                started, self._started = self._started, trio.Event()
                started.set()
                await self._outdated.wait()
                self._link = None

    async def _watch(self, closing: trio.Event) -> None:
        # The filter's ignored names count only below the folder, which may itself be inside one.
        is_source = watchfiles.PythonFilter()
        async for changes in watchfiles.awatch(
            self._folder,
            watch_filter=lambda change, path: is_source(
                change, os.path.relpath(path, self._folder)
            ),
            stop_event=closing,
            ignore_permission_denied=True,
        ):
            paths = sorted(path for _, path in changes)
            _drop_bytecode(paths)
            note(f"reloading: {Path(paths[0]).name} changed")
            self._outdated.set()


class _ReloadableExchange:
    inner: Exchange

    def __init__(self, request: Outgoing, outdated: trio.Event) -> None:
        self._is_listen = request.method == LISTEN
        self._outdated = outdated

    async def receive(self) -> Message:
        try:
            return await self.inner.receive()
        except ConnectionLost as error:
            raise await self.explain(error) from None

    def close(self) -> None:
        self.inner.close()

    async def explain(self, error: ConnectionLost) -> ConnectionLost:
        """A call fails at once, with the child's stderr. A listen waits for the next child."""
        if self._is_listen:
            await self._outdated.wait()
        return Interrupted("The server was reloaded") if self._outdated.is_set() else error


def _drop_bytecode(paths: Sequence[str]) -> None:
    """Python would not notice an edit that keeps the size, within the same second."""
    for path in paths:
        with suppress(OSError):
            os.unlink(importlib.util.cache_from_source(path))
