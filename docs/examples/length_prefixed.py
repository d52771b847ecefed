"""A transport of your own: each message follows its length, in four bytes, over TCP."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial

import trio

from mcp_trio import ConnectionLost, Limits, Server, connect
from mcp_trio.transport import (
    Deliver,
    Engine,
    Interrupted,
    Link,
    LinkOptions,
    MultiplexedPeer,
    Peer,
    message_too_large,
    open_multiplexed,
)


class Framed:
    """One connection. It is an `Output` for the server, and a `Channel` for the client."""

    def __init__(self, stream: trio.SocketStream, limits: Limits) -> None:
        self._stream = stream
        self._limits = limits
        self._open = True
        self._unsent = bytearray()
        self._changed = trio.lowlevel.ParkingLot()

    def send(self, frame: bytes, more: bool = False) -> None:
        if self._open:
            self._unsent += len(frame).to_bytes(4) + frame
            self._changed.unpark_all()

    @property
    def backed_up(self) -> bool:
        return len(self._unsent) > self._limits.max_unsent_bytes

    async def drained(self) -> None:
        while self.backed_up:
            await self._changed.park()

    async def flushed(self) -> None:
        while self._unsent:
            await self._changed.park()

    async def write_forever(self) -> None:
        """The only writer, so that a cancelled call never leaves half a message."""
        try:
            while True:
                while not self._unsent:
                    await self._changed.park()
                block = self._unsent[:65536]
                with trio.fail_after(self._limits.write_timeout):
                    await self._stream.send_all(block)
                del self._unsent[: len(block)]
                self._changed.unpark_all()
        except (trio.BrokenResourceError, trio.TooSlowError):
            pass
        finally:
            self._open = False
            self._unsent.clear()
            self._changed.unpark_all()
            await trio.aclose_forcefully(self._stream)  # which ends the reading too

    async def receive(self) -> bytes | None:
        """The next message, or `None` for one over the limit. Raises `Interrupted` at the end."""
        size = int.from_bytes(await self._read(4, keep=True))
        fits = size <= self._limits.max_message_bytes
        frame = await self._read(size, keep=fits)
        return frame if fits else None

    async def read_into(self, deliver: Deliver) -> None:
        while (frame := await self.receive()) is not None:
            await deliver([frame])
        raise Interrupted(message_too_large(self._limits.max_message_bytes).message)

    async def _read(self, size: int, *, keep: bool) -> bytes:
        data = bytearray()
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            while size and (piece := await self._stream.receive_some(min(size, 65536))):
                size -= len(piece)
                data += piece if keep else b""
        if size:
            raise Interrupted("The connection has ended")
        return bytes(data)


class LengthPrefixedServer:
    """A `Transport`, for `Server.serve`."""

    async def serve(self, engine: Engine, task_status: trio.TaskStatus[str]) -> None:
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        async with trio.open_nursery() as connections, trio.open_nursery() as accepting:
            serve = partial(trio.serve_listeners, handler_nursery=connections)
            await accepting.start(serve, partial(self._converse, engine), [listener])
            task_status.started(f"length://127.0.0.1:{listener.socket.getsockname()[1]}")
            await engine.wait_for_drain()
            accepting.cancel_scope.cancel()

    async def _converse(self, engine: Engine, stream: trio.SocketStream) -> None:
        framed, reading = Framed(stream, engine.limits), trio.CancelScope()

        def stop_if_drained() -> None:
            if engine.draining and peer.idle:
                reading.cancel()

        peer = MultiplexedPeer(engine, Peer(), framed, on_idle=stop_if_drained)
        engine.on_drain.add(stop_if_drained)
        stop_if_drained()
        async with trio.open_nursery() as writer:
            writer.start_soon(framed.write_forever)
            try:
                with reading, suppress(Interrupted):
                    while True:
                        await framed.drained()
                        if (frame := await framed.receive()) is None:
                            peer.refuse(None, message_too_large(engine.limits.max_message_bytes))
                        else:
                            peer.receive(frame)
            finally:
                peer.close()
                engine.on_drain.discard(stop_if_drained)
            await framed.flushed()
            writer.cancel_scope.cancel()


class LengthPrefixedClient:
    """A `Connector`, for `connect`."""

    def __init__(self, url: str) -> None:
        self._host, _, self._port = url.removeprefix("length://").rpartition(":")

    def open_link(self, options: LinkOptions) -> AbstractAsyncContextManager[Link]:
        return open_multiplexed(partial(self._open_channel, options.limits), options)

    @asynccontextmanager
    async def _open_channel(self, limits: Limits) -> AsyncIterator[Framed]:
        try:
            stream = await trio.open_tcp_stream(self._host, int(self._port))
        except OSError as error:
            raise ConnectionLost(f"Cannot connect: {error}") from error
        framed = Framed(stream, limits)
        async with stream, trio.open_nursery() as writer:
            writer.start_soon(framed.write_forever)
            yield framed
            writer.cancel_scope.cancel()


async def main() -> None:
    server = Server("calc")

    @server.tool
    async def add(a: int, b: int) -> int:
        return a + b

    async with trio.open_nursery() as nursery:
        running = await nursery.start(server.serve, LengthPrefixedServer())
        async with connect(LengthPrefixedClient(running.urls[0])) as client:
            print((await client.call_tool("add", {"a": 2, "b": 3})).structured_content)
        running.shutdown()


if __name__ == "__main__":
    trio.run(main)
