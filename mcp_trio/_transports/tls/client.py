"""The client's side of TLS. The server's chain and name are checked inside the handshake."""

import ssl
from collections.abc import Sequence
from typing import final

from OpenSSL import SSL, crypto

from ..http.url import parse_address
from ..streams import SocketStream
from . import certificates
from .certificates import Pem
from .sessions import Session, StdlibSession
from .stream import TlsStream


@final
class ClientTls:
    """How a client speaks TLS 1.3 or 1.2. It always verifies the server's chain and name.

    Each certificate or key is the path of a PEM file, or its contents as bytes.

    Args:
        ca: The certificates to trust, in place of the system's.
        cert: The client's own certificate and its chain, for a server that asks.
        key: The private key of `cert`, if that does not hold it too.
        password: What `key` is encrypted with.
    """

    def __init__(
        self,
        *,
        ca: Pem | None = None,
        cert: Pem | None = None,
        key: Pem | None = None,
        password: str | None = None,
    ) -> None:
        if key is not None and cert is None:
            raise ValueError("ClientTls(key=...) needs cert= too")
        context = self._context = certificates.new_context(SSL.TLS1_2_VERSION)
        context.set_verify(SSL.VERIFY_PEER, _verify)
        if ca is None:
            certificates.trust_system(context)
        else:
            certificates.trust(context, ca)
        if cert is not None:
            certificates.use_identity(context, cert, key, password)


def check_client_tls(tls: object) -> None:
    """Raise unless `tls` is something that a client can verify a server with."""
    if not isinstance(tls, ClientTls | ssl.SSLContext):
        raise TypeError(f"tls= takes a ClientTls or an ssl.SSLContext, not {type(tls).__name__}")
    if isinstance(tls, ssl.SSLContext) and not tls.check_hostname:
        raise ValueError(
            "The SSLContext must verify the server (check_hostname is off). "
            "To trust a private or self-signed certificate, pass ClientTls(ca=...)"
        )


async def connect_tls(
    stream: SocketStream, tls: ClientTls | ssl.SSLContext, host: str, alpn: Sequence[str]
) -> TlsStream:
    """Shake hands with `host`. Failure is a `trio.BrokenResourceError` that says why."""
    host = host.removesuffix(".")
    session: Session
    if isinstance(tls, ssl.SSLContext):
        session = StdlibSession(stream, tls, alpn, host)
    else:
        session = connection = SSL.Connection(tls._context, stream.socket)
        connection.set_connect_state()
        connection.set_app_data(host)
        if alpn:
            connection.set_alpn_protos([protocol.encode() for protocol in alpn])
        if not parse_address(host):
            connection.set_tlsext_host_name(host.encode())
    secured = TlsStream(stream, session)
    try:
        await secured.handshake()
    except BaseException:
        stream.close()
        raise
    return secured


def _verify(
    connection: SSL.Connection, certificate: crypto.X509, code: int, depth: int, ok: int
) -> bool:
    if not ok:
        raise SSL.Error(certificates.describe_refusal(code))
    host = connection.get_app_data()
    if depth == 0:
        try:
            leaf = certificate.to_cryptography()
        except ValueError as error:
            raise SSL.Error(f"the certificate is malformed: {error}") from None
        if not certificates.covers(leaf, host):
            code = SSL.X509VerificationCodes.ERR_HOSTNAME_MISMATCH
            raise SSL.Error(certificates.describe_refusal(code, f"it is not valid for {host}"))
    return True
