"""Carrying a request to the worker that has its task or parked call, and the reply back.

The worker that took the request checks its token, and runs the middleware around a task method.
The one that has the call checks scopes and ownership and charges the rate limit. So each is done
once. Notifications flow within a window, so a slow client slows the handler as it would locally.
"""

import itertools
import math
from dataclasses import fields
from typing import Any, NamedTuple

import trio
from msgspec import Raw

from ..._protocol.encoding import to_plain
from ..._protocol.errors import RpcError
from ..._protocol.jsonrpc import Request, encode_error, encode_result
from ..._protocol.limits import KIB
from ..._protocol.principal import Principal
from ..call import Call
from ..context import Context
from ..engine import Engine
from ..failures import as_rpc_error
from ..parked import resumes_parked_call
from ..seam import Handle, Peer
from .client import RedisClient
from .records import Ack, Cancel, Finish, Notify, Relayed

_WINDOW_BYTES = 64 * KIB


class Undelivered(Exception):
    """The request reached no worker."""


class _Waiting(NamedTuple):
    worker: str
    replies: trio.MemorySendChannel[Notify | Finish]


class Outbound:
    """The requests that this worker has passed to others."""

    def __init__(self, redis: RedisClient) -> None:
        self._redis = redis
        self._numbers = itertools.count()
        self._waiting: dict[int, _Waiting] = {}

    async def send(self, worker: str, call: Call, request: Request) -> bytes | None:
        """The response, or `None` if the request was given up. Cancelling this cancels it there."""
        redis, round, number = self._redis, call.round, next(self._numbers)
        address, principal = round.peer.address, _plain(round.peer.principal)
        headers = dict(Context[Any](call).headers)  # without credentials
        relayed = Relayed(redis.worker, number, Raw(request.frame), address, headers, principal)
        sender, replies = trio.open_memory_channel[Notify | Finish](math.inf)  # see the window
        self._waiting[number] = _Waiting(worker, sender)
        reply, taken = None, 0
        try:
            if not await redis.send(redis.channel_of(worker), relayed):
                raise Undelivered
            async for reply in replies:
                if isinstance(reply, Finish):
                    return bytes(reply.frame) or None
                round.notify(bytes(reply.frame))
                await round.drained()
                taken += len(reply.frame)
                if taken >= _WINDOW_BYTES // 2:
                    redis.post(worker, Ack(redis.worker, number, taken))
                    taken = 0
            return None
        finally:
            self._waiting.pop(number, None)
            if not isinstance(reply, Finish):
                redis.post(worker, Cancel(redis.worker, number))

    def hear(self, reply: Notify | Finish) -> None:
        if waiting := self._waiting.get(reply.number):
            waiting.replies.send_nowait(reply)

    def give_up(self, worker: str | None = None) -> None:
        """Stop waiting for one worker, or for all."""
        for number, waiting in list(self._waiting.items()):
            if worker in (None, waiting.worker):
                self._waiting.pop(number).replies.close()


class Inbound:
    """The requests that other workers have passed to this one."""

    def __init__(self, redis: RedisClient, engine: Engine) -> None:
        self.redis = redis
        self._engine = engine
        self._open: dict[tuple[str, int], _RemoteReply] = {}
        self._emptied = trio.lowlevel.ParkingLot()

    def hear(self, message: Relayed | Ack | Cancel) -> None:
        if isinstance(message, Relayed):
            self._start(message)
        elif reply := self._open.get((message.worker, message.number)):
            if isinstance(message, Ack):
                reply.acknowledge(message.size)
            else:
                reply.cancel()

    def give_up(self, worker: str | None = None) -> None:
        """Cancel the requests of one worker, or of all: their clients have gone with them."""
        for (sender, _), reply in list(self._open.items()):
            if worker in (None, sender):
                reply.cancel()

    async def wait_until_idle(self) -> None:
        while self._open:
            await self._emptied.park()

    def close(self, key: tuple[str, int], frame: bytes | None) -> None:
        if self._open.pop(key, None):
            self.redis.post(key[0], Finish(key[1], Raw(frame or b"")))
        if not self._open:
            self._emptied.unpark_all()

    def _start(self, relayed: Relayed) -> None:
        key = (relayed.worker, relayed.number)
        request = Request(bytes(relayed.frame))
        peer = Peer(
            relayed.address,
            relayed.headers,
            Principal(**relayed.principal) if relayed.principal else None,
        )
        reply = self._open[key] = _RemoteReply(self, key)
        if not self._engine.lifetime.open:
            reply.finish(None)
        elif resumes_parked_call(request):
            reply.handle = self._engine.start(request, peer, reply)
        else:
            reply.finish(self._answer_for_task(request, peer))

    def _answer_for_task(self, request: Request, peer: Peer) -> bytes:
        core = self._engine.core
        assert request.id is not None
        try:
            result = core.tasks.answer(request, peer)
            frame = encode_result(request.id, core.signed(result))
            core.check_size(frame)
        except Exception as failure:
            return encode_error(request.id, as_rpc_error(failure, request))
        return frame


class _RemoteReply:
    def __init__(self, table: Inbound, key: tuple[str, int]) -> None:
        self.handle: Handle | None = None
        self._table = table
        self._key = key
        self._unacknowledged = 0.0
        self._room = trio.lowlevel.ParkingLot()

    @property
    def backed_up(self) -> bool:
        return self._unacknowledged > _WINDOW_BYTES

    async def drained(self) -> None:
        while self.backed_up:
            await self._room.park()

    def notify(self, frame: bytes) -> None:
        worker, number = self._key
        self._unacknowledged += len(frame)
        self._table.redis.post(worker, Notify(number, Raw(frame)))

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        self._table.close(self._key, frame)
        self.acknowledge(math.inf)

    def acknowledge(self, size: float) -> None:
        self._unacknowledged -= size
        self._room.unpark_all()

    def cancel(self) -> None:
        if self.handle:
            self.handle.cancel()
        self.finish(None)


def _plain(principal: Principal | None) -> dict[str, Any] | None:
    if principal is None:
        return None
    members = {field.name: getattr(principal, field.name) for field in fields(principal)}
    plain: dict[str, Any] = to_plain({**members, "claims": dict(principal.claims)})
    return plain
