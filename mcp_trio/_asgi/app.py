"""The application, and what it holds for one lifetime of its server.

It has no task of its own. Calls run in that lifetime, which the ASGI lifespan or the root
application holds open.
"""

import contextvars
import copy
import traceback
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any, final
from urllib.parse import quote

import trio

from .._protocol.errors import INTERNAL_ERROR, RpcError
from .._server.engine import Engine
from .._server.lifetime import Lifetime
from .._server.running import FAREWELL_SECONDS, Running, Statistics
from .._server.server import Server
from .._transports.credentials import RESOURCE_METADATA_PATH
from .._transports.endpoints import Http
from .._transports.guard import Guard, Head, Response, plain_response, refusal
from .._transports.http.exchange import HttpService
from .._transports.http.headers import decode_headers, take_length
from .._transports.http.url import authority
from .._transports.site import health
from .crossing import Crossing, open_crossing
from .request import AsgiRequest, Message, Receive, Send, send_response

_NEEDS_LIFESPAN = (
    "The MCP server is not running, because a mounted app gets no ASGI lifespan: in the lifespan "
    "of the root application, enter `async with app.running():`, where `app` is the AsgiApp"
)
# A mount may have variables in its path, so callers can choose among many prefixes.
_MAX_PLACES = 64


@final
class AsgiApp:
    """Serves `server` at `path`, below wherever it is mounted. The options are those of `Http`.

    As the root application it runs the server's lifespan. When it is mounted, the root's lifespan
    must hold `running()` open. On asyncio, handlers run on the portal's Trio thread.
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
        self._why_not_running = _NEEDS_LIFESPAN

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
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

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the server's lifespan, and serve requests, for the length of a block.

        Leaving the block drains the app. Cancelling it cancels every call.
        """
        async with open_crossing() as crossing, crossing.hold_on_trio(self._hold(crossing)):
            yield

    async def drain(self) -> None:
        """Fail the health check, end listen streams, and wait for busy requests to finish.

        Those that outlast `shutdown_grace` are cancelled. Call this before the ASGI server stops:
        it would otherwise wait for listen streams, and then cut them off. If this is cancelled, the
        app goes on draining, but busy requests are no longer cut off.
        """
        run = self._current_run()
        await run.crossing.await_on_trio(run.drain)

    def statistics(self) -> Statistics:
        """What the server holds now. Each open request counts as a connection."""
        return self._current_run().statistics()

    def _current_run(self) -> "_Run":
        run = self._run  # read once, as Trio's thread may clear it
        if run is None or not run.engine.lifetime.open:
            lifetime = self._core.lifetime  # on Trio, `server.running()` will do
            if not (lifetime and lifetime.open and trio.lowlevel.in_trio_task()):
                raise RuntimeError(self._why_not_running)
            # The engine keeps the context it is made in, and this one is a single request's.
            run = self._run = contextvars.Context().run(_Run, self._endpoint, lifetime, Crossing())
        return run

    @asynccontextmanager
    async def _hold(self, crossing: Crossing) -> AsyncIterator[None]:
        async with Lifetime.hold(self._core, share=True) as lifetime:
            run = self._run = _Run(self._endpoint, lifetime, crossing)
            self._why_not_running = "The MCP server has stopped"
            try:
                yield
                await run.drain()
            finally:
                self._run = None
                run.engine.abort()

    async def _run_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        stage = "startup"
        try:
            async with self.running():
                await send({"type": "lifespan.startup.complete"})
                stage = "shutdown"
                await receive()
        except Exception:  # an ASGI server would take it to mean that there is no lifespan
            await send({"type": f"lifespan.{stage}.failed", "message": traceback.format_exc()})
        else:
            await send({"type": "lifespan.shutdown.complete"})


class _Run:
    """The application during one lifetime of its server."""

    def __init__(self, endpoint: Http, lifetime: Lifetime, crossing: Crossing) -> None:
        engine = self.engine = Engine(lifetime)
        self.crossing = crossing
        self.statistics = Running(engine, []).statistics
        guard = Guard(endpoint, endpoint.url, engine)
        self._service = HttpService(endpoint, guard, engine)
        self._endpoint = endpoint
        self._place = lru_cache(_MAX_PLACES)(self._make_place)
        self._request_ended = trio.lowlevel.ParkingLot()
        lifetime.on_close.add(engine.drain)

    async def serve(self, scope: Message, receive: Receive, send: Send) -> None:
        prefix = scope.get("root_path", "").rstrip("/")
        host, port = scope.get("server") or (None, None)
        address = authority(host, port) if host and port else "localhost"
        place = self._place(f"{scope.get('scheme', 'http')}://{address}", prefix)
        request = AsgiRequest(_head(scope, prefix), receive, send, self.engine, self.crossing)
        self.engine.connections += 1
        try:
            await request.serve(place)
        finally:
            self.engine.connections -= 1
            if self.engine.draining:
                self.crossing.call_on_trio(self._request_ended.unpark_all)

    async def drain(self) -> None:
        self.engine.drain()
        await self._wait_for_requests(self.engine.limits.shutdown_grace)
        self.engine.abort()
        await self._wait_for_requests(FAREWELL_SECONDS)

    async def _wait_for_requests(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            while self.engine.connections:
                await self._request_ended.park()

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


def _head(scope: Message, prefix: str) -> Head:
    headers = decode_headers(scope["headers"])
    path = scope["path"]
    if f"{path}/".startswith(f"{prefix}/"):  # ASGI servers differ on whether it has the prefix
        path = path.removeprefix(prefix)
    client = scope.get("client")
    return Head(scope["method"], path, headers, client[0] if client else None, take_length(headers))
