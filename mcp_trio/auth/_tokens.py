"""What a store keeps for one issuer, resource and client."""

import time
from typing import Any, Self

import msgspec

from ._oauth_client import Registration, TokenResponse

# A token is renewed this long before it expires, or at half the token's life if that is less.
_REFRESH_MARGIN_SECONDS = 60


class Tokens(msgspec.Struct, kw_only=True, frozen=True):
    access_token: str
    is_bound: bool
    renew_at: float | None
    expires_at: float | None
    refresh_token: str | None
    scopes: list[str]
    """Those that were asked for."""
    dpop_key: str | None
    registration: Registration | None
    """The client that they were issued to, if it was registered on the way."""

    @classmethod
    def issued(
        cls,
        response: TokenResponse,
        dpop_key: str | None,
        scopes: list[str],
        registration: Registration | None,
    ) -> Self:
        now, life = time.time(), response.expires_in
        return cls(
            access_token=response.access_token,
            is_bound=response.token_type.lower() == "dpop",
            renew_at=now + max(life - _REFRESH_MARGIN_SECONDS, life / 2) if life else None,
            expires_at=now + life if life else None,
            refresh_token=response.refresh_token,
            scopes=scopes,
            dpop_key=dpop_key,
            registration=registration,
        )

    @classmethod
    def read(cls, record: Any) -> Self | None:
        try:
            return msgspec.convert(record, cls)
        except msgspec.ValidationError:
            return None

    def __repr__(self) -> str:
        return "Tokens(...)"

    @property
    def is_due(self) -> bool:
        return self.renew_at is not None and time.time() >= self.renew_at
