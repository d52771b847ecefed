"""What one TCP port serves, and which protocol each of its connections speaks."""

from __future__ import annotations

from typing import TYPE_CHECKING

import trio

from .._server.engine import Engine
from .connection import Connection
from .endpoints import Grpc, Http, NetworkEndpoint, WebSocket
from .guard import Guard, Head, Response, plain_response
from .http.exchange import HttpService
from .http.server import Http1Server
from .streams import EagerStream, SocketStream

if TYPE_CHECKING:
    from .grpc.service import GrpcService
    from .websocket.service import WebSocketService

_HTTP2_PREFACE_START = b"PRI "


class Site:
    def __init__(self, first: NetworkEndpoint, port: int, engine: Engine) -> None:
        self.engine = engine
        self._first = first
        self._port = port
        self._taken: set[tuple[type, str]] = set()
        self._guards: list[Guard] = []
        self._health_paths: set[str | None] = set()
        # By path, with no final slash: both spellings are served, with no redirect.
        self.http: dict[str, HttpService] = {}
        self.websockets: dict[str, WebSocketService] = {}
        self.grpc: GrpcService | None = None

    def can_share_with(self, endpoint: NetworkEndpoint) -> bool:
        """Whether an endpoint belongs here. One with port 0 that does not fit gets its own port."""
        first = self._first
        if (endpoint.host, endpoint.port) != (first.host, first.port):
            return False
        fits = endpoint.tls is first.tls and _slot(endpoint) not in self._taken
        if endpoint.port and not fits:
            raise ValueError(
                f"{endpoint.url} cannot share the port of {first.url}: "
                "they need the same tls=, and different transports or paths"
            )
        return fits

    def add(self, endpoint: NetworkEndpoint) -> str:
        """Serve an endpoint here, and return its URL."""
        url, path = endpoint.bound_url(self._port), endpoint.path.rstrip("/")
        guard = Guard(endpoint, url, self.engine)
        self._guards.append(guard)
        self._taken.add(_slot(endpoint))
        if isinstance(endpoint, Http):
            self.http[path] = HttpService(endpoint, guard, self.engine)
            self._health_paths.add(endpoint.health_path)
        elif isinstance(endpoint, WebSocket):
            from .websocket.service import WebSocketService

            self.websockets[path] = WebSocketService(endpoint, guard, self.engine)
        elif isinstance(endpoint, Grpc):
            from .grpc.service import GrpcService

            self.grpc = GrpcService(endpoint, guard, self.engine)
        return url

    def route(self, head: Head) -> HttpService | Response:
        """The service that a request is for, or else the whole answer to it."""
        if service := self.http.get(head.path.rstrip("/")):
            return service
        for guard in self._guards:
            if guard.gate and (metadata := guard.gate.metadata(head)):
                return metadata
        if head.path in self._health_paths and head.method in ("GET", "HEAD"):
            return health(self.engine)
        paths = ", ".join(path or "/" for path in {**self.http, **self.websockets})
        return plain_response(404, f"Not found. This port serves {paths or 'gRPC'}")

    def websocket_for(self, head: Head) -> WebSocketService | None:
        """The service that takes over the connection, if the request is meant for one."""
        path = head.path.rstrip("/")
        if path in self.http and head.headers.get("upgrade", "").lower() != "websocket":
            return None
        return self.websockets.get(path)

    async def speak(self, connection: Connection) -> None:
        connection.alarm.set(self.engine.limits.head_timeout)
        if self.engine.draining:
            connection.on_drain()
        protocol = None
        if tls := self._first.tls:
            from .tls import accept_tls

            assert isinstance(connection.stream, SocketStream)
            offered = ("h2", "http/1.1") if self.http or self.grpc else ("http/1.1",)
            with connection.alarm.armed() as handshake:
                try:
                    stream, protocol = await accept_tls(connection.stream, tls, offered)
                except trio.BrokenResourceError:
                    await connection.linger()  # a reset would destroy the alert that says why
                    return
            if handshake.cancelled_caught:
                return
            connection.use(stream)
        received = b"" if protocol == "h2" else await _read_first_bytes(connection)
        if received is None:
            return
        if protocol == "h2" or received.startswith(_HTTP2_PREFACE_START):
            from .http2.server import serve_http2

            await serve_http2(connection, self, received)
        else:
            await Http1Server(connection, self).serve(received)


async def _read_first_bytes(connection: Connection) -> bytes | None:
    """Enough to tell HTTP/2 by, or fewer when the alarm goes off. `None` if the peer has left."""
    stream, undecided = connection.stream, _HTTP2_PREFACE_START[:-1].startswith
    received = (isinstance(stream, EagerStream) and stream.receive_nowait()) or b""
    if undecided(received):
        with connection.alarm.armed():
            while undecided(received):
                if not (data := await stream.receive_some()):
                    return None
                received += data
    return received


def health(engine: Engine) -> Response:
    return plain_response(503, "draining") if engine.draining else plain_response(200, "ok")


def _slot(endpoint: NetworkEndpoint) -> tuple[type, str]:
    return type(endpoint), endpoint.path.rstrip("/")
