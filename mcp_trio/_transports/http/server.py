"""HTTP/1.1 on the server.

Reading goes on while a call runs, so a disconnect is seen at no extra cost. Pipelined requests wait
in the parser for their turn. The connection's task wakes only for what may have to wait.
"""

from __future__ import annotations

import time
from functools import lru_cache, partial
from http import HTTPStatus
from typing import TYPE_CHECKING
from wsgiref.handlers import format_date_time

import trio

from ..._protocol.errors import INVALID_REQUEST, over_limit
from ..._protocol.limits import KIB
from ..connection import LAST_CALL_SECONDS, Connection
from ..guard import Head, Headers, Refusal, Response, refusal
from ..streams import EagerStream
from .exchange import Exchange
from .parser import RequestParser

if TYPE_CHECKING:
    from ..site import Site
    from ..websocket.service import WebSocketService

# Past this much pipelined input we stop reading, until the current call ends.
_MAX_READ_AHEAD = 256 * KIB


class Http1Server:
    """One connection, and the `Responder` of its current exchange."""

    def __init__(self, connection: Connection, site: Site) -> None:
        self._connection = connection
        self._site = site
        self._limits = site.engine.limits
        self._batch = site.engine.batch
        self._alarm = connection.alarm
        self._outbox = connection.outbox
        self._parser = RequestParser(self._limits.max_head_bytes, connection.address)
        self._exchange: Exchange | None = None
        self._upgrade: tuple[WebSocketService, Head] | None = None
        self._head_is_timed = True  # the first head's time runs from the accept
        self._body_is_timed = False
        self._method = ""
        self._keep_open = True
        self._closing = False
        self._cut_short = False  # the peer may still be sending a request that we have answered
        connection.on_drain = self._drain

    async def serve(self, received: bytes) -> None:
        self._parser.feed(received)
        try:
            while not self._closing:
                with self._alarm.armed() as scope:
                    await self._read_requests()
                if self._exchange and self._exchange.stage == "verifying":
                    await self._exchange.verify()
                    self._alarm.set(self._limits.idle_timeout)  # that time was not the peer's
                elif scope.cancelled_caught and self._alarm.due:
                    self._on_deadline()
        finally:
            self._closing = True
            if self._exchange:
                self._exchange.cancel()
        if self._upgrade:
            service, head = self._upgrade
            try:
                await service.serve(
                    self._connection, head, self._parser.take(self._parser.unread_bytes)
                )
            except Refusal as refused:
                self._refuse(refused)
        await self._outbox.flushed()
        if self._cut_short or (not self._upgrade and self._has_more_requests()):
            await self._connection.linger()

    def _has_more_requests(self) -> bool:
        stream = self._connection.stream
        return bool(
            self._parser.unread_bytes
            or (isinstance(stream, EagerStream) and stream.receive_nowait())
        )

    async def _read_requests(self) -> None:
        """Return when there is a token to verify, or the connection is to end."""
        while True:
            self._advance()
            if self._closing or (self._exchange and self._exchange.stage == "verifying"):
                return
            if self._exchange or not self._parser.unread_bytes:
                break
            await self._outbox.drained()
        if self._parser.unread_bytes > _MAX_READ_AHEAD:
            await trio.sleep_forever()
        await self._connection.read(self._receive)
        self._closing = True

    def _receive(self, data: bytes) -> None:
        self._parser.feed(data)
        self._advance()
        if self._parser.unread_bytes or (self._exchange and self._exchange.stage == "verifying"):
            self._alarm.ring()  # the rest may have to wait

    def _advance(self) -> None:
        """Act on the bytes that have come, as far as that can be done without waiting."""
        try:
            while not self._closing:
                if exchange := self._exchange:
                    if exchange.stage != "reading" or not self._read_body(exchange):
                        return
                elif self._parser.unread_bytes and not self._outbox.backed_up:
                    self._read_head()
                else:
                    return
        except Refusal as refused:
            self._refuse(refused)

    def _read_head(self) -> None:
        head = self._parser.read_head()
        if head is None:
            if not self._head_is_timed:
                self._head_is_timed = True
                self._alarm.set(self._limits.head_timeout)
            return
        self._head_is_timed = False
        self._keep_open = self._parser.keep_alive
        if self._site.websockets and (service := self._site.websocket_for(head)):
            if self._parser.version != "1.1":
                raise refusal(400, "A WebSocket needs HTTP/1.1")
            self._upgrade, self._closing = (service, head), True
            self._alarm.ring()
            return
        self._method = head.method
        exchange = self._exchange = Exchange(head, self)
        exchange.begin(self._site)
        self._body_is_timed = False

    def _read_body(self, exchange: Exchange) -> bool:
        """Return whether the exchange has moved on. In a batch, it does so in a later step."""
        piece = self._parser.read_body()
        if not self._parser.in_body:
            self._connection.mark_busy()
            self._alarm.set(self._limits.keepalive_interval)
            self._batch.then(partial(exchange.dispatch, piece))
            return exchange.stage != "reading"
        if not self._body_is_timed:
            self._body_is_timed = True
            self._alarm.set(self._limits.idle_timeout)
            expectation = exchange.head.headers.get("expect", "").lower()
            if expectation == "100-continue" and self._parser.version == "1.1":
                self._outbox.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        exchange.feed(piece)
        return exchange.stage != "reading"

    def _on_deadline(self) -> None:
        exchange = self._exchange
        if self._closing:
            return
        if exchange and exchange.stage == "running":
            self._alarm.set(self._limits.keepalive_interval)
            exchange.keep_alive()
        elif exchange:
            exchange.time_out()
        elif self._head_is_timed and not self._site.engine.draining:
            limit = self._limits.head_timeout
            error = over_limit("The head came too slowly", "head_timeout", limit, INVALID_REQUEST)
            self._refuse(refusal(408, error))
        elif self._parser.unread_bytes and self._outbox.unsent_bytes:
            self._alarm.set(self._limits.idle_timeout)  # not idle: it is reading, slowly
        else:
            self._closing = True

    def _drain(self) -> None:
        if self._exchange is None and not self._parser.in_head:
            self._alarm.hasten(LAST_CALL_SECONDS)

    def _refuse(self, refused: Refusal) -> None:
        """Answer bytes that leave us unable to find the next request."""
        self._cut_short, self._method = True, ""
        if self._exchange:
            self._exchange.respond(refused.response)
        else:
            self.respond(refused.response)

    @property
    def backed_up(self) -> bool:
        return self._outbox.backed_up

    async def drained(self) -> None:
        await self._outbox.drained()

    def respond(self, response: Response) -> None:
        status, headers, body = response.status, response.headers, response.body
        self._cut_short |= self._parser.in_body
        framing = b"\r\n" if status == 204 else b"content-length: %d\r\n\r\n" % len(body)
        pieces = self._head(status, headers), framing, b"" if self._method == "HEAD" else body
        if self._batch.running:
            self._outbox.send_soon(*pieces)
        else:
            self._outbox.send(*pieces)
        self._await_next_request()

    def start_stream(self, headers: Headers) -> None:
        framing = b"transfer-encoding: chunked\r\n\r\n" if self._chunked else b"\r\n"
        self._outbox.send_soon(self._head(200, headers), framing)

    def send_chunk(self, *pieces: bytes) -> None:
        if self._chunked:
            pieces = (b"%x\r\n" % sum(map(len, pieces)), *pieces, b"\r\n")
        self._outbox.send(*pieces)

    def end_stream(self) -> None:
        if self._chunked:
            self._outbox.send(b"0\r\n\r\n")
        self._await_next_request()

    @property
    def _chunked(self) -> bool:
        return self._parser.version == "1.1"

    def _head(self, status: int, headers: Headers) -> bytes:
        if self._cut_short or self._site.engine.draining:
            self._keep_open = False
        return _encode_head(status, tuple(headers), self._keep_open, int(time.time()))

    def _await_next_request(self) -> None:
        self._exchange = None
        if not self._keep_open or self._site.engine.draining:
            self._closing = True
            self._alarm.ring()
            return
        self._connection.mark_idle()
        self._alarm.set(self._limits.idle_timeout)
        if self._parser.unread_bytes:
            self._alarm.ring()


@lru_cache(64)
def _encode_head(status: int, headers: Headers, keep_open: bool, now: int) -> bytes:
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", f"date: {format_date_time(now)}"]
    lines += [f"{name}: {value}" for name, value in headers]
    if not keep_open:
        lines.append("connection: close")
    return "".join(f"{line}\r\n" for line in lines).encode("latin-1")
