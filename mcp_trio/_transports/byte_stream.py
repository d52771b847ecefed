"""Any Trio or anyio byte stream as a transport, with the framing of stdio. We close it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import trio

from .._client.link import Link, LinkOptions
from .._nursery import open_background, open_nursery
from .._protocol.errors import quoted
from .._server.engine import Engine
from .connection import Connection
from .line_channel import LineChannel
from .lines import serve_lines
from .multiplexed_link import open_multiplexed

if TYPE_CHECKING:
    import anyio.abc


class StreamTransport:
    def __init__(self, stream: object) -> None:
        self._stream = _as_trio_stream(stream)

    async def serve(self, engine: Engine, task_status: trio.TaskStatus[str]) -> None:
        async with open_nursery() as nursery:
            task_status.started("stream")
            await Connection(self._stream, engine, nursery).run(partial(serve_lines, legacy=True))


def open_link(stream: object, options: LinkOptions) -> AbstractAsyncContextManager[Link]:
    return open_multiplexed(partial(open_line_channel, _as_trio_stream(stream), options), options)


@asynccontextmanager
async def open_line_channel(
    stream: trio.abc.Stream, options: LinkOptions, kind: type[LineChannel] = LineChannel
) -> AsyncIterator[LineChannel]:
    try:
        async with open_background() as nursery:
            yield kind(stream, nursery, options.limits)
    finally:
        await trio.aclose_forcefully(stream)


def _as_trio_stream(stream: object) -> trio.abc.Stream:
    if isinstance(stream, trio.abc.Stream):
        return stream
    import anyio.abc

    if isinstance(stream, anyio.abc.ByteStream):
        return _AnyioStream(stream)
    raise TypeError(f"{quoted(stream)} is not an address, a transport or a byte stream")


class _AnyioStream(trio.abc.Stream):
    def __init__(self, stream: "anyio.abc.ByteStream") -> None:
        self._stream = stream

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        import anyio

        try:
            with _trio_errors():
                return await self._stream.receive(max_bytes or 65536)
        except anyio.EndOfStream:
            return b""

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with _trio_errors():
            await self._stream.send(bytes(data))

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        await self._stream.aclose()


@contextmanager
def _trio_errors() -> Iterator[None]:
    import anyio

    try:
        yield
    except (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError) as error:
        raise trio.BrokenResourceError(str(error)) from error
