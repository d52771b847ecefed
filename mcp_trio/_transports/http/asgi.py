"""Streamable HTTP as an ASGI application.

It has no task of its own. Calls run in the server's lifetime, which either the ASGI lifespan or the
host application's `server.running()` holds open.
"""

import copy
import traceback
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, final
from urllib.parse import quote

import trio

from ..._protocol.errors import INTERNAL_ERROR, RpcError
from ..._server.engine import Engine
from ..._server.lifetime import Lifetime
from ..._server.running import Running, Statistics
from ..._server.server import Server
from ..credentials import RESOURCE_METADATA_PATH
from ..endpoints import Http
from ..guard import Guard, Head, Response, plain_response, refusal
from ..site import health
from .asgi_request import AsgiRequest, Receive, Scope, Send, send_response
from .exchange import HttpService
from .headers import decode_headers
from .url import authority

_NEEDS_TRIO = (
    "mcp_trio runs on Trio, and this ASGI server does not: start it with "
    "`hypercorn --worker-class trio`, or serve beside it with mcp_trio.portal.serve"
)
_NEEDS_LIFESPAN = (
    "The MCP server is not running, because a mounted app gets no ASGI lifespan: "
    "enter `async with server.running():` in the lifespan of the root application"
)
# A mount may have variables in its path, so callers can choose among many prefixes.
_MAX_PLACES = 64


@final
class AsgiApp:
    """Serves `server` at `path`, below wherever it is mounted. The options are those of `Http`.

    As the root application it runs the server's lifespan. When it is mounted, the root's lifespan
    must hold `async with server.running()` open.
    """

    def __init__(
        self,
        server: Server,
        path: str = "/mcp",
        *,
        auth: Any = None,
        allowed_hosts: Sequence[str] = (),
        allowed_origins: Sequence[str] = (),
        trusted_proxies: Sequence[str] = (),
        legacy: bool = False,
        health_path: str | None = "/healthz",
    ) -> None:
        if path[:1] not in ("", "/"):
            raise ValueError(f"The path must begin with a slash, as in /mcp, and {path!r} does not")
        self._core = server._core
        self._endpoint = Http(
            f"http://localhost{path or '/'}",
            auth=auth,
            allowed_hosts=allowed_hosts,
            allowed_origins=allowed_origins,
            trusted_proxies=trusted_proxies,
            legacy=legacy,
            health_path=health_path,
        )
        self._run: _Run | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._run_lifespan(receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            try:
                run = self._current_run()
            except RuntimeError as error:
                cause = RpcError(INTERNAL_ERROR, str(error))
                await send_response(send, refusal(500, cause).response)
                raise
            await run.serve(scope, receive, send)

    async def drain(self) -> None:
        """Fail the health check, end listen streams, and wait for busy requests to finish.

        Those that outlast `shutdown_grace` are cancelled. Call this before the ASGI server stops:
        it would otherwise wait for listen streams, and then cut them off. If this is cancelled, the
        app goes on draining, but busy requests are no longer cut off.
        """
        await self._current_run().drain()

    def statistics(self) -> Statistics:
        """What the server holds now. Each open request counts as a connection."""
        return Running(self._current_run().engine, []).statistics()

    def _current_run(self) -> "_Run":
        lifetime = self._core.lifetime
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError(_NEEDS_TRIO)
        if lifetime is None or not lifetime.open:
            raise RuntimeError(_NEEDS_LIFESPAN)
        if self._run is None or self._run.engine.lifetime is not lifetime:
            self._run = _Run(self._endpoint, lifetime)
        return self._run

    async def _run_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        if not trio.lowlevel.in_trio_task():
            await send({"type": "lifespan.startup.failed", "message": _NEEDS_TRIO})
            return
        stage = "startup"
        try:
            async with Lifetime.hold(self._core, share=True):
                run = self._current_run()
                await send({"type": "lifespan.startup.complete"})
                stage = "shutdown"
                await receive()
                await run.drain()
        except Exception:  # an ASGI server would take it to mean that there is no lifespan
            await send({"type": f"lifespan.{stage}.failed", "message": traceback.format_exc()})
        else:
            await send({"type": "lifespan.shutdown.complete"})


class _Run:
    """The application during one lifetime of its server."""

    def __init__(self, endpoint: Http, lifetime: Lifetime) -> None:
        engine = self.engine = Engine(lifetime)
        guard = Guard(endpoint, endpoint.url, engine)
        self._service = HttpService(endpoint, guard, engine)
        self._endpoint = endpoint
        self._place = lru_cache(_MAX_PLACES)(self._make_place)
        self._request_ended = trio.lowlevel.ParkingLot()
        lifetime.on_close.add(engine.drain)

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        prefix = scope.get("root_path", "").rstrip("/")
        host, port = scope.get("server") or (None, None)
        address = authority(host, port) if host and port else "localhost"
        place = self._place(f"{scope.get('scheme', 'http')}://{address}", prefix)
        self.engine.connections += 1
        try:
            await AsgiRequest(receive, send, self.engine).serve(_head(scope, prefix), place)
        finally:
            self.engine.connections -= 1
            self._request_ended.unpark_all()

    async def drain(self) -> None:
        self.engine.drain()
        with trio.move_on_after(self.engine.limits.shutdown_grace):
            while self.engine.connections:
                await self._request_ended.park()
        self.engine.abort()

    def _make_place(self, origin: str, prefix: str) -> "_Place":
        """Only a request tells the address and the prefix, and the guard depends on both."""
        path, prefix = self._endpoint.path, quote(prefix)
        bound = copy.copy(self._endpoint)
        object.__setattr__(bound, "url", origin + prefix + path)  # it may be https, without tls=
        service = copy.copy(self._service)
        service.guard = Guard(bound, bound.url, self.engine)
        if gate := service.guard.gate:
            # The origin's own /.well-known is outside the mount.
            under_prefix = prefix + RESOURCE_METADATA_PATH
            gate.metadata_url = gate.metadata_url.replace(RESOURCE_METADATA_PATH, under_prefix, 1)
        return _Place(service, path.rstrip("/"), self._endpoint.health_path, prefix)


class _Place:
    """The `Router` for one address and prefix. The paths that it sees are below the prefix."""

    def __init__(self, service: HttpService, path: str, health_path: str | None, prefix: str):
        self._service = service
        self._path = path
        self._health_path = health_path
        self._prefix = prefix

    def route(self, head: Head) -> HttpService | Response:
        service = self._service
        if head.path.rstrip("/") == self._path:
            return service
        if service.guard.gate and (metadata := service.guard.gate.metadata(head)):
            return metadata
        if head.path == self._health_path and head.method in ("GET", "HEAD"):
            return health(service.engine)
        return plain_response(404, f"Not found. MCP is at {self._prefix + self._path or '/'}")


def _head(scope: Scope, prefix: str) -> Head:
    headers = decode_headers(scope["headers"])
    path = scope["path"]
    if f"{path}/".startswith(f"{prefix}/"):  # ASGI servers differ on whether it has the prefix
        path = path.removeprefix(prefix)
    client = scope.get("client")
    return Head(scope["method"], path, headers, client[0] if client else None)
