"""A listen stream held on an older client's behalf, whose events go to it unasked."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from ..._protocol.codec import decode
from ..._protocol.errors import RpcError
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
    """The engine's `Reply`. `on_open` hears, once, whether the engine accepted the stream."""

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
        self._acknowledged = False
        self._renewal: tuple[Engine, Peer] | None = None

    def open(self, engine: Engine, peer: Peer) -> None:
        """Listen as this peer: now, or when the token that is in use has expired."""
        self._renewal = (engine, peer) if self._running else None
        if not self._running:
            self._running = True
            self._handle = engine.start(self._request, peer, self)

    def close(self) -> None:
        if self._handle:
            self._handle.cancel()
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
        elif self._acknowledged:
            granted = msgspec.convert(event["params"]["notifications"], SubscriptionFilter)
            for method, params in possible_changes(granted):
                self._outlet.send(encode_notification(method, params or None))
        else:
            self._acknowledged = True
            self._opened(None)

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        self._running = False
        self._opened(error)
        if self._renewal and frame and not error:
            self.open(*self._renewal)

    def _opened(self, error: RpcError | None) -> None:
        if on_open := self._on_open:
            self._on_open = None
            on_open(error)
