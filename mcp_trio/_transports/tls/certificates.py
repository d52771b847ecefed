"""Loading certificates and keys, and saying why one is refused."""

import os
import ssl
import sys
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from OpenSSL import SSL, crypto
from service_identity import CertificateError, VerificationError
from service_identity.cryptography import (
    verify_certificate_hostname,
    verify_certificate_ip_address,
)

from ..http.url import parse_address

Pem = str | os.PathLike[str] | bytes
"""The path of a PEM file, or its contents."""

_CODES = SSL.X509VerificationCodes
_UNTRUSTED = "is not trusted: its issuer is unknown (ClientTls(ca=...) trusts a private one)"
_WRONG_NAME = "has the wrong name"
_REFUSALS = {
    _CODES.ERR_CERT_HAS_EXPIRED: "has expired",
    _CODES.ERR_CERT_NOT_YET_VALID: "is not yet valid",
    _CODES.ERR_DEPTH_ZERO_SELF_SIGNED_CERT: _UNTRUSTED,
    _CODES.ERR_SELF_SIGNED_CERT_IN_CHAIN: _UNTRUSTED,
    _CODES.ERR_UNABLE_TO_GET_ISSUER_CERT: _UNTRUSTED,
    _CODES.ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY: _UNTRUSTED,
    _CODES.ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE: _UNTRUSTED,
    _CODES.ERR_HOSTNAME_MISMATCH: _WRONG_NAME,
    _CODES.ERR_IP_ADDRESS_MISMATCH: _WRONG_NAME,
}


def describe_refusal(code: int, detail: str = "") -> str:
    """One of OpenSSL's verification codes, in words."""
    verdict = _REFUSALS.get(code, f"is not trusted: OpenSSL's verification error {code}")
    return f"the certificate {verdict}: {detail}" if detail else f"the certificate {verdict}"


def covers(certificate: x509.Certificate, host: str) -> bool:
    """Whether a name or an address is among the certificate's subject alternative names."""
    verify = verify_certificate_ip_address if parse_address(host) else verify_certificate_hostname
    try:
        verify(certificate, host)
    except (CertificateError, VerificationError, ValueError):
        return False
    return True


def new_context(min_version: int) -> SSL.Context:
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(min_version)
    context.set_cipher_list(b"ECDHE+AESGCM:ECDHE+CHACHA20")  # for 1.2; all of 1.3's are sound
    context.set_options(SSL.OP_NO_RENEGOTIATION | SSL.OP_NO_COMPRESSION)
    context.set_mode(SSL.MODE_RELEASE_BUFFERS)  # 34 KiB for each idle connection
    return context


def use_identity(
    context: SSL.Context, cert: Pem, key: Pem | None, password: str | None
) -> x509.Certificate:
    """Give a context its own chain and key, and return the leaf."""
    leaf, *chain = _load_certificates(cert)
    key = cert if key is None else key
    try:
        private_key = load_pem_private_key(_read(key), password.encode() if password else None)
    except (TypeError, ValueError) as error:
        raise ValueError(f"No usable private key in {_label(key)}: {error}") from None
    if private_key.public_key() != leaf.public_key():
        raise ValueError(f"The key in {_label(key)} is not that of {_label(cert)}")
    try:
        context.use_certificate(leaf)
        context.use_privatekey(private_key)  # type: ignore[arg-type]
        for certificate in chain:
            context.add_extra_chain_cert(certificate)
    except SSL.Error as error:
        raise ValueError(f"OpenSSL refuses {_label(cert)}: {error}") from None
    return leaf


def trust(context: SSL.Context, ca: Pem) -> list[x509.Certificate]:
    """Have a context trust these certificates, whether or not they are roots."""
    authorities = _load_certificates(ca)
    _add_to_store(context, authorities)
    return authorities


def trust_system(context: SSL.Context) -> None:
    """Trust what the standard library trusts. The bundled OpenSSL can only guess where that is."""
    paths = ssl.get_default_verify_paths()
    if paths.cafile or paths.capath:
        context.load_verify_locations(paths.cafile, paths.capath)
    if sys.platform == "win32":
        roots = ssl.create_default_context().get_ca_certs(binary_form=True)
        _add_to_store(context, [x509.load_der_x509_certificate(root) for root in roots])


def _add_to_store(context: SSL.Context, certificates: list[x509.Certificate]) -> None:
    store = context.get_cert_store()
    assert store is not None
    store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)
    for certificate in certificates:
        store.add_cert(crypto.X509.from_cryptography(certificate))


def _load_certificates(source: Pem) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(_read(source))
    except ValueError:
        raise ValueError(f"No PEM certificate in {_label(source)}") from None


def _read(source: Pem) -> bytes:
    return source if isinstance(source, bytes) else Path(source).read_bytes()


def _label(source: Pem) -> str:
    return "the given bytes" if isinstance(source, bytes) else os.fspath(source)
