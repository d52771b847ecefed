"""The server's side: the checks of an upgrade, and then one multiplexed peer."""

import re
import time

import trio
from trio_websocket import WebSocketConnection, wrap_server_stream
from wsproto.frame_protocol import CloseReason

from ..._nursery import open_background
from ..._protocol.errors import RpcError, over_limit, quoted
from ..._protocol.jsonrpc import encode_error, peek_id
from ..._protocol.lines import DroppedLine
from ..._server.engine import Engine
from ..._server.failures import logger
from ..._server.seam import Peer
from ...types import RequestId
from ..connection import Connection
from ..endpoints import WebSocket
from ..guard import Guard, Head, refusal
from ..multiplexed import MultiplexedPeer
from .meter import Ending
from .upgrade import (
    LIMIT_HEADER,
    OVER_CLIENT_LIMIT,
    SUBPROTOCOL,
    listed,
    stand_in_request,
    stated_limit,
)
from .wire import SETTINGS, Wire

_KEY = re.compile(r"[A-Za-z0-9+/]{22}==")


class WebSocketService:
    """One WebSocket endpoint."""

    def __init__(self, endpoint: WebSocket, guard: Guard, engine: Engine) -> None:
        self._legacy = endpoint.legacy
        self._guard = guard
        self._engine = engine

    async def serve(self, connection: Connection, head: Head, unread: bytes) -> None:
        """Take over a connection. A `Refusal` comes before anything has been sent."""
        if head.method != "GET":
            text = f"{quoted(head.method)} is not served here: this is a WebSocket endpoint"
            raise refusal(405, text, ("allow", "GET"))
        self._guard.check_origin_and_host(head)
        key = _check_upgrade(head.headers)
        caller = self._guard.recall(head) or await self._guard.admit(head)
        if self._engine.draining:
            raise refusal(503, "The server is shutting down", ("retry-after", "1"))
        wire = _ServerWire(connection, key, unread, stated_limit(head.headers))
        await self._upgrade(connection, caller, wire)
        connection.mark_idle()
        if wire.ending:
            await connection.linger()

    async def _upgrade(self, connection: Connection, caller: Peer, wire: Wire) -> None:
        """Apart from `serve`, so that half of a message is not kept while that lingers."""
        async with open_background() as reader:
            request = await wrap_server_stream(reader, wire, **SETTINGS)
            limit = (LIMIT_HEADER.encode(), str(wire.limits.max_message_bytes).encode())
            websocket = await request.accept(subprotocol=SUBPROTOCOL, extra_headers=[limit])
            await self._converse(connection, caller, wire, websocket)

    async def _converse(
        self, connection: Connection, caller: Peer, wire: Wire, websocket: WebSocketConnection
    ) -> None:
        engine = self._engine

        def on_idle() -> None:
            if peer.idle:
                connection.mark_idle()
                if engine.draining:
                    wire.close(Ending(CloseReason.GOING_AWAY, "The server is shutting down"))

        async def deliver(frames: list[bytes | DroppedLine]) -> None:
            for frame in frames:
                if wire.backed_up:
                    await wire.drained()
                if isinstance(frame, DroppedLine):
                    peer.refuse(*frame)
                else:
                    peer.receive(frame)
            if not peer.idle:
                connection.mark_busy()

        peer = MultiplexedPeer(engine, caller, wire, legacy=self._legacy, on_idle=on_idle)
        connection.on_drain = on_idle
        on_idle()
        try:
            with trio.CancelScope() as token_life:
                if caller.principal and caller.principal.expires_at is not None:
                    token_life.relative_deadline = max(0, caller.principal.expires_at - time.time())
                await wire.read_messages(websocket, deliver)
                return
            wire.close(Ending(CloseReason.POLICY_VIOLATION, "The token has expired"))
        finally:
            connection.on_drain = lambda: None
            peer.close()


class _ServerWire(Wire):
    def __init__(self, connection: Connection, key: str, unread: bytes, max_bytes: float) -> None:
        engine, stream, outbox = connection.engine, connection.stream, connection.outbox
        super().__init__(stream, unread, outbox, engine.limits, engine.budget, client_side=False)
        self.stand_in = stand_in_request(key)
        self._max_bytes = max_bytes

    def send(self, frame: bytes, more: bool = False) -> None:
        """The client would close at a message over its limit, and so lose its other calls."""
        if (size := len(frame)) <= self._max_bytes:
            super().send(frame, more)
        elif (id := _answered_id(frame)) is None:
            logger.warning("Skipped a message of %d bytes, which is over its client's limit", size)
        else:
            error = over_limit("The reply is too large", "max_message_bytes", self._max_bytes)
            stand_in = RpcError(error.code, error.message, OVER_CLIENT_LIMIT)
            super().send(encode_error(id, stand_in), more)


def _answered_id(frame: bytes) -> RequestId | None:
    """The id of a response. A question to an older client has an id too, and answers nothing."""
    return None if b'"method"' in frame[:64] else peek_id(frame, b"")


def _check_upgrade(headers: dict[str, str]) -> str:
    """Return the request's key, or refuse it."""
    if "websocket" not in listed(headers.get("upgrade", "").lower()):
        text = "This is a WebSocket endpoint: use a ws:// or wss:// URL"
        raise refusal(426, text, ("upgrade", "websocket"))
    if "upgrade" not in listed(headers.get("connection", "").lower()):
        raise refusal(400, "A WebSocket needs the header Connection: Upgrade")
    if headers.get("sec-websocket-version") != "13":
        raise refusal(426, "Sec-WebSocket-Version must be 13", ("sec-websocket-version", "13"))
    if not _KEY.fullmatch(key := headers.get("sec-websocket-key", "").strip()):
        raise refusal(400, "Sec-WebSocket-Key must be 16 bytes in base64")
    if SUBPROTOCOL not in listed(headers.get("sec-websocket-protocol", "")):
        raise refusal(400, f"Offer the subprotocol {SUBPROTOCOL} in Sec-WebSocket-Protocol")
    return key
