"""HTTP/2 on the server: each stream goes to Streamable HTTP or to gRPC.

At shutdown, new streams are refused, the open ones finish, and GOAWAY comes last. Clients that are
built on h2 would give up their open streams if it came first.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import trio
from h2.errors import ErrorCodes

from ..._nursery import open_background
from ..._protocol.budget import SMALL_MESSAGE_BYTES
from ..._protocol.errors import INVALID_REQUEST, over_limit
from ..connection import LAST_CALL_SECONDS, Connection
from ..guard import Head, Response, refusal
from ..http.headers import decode_headers, take_length
from .channel import Channel
from .requests import HttpStream, RequestStream
from .stream import Headers

if TYPE_CHECKING:
    from ..site import Site


async def serve_http2(connection: Connection, site: Site, received: bytes) -> None:
    """Serve a connection, of which `received` has been read, until it ends."""
    async with open_background() as nursery:
        channel = ServerChannel(connection, site, nursery)
        nursery.start_soon(channel.keep_time, name="mcp_trio HTTP/2 timers")
        try:
            await channel.serve(received)
        finally:
            channel.close("the connection was dropped", None)


class ServerChannel(Channel):
    def __init__(self, connection: Connection, site: Site, nursery: trio.Nursery) -> None:
        engine = site.engine
        super().__init__(connection.outbox, engine.limits, engine.budget, client_side=False)
        self.connection = connection
        self.nursery = nursery
        self._site = site
        self._greeted = False
        self._last_call = math.inf
        self._peer_is_quiet = False
        connection.on_drain = self._drain
        if engine.draining:
            self._drain()

    async def serve(self, received: bytes) -> None:
        alarm, stream = self.connection.alarm, self.connection.stream
        self._take(received)
        while self.failure is None:
            with alarm.armed():
                while self.failure is None:
                    if self.outbox.backed_up:
                        await self.outbox.drained()
                    if not (data := await stream.receive_some()):
                        return
                    self._take(bytes(data))
            if alarm.due and self.failure is None:
                self._on_alarm()
        if not self._peer_is_quiet:
            await self.connection.linger()

    def on_settings(self) -> None:
        if not self._greeted:
            self._greeted = True
            if self._last_call == math.inf:
                self.connection.alarm.set(self.limits.idle_timeout)

    def on_request(self, stream_id: int, headers: Headers) -> None:
        fields = decode_headers(headers)
        method, target = fields.pop(":method"), fields.pop(":path", "")
        fields.pop(":scheme", None)
        if ":authority" in fields:
            fields["host"] = fields.pop(":authority")
        head = Head(
            method, target.partition("?")[0], fields, self.connection.address, take_length(fields)
        )
        if self._is_full() or (self._site.engine.draining and self._is_too_late(head)):
            self.reset(stream_id, ErrorCodes.REFUSED_STREAM)
            return
        if not self.streams:
            self.connection.alarm.set(self.limits.keepalive_interval)
        grpc, limit = self._site.grpc, self.limits.max_head_bytes
        if sum(len(name) + len(value) for name, value in headers) > limit:
            error = over_limit("The head is too large", "max_head_bytes", limit, INVALID_REQUEST)
            stream = RequestStream(self, stream_id, head)
            stream.respond(refusal(431, error).response)
        elif grpc and grpc.takes(head):
            grpc.open(self, stream_id, head)
        else:
            HttpStream(self, stream_id, head).begin(self._site)

    def on_idle(self) -> None:
        if self.failure is None:
            self.connection.mark_idle()
            if self._site.engine.draining:
                self.close("the server is shutting down")
                self.connection.alarm.ring()
            else:
                self.connection.alarm.set(self.limits.idle_timeout)

    def _take(self, data: bytes) -> None:
        self.receive(data)
        self._time_head()

    def _time_head(self) -> float:
        """Set the alarm for a head that has only begun, and return the time that it has left."""
        if (began := self.screen.head_began) is None:
            return math.inf
        time_left = began + self.limits.head_timeout - trio.current_time()
        if time_left > 0:
            self.connection.alarm.hasten(time_left)
        return time_left

    def _is_full(self) -> bool:
        # Reading cannot pause for a peer that withholds its window, since the window is read too.
        over_budget = self.budget.used > self.budget.limit and self.held_bytes > SMALL_MESSAGE_BYTES
        return over_budget or len(self.streams) >= self.limits.max_in_flight

    def _is_too_late(self, head: Head) -> bool:
        """Health checks are answered to the end, since that is how a balancer hears of it."""
        grpc = self._site.grpc
        if grpc and grpc.takes(head):
            is_call = not grpc.is_health_check(head)
        else:
            is_call = not isinstance(self._site.route(head), Response)
        return is_call and trio.current_time() > self._last_call

    def _on_alarm(self) -> None:
        self.connection.alarm.set(self.limits.keepalive_interval)
        if self._time_head() <= 0 and not self.outbox.backed_up:
            self.close("a head took longer than head_timeout", ErrorCodes.ENHANCE_YOUR_CALM)
        elif self.streams:
            # Proxies and NATs drop a connection that is silent, whatever is open on it.
            self.machine.ping(bytes(8))
            self.flush()
        elif self._site.engine.draining or not self.outbox.unsent_bytes:
            self._peer_is_quiet = not self.outbox.unsent_bytes
            self.close("it is idle")

    def _drain(self) -> None:
        self._last_call = trio.current_time() + LAST_CALL_SECONDS
        if not self.streams:
            self.connection.alarm.hasten(LAST_CALL_SECONDS)
