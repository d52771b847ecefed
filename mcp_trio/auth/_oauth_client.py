"""Requests to a token endpoint, as one OAuth client."""

from __future__ import annotations

import base64
import hashlib
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec

from .._protocol.errors import quoted
from .._transports.credentials import VISIBLE_ASCII
from ._discovery import IssuerMetadata
from ._errors import AuthError
from ._fetch import Fetcher, basic_authorization

if TYPE_CHECKING:
    from ._dpop import Prover
    from ._keys import Key

_ASSERTION_SECONDS = 300
_ASSERTION_TYPE = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
_SECRET_METHODS = ("client_secret_basic", "client_secret_post", "none")


class Registration(msgspec.Struct, frozen=True):
    """Who a client is at one issuer. The names are those of RFC 7591."""

    client_id: str | None
    client_secret: str | None = None
    token_endpoint_auth_method: str | None = None
    client_secret_expires_at: float | None = None
    redirect_uris: list[str] = []

    def __repr__(self) -> str:
        return f"Registration({self.client_id!r})"


class TokenResponse(msgspec.Struct):
    access_token: str
    token_type: str = "Bearer"
    expires_in: float | None = None
    refresh_token: str | None = None


@dataclass
class TokenEndpoint:
    """One issuer's token endpoint, with the keys that we sign with there."""

    fetcher: Fetcher
    metadata: IssuerMetadata
    key: Key | None = None
    prover: Prover | None = None
    _nonce: str | None = field(default=None, init=False)

    @property
    def dpop_key(self) -> str | None:
        return self.prover.pem if self.prover else None

    async def request(self, client: Registration, form: Mapping[str, str]) -> TokenResponse:
        url = self.metadata.url("token_endpoint")
        for _ in range(2):  # the first answer may only be a DPoP nonce
            fields, headers = self._authenticate(client)
            if self.prover:
                headers["dpop"] = self.prover.proof("POST", url, self._nonce)
            answer = await self.fetcher.post_form(url, {**form, **fields}, headers)
            self._nonce = answer.headers.get("dpop-nonce", self._nonce)
            if not self.prover or answer.refusal().error != "use_dpop_nonce":
                break
        response = answer.parse(TokenResponse)
        if not VISIBLE_ASCII.fullmatch(response.access_token):
            raise AuthError(f"{quoted(url)} issued a token that cannot be sent in a header")
        return response

    def _authenticate(self, client: Registration) -> tuple[dict[str, str], dict[str, str]]:
        """The form fields and the headers that say who the client is."""
        if client.client_id is None:
            return {}, {}
        fields = {"client_id": client.client_id}
        if self.key:
            fields["client_assertion_type"] = _ASSERTION_TYPE
            fields["client_assertion"] = self._assertion(client.client_id, self.key)
        elif client.client_secret:
            offered = self.metadata.token_endpoint_auth_methods_supported
            method = client.token_endpoint_auth_method or first_offered(_SECRET_METHODS, offered)
            if method == "client_secret_post":
                fields["client_secret"] = client.client_secret
            elif method != "none":
                return {}, basic_authorization(client.client_id, client.client_secret)
        return fields, {}

    def _assertion(self, client_id: str, key: Key) -> str:
        now = int(time.time())
        claims = {
            "iss": client_id,
            "sub": client_id,
            "aud": self.metadata.issuer,
            "jti": secrets.token_urlsafe(16),
            "iat": now,
            "exp": now + _ASSERTION_SECONDS,
        }
        offered = self.metadata.token_endpoint_auth_signing_alg_values_supported
        algorithm = first_offered(key.algorithms, offered)
        return key.sign(claims, algorithm)


def first_offered(ours: tuple[str, ...], theirs: list[str] | None) -> str:
    """Our best choice among those that an issuer lists, or just our best if there is none."""
    return next((choice for choice in ours if choice in (theirs or ())), ours[0])


def digest(data: bytes) -> str:
    """SHA-256 as OAuth writes it."""
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
