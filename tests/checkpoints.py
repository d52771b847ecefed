"""One operation, disturbed just before the nth step that any of its tasks takes.

A Trio task runs from one checkpoint to the next in one step, so trying each n in turn disturbs the
client and the server at every checkpoint that they reach. Trio shuffles the tasks that are ready
together, so the same n need not be the same place twice.
"""

import gc
import json
import logging
import math
import os
import sys
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import cache
from tempfile import TemporaryDirectory
from unittest import mock

import trio
import trio.testing

from mcp_trio import (
    Command,
    ConnectionLost,
    Context,
    Grpc,
    Http,
    InvalidResponse,
    Limits,
    McpError,
    RpcError,
    Server,
    WebSocket,
    connect,
)
from mcp_trio._nursery import open_background
from tests.processes import ROOT
from tests.serving import text_of
from tests.tls.authority import client_tls, server_tls

IN_MEMORY = ("memory", "stream")
NETWORK = {scheme: kind for kind in (Http, WebSocket, Grpc) for scheme in kind.SCHEMES}
TRANSPORTS = (*IN_MEMORY, "unix", *NETWORK)
WITH_OLDER_ERA = ("stream", "stdio", "unix", "http", "https", "ws", "wss")
OLDER = {"tests/era": "older"}

OPERATIONS = ("start", "call", "listen", "parked", "task")
DISTURBANCES = ("cancel_call", "close_client", "cancel_client", "shut_down", "cancel_server")

_GRACE_SECONDS = 0.2
_HANG_SECONDS = 20
_server_tls, _client_tls = cache(server_tls), cache(client_tls)


def applies(transport, operation, disturbance):
    if transport in ("memory", "stdio") and disturbance in ("shut_down", "cancel_server"):
        return False  # the client holds its server
    return not (operation == "task" and "typed" in transport)


async def seem_older(request, call_next):
    """Middleware: our client takes a server that refuses to be discovered for an older one."""
    if request.method == "server/discover" and OLDER.items() <= request.params["_meta"].items():
        raise RpcError(-31000, "Begin with initialize")
    return await call_next(request)


def make_server(unfinished, older):
    """`unfinished` counts what has begun, and has not yet run its `finally`."""

    @contextmanager
    def counted(name):
        unfinished[name] += 1
        try:
            yield
        finally:
            unfinished[name] -= 1

    async def lifespan():
        with counted("lifespan"):
            yield
            await trio.lowlevel.checkpoint()

    limits = Limits(shutdown_grace=_GRACE_SECONDS, max_unsent_bytes=100)
    server = Server("checkpoints", limits=limits, lifespan=lifespan)
    server.add_resource("n://{name}", lambda name: name, name="note")
    if older:
        server.middleware(seem_older)

    async def echo(text: str, ctx: Context) -> str:
        with counted("call"):
            await ctx.progress(1)
            await trio.lowlevel.checkpoint()
            server.notify_resource_updated("n://a")
            return text

    async def ask(ctx: Context) -> str:
        with counted("question"):
            return await ctx.elicit("Name?", str)

    server.add_tool(echo)
    server.add_tool(ask)
    server.add_tool(ask, name="ask_as_task", task="optional")
    return server


async def operate(client, operation):
    if operation == "listen":
        async with client.listen(resources=["n://a"]) as events:
            await operate(client, "call")
            await anext(events, None)  # a shutdown ends the stream
    elif operation in ("parked", "task"):
        result = await client.call_tool("ask" if operation == "parked" else "ask_as_task")
        assert text_of(result) == "Ada"
    else:
        result = await client.call_tool("echo", {"text": "x" * 200}, on_progress=lambda _: None)
        assert text_of(result) == "x" * 200


class Dribble(trio.abc.Stream):
    """Writes a message in several steps, and keeps all that it wrote."""

    def __init__(self, stream):
        self._stream = stream
        self.written = b""

    async def send_all(self, data):
        for start in range(0, len(data), 256):
            await self._stream.send_all(piece := bytes(data[start : start + 256]))
            self.written += piece

    async def receive_some(self, max_bytes=None):
        return await self._stream.receive_some(max_bytes)

    async def wait_send_all_might_not_block(self):
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self):
        await self._stream.aclose()


