"""Older clients over HTTP: sessions, the GET stream and DELETE.

A session is a task that ends when the session has been idle too long. A stateless server keeps
none: each request stands alone, and its client counts as having no capabilities.
"""

import math
import os
import time
from collections.abc import Hashable

import trio

from ..._protocol.errors import INVALID_REQUEST, RpcError, over_limit, quoted
from ..._protocol.jsonrpc import BadMessage, Request, UnexpectedResponse
from ..._server.engine import Engine
from ..._server.seam import Handle, Peer
from ..._server.shares import Shares
from ..connection import Alarm
from ..guard import Response, refusal
from ..http.exchange import Exchange
from .revisions import HTTP_VERSIONS, WITH_BATCHES
from .session import Session

SESSION_HEADER = "mcp-session-id"


class _HttpSession:
    """A session's lifetime, and its `Outlet`. With no GET stream open, changes wait and merge."""

    def __init__(self, engine: Engine, peer: Peer) -> None:
        self.id = os.urandom(24).hex()
        self.owner, self.caller = peer.owner, peer.caller
        self.session = Session(engine, self, HTTP_VERSIONS)
        self.scope = trio.CancelScope()
        self._idle_timeout = engine.limits.session_timeout
        self._alarm = Alarm()
        self._stream: Exchange | None = None
        self._stream_opened = trio.Event()
        self.touch()

    @property
    def idle(self) -> bool:
        return not (self.session.busy or self._stream)

    def touch(self) -> None:
        """Put off the expiry, but not past that of the GET stream's token."""
        principal = self._stream.peer.principal if self._stream else None
        expires_at = principal.expires_at if principal else None
        self._alarm.set(min(self._idle_timeout, (expires_at or math.inf) - time.time()))

    async def last(self) -> None:
        """Return when the session has expired, or has been ended."""
        with self.scope:
            while True:
                with self._alarm.armed():
                    await trio.sleep_forever()
                if self._alarm.due:
                    if self.idle:
                        return
                    principal = self._stream.peer.principal if self._stream else None
                    if principal and (principal.expires_at or math.inf) <= time.time():
                        self.end_stream()
                    self.touch()

    def open_stream(self, exchange: Exchange) -> Handle:
        self.end_stream()  # each message goes to one stream only
        self._stream = exchange
        exchange.keep_alive()
        self._stream_opened.set()
        self.session.renew_watches(exchange.peer)
        self.touch()
        return self

    def end_stream(self) -> None:
        if stream := self._stream:
            self.cancel()
            stream.finish(None)

    def cancel(self) -> None:
        """The GET stream's client has gone."""
        self._stream, self._stream_opened = None, trio.Event()
        self.touch()

    @property
    def backed_up(self) -> bool:
        return self._stream is None or self._stream.backed_up

    async def drained(self) -> None:
        while self.backed_up:
            await (self._stream.drained() if self._stream else self._stream_opened.wait())

    def send(self, frame: bytes) -> None:
        if self._stream:
            self._stream.notify(frame)


class HttpSessions:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sessions: dict[str, _HttpSession] = {}  # the least recently used first
        self._shares = Shares(engine.limits.max_sessions)
        engine.on_drain.add(self._drain)

    def serve(self, exchange: Exchange, frame: bytes, request: Request | None) -> Handle | None:
        """Answer a request of the handshake era. Raises `Refusal` or `RpcError`."""
        head = exchange.head
        version = head.headers.get("mcp-protocol-version")
        if head.method == "POST":
            return self._post(exchange, frame, request)
        if SESSION_HEADER not in head.headers or self._engine.core.stateless:
            raise refusal(405, f"{head.method} needs a session", ("allow", "POST"))
        _check_version(version)
        entry = self._find(exchange)
        if head.method == "GET" and not self._engine.draining:
            return entry.open_stream(exchange)
        self._end(entry)
        exchange.respond(Response(200 if head.method == "DELETE" else 503))
        return None

    def _post(self, exchange: Exchange, frame: bytes, request: Request | None) -> Handle | None:
        exchange.may_go_unanswered = True
        try:
            request = request or Request(frame)
        except BadMessage as error:
            if SESSION_HEADER not in exchange.head.headers and not self._engine.core.stateless:
                raise
            session = self._session_for(exchange)
            if members := session.split_batch(frame):
                return session.start_batch(members, exchange.peer, exchange)
            if not isinstance(error, UnexpectedResponse):
                raise
            session.take_response(frame, exchange.peer)
        else:
            if request.method == "initialize" and request.id is not None:
                return self._open(exchange).start(request, exchange.peer, exchange)
            session = self._session_for(exchange)
            if request.id is not None:
                return session.start(request, exchange.peer, exchange)
            session.take_notification(request)
        exchange.respond(Response(202))
        return None

    def _session_for(self, exchange: Exchange) -> Session:
        version = exchange.head.headers.get("mcp-protocol-version")
        _check_version(version)
        if self._engine.core.stateless:
            return Session(self._engine, None, (version or WITH_BATCHES,))
        return self._find(exchange).session

    def _find(self, exchange: Exchange) -> _HttpSession:
        id = exchange.head.headers.get(SESSION_HEADER)
        if id is None:
            raise refusal(400, "Mcp-Session-Id is missing: send initialize first")
        entry = self._sessions.get(id)
        if entry is None or entry.owner != exchange.peer.owner:
            raise refusal(404, "The session is unknown or has expired: send initialize again")
        self._sessions[id] = self._sessions.pop(id)
        entry.touch()
        return entry

    def _open(self, exchange: Exchange) -> Session:
        if self._engine.core.stateless:
            return Session(self._engine, None, HTTP_VERSIONS)
        if self._engine.draining or not self._engine.lifetime.open:
            raise refusal(503, "The server is shutting down")
        self._take_share(exchange.peer.caller)
        entry = _HttpSession(self._engine, exchange.peer)
        self._sessions[entry.id] = entry
        self._engine.lifetime.nursery.start_soon(self._keep, entry, name="mcp_trio session")
        exchange.extra_headers = (*exchange.extra_headers, (SESSION_HEADER, entry.id))
        return entry.session

    def _take_share(self, caller: Hashable) -> None:
        """Most clients never say goodbye, so an idle session makes room: the caller's, if any."""
        while not self._shares.take(caller):
            own = [entry for entry in self._sessions.values() if entry.caller == caller]
            idle = next((entry for entry in own or self._sessions.values() if entry.idle), None)
            if idle is None:
                limit = self._engine.limits.max_sessions
                raise refusal(503, over_limit("Too many sessions", "max_sessions", limit))
            self._end(idle)

    async def _keep(self, entry: _HttpSession) -> None:
        try:
            await entry.last()
        finally:
            self._end(entry)

    def _end(self, entry: _HttpSession) -> None:
        if self._sessions.pop(entry.id, None):
            self._shares.give_back(entry.caller)
            entry.scope.cancel()
            entry.end_stream()
            entry.session.close()

    def _drain(self) -> None:
        for entry in list(self._sessions.values()):
            entry.end_stream()
            if entry.idle:
                self._end(entry)


def _check_version(version: str | None) -> None:
    if version is not None and version not in HTTP_VERSIONS:
        known = ", ".join(HTTP_VERSIONS)
        raise RpcError(
            INVALID_REQUEST, f"MCP-Protocol-Version {quoted(version)} is not one of {known}"
        )
