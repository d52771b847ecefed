"""Non-blocking sockets and pipes on one selector."""

import os
import selectors
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import unquote, urlsplit

from .calls import Failure
from .wires import WIRES

PATIENCE_SECONDS = 60
_READ_BYTES = 1 << 16
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


@dataclass(frozen=True)
class Address:
    """How to reach a server."""

    url: str
    headers: dict[str, str] = field(default_factory=dict)
    tls: ssl.SSLContext | None = None
    pipes: tuple[int, int] | None = None
    """For stdio: the descriptors to read and to write."""
    legacy: bool = False

    @property
    def scheme(self) -> str:
        return self.url.partition(":")[0]

    def dial(self) -> socket.socket:
        url = urlsplit(self.url)
        if url.scheme == "unix":
            sock = socket.socket(socket.AF_UNIX)
            try:
                sock.connect(unquote(url.path))
            except OSError:
                sock.close()
                raise
            return sock
        port = url.port or (443 if self.tls else 80)
        sock = socket.create_connection((url.hostname, port), PATIENCE_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self.tls.wrap_socket(sock, server_hostname=url.hostname) if self.tls else sock


class Connection:
    """Its selector keys hold the function to call when there is something to do."""

    def __init__(
        self,
        address: Address,
        selector: selectors.BaseSelector,
        on_message: Callable[["Connection", bytes], None],
    ) -> None:
        self.wire = WIRES[address.scheme](address.url, address.headers)
        self._selector = selector
        self._on_message = on_message
        self._unsent = memoryview(b"")
        self._watched: int | None = None
        self._socket = None
        self._read: Callable[[int], bytes]
        self._write: Callable[[memoryview], int]
        if address.pipes:
            self._in, self._out = address.pipes
            os.set_blocking(self._out, False)
            self._read, self._write = partial(os.read, self._in), partial(os.write, self._out)
        else:
            self._socket = sock = address.dial()
            sock.setblocking(False)
            self._in = self._out = sock.fileno()
            self._read, self._write = sock.recv, sock.send
        selector.register(self._in, selectors.EVENT_READ, self._on_readable)
        self.flush()

    def close(self) -> None:
        self._selector.unregister(self._in)
        self._unsent = memoryview(b"")
        self.wire.output.clear()
        self._stop_watching()
        if self._socket:
            self._socket.close()

    def flush(self) -> None:
        output = self.wire.output
        while self._unsent or output:
            if not self._unsent:
                self._unsent = memoryview(b"".join(output))
                output.clear()
            try:
                self._unsent = self._unsent[self._write(self._unsent) :]
            except _WOULD_BLOCK:
                if self._watched is None:
                    # A descriptor of its own lets a socket be watched like a pair of pipes.
                    self._watched = os.dup(self._out)
                    self._selector.register(self._watched, selectors.EVENT_WRITE, self.flush)
                return
        self._stop_watching()

    def _stop_watching(self) -> None:
        if self._watched is not None:
            self._selector.unregister(self._watched)
            os.close(self._watched)
            self._watched = None

    def _on_readable(self) -> None:
        try:
            data = self._read(_READ_BYTES)
        except _WOULD_BLOCK:
            return
        if not data:
            raise Failure("The server closed the connection")
        for message in self.wire.receive(data):
            self._on_message(self, message)
        self.flush()
