"""One ASGI request, as the owner and the `Responder` of an exchange.

Most requests come in one piece and soon have a small reply, which the ASGI server's own task sends.
Any other is attended on Trio, with tasks to write its output and to watch for a disconnect.
"""

import math
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeAlias

import trio

from .._nursery import open_background
from .._protocol.budget import SMALL_MESSAGE_BYTES
from .._server.engine import Engine
from .._server.failures import logger
from .._transports.guard import Head, Headers, Response
from .._transports.http.exchange import Exchange, Router
from .._transports.http.headers import encode_headers
from .._transports.outbox import Outbox
from .crossing import Crossing

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]

# How long a call may go unattended, which is also how late a disconnect may be seen.
_UNATTENDED_SECONDS = 0.05


class AsgiRequest(trio.abc.SendStream):
    """To its outbox, it is the stream of the response's body.

    `serve` and `_start` run in the ASGI server's task, and all the rest on Trio.
    """

    _watching: trio.CancelScope
    _response_began = False

    def __init__(
        self, head: Head, receive: Receive, send: Send, engine: Engine, crossing: Crossing
    ) -> None:
        self._receive = receive
        self._send = send
        self._engine = engine
        self._limits = engine.limits
        self._crossing = crossing
        self._exchange = Exchange(head, self)
        self._attended = False
        self._on_output: Callable[[], object] | None = None
        self._small_reply: Response | None = None
        self._unsent_start: Message | None = None

    async def serve(self, router: Router) -> None:
        self._exchange.begin(router)  # this changes nothing that Trio's thread could be using
        try:
            reply = await self._start() if self._exchange.stage == "reading" else None
            if reply is None:
                await self._crossing.await_on_trio(self._attend)
                if self._response_began:
                    return
                reply = Response(503)  # middleware wants one, even for a client that has gone
        except BaseException:
            self._crossing.call_on_trio(self._abandon)
            raise
        del self._exchange  # it leads back here, and would leave all this to the collector
        with suppress(OSError):
            await send_response(self._send, reply)

    async def _start(self) -> Response | None:
        """Hand over the first piece of the body. Return the reply, if it needs no attending."""
        crossing = self._crossing
        message = await crossing.within(self._limits.idle_timeout, self._receive())
        if message is None:
            crossing.call_on_trio(self._exchange.time_out)
            return None
        if message.get("more_body") or message["type"] == "http.disconnect":
            crossing.call_on_trio(self._take, message)
            return None
        self._on_output, wait_for_output = crossing.signal()
        crossing.call_on_trio(self._take, message)
        await wait_for_output(_UNATTENDED_SECONDS)
        return self._small_reply

    async def _attend(self) -> None:
        exchange, outbox = self._exchange, self._outbox
        self._attended, self._watching = True, trio.CancelScope()
        async with open_background() as nursery:
            try:
                outbox.resume(nursery)
                if self._small_reply:
                    self.respond(self._small_reply)
                if exchange.stage == "verifying":
                    await exchange.verify()
                await self._read_body()
                nursery.start_soon(self._watch)
                while not self._ended.is_set():
                    with trio.move_on_after(self._limits.keepalive_interval):
                        await self._ended.wait()
                    exchange.keep_alive()
                await outbox.flushed()
                if not outbox.closed:
                    with trio.move_on_after(self._limits.write_timeout):
                        await self._write(b"", more=False)
            except trio.BrokenResourceError:
                pass
            finally:
                self._abandon()

    @cached_property
    def _ended(self) -> trio.Event:
        return trio.Event()

    @cached_property
    def _outbox(self) -> Outbox:
        engine = self._engine
        nursery = engine.lifetime.nursery
        return Outbox(self, nursery, self._limits, self._abandon, engine.budget, paused=True)

    async def _read_body(self) -> None:
        with trio.move_on_after(self._limits.idle_timeout):
            while self._exchange.stage == "reading":
                self._take(await self._crossing.await_on_server(self._receive))
            return
        self._exchange.time_out()

    def _take(self, message: Message) -> None:
        try:
            if message["type"] == "http.disconnect":
                self._abandon()
            elif message.get("more_body"):
                self._exchange.feed(message.get("body", b""))
            else:
                self._exchange.dispatch(message.get("body", b""))
        except Exception:  # outside a task, it would end Trio's whole run
            logger.exception("A request failed")
            self._abandon()

    async def _watch(self) -> None:
        """Discard the rest of a refused body, and see the client go or stop reading."""
        receive = self._crossing.await_on_server
        with self._watching:
            while (await receive(self._receive))["type"] != "http.disconnect":
                pass
        self._abandon()

    def _abandon(self) -> None:
        self._exchange.cancel()
        self._outbox.close()
        self._ended.set()

    def _announce_output(self) -> None:
        if self._on_output and not self._attended:
            self._on_output()

    async def _write(self, data: bytes, *, more: bool) -> None:
        start, self._unsent_start = self._unsent_start, None
        self._response_began = True
        try:
            await self._crossing.await_on_server(_send_body, self._send, start, data, more)
        except OSError as error:  # how ASGI says that the client has gone
            raise trio.BrokenResourceError from error

    @property
    def backed_up(self) -> bool:
        return self._outbox.backed_up

    async def drained(self) -> None:
        await self._outbox.drained()

    def respond(self, response: Response) -> None:
        if self._attended or len(response.body) > SMALL_MESSAGE_BYTES:
            self._unsent_start = _start_of(response)
            if response.body:
                self._outbox.send(response.body)
            self._ended.set()
        else:
            self._small_reply = response
        self._announce_output()

    def start_stream(self, headers: Headers) -> None:
        self._unsent_start = _start(200, headers)
        self._announce_output()

    def send_chunk(self, *pieces: bytes) -> None:
        self._outbox.send(*pieces)

    def end_stream(self) -> None:
        self._ended.set()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        # Hypercorn shields its writes, so the outbox's own deadline would never end the call.
        self._watching.deadline = trio.current_time() + self._limits.write_timeout
        await self._write(bytes(data), more=True)
        self._watching.deadline = math.inf

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


async def send_response(send: Send, response: Response) -> None:
    await _send_body(send, _start_of(response), response.body, False)


async def _send_body(send: Send, start: Message | None, data: bytes, more: bool) -> None:
    if start:
        await send(start)
    await send({"type": "http.response.body", "body": data, "more_body": more})


def _start_of(response: Response) -> Message:
    return _start(response.status, response.headers_with_length())


def _start(status: int, headers: Headers) -> Message:
    return {"type": "http.response.start", "status": status, "headers": encode_headers(headers)}
