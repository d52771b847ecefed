"""TLS for every transport. Importing this loads OpenSSL, so only those that need it do."""

from .client import ClientTls, check_client_tls, connect_tls
from .server import ServerTls, accept_tls

__all__ = ["ClientTls", "ServerTls", "accept_tls", "check_client_tls", "connect_tls"]