class Trial(trio.abc.Instrument):
    """`run` raises if anything hangs, leaks, is logged as an error or fails in the wrong way."""

    def __init__(self, transport, older, operation, disturbance, step=math.inf):
        self._transport, self._older, self._operation = transport, older, operation
        self._disturbance, self._step = disturbance, step
        self._name = f"{transport}, {older=}, {operation}: {disturbance} at step {step}"
        self._unfinished = Counter()
        self._streams = []
        self._running = None
        self._counting = self._disturbed = False
        self.steps = 0

    def run(self):
        virtual = self._transport in IN_MEMORY
        clock = trio.testing.MockClock(autojump_threshold=0) if virtual else None
        try:
            with _no_errors_logged():
                trio.run(self._main, clock=clock, instruments=[self])
            assert not +self._unfinished, "a `finally` did not run"
            for stream in self._streams:  # only the last message may be cut short
                for line in stream.written.split(b"\n")[:-1]:
                    assert json.loads(line)["jsonrpc"] == "2.0"
        except BaseException as error:
            error.add_note(self._name)
            raise
        return self

    def before_task_step(self, task):
        self.steps += self._counting
        if self._counting and self.steps >= self._step and not self._disturbed:
            self._disturbed = True
            if self._disturbance == "close_client":
                self._closing.set()
            elif self._disturbance == "shut_down":
                self._running.shutdown()
            else:
                self._scopes[self._disturbance].cancel()

    async def _main(self):
        self._scopes = {name: trio.CancelScope() for name in DISTURBANCES if "cancel" in name}
        self._closing, self._stopped = trio.Event(), trio.Event()
        server = make_server(self._unfinished, self._older)
        with trio.fail_after(_HANG_SECONDS):
            async with self._served(server) as target:
                await self._use(target)
                if self._running and self._disturbance in ("shut_down", "cancel_server"):
                    if self._disturbed:
                        await self._stopped.wait()
                elif self._running:
                    await self._let_go()

    @asynccontextmanager
    async def _served(self, server):
        async def serve(endpoint, task_status):
            with self._scopes["cancel_server"]:
                await server.serve(endpoint, task_status=task_status)
            self._stopped.set()

        transport, target = self._transport, None
        async with AsyncExitStack() as stack:
            if transport == "memory":
                yield server
                return
            if transport == "stdio":
                argv = [sys.executable, "-m", __name__, *["older"] * self._older]
                yield Command(argv, cwd=ROOT)
                return
            if transport == "stream":
                target, endpoint = self._streams = [
                    *map(Dribble, trio.testing.memory_stream_pair())
                ]
            elif transport == "unix":
                endpoint = f"unix://{stack.enter_context(TemporaryDirectory())}/mcp.sock"
            else:
                options = {"legacy": True} if self._older else {}
                tls = _server_tls() if is_secure(transport) else None
                endpoint = NETWORK[transport](f"{transport}://127.0.0.1:0", tls=tls, **options)
            nursery = await stack.enter_async_context(open_background())
            self._running = await nursery.start(serve, endpoint)
            yield target or self._running.urls[0]

    async def _use(self, target):
        tls = _client_tls() if is_secure(self._transport) else None
        self._counting = self._operation == "start"
        with self._scopes["cancel_client"], self._expected_failures():
            async with connect(target, tls=tls, on_elicit=lambda _: {"value": "Ada"}) as client:
                async with open_background() as nursery:
                    nursery.start_soon(self._close_when_told, client)
                    with self._scopes["cancel_call"]:
                        await client.discover(meta=OLDER)
                        if self._operation != "start":
                            self._counting = True
                            await operate(client, self._operation)
                    if self._disturbance == "cancel_call":
                        self._counting = False
                        await operate(client, "call")  # the client is none the worse
        self._counting = False

    async def _close_when_told(self, client):
        await self._closing.wait()
        await client.aclose()

    @contextmanager
    def _expected_failures(self):
        """A group is not caught here, and neither is a reply that the client could not read."""
        try:
            yield
        except McpError as error:
            stops_server = self._disturbance in ("shut_down", "cancel_server")
            lost = self._disturbance == "close_client" and isinstance(error, ConnectionLost)
            garbled = getattr(error, "code", None) == -32700 or (
                isinstance(error, InvalidResponse) and error.http_status not in (404, 503)
            )
            if garbled or not (self._disturbed and (stops_server or lost)):
                raise

    async def _let_go(self):
        """Only parked calls and tasks outlive a client, and sessions that were not ended."""
        while True:
            held = self._running.statistics()
            if not held.connections and held.calls <= held.parked_calls + held.tasks:
                if self._older and "http" in self._transport:
                    return
                if not held.subscriptions and (held.tasks or not held.buffered_bytes):
                    return
            await trio.sleep(0.001)


def is_secure(scheme):
    return scheme.partition("+")[0] in ("https", "wss", "grpcs")


@contextmanager
def _no_errors_logged():
    records, handler = [], logging.Handler(logging.ERROR)
    handler.emit = records.append
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
    assert not records, handler.format(records[0])


@contextmanager
def nothing_left_open():
    """No descriptor stays open, and none is closed only by the collector."""
    before = len(os.listdir("/dev/fd")) if os.name == "posix" else 0
    with mock.patch("sys.unraisablehook") as unraisable:
        yield
        gc.collect(1)
    assert not unraisable.called, unraisable.call_args[0][0].exc_value
    assert not before or len(os.listdir("/dev/fd")) <= before


def disturb(transport, older, choose_steps):
    """Run a trial at the steps that `choose_steps(count)` gives, and return how many there were."""
    trials = 0
    with nothing_left_open():
        for operation in OPERATIONS:
            disturbances = [one for one in DISTURBANCES if applies(transport, operation, one)]
            if disturbances:
                steps = Trial(transport, older, operation, "close_client").run().steps
                assert steps
            for disturbance in disturbances:
                for step in choose_steps(steps):
                    Trial(transport, older, operation, disturbance, step).run()
                    trials += 1
    return trials


if __name__ == "__main__":
    make_server(Counter(), "older" in sys.argv).run()
