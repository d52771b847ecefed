"""The server's side: the checks of an upgrade, and then one multiplexed peer."""

import re
import time

import trio
from trio_websocket import WebSocketConnection, wrap_server_stream
from wsproto.frame_protocol import CloseReason

from ..._nursery import open_background
from ..._protocol.errors import quoted
from ..._server.engine import Engine
from ..._server.seam import Peer
from ..connection import Connection
from ..endpoints import WebSocket
from ..guard import Guard, Head, refusal
from ..multiplexed import MultiplexedPeer
from .meter import Ending
from .wire import SETTINGS, SUBPROTOCOL, Wire

_KEY = re.compile(r"[A-Za-z0-9+/]{22}==")
# trio-websocket must parse a request itself. It gets this one, in place of the one we checked.
_CHECKED_REQUEST = (
    "GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: upgrade\r\n"
    "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Protocol: {}\r\nSec-WebSocket-Key: {}\r\n\r\n"
)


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
        wire = _ServerWire(connection, key, unread)
        await self._upgrade(connection, caller, wire)
        connection.mark_idle()
        if wire.ending:
            await connection.linger()

    async def _upgrade(self, connection: Connection, caller: Peer, wire: "_ServerWire") -> None:
        """Apart from `serve`, so that half of a message is not kept while that lingers."""
        async with open_background() as reader:
            request = await wrap_server_stream(reader, wire, **SETTINGS)
            websocket = await request.accept(subprotocol=SUBPROTOCOL)
            wire.accepted.set()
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

        async def deliver(frames: list[bytes]) -> None:
            for frame in frames:
                if wire.backed_up:
                    await wire.drained()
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
    def __init__(self, connection: Connection, key: str, unread: bytes) -> None:
        engine = connection.engine
        super().__init__(connection.stream, connection.outbox, engine.limits, engine.budget, False)
        self.unread = unread
        self.accepted = trio.Event()
        self._request = _CHECKED_REQUEST.format(SUBPROTOCOL, key).encode()

    async def receive_handshake(self) -> bytes | None:
        request, self._request = self._request, b""
        if not request:
            await self.accepted.wait()  # a frame that came any sooner would be lost
            self.upgraded = True
        return request or None


def _check_upgrade(headers: dict[str, str]) -> str:
    """Return the request's key, or refuse it."""

    def listed(name: str) -> list[str]:
        return [item.strip() for item in headers.get(name, "").split(",")]

    if "websocket" not in map(str.lower, listed("upgrade")):
        text = "This is a WebSocket endpoint: use a ws:// or wss:// URL"
        raise refusal(426, text, ("upgrade", "websocket"))
    if "upgrade" not in map(str.lower, listed("connection")):
        raise refusal(400, "A WebSocket needs the header Connection: Upgrade")
    if listed("sec-websocket-version") != ["13"]:
        raise refusal(426, "Sec-WebSocket-Version must be 13", ("sec-websocket-version", "13"))
    if not _KEY.fullmatch(key := headers.get("sec-websocket-key", "").strip()):
        raise refusal(400, "Sec-WebSocket-Key must be 16 bytes in base64")
    if SUBPROTOCOL not in listed("sec-websocket-protocol"):
        raise refusal(400, f"Offer the subprotocol {SUBPROTOCOL} in Sec-WebSocket-Protocol")
    return key
