"""pyOpenSSL and the standard library behind one interface.

OpenSSL works on the socket's descriptor itself, so no ciphertext passes through Python.
"""

import os
import ssl
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import trio
from OpenSSL import SSL, crypto

from ..streams import SocketStream
from .certificates import describe_refusal

WANT_READ = (SSL.WantReadError, ssl.SSLWantReadError)
WANT_WRITE = (SSL.WantWriteError, ssl.SSLWantWriteError)
WOULD_BLOCK = (*WANT_READ, *WANT_WRITE)
FAILURES = (SSL.Error, OSError)


class Session(Protocol):
    """One end of a TLS connection. Nothing blocks: what cannot go on raises `WOULD_BLOCK`."""

    def do_handshake(self) -> None: ...

    def recv(self, size: int, /) -> bytes: ...

    def send(self, data: memoryview, /) -> int: ...

    def pending(self) -> int: ...

    def shutdown(self) -> object:
        """Send close_notify."""

    def get_alpn_proto_negotiated(self) -> bytes: ...


class StdlibSession:
    """An `SSLSocket` under the names that pyOpenSSL uses."""

    def __init__(
        self,
        stream: SocketStream,
        context: ssl.SSLContext,
        alpn: Sequence[str],
        server_name: str | None = None,
    ) -> None:
        self._alpn = alpn
        context.set_alpn_protocols(alpn)
        # Wrapping takes the descriptor from the plain socket, so the stream must close this one.
        try:
            self.socket = stream.socket = context.wrap_socket(
                stream.socket,
                server_side=server_name is None,
                server_hostname=server_name,
                do_handshake_on_connect=False,
            )
        except OSError as error:
            stream.close()
            raise trio.BrokenResourceError(describe(error)) from error
        self._unwrapped = False  # after which the socket would carry plain text

    def do_handshake(self) -> None:
        # A server reads the context's list only now, and another port may have set its own since.
        self.socket.context.set_alpn_protocols(self._alpn)
        self.socket.do_handshake()

    def pending(self) -> int:
        return self.socket.pending()

    def recv(self, size: int) -> bytes:
        try:
            return b"" if self._unwrapped else self.socket.recv(size)
        except BrokenPipeError as error:  # it answers an end with no close_notify with an alert
            clear_error_queue(error)
            return b""

    def send(self, data: memoryview) -> int:
        if self._unwrapped:
            raise BrokenPipeError("TLS has been shut down")
        return self.socket.send(data)

    def shutdown(self) -> None:
        if not self._unwrapped:
            self.socket.unwrap()
            self._unwrapped = True

    def get_alpn_proto_negotiated(self) -> bytes:
        return (self.socket.selected_alpn_protocol() or "").encode()


def clear_error_queue(error: Exception) -> None:
    """Call this after any of `FAILURES`, or another connection may be blamed for it.

    Each library leaves a failed system call in the thread's queue of errors in its own OpenSSL.
    The only public way to empty that is to make something else fail.
    """
    with suppress(crypto.Error, ssl.SSLError):
        if isinstance(error, SSL.SysCallError):
            crypto.load_certificate(crypto.FILETYPE_ASN1, b"")
        elif isinstance(error, OSError) and not isinstance(error, WOULD_BLOCK):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("")


def is_end_of_stream(error: Exception) -> bool:
    """Whether the peer has closed. Many omit close_notify, and our messages have their own ends."""
    if isinstance(error, SSL.SysCallError):
        return bool(error.args[0] == -1)
    return isinstance(error, SSL.ZeroReturnError | ssl.SSLZeroReturnError | ssl.SSLEOFError)


def describe(error: Exception) -> str:
    """One of `FAILURES`, in words."""
    if is_end_of_stream(error):
        return "the peer closed the connection"
    if isinstance(error, ssl.SSLCertVerificationError):
        return describe_refusal(error.verify_code, error.verify_message)
    if isinstance(error, ssl.SSLError) and error.reason:
        return error.reason.lower().replace("_", " ")
    if isinstance(error, SSL.SysCallError):
        return os.strerror(error.args[0])
    if isinstance(error, SSL.Error) and isinstance(queue := error.args[0], list):
        return "; ".join(reason for *_, reason in queue if reason) or "the TLS session has failed"
    return str(error)
