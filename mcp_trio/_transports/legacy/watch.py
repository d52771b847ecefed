"""A listen stream held on an older client's behalf, whose events go to it unasked."""

from collections.abc import Callable
from typing import Protocol

import msgspec
import trio

from ..._backoff import Backoff
from ..._protocol.codec import decode
from ..._protocol.errors import INTERNAL_ERROR, RATE_LIMITED, RpcError
from ..._protocol.jsonrpc import Request, encode_notification
from ..._protocol.methods import ACKNOWLEDGED, LISTEN, possible_changes
from ..._server.engine import Engine
from ..._server.seam import Handle, Peer
from ...types import JsonObject, SubscriptionFilter


class Outlet(Protocol):
    """Where the messages go that answer no request."""

    @property
    def backed_up(self) -> bool: ...

    async def drained(self) -> None: ...

    def send(self, frame: bytes) -> None: ...


class Watch:
    """The engine's `Reply`. `on_open` hears, once, whether the engine accepted the stream.

    The client cannot be told that it has ended, so after an error that may pass it is opened again.
    """

    _listener: tuple[Engine, Peer]

    def __init__(
        self,
        params: JsonObject,
        outlet: Outlet,
        on_open: Callable[[RpcError | None], None] | None = None,
    ) -> None:
        self._request = Request.build(0, LISTEN, params)
        self._outlet = outlet
        self._on_open = on_open
        self._handle: Handle | None = None
        self._running = False
        self._may_have_missed = False
        self._renewed = False
        self._backoff = Backoff()
        self._pause = trio.CancelScope()

    def open(self, engine: Engine, peer: Peer) -> None:
        """Listen as this peer: now, or when the token that is in use has expired."""
        self._listener, self._renewed = (engine, peer), self._running
        if not self._running:
            self._running = True
            self._handle = engine.start(self._request, peer, self)

    def close(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._pause.cancel()
        self._opened(None)

    @property
    def backed_up(self) -> bool:
        return self._outlet.backed_up

    async def drained(self) -> None:
        await self._outlet.drained()

    def notify(self, frame: bytes) -> None:
        event = decode(frame)
        if event["method"] != ACKNOWLEDGED:
            event["params"].pop("_meta", None)
            self._outlet.send(encode_notification(event["method"], event["params"] or None))
        elif self._may_have_missed:
            granted = msgspec.convert(event["params"]["notifications"], SubscriptionFilter)
            for method, params in possible_changes(granted):
                self._outlet.send(encode_notification(method, params or None))
        else:
            self._may_have_missed = True
            self._opened(None)

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        lifetime = self._listener[0].lifetime
        may_pass = error and error.code in (INTERNAL_ERROR, RATE_LIMITED)
        if may_pass and not self._on_open and lifetime.open:
            self._may_have_missed, self._pause = True, trio.CancelScope()
            lifetime.nursery.start_soon(self._reopen, name="mcp_trio watch")
            return
        self._running = False
        self._opened(error)
        if self._renewed and frame and not error:
            self.open(*self._listener)

    async def _reopen(self) -> None:
        with self._pause:
            await self._backoff.wait()
            await self._outlet.drained()  # an HTTP session may have no stream to tell just now
        if not (self._pause.cancel_called or self._listener[0].draining):
            self._running = False
            self.open(*self._listener)

    def _opened(self, error: RpcError | None) -> None:
        if on_open := self._on_open:
            self._on_open = None
            on_open(error)
