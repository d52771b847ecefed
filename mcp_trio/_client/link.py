"""What a client needs from a transport.

A link opens one exchange for each request. The client reads it in the caller's own task, so a
callback that is slow holds up no other call, and the caller's cancel scope bounds every wait.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from .._protocol.jsonrpc import Message
from .._protocol.limits import Limits
from ..types import JsonObject


@dataclass(slots=True)
class Diagnostics:
    """Pass one to a call to learn how it was carried, whether or not it succeeds."""

    http_status: int | None = None
    """The status of the last HTTP reply."""


@dataclass(slots=True)
class Outgoing:
    """One request. Its progress token, if it has one, is its `id`."""

    id: int
    method: str
    params: JsonObject
    frame: bytes
    """The whole request as JSON-RPC."""
    headers: Mapping[str, str]
    """The caller's headers for this request, with the mirrored ones if the link wants them."""
    deadline: float
    """When the client will give up, on Trio's clock. The client enforces it."""
    repeatable: bool
    """Whether it is safe to send again after it may have reached the server."""
    diagnostics: Diagnostics


class Exchange(Protocol):
    """The messages that answer one request."""

    async def receive(self) -> Message:
        """The next notification, or at last the response. Failure is a `TransportError`.

        Cancelling this loses no message.
        """

    def close(self) -> None:
        """Let go. If the response has not come, this cancels the call on the server."""


class Link(Protocol):
    """A way to reach one server."""

    mirrors_headers: bool
    """Whether requests need their `Mcp-*` headers."""

    async def send(self, request: Outgoing) -> Exchange:
        """Start a request. Failure is a `TransportError`."""


@dataclass(frozen=True, slots=True)
class LinkOptions:
    """What `connect` hands to an adapter's `open_link(target, options)` context manager."""

    limits: Limits = field(default_factory=Limits)
    tls: Any = None
    auth: Any = None
    headers: Mapping[str, str] = field(default_factory=dict)
    proxy: Any = None
