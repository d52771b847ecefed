"""Accepting connections, within one limit for all of a server's sockets."""

import errno
import logging
import math
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

import trio

from .._server.engine import Engine
from .connection import Connection
from .poller import Poller
from .streams import SocketStream

logger = logging.getLogger("mcp_trio.server")

Speak = Callable[[Connection], Awaitable[None]]

BACKLOG = 4096  # the kernel lowers it to its own limit
_SPARE_DESCRIPTORS = 64  # for the handlers' own files
_ACCEPTS_PER_TURN = 64
# Workers pause after an accept, or the first to wake would take a whole burst of connections and
# keep them. It is only so often each second, so that it never caps the rate of accepting.
_PAUSE_SECONDS, _PAUSES_PER_SECOND = 0.001, 64
_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


async def bind_tcp(host: str, port: int, stack: ExitStack) -> list[socket.socket]:
    """Listen on each address that a host has, all on one port. The stack closes the sockets."""
    sockets = []
    try:
        found = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        for family, address in dict.fromkeys((info[0], info[4]) for info in found):
            try:
                bound = socket.create_server(
                    (address[0], port, *address[2:]), family=family, backlog=BACKLOG
                )
            except OSError as error:
                # "localhost" also means ::1 on machines that have no IPv6.
                if len(found) > 1 and error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                    continue
                raise
            sockets.append(stack.enter_context(bound))
            port = bound.getsockname()[1]
        if not sockets:
            raise OSError(errno.EADDRNOTAVAIL, "")
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise OSError(error.errno, f"Cannot listen on {host} port {port}: {cause}") from error
    return sockets


class Acceptor:
    """Starts a task in `nursery` for each connection. The longest idle one makes room."""

    def __init__(
        self, engine: Engine, nursery: trio.Nursery, poller: Poller | None, *, takes_turns: bool
    ) -> None:
        """If other processes accept from the same sockets, `takes_turns` leaves them a share."""
        self._takes_turns = takes_turns
        self._engine = engine
        self._nursery = nursery
        self._poller = poller
        self._room = min(engine.limits.max_connections, _descriptor_room())
        self._idle: dict[Connection, None] = {}
        self._closed_one = trio.lowlevel.ParkingLot()

    async def accept_from(self, listener: socket.socket, speak: Speak) -> None:
        listener.setblocking(False)
        pauses_left, renewed_at = 0, -math.inf
        while True:
            await trio.lowlevel.wait_readable(listener)
            if self._takes_turns and trio.current_time() > renewed_at + 1:
                pauses_left, renewed_at = _PAUSES_PER_SECOND, trio.current_time()
            most = 1 if pauses_left else _ACCEPTS_PER_TURN
            if self._room <= 0 or not self.accept_waiting(listener, speak, most):
                await self._make_room()
            elif pauses_left:
                pauses_left -= 1
                await trio.sleep(_PAUSE_SECONDS)

    def accept_waiting(self, listener: socket.socket, speak: Speak, most: int = BACKLOG) -> bool:
        """Take the connections that the kernel has ready. Return false if resources ran out."""
        for _ in range(min(self._room, most)):
            try:
                accepted, address = listener.accept()
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno in _OUT_OF_RESOURCES:
                    return False
                continue  # the peer gave up first
            try:
                stream = SocketStream(accepted)
            except OSError:  # macOS takes no options for a socket that its peer has reset
                accepted.close()
                continue
            peer = address[0] if isinstance(address, tuple) else None
            connection = Connection(
                stream, self._engine, self._nursery, peer, self._idle, self._poller
            )
            self._room -= 1
            self._nursery.start_soon(self._serve, connection, speak, name="mcp_trio connection")
        return True

    async def _make_room(self) -> None:
        if self._idle:
            longest_idle = next(iter(self._idle))
            longest_idle.mark_busy()
            longest_idle.scope.cancel()
        # Room also comes when a busy connection turns idle, or a handler closes a file.
        with trio.move_on_after(0.1):
            await self._closed_one.park()

    async def _serve(self, connection: Connection, speak: Speak) -> None:
        try:
            await connection.run(speak)
        finally:
            self._room += 1
            self._closed_one.unpark_all()


def _descriptor_room() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft < 0 else max(soft - _SPARE_DESCRIPTORS, soft // 2)
