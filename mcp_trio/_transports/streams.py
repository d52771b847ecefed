"""Sockets and pipes as Trio streams that can also be written without waiting.

Trio's own streams try the system call, then checkpoint. A server that is usually waiting does
better the other way round, and a reply that fits in the kernel's buffer needs no task at all.
"""

import os
import socket
import sys
from abc import abstractmethod
from contextlib import suppress

import trio
from trio.lowlevel import notify_closing, wait_readable, wait_writable

from .._protocol.limits import KIB

# What a stream raises once its peer has gone, or it has been closed.
STREAM_ERRORS = (trio.BrokenResourceError, trio.ClosedResourceError)

# A buffer of the larger size is mapped afresh by malloc, which only large messages repay.
_SMALL_READ, _LARGE_READ = 64 * KIB, 256 * KIB
# What a pipe or a Unix socket is made to hold, so that a large message needs few turns.
_WIDE_BUFFER = 1024 * KIB
_USUAL_PIPE = 64 * KIB


class EagerStream(trio.abc.HalfCloseableStream):
    """A stream over non-blocking descriptors. A descriptor of -1 is closed."""

    def __init__(self, read_descriptor: int, write_descriptor: int) -> None:
        self._readable = read_descriptor
        self._writable = write_descriptor
        self._read_size = _SMALL_READ
        self.ended: Exception | None = None
        """An end that was read along with data, and that the descriptor will not signal again."""

    def fileno(self) -> int:
        return self._readable

    @abstractmethod
    def _read(self, size: int) -> bytes: ...

    @abstractmethod
    def _write(self, data: bytes | bytearray | memoryview) -> int: ...

    @abstractmethod
    def close(self) -> None:
        """Close at once, and wake any task that is waiting on the stream."""

    def send_nowait(self, data: bytes | bytearray | memoryview) -> int:
        """Write what the kernel takes now, and return how many bytes that was."""
        if self._writable < 0:
            raise trio.ClosedResourceError("the stream is closed")
        try:
            return self._write(data)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise trio.BrokenResourceError(str(error)) from error

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint()
        rest = memoryview(data)
        while rest := rest[self.send_nowait(rest) :]:
            await wait_writable(self._writable)

    async def wait_send_all_might_not_block(self) -> None:
        self.send_nowait(b"")
        await wait_writable(self._writable)

    def receive_nowait(self, max_bytes: int | None = None) -> bytes | None:
        """What has arrived, or `None` if nothing has."""
        if self._readable < 0:
            raise trio.ClosedResourceError("the stream is closed")
        try:
            data = self._read(max_bytes or self._read_size)
        except BlockingIOError:
            return None
        except OSError as error:
            raise trio.BrokenResourceError(str(error)) from error
        self._read_size = _LARGE_READ if len(data) >= _SMALL_READ else _SMALL_READ
        return data

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        while True:
            if self._readable >= 0:
                await wait_readable(self._readable)
            if (data := self.receive_nowait(max_bytes)) is not None:
                return data

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()


class SocketStream(EagerStream):
    """A connected socket from the standard library, which the stream now owns."""

    def __init__(self, connected: socket.socket) -> None:
        super().__init__(connected.fileno(), connected.fileno())
        self.socket = connected
        connected.setblocking(False)
        if connected.family in (socket.AF_INET, socket.AF_INET6):
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        else:  # only TCP's buffer grows by itself
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _WIDE_BUFFER)

    def _read(self, size: int) -> bytes:
        return self.socket.recv(size)

    def _write(self, data: bytes | bytearray | memoryview) -> int:
        return self.socket.send(data)

    async def send_eof(self) -> None:
        await trio.lowlevel.checkpoint()
        try:
            self.socket.shutdown(socket.SHUT_WR)
        except OSError as error:
            raise trio.BrokenResourceError(str(error)) from error

    def close(self) -> None:
        if self._readable >= 0:
            notify_closing(self._readable)
            self._readable = self._writable = -1
            self.socket.close()


class PipeStream(EagerStream):
    """Two POSIX descriptors, one each way, which the stream now owns."""

    def __init__(self, read_descriptor: int, write_descriptor: int) -> None:
        super().__init__(read_descriptor, write_descriptor)
        self._widened = False
        if sys.platform != "win32":
            os.set_blocking(read_descriptor, False)
            os.set_blocking(write_descriptor, False)

    def _read(self, size: int) -> bytes:
        return os.read(self._readable, size)

    def _write(self, data: bytes | bytearray | memoryview) -> int:
        if len(data) > _USUAL_PIPE and not self._widened:
            self._widen()
        return os.write(self._writable, data)

    def _widen(self) -> None:
        """It is not done sooner, because a user's pipes share a quota."""
        self._widened = True
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):  # it is a socket, or the quota is spent
                if fcntl.fcntl(self._writable, fcntl.F_GETPIPE_SZ) < _WIDE_BUFFER:
                    fcntl.fcntl(self._writable, fcntl.F_SETPIPE_SZ, _WIDE_BUFFER)

    async def send_eof(self) -> None:
        self._writable = _close_descriptor(self._writable)
        await trio.lowlevel.checkpoint()

    def close(self) -> None:
        self._readable = _close_descriptor(self._readable)
        self._writable = _close_descriptor(self._writable)


def _close_descriptor(descriptor: int) -> int:
    if descriptor >= 0:
        notify_closing(descriptor)
        os.close(descriptor)
    return -1
