"""A request's stream on the server, and the kind that carries Streamable HTTP."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import TYPE_CHECKING
from wsgiref.handlers import format_date_time

import trio
from h2.errors import ErrorCodes

from ..._protocol.budget import Accumulator
from ..guard import Head, Headers, Response
from ..http.exchange import Exchange, Router
from ..http.headers import encode_headers
from .stream import Stream

if TYPE_CHECKING:
    from .server import ServerChannel


class RequestStream(Stream):
    """Hands the body to `feed` and `end_of_body`, but not before the caller's token is verified."""

    channel: ServerChannel

    def __init__(self, channel: ServerChannel, id: int, head: Head) -> None:
        super().__init__(channel, id)
        self.head = head
        self._head_bytes = sum(map(len, (head.path, *head.headers, *head.headers.values())))
        channel.hold(self._head_bytes)  # HPACK can repeat a whole head in a few bytes
        self._verifying: trio.CancelScope | None = None
        self._early: Accumulator | None = None

    def feed(self, piece: bytes) -> None:
        """Part of the body, which may still come after the reply has gone."""

    def end_of_body(self) -> None:
        """All of the body has been fed."""

    def hold_for(self, verify: Callable[[], Awaitable[None]]) -> None:
        """Keep the body back until `verify` has run, in a task that ends with the stream."""
        self.pause()
        self._early, self._verifying = Accumulator(self.channel.budget), trio.CancelScope()
        self.channel.nursery.start_soon(
            self._verify, verify, self._verifying, self._early, name="mcp_trio token check"
        )

    def respond(self, response: Response) -> None:
        self.send_headers(_encode_head(response.status, response.headers_with_length()))
        self.end(b"" if self.head.method == "HEAD" else response.body)

    def on_data(self, data: bytes) -> None:
        if self._early is None:
            self.feed(data)
        elif not self._early.add(data):
            self.reset(ErrorCodes.REFUSED_STREAM)

    def on_end(self) -> None:
        if self._early is None:
            self.end_of_body()

    def on_closed(self, error_code: int | None) -> None:
        self.channel.hold(-self._head_bytes)
        if self._verifying and self._early:
            self._verifying.cancel()
            self._early.clear()

    async def _verify(
        self, verify: Callable[[], Awaitable[None]], scope: trio.CancelScope, early: Accumulator
    ) -> None:
        with scope:
            await trio.lowlevel.checkpoint_if_cancelled()
            await verify()
        if not early.add(b""):  # it was evicted meanwhile
            self.reset(ErrorCodes.REFUSED_STREAM)
        self._early = self._verifying = None
        if not self.closed:
            self.resume()
            self.feed(early.take())
            if self.peer_ended:
                self.end_of_body()


class HttpStream(RequestStream):
    """The `Responder` of one exchange."""

    def begin(self, router: Router) -> None:
        exchange = self._exchange = Exchange(self.head, self)
        exchange.begin(router)
        if exchange.stage != "done":
            self.set_deadline(trio.current_time() + self.channel.limits.idle_timeout)
        if exchange.stage == "verifying":
            self.hold_for(exchange.verify)

    def feed(self, piece: bytes) -> None:
        self._exchange.feed(piece)

    def end_of_body(self) -> None:
        if self._exchange.stage == "reading":
            self.channel.connection.mark_busy()
            self.set_deadline(trio.current_time() + self.channel.limits.keepalive_interval)
            self._exchange.dispatch()

    def on_deadline(self) -> None:
        if self._exchange.stage == "running":
            self.set_deadline(trio.current_time() + self.channel.limits.keepalive_interval)
            self._exchange.keep_alive()
        else:
            self._exchange.time_out()

    def on_closed(self, error_code: int | None) -> None:
        super().on_closed(error_code)
        self._exchange.cancel()

    def start_stream(self, headers: Headers) -> None:
        self.send_headers(_encode_head(200, headers))

    def send_chunk(self, *pieces: bytes) -> None:
        self.send(b"".join(pieces))

    def end_stream(self) -> None:
        self.end()


def _encode_head(status: int, headers: Headers) -> list[tuple[bytes, bytes]]:
    return encode_headers(((":status", str(status)), ("date", _date(int(time.time()))), *headers))


_date = lru_cache(1)(format_date_time)
