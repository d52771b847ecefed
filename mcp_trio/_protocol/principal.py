"""Who a verified token says the caller is."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Principal:
    """An authenticated caller. It never holds the token itself."""

    subject: str
    issuer: str | None = None
    client_id: str | None = None
    scopes: Set[str] = frozenset()
    expires_at: float | None = None
    """When the token stops being valid, in seconds since the Unix epoch."""
    claims: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        scopes = self.scopes.split() if isinstance(self.scopes, str) else self.scopes
        object.__setattr__(self, "scopes", frozenset(scopes))

    @property
    def identity(self) -> tuple[str | None, str, str | None]:
        """What stays the same when a token is renewed. Tasks and request state belong to it."""
        return (self.issuer, self.subject, self.client_id)
