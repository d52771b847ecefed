"""Every check of the contract, over every transport."""

import os
import signal
import socket
from contextlib import asynccontextmanager
from functools import partial
from tempfile import TemporaryDirectory

import anyio.abc
import pytest
import trio
import trio.testing

from docs.examples.length_prefixed import LengthPrefixedClient, LengthPrefixedServer
from mcp_trio import Command, Grpc, Http, RpcError, Server, WebSocket, connect
from mcp_trio.testing import CHECKS, Served
from tests.tls.authority import client_tls, server_tls


async def memory(nursery, subject):
    async def run(task_status):
        async with subject.server.running():
            task_status.started()
            await trio.sleep_forever()

    await nursery.start(run)
    return Served(partial(connect, subject.server), shutdown=None)


async def stdio(nursery, subject):
    """A child for each client. One signal is a graceful shutdown, and a second is immediate."""
    children, stopping = set(), trio.Event()

    @asynccontextmanager
    async def connect_child(**options):
        said = Said()
        argv = ["sh", "-c", 'echo $$ >&2; exec "$@"', "sh", *subject.argv]
        async with connect(Command(argv, stderr=said), **options) as client:
            await said.anything.wait()
            children.add(pid := said.pid)
            try:
                yield client
            finally:
                children.discard(pid)

    def signal_children(number):
        for pid in children:
            os.kill(pid, number)

    async def supervise():
        try:
            await stopping.wait()
            signal_children(signal.SIGTERM)
            while any(map(is_alive, children)):  # noqa: ASYNC110
                await trio.sleep(0.005)
        except trio.Cancelled:
            signal_children(signal.SIGTERM)
            signal_children(signal.SIGINT)
            raise

    nursery.start_soon(supervise)
    return Served(connect_child, stopping.set)


class Said:
    """A child's stderr, whose first line is its process id."""

    def __init__(self):
        self.anything = trio.Event()

    def write(self, text):
        if not self.anything.is_set():
            self.pid = int(text.split()[0])
            self.anything.set()

    def flush(self):
        pass


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def byte_streams(make_pair, nursery, subject):
    servings, stopping = [], trio.Event()

    @asynccontextmanager
    async def connect_stream(**options):
        ours, theirs = await make_pair()
        servings.append(await nursery.start(subject.server.serve, theirs))
        async with connect(ours, **options) as client:
            yield client

    async def shut_down_when_told():
        await stopping.wait()
        for running in servings:
            running.shutdown()

    nursery.start_soon(shut_down_when_told)
    return Served(connect_stream, stopping.set)


async def trio_pair():
    return trio.testing.memory_stream_pair()


async def anyio_pair():
    return [await anyio.abc.UNIXSocketStream.from_socket(end) for end in socket.socketpair()]


async def network(kind, scheme, nursery, subject):
    secure = scheme.partition("+")[0] in ("https", "wss", "grpcs")
    endpoint = kind(f"{scheme}://127.0.0.1:0", tls=server_tls() if secure else None)
    running = await nursery.start(subject.server.serve, endpoint)
    tls = client_tls() if secure else None
    return Served(partial(connect, running.urls[0], tls=tls), running.shutdown)


async def unix(nursery, subject):
    async def serve(task_status):
        with TemporaryDirectory() as directory:
            await subject.server.serve(f"unix://{directory}/mcp.sock", task_status=task_status)

    running = await nursery.start(serve)
    return Served(partial(connect, running.urls[0]), running.shutdown)


async def example(nursery, subject):
    running = await nursery.start(subject.server.serve, LengthPrefixedServer())
    return Served(partial(connect, LengthPrefixedClient(running.urls[0])), running.shutdown)


TRANSPORTS = {
    "memory": memory,
    "stdio": stdio,
    "trio-stream": partial(byte_streams, trio_pair),
    "anyio-stream": partial(byte_streams, anyio_pair),
    "unix": unix,
    "example": example,
} | {
    scheme: partial(network, kind, scheme)
    for kind in (Http, WebSocket, Grpc)
    for scheme in kind.SCHEMES
}

# Its RPCs are unary, its numbers are doubles, and CallTool has no field for a task.
BEYOND_THE_PROTOS = {"progress", "slow_callback", "logs", "big_integers", "tasks"}
DO_NOT_APPLY = {
    "grpc+typed": BEYOND_THE_PROTOS,
    "grpcs+typed": BEYOND_THE_PROTOS,
    "memory": {"graceful_shutdown", "end_of_grace"},  # there is no `serve` to shut down
}


@pytest.mark.parametrize(
    ("transport", "name"),
    [(one, name) for one in TRANSPORTS for name in CHECKS if name not in DO_NOT_APPLY.get(one, ())],
)
async def test_contract(transport, name):
    await CHECKS[name](TRANSPORTS[transport])


async def test_the_typed_service_refuses_an_integer_that_it_would_round(nursery):
    server = Server("big")
    server.add_tool(lambda: {"number": 2**53 + 1}, name="big")
    running = await nursery.start(server.serve, "grpc+typed://127.0.0.1:0")
    async with connect(running.urls[0]) as client:
        for arguments in {}, {"number": 2**53 + 1}:
            with pytest.raises(RpcError, match="cannot carry"):
                await client.call_tool("big", arguments)
