"""What a client needs from a transport.

A link opens one exchange for each request. The client reads it in the caller's own task, so a
callback that is slow holds up no other call, and the caller's cancel scope bounds every wait.
"""

import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, final, runtime_checkable

import trio

from .._protocol.errors import ConnectionLost
from .._protocol.jsonrpc import Message
from .._protocol.limits import Limits
from .._protocol.methods import LISTEN
from ..types import InputRequest, JsonObject


@final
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
    timer: trio.CancelScope
    """The client's timeout, which is already running around the link's methods."""
    repeatable: bool
    """Whether it is safe to send again after it may have reached the server."""
    diagnostics: Diagnostics

    @property
    def deadline(self) -> float:
        """When the call will be given up, on Trio's clock. A listen stream never is."""
        return math.inf if self.method == LISTEN else self.timer.deadline

    @contextmanager
    def pause_timeout(self) -> Iterator[None]:
        """Stop the clock while a person is doing something."""
        time_left = self.timer.deadline - trio.current_time()
        self.timer.deadline = math.inf
        try:
            yield
        finally:
            self.timer.deadline = trio.current_time() + time_left


class Interrupted(ConnectionLost):
    """The connection ended, but the link will make a new one for the next request."""


def client_closed(http_status: int | None = None) -> ConnectionLost:
    return ConnectionLost("The client is closed", http_status=http_status)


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


# What some links can do besides. Each is looked for once, when the link is opened.


@runtime_checkable
class Authorized(Protocol):
    """A link that presents credentials."""

    credentials: "_Renewable"


class _Renewable(Protocol):
    @property
    def generation(self) -> int:
        """Changes when the credential does."""


@runtime_checkable
class Abandoning(Protocol):
    """A link whose server may be an older one, which waits for the answers to its questions."""

    def abandon(self, request_state: str) -> None:
        """The questions that came with this state will not be answered."""


class ReadyExchange(Exchange, Protocol):
    def take_response(self) -> Message | None:
        """The response, if it has come and no unread notification is before it."""


@runtime_checkable
class InProcess(Protocol):
    """A link to a server in this event loop, which often answers within a turn or two."""

    @property
    def has_guests(self) -> bool:
        """Whether others are using a lifespan that it holds, so that closing waits for them."""

    def send_nowait(self, request: Outgoing) -> ReadyExchange:
        """Like `send`, but the request's timer is not yet running around it."""


@dataclass(frozen=True, slots=True)
class LinkOptions:
    """What `connect` hands to an adapter's `open_link(target, options)` context manager."""

    limits: Limits = field(default_factory=Limits)
    tls: Any = None
    auth: Any = None
    headers: Mapping[str, str] = field(default_factory=dict)
    proxy: Any = None
    answer: Callable[[Mapping[str, InputRequest]], Awaitable[JsonObject]] | None = None
    """Answers an older server's questions, when it asks outside any call."""


@runtime_checkable
class Connector(Protocol):
    """The client's side of a transport. `Command` is one. Give yours to `connect`."""

    def open_link(self, options: LinkOptions) -> AbstractAsyncContextManager[Link]:
        """A link for the length of a block. Leaving it, in any way, must close all it opened."""
