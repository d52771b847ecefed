"""The server's side of any transport that carries many requests on one connection."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Protocol

from .._protocol import meta
from .._protocol.errors import (
    INVALID_REQUEST,
    RpcError,
    quoted,
    shutting_down,
    too_many_open_requests,
)
from .._protocol.jsonrpc import (
    BadMessage,
    Request,
    UnexpectedResponse,
    encode_error,
    encode_notification,
)
from .._protocol.methods import CANCELLED, LISTEN
from .._server.engine import Engine
from .._server.seam import Handle, Peer, Reply
from ..types import RequestId
from .legacy.detection import handshake_refusal, is_handshake_era

if TYPE_CHECKING:
    from .legacy.session import Session


class Output(Protocol):
    """Where a connection's messages go."""

    @property
    def backed_up(self) -> bool:
        """Whether the peer is so far behind that its calls should wait before they send more."""

    async def drained(self) -> None:
        """Wait until the output is no longer backed up."""

    def send(self, frame: bytes, more: bool = False) -> None:
        """Queue a message. `more` says that others may be ready in a moment, to share a write."""


class MultiplexedPeer:
    """Takes one connection's messages to the engine. Request ids mean nothing outside it.

    `on_idle` is called whenever the last open request has been answered or cancelled.
    """

    def __init__(
        self,
        engine: Engine,
        peer: Peer,
        output: Output,
        *,
        legacy: bool = False,
        on_idle: Callable[[], object] = lambda: None,
    ) -> None:
        self._engine = engine
        self._peer = peer
        self._output = output
        self._legacy = legacy
        self._on_idle = on_idle
        self._open: dict[Hashable, _OpenRequest] = {}
        self._session: Session | None = None

    @property
    def idle(self) -> bool:
        """Whether every request has been answered or cancelled."""
        return not self._open

    def receive(self, frame: bytes) -> None:
        """Act on one message. This never raises or waits."""
        request = None
        try:
            request = Request(frame)
            if request.id is None:
                self._notice(request)
            else:
                older = is_handshake_era(request)
                start = self._translate(request) if older else self._engine.start
                reply = self._admit(request.id, request.method)
                reply.handle = start(request, self._peer, reply)
        except UnexpectedResponse:
            if self._session:
                self._session.take_response(frame, self._peer)
        except BadMessage as error:
            self._receive_batch(frame, error)
        except RpcError as error:
            self.refuse(request.id if request else None, error)

    def refuse(self, id: RequestId | None, error: RpcError) -> None:
        """Answer a message that cannot be received, such as one that is over a limit."""
        self._output.send(encode_error(id, error), more=True)

    def close(self) -> None:
        """Cancel every open request, because the peer has gone."""
        while self._open:
            self._open.popitem()[1].cancel()
        if self._session:
            self._session.close()

    def _admit(self, id: Hashable, method: str) -> _OpenRequest:
        if id in self._open:
            raise RpcError(
                INVALID_REQUEST, f"Invalid request: the id {quoted(id)} is already in use"
            )
        if len(self._open) >= (limit := self._engine.limits.max_in_flight):
            raise too_many_open_requests(limit)
        if self._engine.draining:
            raise shutting_down()
        reply = self._open[id] = _OpenRequest(self, id, method)
        return reply

    def _translate(self, request: Request) -> Callable[[Request, Peer, Reply], Handle]:
        """What starts a request that has none of today's `_meta`."""
        if not self._legacy:
            if error := handshake_refusal(request):
                raise error
        elif self._session and self._session.initialized:
            return self._session.start
        elif request.method in ("initialize", "ping"):
            from .legacy.session import Session

            self._session = self._session or Session(self._engine, self._output)
            return self._session.start
        return self._engine.start

    def _receive_batch(self, frame: bytes, otherwise: BadMessage) -> None:
        try:
            if not (self._session and (members := self._session.split_batch(frame))):
                raise otherwise
            reply = self._admit(object(), "")
            reply.handle = self._session.start_batch(members, self._peer, reply)
        except RpcError as error:
            self.refuse(otherwise.id, error)

    def _notice(self, notification: Request) -> None:
        if reply := self._open.pop(notification.cancelled_id, None):
            reply.cancel()
            if not self._open:
                self._on_idle()
        elif self._session:
            self._session.take_notification(notification)

    def _end_listen(self, id: Hashable) -> None:
        """A stream of its own would just end. On a shared one, the protocol wants it said."""
        reason = "server shutdown" if self._engine.draining else "subscription ended"
        params = {"requestId": id, "reason": reason, "_meta": {meta.SUBSCRIPTION_ID: id}}
        self._output.send(encode_notification(CANCELLED, params))


class _OpenRequest:
    """The `Reply` for one request."""

    __slots__ = ("_owner", "handle", "id", "method", "notified")

    def __init__(self, owner: MultiplexedPeer, id: Hashable, method: str) -> None:
        self._owner = owner
        self.id = id
        self.method = method
        self.handle: Handle | None = None
        self.notified = False

    def cancel(self) -> None:
        if self.handle:
            self.handle.cancel()

    @property
    def backed_up(self) -> bool:
        return self._owner._output.backed_up

    async def drained(self) -> None:
        await self._owner._output.drained()

    def notify(self, frame: bytes) -> None:
        self.notified = True
        self._owner._output.send(frame)

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        owner = self._owner
        del owner._open[self.id]
        if frame is not None:
            owner._output.send(frame, bool(owner._open))
            if self.notified and self.method == LISTEN:
                owner._end_listen(self.id)
        if not owner._open:
            owner._on_idle()
