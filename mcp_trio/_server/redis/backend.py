"""The backend of a server whose workers meet in Redis."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import trio
from msgspec import Raw

from ..._nursery import call_soon, open_background, runs_here
from ..._protocol.codec import encode
from ..._protocol.errors import INTERNAL_ERROR, RpcError, insufficient_scope
from ..._protocol.jsonrpc import Request, decode_message
from ...types import Result, Task
from ..backend import Backend, new_worker_name, worker_of
from ..call import Call, Encoded
from ..core import Core
from ..parked import resumes_parked_call
from ..rate_limits import Charge, Shortfall
from ..seam import Owner, Peer
from ..subscriptions import Change
from . import checks
from .address import Address
from .client import Unavailable
from .member import RECONNECT_SECONDS, Member
from .records import Outcome
from .relay import Undelivered

_ID = re.compile(r"[0-9a-f]{12}-[0-9a-f]{32}")
# A worker that is missing may only be reconnecting, so it gets this long to turn up.
_ABSENCE_SECONDS = 6 * RECONNECT_SECONDS
# At shutdown, for the last task outcomes and replies to reach Redis.
_FLUSH_SECONDS = 0.5


class RedisBackend(Backend):
    shared = True

    def __init__(self, url: str) -> None:
        super().__init__()
        self._address = Address(url)
        self._member: Member | None = None

    @asynccontextmanager
    async def serving(self, core: Core) -> AsyncIterator[None]:
        self.worker = new_worker_name()  # this process may be one of several forks
        member = Member(self._address, core, self.worker)
        async with open_background() as nursery:
            await nursery.start(member.run)
            self._member = member
            try:
                yield
            finally:
                self._member = None
                await _flush(member)

    def is_remote(self, id: str) -> bool:
        return worker_of(id) in self._joined().roster

    async def relay(
        self, id: str, call: Call, unknown: RpcError, request: Request | None = None
    ) -> Encoded:
        if not _ID.fullmatch(id):
            raise unknown
        worker, request, peer = worker_of(id), request or call.round.request, call.round.peer
        is_retry = resumes_parked_call(request)
        kind = Task if request.method == "tasks/get" else Result
        give_up_at = trio.current_time() + _ABSENCE_SECONDS
        while True:
            member = self._joined()
            if worker in member.roster:
                try:
                    if frame := await member.outbound.send(worker, call, request):
                        return _answer_in(frame, kind)
                except Undelivered:
                    pass  # the roster drops it once all that it sent has been read
                else:
                    if is_retry:  # unlike a task method, it cannot be sent twice
                        self._joined()
                        raise RpcError(INTERNAL_ERROR, "The worker stopped before it answered")
            if not is_retry and (task := await _kept_task(member, id, peer)):
                json = task if kind is Task else Raw(encode(member.core.signed(Result())))
                return Encoded(kind, json)
            if trio.current_time() >= give_up_at:
                message = f"The worker that had it has stopped. {unknown.message}"
                raise RpcError(unknown.code, message, unknown.data)
            await trio.sleep(RECONNECT_SECONDS / 2)

    async def finish_relayed(self) -> None:
        if self._member:
            await self._member.inbound.wait_until_idle()

    def publish(self, change: Change) -> None:
        if not (member := self._member):
            return
        if runs_here(member.token):
            member.backlog.add_change(change)
        else:
            call_soon(member.token, member.backlog.add_change, change)

    def check_listening(self) -> None:
        self._joined()

    def keep_task(self, finished: Task, owner: Owner, scopes: frozenset[str]) -> None:
        if self._member:
            self._member.backlog.keep_task(finished, owner, scopes)

    def forget_task(self, id: str) -> None:
        if self._member:
            self._member.backlog.forget_task(id)

    async def take(self, charges: Sequence[Charge]) -> Shortfall | None:
        return await checks.take(self._joined().redis, charges)

    async def first_use(self, key: str, ttl: float, made: float) -> bool:
        return await checks.first_use(self._joined().redis, key, ttl, made)

    def _joined(self) -> Member:
        if not (self._member and self._member.joined):
            raise Unavailable
        return self._member


async def _kept_task(member: Member, id: str, peer: Peer) -> Raw | None:
    """A peer's own finished task, from Redis. Its token must still have the tool's scopes."""
    kept = await member.redis.fetch(member.backlog.key_of(id))
    if not isinstance(kept, Outcome) or kept.owner != peer.owner:
        return None
    if not kept.scopes <= (peer.principal.scopes if peer.principal else set()):
        raise insufficient_scope(kept.scopes)
    return kept.task


def _answer_in(frame: bytes, kind: type[Result]) -> Encoded:
    response = decode_message(frame)
    if error := response.error:
        raise RpcError(error.code, error.message, error.data)
    return Encoded(kind, response.result)


async def _flush(member: Member) -> None:
    if member.joined:
        with trio.move_on_after(_FLUSH_SECONDS):
            await member.backlog.wait_until_empty()
            try:
                await member.redis.command(b"PING")  # answered after all that was posted
            except Unavailable:
                pass
