"""Authorization: verifiers for an endpoint's `auth=`, and flows for a client's."""

from .._protocol.principal import Principal
from .._transports.gate import InvalidToken, ResourceServer
from ._browser import BrowserSignIn
from ._dpop import Dpop
from ._errors import AuthError
from ._flows import ClientCredentials, EnterpriseSignIn, WorkloadIdentity
from ._stores import FileStore, MemoryStore, TokenStore
from ._verifiers import FixedTokens, IntrospectionVerifier, JwtVerifier

__all__ = [
    "AuthError",
    "BrowserSignIn",
    "ClientCredentials",
    "Dpop",
    "EnterpriseSignIn",
    "FileStore",
    "FixedTokens",
    "IntrospectionVerifier",
    "InvalidToken",
    "JwtVerifier",
    "MemoryStore",
    "Principal",
    "ResourceServer",
    "TokenStore",
    "WorkloadIdentity",
]
