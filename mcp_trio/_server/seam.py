"""What a transport and the engine give each other.

A transport calls `Engine.start(request, peer, reply)` and keeps the `Handle`. Nothing that crosses
the seam blocks, except `Reply.drained`, so a connection's task goes straight back to reading.
"""

import ipaddress
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from .._protocol.errors import RpcError
from .._protocol.principal import Principal

Owner: TypeAlias = tuple[str | None, str, str | None] | None


@dataclass(slots=True, eq=False, repr=False)  # its headers hold credentials
class Peer:
    """What a transport knows about the sender of a request."""

    address: str | None = None
    """Its IP address. Without one or a principal, each `Peer` object is a caller of its own."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """Its headers, by lower-case name. The engine hides credentials from handlers."""
    principal: Principal | None = None

    @property
    def owner(self) -> Owner:
        """Whose state, tasks and sessions it may touch. All anonymous peers are one owner."""
        return self.principal.identity if self.principal else None

    @property
    def caller(self) -> Hashable:
        """Whose share of a limit it uses."""
        if self.principal or self.address is None:
            return self.owner or self
        if ":" not in self.address:
            return self.address
        ipv6 = ipaddress.IPv6Address(self.address)
        # One subscriber has a whole /64.
        return str(ipv6.ipv4_mapped or ipaddress.IPv6Address(int(ipv6) >> 64 << 64))


class Reply(Protocol):
    """Where the messages for one request go: notifications, then one `finish`.

    No method may raise, even if the peer has gone.
    """

    @property
    def backed_up(self) -> bool:
        """Whether the peer is so far behind that notifications should wait."""

    async def drained(self) -> None:
        """Wait until the reply is no longer backed up."""

    def notify(self, frame: bytes) -> None:
        """Queue a notification."""

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        """Queue the response, whose `error` is also given decoded. It is the last call.

        `frame` is `None` if the server cancelled the call. The engine may finish a request before
        `start` returns, and never finishes one whose handle was cancelled.
        """


class Handle(Protocol):
    """A request that the engine has started."""

    def cancel(self) -> None:
        """Cancel the call and send nothing more for it. After `finish`, this does nothing."""
