"""A client in the same process as its server. It calls the engine directly, and has no task."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from .._client.link import Link, LinkOptions, Outgoing
from .._protocol.codec import DECODE_ERRORS
from .._protocol.errors import ConnectionLost, InvalidResponse, RpcError, too_many_open_requests
from .._protocol.jsonrpc import Request, decode_message, encode_error
from .._protocol.limits import Limits
from .._protocol.lines import message_too_large
from .._protocol.principal import Principal
from .._server.engine import Engine
from .._server.running import open_engine
from .._server.seam import Handle, Peer
from .._server.server import Server
from .mailbox import Mailbox


@asynccontextmanager
async def open_link(server: Server, options: LinkOptions) -> AsyncIterator[Link]:
    if not isinstance(options.auth, Principal | None):
        raise TypeError("In memory there are no tokens: auth= takes the Principal to act as")
    if server._core.has_lifespan:
        # A `serve` that `start_soon` has just begun must get to hold it, or this block could not
        # end before the serving did. The tasks of one turn run in any order.
        for _ in range(2):
            await trio.lowlevel.checkpoint()
    async with open_engine(server._core) as engine:
        yield _MemoryLink(engine, Peer(principal=options.auth), options.limits)


class _MemoryLink:
    mirrors_headers = False

    def __init__(self, engine: Engine, peer: Peer, limits: Limits) -> None:
        self.limits = limits
        self.in_flight: set[_MemoryReply] = set()
        self._engine = engine
        self._peer = peer

    @property
    def has_guests(self) -> bool:
        return self._engine.lifetime.guests > 0

    async def send(self, request: Outgoing) -> Mailbox:
        return self.send_nowait(request)

    def send_nowait(self, request: Outgoing) -> Mailbox:
        limits, reply = self._engine.limits, _MemoryReply(self)
        if not self._engine.lifetime.open:
            reply.finish(None)
            return reply.mailbox
        try:
            if len(request.frame) > limits.max_message_bytes:
                raise message_too_large(limits.max_message_bytes)
            if len(self.in_flight) > limits.max_in_flight:
                raise too_many_open_requests(limits.max_in_flight)
            reply.handle = self._engine.start(Request(request.frame), self._peer, reply)
        except RpcError as error:
            reply.finish(encode_error(request.id, error))
        return reply.mailbox


class _MemoryReply:
    __slots__ = ("_link", "handle", "mailbox")

    def __init__(self, link: _MemoryLink) -> None:
        self._link = link
        self.handle: Handle | None = None
        self.mailbox = Mailbox(link.limits, self._cancel)
        link.in_flight.add(self)

    @property
    def backed_up(self) -> bool:
        return self.mailbox.full

    async def drained(self) -> None:
        await self.mailbox.wait_for_room()

    def notify(self, frame: bytes) -> None:
        limit = self._link.limits.max_message_bytes
        try:
            if len(frame) <= limit:
                self.mailbox.put(decode_message(frame), len(frame))
                return
            cause = message_too_large(limit).message
        except DECODE_ERRORS as error:
            cause = f"The server's message cannot be read: {error}"
        self.mailbox.give_up(InvalidResponse(cause))

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        self._release()
        if frame is None:
            self.mailbox.fail(ConnectionLost("The server stopped before it answered"))
        else:
            self.notify(frame)

    def _cancel(self) -> None:
        if handle := self.handle:
            self._release()
            handle.cancel()

    def _release(self) -> None:
        self.handle = None
        self._link.in_flight.discard(self)
