"""What all flows share, and the flows that need no person.

A flow is settings and one grant. It does nothing until a server asks for a token, and one flow may
serve any number of connections.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, final
from weakref import WeakValueDictionary

import trio

from .._client.link import LinkOptions
from .._transports.credentials import Credentials, canonical
from .._transports.gate import words
from ._credentials import GrantRequest, OAuthCredentials
from ._discovery import discover_issuer
from ._errors import AuthError
from ._fetch import require_secure
from ._oauth_client import Registration, TokenEndpoint, TokenResponse
from ._stores import MemoryStore, TokenStore

_JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer"

# A JWT itself, a file that is read each time, or an async function that is called each time.
JwtSource = str | os.PathLike[str] | Callable[[], Awaitable[str]]


@dataclass(kw_only=True, eq=False)
class OAuthFlow(ABC):
    """Cancelling a call abandons its grant, but gives a refresh a moment to finish and be kept."""

    issuer: str | None = None
    """The only authorization server to use. Without it, the MCP server's choice is followed."""
    client_id: str | None = None
    """A client that is registered with `issuer`."""
    client_secret: str | None = field(default=None, repr=False)
    private_key: str | bytes | None = field(default=None, repr=False)
    """A PEM key that the client signs with, in place of a secret."""
    key_id: str | None = None
    """The `kid` under which the issuer knows `private_key`."""
    scopes: Sequence[str] = ()
    """To ask for, besides those that the server names."""
    dpop: bool = False
    """Whether to ask for tokens that are bound to a key, even if the server does not insist."""
    store: TokenStore = field(default_factory=MemoryStore)

    _interactive: ClassVar[bool] = False

    def __post_init__(self) -> None:
        # Otherwise any MCP server could have the credentials sent to an issuer of its own.
        if not self.issuer and (self.client_id or self.client_secret or not self._interactive):
            raise ValueError(
                f"{type(self).__name__} needs issuer=, the authorization server that these "
                "credentials belong to"
            )
        if self.issuer:
            require_secure(self.issuer)
        if self.client_secret and self.private_key:
            raise ValueError("Give client_secret= or private_key=, not both")
        if self.client_secret and not self.client_id:
            raise ValueError("client_secret= needs client_id=")
        self.scopes = words(self.scopes)
        self._key = None
        if self.private_key:
            from ._keys import private_key

            self._key = private_key(self.private_key, self.key_id)
        self._client = Registration(self.client_id, self.client_secret)
        self._identity = [type(self).__name__, self.client_id or "-"]
        self._locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()

    def credentials_for(self, url: str, options: LinkOptions) -> Credentials:
        """The tokens of one link. This is for `connect` to call."""
        lock = self._locks.setdefault(canonical(url), trio.Lock())
        return OAuthCredentials(self, url, options, lock)

    @abstractmethod
    async def _grant(self, request: GrantRequest) -> TokenResponse: ...


@final
@dataclass(kw_only=True, eq=False)
class ClientCredentials(OAuthFlow):
    """A program that acts for itself.

    It needs `issuer`, `client_id`, and `client_secret` or `private_key`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.client_id and (self.client_secret or self.private_key)):
            raise ValueError("ClientCredentials needs client_id=, and a secret or a private key")

    async def _grant(self, request: GrantRequest) -> TokenResponse:
        form = {"grant_type": "client_credentials", **request.target}
        return await request.endpoint.request(self._client, form)


@final
@dataclass(kw_only=True, eq=False)
class WorkloadIdentity(OAuthFlow):
    """A workload that trades the JWT from its platform for a token from `issuer` (RFC 7523)."""

    token: JwtSource = field(repr=False)
    """The JWT, the `Path` of a file that holds it, or an async function that gives it."""

    async def _grant(self, request: GrantRequest) -> TokenResponse:
        form = {"grant_type": _JWT_BEARER, "assertion": await _read(self.token), **request.target}
        return await request.endpoint.request(self._client, form)


@final
@dataclass(kw_only=True, eq=False)
class EnterpriseSignIn(OAuthFlow):
    """A user who has already signed in to their organization's identity provider.

    The provider trades their ID token for a grant, and `issuer` trades that for a token.
    """

    id_token: JwtSource = field(repr=False)
    """The ID token, the `Path` of a file that holds it, or an async function that gives it."""
    idp_issuer: str
    idp_client_id: str
    idp_client_secret: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_secure(self.idp_issuer)

    async def _grant(self, request: GrantRequest) -> TokenResponse:
        fetcher = request.endpoint.fetcher
        provider = TokenEndpoint(fetcher, await discover_issuer(fetcher, self.idp_issuer))
        exchange = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "subject_token": await _read(self.id_token),
            "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
            "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
            "audience": request.endpoint.metadata.issuer,
            **request.target,
        }
        client = Registration(self.idp_client_id, self.idp_client_secret)
        grant = await provider.request(client, exchange)
        form = {"grant_type": _JWT_BEARER, "assertion": grant.access_token, **request.target}
        return await request.endpoint.request(self._client, form)


async def _read(source: JwtSource) -> str:
    if isinstance(source, os.PathLike):
        try:
            return (await trio.Path(source).read_text("utf-8-sig")).strip()
        except (OSError, UnicodeError) as error:
            raise AuthError(f"Cannot read a JWT from {os.fspath(source)}: {error}") from error
    return (source if isinstance(source, str) else await source()).strip()
