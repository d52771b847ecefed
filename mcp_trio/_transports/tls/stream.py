"""A TLS connection as a stream that can be written without waiting.

The handshake is over before the stream is handed out, and there is no renegotiation, so a reader
never has to write, nor a writer to read. Cancelling a read loses nothing. What a write did not
take must be the next thing written, because its first record may already be partly out.
"""

import socket

import trio
from trio.lowlevel import wait_readable, wait_writable

from ..._protocol.limits import KIB
from ..streams import EagerStream, SocketStream
from .sessions import (
    FAILURES,
    WANT_READ,
    WANT_WRITE,
    WOULD_BLOCK,
    Session,
    clear_error_queue,
    describe,
    is_end_of_stream,
)

# OpenSSL reads and writes one record at a time.
_RECORD_BYTES = 16 * KIB


class TlsStream(EagerStream):
    """TLS over a `SocketStream`. Closing either closes both."""

    def __init__(self, transport: SocketStream, session: Session) -> None:
        self.socket = transport.socket
        super().__init__(self.socket.fileno(), self.socket.fileno())
        self._transport = transport
        self._session = session
        self.alpn: str | None = None
        """The protocol that the handshake chose, if it chose one."""

    async def handshake(self) -> None:
        await trio.lowlevel.checkpoint()
        while True:
            self._check_open()
            try:
                self._session.do_handshake()
                self.alpn = self._session.get_alpn_proto_negotiated().decode("latin-1") or None
                return
            except WANT_READ:
                wait = wait_readable
            except WANT_WRITE:
                wait = wait_writable
            except FAILURES as error:
                clear_error_queue(error)
                raise trio.BrokenResourceError(describe(error)) from error
            await wait(self._readable)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        self._check_open()
        if self.ended or self._session.pending():  # the socket may have nothing more to say
            await trio.lowlevel.checkpoint()
            return self._read(max_bytes or _RECORD_BYTES)
        return await super().receive_some(max_bytes)

    def _read(self, size: int) -> bytes:
        self._check_open()
        records: list[bytes] = []
        while size and not self.ended:
            try:
                record = self._session.recv(min(size, _RECORD_BYTES))
            except WOULD_BLOCK:
                if records:
                    break
                raise BlockingIOError from None
            except FAILURES as error:
                clear_error_queue(error)
                self.ended = error.with_traceback(None)
                break
            records.append(record)
            size -= len(record)
            if len(record) < _RECORD_BYTES:
                break
        if not records and self.ended and not is_end_of_stream(self.ended):
            raise trio.BrokenResourceError(describe(self.ended)) from self.ended
        return b"".join(records)

    def _write(self, data: bytes | bytearray | memoryview) -> int:
        self._check_open()
        view, sent = memoryview(data), 0
        try:
            # After a failed write OpenSSL 4 reads no more, and the peer may have said why it left.
            socket.socket.send(self.socket, b"")
            while sent < len(view):
                sent += self._session.send(view[sent:])
        except (*WOULD_BLOCK, BlockingIOError):
            pass
        except FAILURES as error:
            clear_error_queue(error)
            raise trio.BrokenResourceError(describe(error)) from error
        return sent

    def _check_open(self) -> None:
        # OpenSSL knows only the descriptor's number, which by now may be another connection's.
        if self.socket.fileno() < 0:
            raise trio.ClosedResourceError("the stream is closed")

    async def send_eof(self) -> None:
        await trio.lowlevel.checkpoint()
        self._check_open()
        self._send_close_notify()
        try:
            socket.socket.shutdown(self.socket, socket.SHUT_WR)  # an SSLSocket's own drops TLS
        except OSError as error:
            raise trio.BrokenResourceError(str(error)) from error

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            self._send_close_notify()
        self._readable = self._writable = -1
        self._transport.close()

    def _send_close_notify(self) -> None:
        try:
            self._session.shutdown()
        except FAILURES as error:  # a courtesy, which a peer that has gone does without
            clear_error_queue(error)
