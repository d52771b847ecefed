"""`mcp-trio run --workers N`: a supervisor that binds once, and workers that inherit its sockets.

A worker is the same command line run again, so it shares nothing else that importing the app made.
Each has a control socket, on which it gets the keys and says that it is ready. When that socket
ends it shuts down gracefully, so none outlives a supervisor that was killed.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import msgspec
import trio

from .._nursery import open_background, open_nursery
from .._server.core import Core
from .._server.engine import Engine
from .._server.keys import Keys
from .._server.lifetime import Lifetime
from .._server.process import run_process
from .._server.running import Running
from .._server.server import Server
from .._transports.endpoints import Endpoint, NetworkEndpoint, Stdio, Unix
from .._transports.process import describe_exit
from .._transports.sockets import bind, serve_sockets
from .terminal import Failure, Misuse, note

logger = logging.getLogger("mcp_trio.workers")

_CONTROL_VARIABLE = "MCP_TRIO_WORKER"
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.1, 10.0
# A worker that has served for this long did not die of starting, so the pause begins anew.
_STEADY_SECONDS = 10
# Beyond its graces, before a worker that has not ended is killed.
_SLACK_SECONDS = 3


class _Inheritance(NamedTuple):
    secrets: list[bytes]
    descriptors: list[list[int]]


def run_workers(server: Server, endpoints: Sequence[Endpoint], count: int, folder: str) -> None:
    """Be the supervisor, or one of its workers. `folder` is where the command was started."""
    core = server._core
    listening = [endpoint for endpoint in endpoints if not isinstance(endpoint, Stdio)]
    if sys.platform == "win32":
        raise Misuse("--workers needs a POSIX system: run replicas behind a proxy instead")
    if len(listening) < len(endpoints):
        raise Misuse("Workers cannot share stdio: give --listen a URL")
    if not (core.backend.shared or core.stateless):
        raise Misuse(
            "With --workers, a client's next request may reach a worker that has not heard of its "
            "task, question or subscription. Add --backend redis://..., or if the server needs "
            "none of those, make it with stateless=True."
        )
    if control := os.environ.pop(_CONTROL_VARIABLE, None):
        run_process(_Worker(server, listening, int(control)).run)
    else:
        trio.run(_Supervisor(core, folder).run, listening, count)


class _Worker:
    """The transport that serves what was inherited."""

    def __init__(
        self, server: Server, endpoints: Sequence[NetworkEndpoint | Unix], control: int
    ) -> None:
        self._server = server
        self._endpoints = endpoints
        self._control = _inherit(control)
        self._engine: Engine | None = None
        with self._control.makefile("rb") as file:
            inheritance = msgspec.json.decode(file.readline(), type=_Inheritance)
        server._core.keys = Keys(inheritance.secrets)
        self._sockets = [list(map(_inherit, group)) for group in inheritance.descriptors]

    async def run(self, task_status: trio.TaskStatus[Running]) -> None:
        with self._control:
            async with open_background() as nursery:
                nursery.start_soon(self._stop_when_told, nursery.cancel_scope)
                await self._server.serve(self, task_status=task_status)

    async def serve(self, engine: Engine, task_status: trio.TaskStatus[str]) -> None:
        async with open_nursery() as nursery:
            await nursery.start(serve_sockets, self._endpoints, engine, self._sockets)
            self._engine = engine
            task_status.started("")  # the supervisor says where
            try:
                self._control.send(b"\n")
            except OSError:
                pass  # the supervisor has gone, which the other task is about to see

    async def _stop_when_told(self, starting: trio.CancelScope) -> None:
        await trio.lowlevel.wait_readable(self._control)
        if self._engine:
            self._engine.drain()
        else:
            starting.cancel()


def _inherit(descriptor: int) -> socket.socket:
    os.set_inheritable(descriptor, False)  # a handler's own children must not keep the port open
    return socket.socket(fileno=descriptor)


class _Supervisor:
    _inheritance: _Inheritance

    def __init__(self, core: Core, folder: str) -> None:
        self._core = core
        self._folder = folder
        self._processes: set[trio.Process] = set()
        self._stopping = trio.Event()
        self._failure: Failure | None = None

    async def run(self, endpoints: Sequence[NetworkEndpoint | Unix], count: int) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with open_background() as background:
                background.start_soon(self._pass_on_signals, signals)
                async with open_background() as workers:
                    with ExitStack() as sockets:  # closed first, so that nobody waits in a backlog
                        async with open_background() as starting:
                            starting.start_soon(self._start, endpoints, count, workers, sockets)
                            await self._stopping.wait()
        if self._failure:
            raise self._failure

    async def _start(
        self,
        endpoints: Sequence[NetworkEndpoint | Unix],
        count: int,
        workers: trio.Nursery,
        sockets: ExitStack,
    ) -> None:
        # This engine never runs. With it, binding checks all that a worker's would.
        bound = await bind(endpoints, Engine(Lifetime(self._core)), sockets)
        descriptors = [[listener.fileno() for listener in one.sockets] for one in bound]
        self._inheritance = _Inheritance(self._core.keys.secrets, descriptors)
        ready = trio.Semaphore(0)
        for batch in (1, count - 1):  # one goes ahead, so that a mistake is reported once
            for _ in range(batch):
                workers.start_soon(self._keep_one_running, ready)
            for _ in range(batch):
                await ready.acquire()
        for one in bound:
            note(f"listening on {one.url}")

    async def _pass_on_signals(self, signals: AsyncIterator[int]) -> None:
        await anext(signals)
        self._stopping.set()
        await anext(signals)
        for process in self._processes:  # two that are alike might be delivered as one
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGINT)

    async def _keep_one_running(self, ready: trio.Semaphore | None) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                fate, served_for = await self._run_one(ready)
            except OSError as error:
                fate, served_for = f"could not be run: {error}", None
            if ready and served_for is None:
                self._failure = Failure(f"A worker {fate} before it was ready")
                self._stopping.set()
                return
            ready = None
            if served_for and served_for > _STEADY_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            logger.error("A worker %s. Starting another in %g s", fate, pause)
            await trio.sleep(pause)
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)

    async def _run_one(self, ready: trio.Semaphore | None) -> tuple[str, float | None]:
        """How a worker ended, and for how long it served. Cancelling this drains it."""
        ours, theirs = trio.socket.socketpair()
        ready_at = None

        async def hear_ready() -> None:
            nonlocal ready_at
            try:
                if await ours.recv(1):
                    ready_at = trio.current_time()
                    if ready:
                        ready.release()
            except ConnectionError:
                pass  # it died before it read what we sent

        with ours, theirs:
            await trio.SocketStream(ours).send_all(msgspec.json.encode(self._inheritance) + b"\n")
            process = await self._spawn(theirs.fileno())
            self._processes.add(process)
            try:
                async with open_background() as nursery:
                    nursery.start_soon(hear_ready)
                    status = await process.wait()
            finally:
                ours.close()
                await self._reap(process)
        served_for = None if ready_at is None else trio.current_time() - ready_at
        return f"(process {process.pid}) {describe_exit(status)}", served_for

    async def _spawn(self, control: int) -> trio.Process:
        posix_options: dict[str, Any] = {
            "pass_fds": [control, *(fd for group in self._inheritance.descriptors for fd in group)],
            "start_new_session": True,  # Ctrl-C reaches the supervisor alone
        }
        return await trio.lowlevel.open_process(
            [sys.executable, *sys.orig_argv[1:]],
            stdin=subprocess.DEVNULL,
            cwd=self._folder,
            env={**os.environ, _CONTROL_VARIABLE: str(control)},
            **posix_options,
        )

    async def _reap(self, process: trio.Process) -> None:
        # One grace is for its requests, and one for its lifespan's teardown.
        patience = 2 * self._core.limits.shutdown_grace + _SLACK_SECONDS
        with trio.move_on_after(patience, shield=True):
            await process.wait()
        if process.returncode is None:
            logger.error("Killing a worker (process %d) that has not shut down", process.pid)
            process.kill()
            with trio.move_on_after(_SLACK_SECONDS, shield=True):
                await process.wait()
        self._processes.discard(process)
