"""Certificates for tests."""

import datetime
import ssl

import trustme

from mcp_trio import ClientTls, ServerTls

CA = trustme.CA()
CA_PEM = CA.cert_pem.bytes()


def pem(*names, ca=CA, **options):
    """A private key with a certificate for these names."""
    issued = ca.issue_cert(*(names or ("localhost", "127.0.0.1")), **options)
    return issued.private_key_and_cert_chain_pem.bytes()


def expired_pem():
    year = lambda number: datetime.datetime(number, 1, 1, tzinfo=datetime.UTC)  # noqa: E731
    return pem(not_before=year(2020), not_after=year(2021))


def client_tls(stdlib=False):
    return ssl.create_default_context(cadata=CA_PEM.decode()) if stdlib else ClientTls(ca=CA_PEM)


def server_tls(stdlib=False):
    if not stdlib:
        return ServerTls(pem())
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    CA.issue_cert("localhost", "127.0.0.1").configure_cert(context)
    return context
