"""The server's side of TLS.

A context cannot change once it has been used, so new certificates get new contexts, and
connections that are already open keep the old ones.
"""

import logging
import os
import ssl
from collections.abc import Sequence
from typing import Any, Literal, final

from cryptography import x509
from OpenSSL import SSL

from ..streams import SocketStream
from . import certificates
from .certificates import Pem
from .sessions import Session, StdlibSession
from .stream import TlsStream

logger = logging.getLogger("mcp_trio.tls")

_VERSIONS = {"1.2": SSL.TLS1_2_VERSION, "1.3": SSL.TLS1_3_VERSION}


@final
class ServerTls:
    """How a server speaks TLS. Files are read again when they change, for the next connection.

    Each certificate or key is the path of a PEM file, or its contents as bytes.

    Args:
        cert: The server's certificate, followed by its chain.
        key: The private key of `cert`, if that does not hold it too.
        others: More pairs of certificate and key. A client gets the first certificate that covers
            the name it asks for (SNI), and `cert` if none does.
        password: What the keys are encrypted with.
        client_ca: Admit only clients with a certificate that one of these has issued.
        min_version: The oldest TLS to accept.
    """

    def __init__(
        self,
        cert: Pem,
        key: Pem | None = None,
        *,
        others: Sequence[tuple[Pem, Pem | None]] = (),
        password: str | None = None,
        client_ca: Pem | None = None,
        min_version: Literal["1.2", "1.3"] = "1.3",
    ) -> None:
        if min_version not in _VERSIONS:
            raise ValueError(f'min_version must be "1.2" or "1.3", not {min_version!r}')
        self._identities = [(cert, key), *others]
        self._password = password
        self._client_ca = client_ca
        self._min_version = _VERSIONS[min_version]
        sources = [client_ca, *(source for pair in self._identities for source in pair)]
        self._files = [source for source in sources if isinstance(source, str | os.PathLike)]
        self._loaded = self._fingerprint()
        self._context = self._load()

    def _current_context(self) -> SSL.Context:
        if (fingerprint := self._fingerprint()) != self._loaded:
            self._loaded = fingerprint
            try:
                self._context = self._load()
            except (OSError, ValueError) as error:  # perhaps only one of a pair is new so far
                logger.warning("The TLS files changed, but the old ones stay in use: %s", error)
            else:
                logger.info("Reloaded the TLS certificates")
        return self._context

    def _fingerprint(self) -> list[tuple[int, ...]] | None:
        try:
            return [
                (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)
                for s in map(os.stat, self._files)
            ]
        except OSError:
            return None

    def _load(self) -> SSL.Context:
        choices = [self._load_identity(cert, key) for cert, key in self._identities]

        def choose(connection: SSL.Connection) -> None:
            name = (connection.get_servername() or b"").decode("latin-1")
            for leaf, context in choices:
                if certificates.covers(leaf, name):
                    connection.set_context(context)
                    break

        _leaf, default = choices[0]
        if len(choices) > 1:
            default.set_tlsext_servername_callback(choose)
        return default

    def _load_identity(self, cert: Pem, key: Pem | None) -> tuple[x509.Certificate, SSL.Context]:
        context = certificates.new_context(self._min_version)
        context.set_alpn_select_callback(_choose_protocol)
        context.set_session_id(b"mcp_trio")  # or a client with a certificate could not resume
        if self._client_ca is not None:
            context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT)
            for authority in certificates.trust(context, self._client_ca):
                context.add_client_ca(authority)
        return certificates.use_identity(context, cert, key, self._password), context


def _choose_protocol(connection: SSL.Connection, offered: list[bytes]) -> Any:
    ours = (protocol.encode() for protocol in connection.get_app_data())
    return next((each for each in ours if each in offered), SSL.NO_OVERLAPPING_PROTOCOLS)


async def accept_tls(
    stream: SocketStream, tls: ServerTls | ssl.SSLContext, alpn: Sequence[str]
) -> tuple[TlsStream, str | None]:
    """Shake hands with a client, and return the first of `alpn` that it offers, if any.

    Failure is a `trio.BrokenResourceError`. The stream is then still the caller's to close.
    """
    session: Session
    if isinstance(tls, ssl.SSLContext):
        session = StdlibSession(stream, tls, alpn)
    else:
        session = connection = SSL.Connection(tls._current_context(), stream.socket)
        connection.set_accept_state()
        connection.set_app_data(alpn)
    secured = TlsStream(stream, session)
    await secured.handshake()
    return secured, secured.alpn
