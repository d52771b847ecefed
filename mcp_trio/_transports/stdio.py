"""Serving on standard input and output."""

import os
import stat
import sys
from functools import cache, partial
from io import TextIOWrapper

import trio

from .._nursery import open_nursery
from .._protocol.limits import KIB
from .._server.engine import Engine
from .connection import Connection
from .endpoints import Stdio
from .lines import serve_lines
from .streams import PipeStream


@cache
def claim_standard_streams() -> tuple[int, int]:
    """Move the wire to private descriptors, for the rest of the process's life.

    A stray `print` then goes to stderr, and a handler's subprocess can neither eat requests nor
    corrupt replies. On Windows, the C runtime updates the standard handles to match.
    """
    wire = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # this also flushes what was printed before
    if sys.platform == "win32":
        import msvcrt

        for descriptor in wire:
            msvcrt.setmode(descriptor, os.O_BINARY)
    return wire


class StdioTransport:
    def __init__(self, endpoint: Stdio) -> None:
        self._legacy = endpoint.legacy
        self._wire = claim_standard_streams()  # now, before the lifespan can print

    async def serve(self, engine: Engine, task_status: trio.TaskStatus[str]) -> None:
        """When either direction ends, the host has gone, and the whole server shuts down."""
        pollable = sys.platform != "win32" and all(map(_is_pipe_or_socket, self._wire))
        stream = PipeStream(*map(os.dup, self._wire)) if pollable else _ThreadedStream(*self._wire)
        try:
            async with open_nursery() as nursery:
                task_status.started("stdio")
                speak = partial(serve_lines, legacy=self._legacy, eof_drains=True)
                await Connection(stream, engine, nursery).run(speak)
        finally:
            engine.drain()
            _release(self._wire, restore_blocking=pollable)


class _ThreadedStream(trio.abc.Stream):
    """For files, terminals and Windows, which cannot be polled. A blocked thread is abandoned."""

    def __init__(self, read_descriptor: int, write_descriptor: int) -> None:
        self._read = partial(os.read, read_descriptor, 256 * KIB)
        self._write = partial(os.write, write_descriptor)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        try:
            return await trio.to_thread.run_sync(self._read, abandon_on_cancel=True)
        except OSError as error:
            raise trio.BrokenResourceError(str(error)) from error

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[
                    await trio.to_thread.run_sync(self._write, rest, abandon_on_cancel=True) :
                ]
        except OSError as error:
            raise trio.BrokenResourceError(str(error)) from error

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


def _is_pipe_or_socket(descriptor: int) -> bool:
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _release(wire: tuple[int, int], *, restore_blocking: bool) -> None:
    """Let the host see the end of our output. Other programs may share the same open pipes."""
    if sys.platform != "win32" and restore_blocking:
        for descriptor in wire:
            os.set_blocking(descriptor, True)
    with open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), wire[1], inheritable=False)
