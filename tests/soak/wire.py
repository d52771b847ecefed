"""The bytes of requests on each transport, for peers that misbehave."""

import json
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import trio

from mcp_trio.testing import request
from tests.http.raw import call, post
from tests.http2.peer import RawClient
from tests.raw_websocket import TEXT, UPGRADE, RawSocket, frame

LISTEN = request("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
_UPGRADE = "".join(
    f"{line}\r\n" for line in ["GET /mcp HTTP/1.1", *(f"{k}: {v}" for k, v in UPGRADE.items()), ""]
).encode()


def framed(scheme, message):
    if scheme == "http":
        return post(message)
    return frame(TEXT, message) if scheme == "ws" else json.dumps(message).encode() + b"\n"


def calls(scheme, count, name, **arguments):
    """The bytes of `count` calls on one connection. On HTTP/2 they get no more window."""
    if scheme in ("h2", "grpc"):
        client = RawClient(None)
        for _ in range(count):
            (client.post if scheme == "h2" else client.call)(name, arguments)
        return client.h2.data_to_send()
    return b"".join(framed(scheme, call(name, **arguments) | {"id": id}) for id in range(count))


class Crowd:
    def __init__(self, server, stack):
        self._server, self._stack = server, stack

    async def join(self, scheme, data=b""):
        """Connect and send. The server is free to hang up meanwhile."""
        stream = await self._server.dial("http" if scheme == "h2" else scheme)
        self._stack.callback(stream.socket.close)
        if scheme == "ws":
            await stream.send_all(_UPGRADE)
            assert " 101 " in await RawSocket(stream).head()
        with suppress(trio.BrokenResourceError):
            await stream.send_all(data)
        return stream


@asynccontextmanager
async def crowd(server):
    """Connections that stay open for the length of a block."""
    async with AsyncExitStack() as stack:
        yield Crowd(server, stack)


async def read_to_end(stream):
    received = bytearray()
    with suppress(trio.BrokenResourceError):
        async for data in stream:
            received += data
    return received
