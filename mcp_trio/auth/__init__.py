"""Authorization: verifiers for an endpoint's `auth=`, and flows for a client's."""

from importlib import import_module
from typing import TYPE_CHECKING

from .._protocol.principal import Principal
from .._transports.gate import InvalidToken, ResourceServer
from ._browser import BrowserSignIn
from ._errors import AuthError
from ._flows import ClientCredentials, EnterpriseSignIn, WorkloadIdentity
from ._stores import FileStore, MemoryStore, TokenStore

if TYPE_CHECKING:
    from ._dpop import Dpop
    from ._verifiers import FixedTokens, IntrospectionVerifier, JwtVerifier
else:  # these load the cryptography, which most flows never need

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("._dpop" if name == "Dpop" else "._verifiers", __name__), name)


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
