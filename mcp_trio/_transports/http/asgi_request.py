"""One ASGI request, as the owner and the `Responder` of an exchange."""

import math
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias

import trio

from ..._nursery import open_background
from ..._server.engine import Engine
from ..guard import Head, Headers, Response
from ..outbox import Outbox
from .exchange import Exchange, Router
from .headers import encode_headers

Scope: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send: TypeAlias = Callable[[MutableMapping[str, Any]], Awaitable[None]]


class AsgiRequest(trio.abc.SendStream):
    """To its outbox, it is the stream of the response's body."""

    _exchange: Exchange
    _outbox: Outbox

    def __init__(self, receive: Receive, send: Send, engine: Engine) -> None:
        self._receive = receive
        self._send = send
        self._engine = engine
        self._limits = engine.limits
        self._unsent_start: dict[str, Any] | None = None
        self._ended = trio.Event()
        self._watching = trio.CancelScope()

    async def serve(self, head: Head, router: Router) -> None:
        exchange = self._exchange = Exchange(head, self)
        async with open_background() as nursery:
            self._outbox = Outbox(self, nursery, self._limits, self._abandon, self._engine.budget)
            try:
                exchange.begin(router)
                if exchange.stage == "verifying":
                    await exchange.verify()
                await self._read_body()
                nursery.start_soon(self._watch)
                while not self._ended.is_set():
                    with trio.move_on_after(self._limits.keepalive_interval):
                        await self._ended.wait()
                    exchange.keep_alive()
                await self._outbox.flushed()
                if not self._outbox.closed:
                    with trio.move_on_after(self._limits.write_timeout):
                        await self._write(b"", more=False)
            except trio.BrokenResourceError:
                pass
            finally:
                self._abandon()

    async def _read_body(self) -> None:
        exchange = self._exchange
        with trio.move_on_after(self._limits.idle_timeout):
            while exchange.stage == "reading":
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    self._abandon()
                else:
                    exchange.feed(message.get("body", b""))
                    if not message.get("more_body"):
                        exchange.dispatch()
            return
        exchange.time_out()

    async def _watch(self) -> None:
        """Discard the rest of a refused body, and see the client go or stop reading."""
        with self._watching:
            while (await self._receive())["type"] != "http.disconnect":
                pass
        self._abandon()

    def _abandon(self) -> None:
        self._exchange.cancel()
        self._outbox.close()
        self._ended.set()

    async def _write(self, data: bytes, *, more: bool) -> None:
        try:
            if start := self._unsent_start:
                self._unsent_start = None
                await self._send(start)
            await self._send({"type": "http.response.body", "body": data, "more_body": more})
        except OSError as error:  # how ASGI says that the client has gone
            raise trio.BrokenResourceError from error

    @property
    def backed_up(self) -> bool:
        return self._outbox.backed_up

    async def drained(self) -> None:
        await self._outbox.drained()

    def respond(self, response: Response) -> None:
        self._unsent_start = _start_of(response)
        if response.body:
            self._outbox.send(response.body)
        self._ended.set()

    def start_stream(self, headers: Headers) -> None:
        self._unsent_start = _start(200, headers)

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
    """Answer with no help from Trio, which may not be running."""
    await send(_start_of(response))
    await send({"type": "http.response.body", "body": response.body})


def _start_of(response: Response) -> dict[str, Any]:
    status, headers, body = response
    length = [] if status == 204 else [("content-length", str(len(body)))]
    return _start(status, [*headers, *length])


def _start(status: int, headers: Headers) -> dict[str, Any]:
    return {"type": "http.response.start", "status": status, "headers": encode_headers(headers)}
