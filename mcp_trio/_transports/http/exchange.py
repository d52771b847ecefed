"""Streamable HTTP on the server: one request and its reply, whichever HTTP carries them."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, Protocol

from msgspec.structs import replace

from ..._protocol import errors
from ..._protocol.budget import SMALL_MESSAGE_BYTES, Accumulator
from ..._protocol.errors import RpcError, over_limit, quoted
from ..._protocol.jsonrpc import BadMessage, Request, encode_error
from ..._protocol.lines import message_too_large
from ..._protocol.mirror import check_headers
from ..._server.engine import Engine
from ..._server.failures import logger
from ..._server.seam import Handle, Peer
from ..endpoints import Http
from ..guard import JSON_TYPE, Guard, Head, Headers, Refusal, Response, refusal
from ..legacy.detection import handshake_refusal, is_handshake_era

if TYPE_CHECKING:
    from ..legacy.http_sessions import HttpSessions

_JSON_HEADERS = (JSON_TYPE,)
_SSE_HEADERS = (
    ("content-type", "text/event-stream"),
    ("cache-control", "no-cache, no-transform"),
    ("x-accel-buffering", "no"),
)
_EXPOSED = "WWW-Authenticate, Retry-After, DPoP-Nonce, Mcp-Session-Id"
_HEADER_NAMES = re.compile(r"[\w\s,!#$%&'*+.^`|~-]*", re.ASCII)
_RETRY_SOON = ("retry-after", "1")
_SESSIONS_NEED_ONE_PROCESS = (
    "A handshake-era HTTP session lives in one process, so legacy=True (--legacy) on an HTTP "
    "endpoint cannot go with several workers or a backend. Use stateless=True, which needs no "
    "sessions, or serve those hosts from a process of their own."
)


class Responder(Protocol):
    """How an exchange answers: once with `respond`, or with a stream. No method may raise."""

    @property
    def backed_up(self) -> bool: ...

    async def drained(self) -> None: ...

    def respond(self, response: Response) -> None: ...

    def start_stream(self, headers: Headers) -> None:
        """Begin a 200 response of unknown length. `send_chunk` follows at once."""

    def send_chunk(self, *pieces: bytes) -> None: ...

    def end_stream(self) -> None: ...


class HttpService:
    """One Streamable HTTP endpoint."""

    def __init__(self, endpoint: Http, guard: Guard, engine: Engine) -> None:
        self.guard = guard
        self.engine = engine
        self.small_body_bytes = min(SMALL_MESSAGE_BYTES, engine.limits.max_message_bytes)
        self.sessions: HttpSessions | None = None
        self.methods: tuple[str, ...] = ("POST",)
        if endpoint.legacy:
            if engine.backend.shared and not engine.core.stateless:
                raise ValueError(_SESSIONS_NEED_ONE_PROCESS)
            from ..legacy.http_sessions import HttpSessions

            self.sessions = HttpSessions(engine)
            self.methods += ("GET", "DELETE")


class Router(Protocol):
    def route(self, head: Head) -> HttpService | Response: ...


Stage = Literal["verifying", "reading", "running", "done"]


class Exchange:
    """Takes a request through its checks and to the engine, for which it is the `Reply`.

    The owner calls `begin`, calls `cancel` if the client goes away, and does what `stage` says:

    - "verifying": await `verify`, and read none of the body meanwhile.
    - "reading": `feed` the body and then `dispatch`, or `time_out`.
    - "running": call `keep_alive` at each `keepalive_interval`.
    """

    __slots__ = (
        *("_body", "_handle", "_responder", "_service", "_streaming"),
        *("extra_headers", "head", "may_go_unanswered", "peer", "stage"),
    )

    peer: Peer
    _service: HttpService

    def __init__(self, head: Head, responder: Responder) -> None:
        self.head = head
        self.stage: Stage = "verifying"
        self.extra_headers: Headers = ()
        self.may_go_unanswered = False
        """An older client that cancels a request, or batches notifications, is owed nothing."""
        self._responder = responder
        self._body: Accumulator | None = None
        self._handle: Handle | None = None
        self._streaming = False

    def begin(self, router: Router) -> None:
        head = self.head
        service = router.route(head)
        if isinstance(service, Response):
            self.respond(service)
            return
        self._service = service
        try:
            origin = head.headers.get("origin")
            if origin is not None and service.guard.admits_origin(origin):
                self.extra_headers = _cors_headers(origin)
            if head.method not in service.methods:
                self._check_preflight()
            service.guard.check_origin_and_host(head)
            if peer := service.guard.recall(head):
                self._admit(peer)
        except Refusal as refused:
            self.respond(refused.response)

    async def verify(self) -> None:
        try:
            peer = await self._service.guard.admit(self.head)
            if self.stage == "verifying":
                self._admit(peer)
        except Refusal as refused:
            self.respond(refused.response)

    def feed(self, piece: bytes) -> None:
        if self.stage != "reading":
            return
        engine = self._service.engine
        body = self._body = self._body or Accumulator(engine.budget)
        if body.size + len(piece) > (limit := engine.limits.max_message_bytes):
            self.respond(refusal(413, message_too_large(limit)).response)
        elif not body.add(piece):
            self.respond(refusal(503, engine.budget.refusal(), _RETRY_SOON).response)

    def time_out(self) -> None:
        limit = self._service.engine.limits.idle_timeout
        error = over_limit(
            "The body came too slowly", "idle_timeout", limit, errors.INVALID_REQUEST
        )
        self.respond(refusal(408, error).response)

    def dispatch(self, last_piece: bytes = b"") -> None:
        """Start the request. A small body that came whole need not be fed first."""
        frame = last_piece
        if self._body or len(frame) > self._service.small_body_bytes:
            self.feed(last_piece)
            frame = self._body.take() if self._body else b""
        if self.stage != "reading":
            return
        self.stage = "running"
        sessions, headers, request = self._service.sessions, self.head.headers, None
        try:
            try:
                request = Request(frame)
            except BadMessage:
                if sessions is None:
                    raise
            if sessions and (self.head.method != "POST" or is_handshake_era(request, headers)):
                self._hold(sessions.serve(self, frame, request))
            else:
                self._start(request or Request(frame))
        except Refusal as refused:
            self.respond(refused.response)
        except RpcError as error:
            id = error.id if isinstance(error, BadMessage) else request.id if request else None
            self.finish(encode_error(id, error), error)
        except Exception:  # as a step of a batch, it has no caller to end the request
            logger.exception("A request failed")
            self.respond(refusal(500, RpcError(errors.INTERNAL_ERROR, "Internal error")).response)

    def keep_alive(self) -> None:
        """Show proxies that a quiet call is alive, which makes its reply a stream."""
        if self.stage == "running" and not self.backed_up:
            self._send(b": keepalive\n\n")

    def cancel(self) -> None:
        handle = self._handle
        self._end()
        if handle:
            handle.cancel()

    def respond(self, response: Response) -> None:
        if self.stage != "done":
            self._end()
            if self.extra_headers:
                response = replace(response, headers=(*response.headers, *self.extra_headers))
            self._responder.respond(response)

    @property
    def backed_up(self) -> bool:
        return self._responder.backed_up

    async def drained(self) -> None:
        await self._responder.drained()

    def notify(self, frame: bytes) -> None:
        if self.stage == "running":
            self._send(b"event: message\ndata: ", frame, b"\n\n")

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        if self._streaming:
            if frame is not None:
                self.notify(frame)
            if self.stage != "done":
                self._end()
                self._responder.end_stream()
        elif frame is None and self.may_go_unanswered and not self._service.engine.draining:
            self.respond(Response(202))
        elif frame is None:
            self.respond(Response(503, (_RETRY_SOON,)))
        elif error is None:
            self.respond(Response(200, _JSON_HEADERS, frame))
        else:
            self.respond(self._error_response(frame, error))

    def _check_preflight(self) -> None:
        """Answer a method that is not served. A browser's OPTIONS comes with no credentials."""
        head, methods = self.head, ", ".join(self._service.methods)
        if head.method != "OPTIONS" or "origin" not in head.headers:
            raise refusal(405, f"{quoted(head.method)} is not served here", ("allow", methods))
        self._service.guard.check_origin_and_host(head)
        asked = head.headers.get("access-control-request-headers", "")
        allowed = (
            ("access-control-allow-methods", methods),
            ("access-control-allow-headers", asked if _HEADER_NAMES.fullmatch(asked) else ""),
            ("access-control-max-age", "600"),
        )
        raise Refusal(Response(204, allowed))

    def _admit(self, peer: Peer) -> None:
        headers, limit = self.head.headers, self._service.engine.limits.max_message_bytes
        if self.head.method == "POST":
            _check_media_types(headers.get("content-type", ""), headers.get("accept", "*/*"))
        if self.head.length > limit:
            raise refusal(413, message_too_large(limit))
        self.peer, self.stage = peer, "reading"

    def _start(self, request: Request) -> None:
        engine = self._service.engine
        if request.id is None:
            self.respond(Response(202))
            return
        if request.method == "initialize" and (error := handshake_refusal(request)):
            raise error
        check_headers(self.head.headers, request, engine.header_parameters(request))
        self._hold(engine.start(request, self.peer, self))

    def _hold(self, handle: Handle | None) -> None:
        if self.stage == "running":
            self._handle = handle

    def _error_response(self, frame: bytes, error: RpcError) -> Response:
        code, gate = error.code, self._service.guard.gate
        data = error.data if isinstance(error.data, dict) else {}
        if code == errors.RATE_LIMITED:
            wait_ms = data.get("retryAfterMs")
            seconds = max(1, math.ceil(wait_ms / 1000)) if isinstance(wait_ms, int) else 1
            return Response(429, (JSON_TYPE, ("retry-after", str(seconds))), frame)
        if code == errors.INSUFFICIENT_SCOPE and gate:
            challenge = gate.insufficient_scope(self.head, data.get("scopes", ()))
            return replace(challenge, body=frame)
        if code in errors.BAD_REQUEST_CODES:
            return Response(400, _JSON_HEADERS, frame)
        return Response(404 if code == errors.METHOD_NOT_FOUND else 200, _JSON_HEADERS, frame)

    def _send(self, *pieces: bytes) -> None:
        if not self._streaming:
            self._streaming = True
            self._responder.start_stream((*_SSE_HEADERS, *self.extra_headers))
        self._responder.send_chunk(*pieces)

    def _end(self) -> None:
        if self._body:
            self._body.clear()
        self.stage, self._body, self._handle = "done", None, None


def _cors_headers(origin: str) -> Headers:
    return (
        ("access-control-allow-origin", origin),
        ("access-control-expose-headers", _EXPOSED),
        ("vary", "Origin"),
    )


@lru_cache(16)
def _check_media_types(content_type: str, accept: str) -> None:
    # A page can POST any other type across origins with no preflight.
    if content_type.partition(";")[0].strip().lower() != "application/json":
        raise refusal(415, f"Content-Type must be application/json, not {quoted(content_type)}")
    accept = accept.lower()
    if not ("application/json" in accept and "text/event-stream" in accept) and "*/*" not in accept:
        raise refusal(406, "Accept must list both application/json and text/event-stream")
