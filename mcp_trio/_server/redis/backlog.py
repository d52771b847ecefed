"""The changes and task outcomes that Redis has yet to take.

Nothing leaves the backlog until Redis has confirmed it, so an outage delays these but loses none.
Changes to one topic are merged. Past the bound they are dropped, and the other workers told so.
"""

from typing import NamedTuple

import trio
from msgspec import Raw

from ..._protocol.codec import encode
from ..._protocol.limits import MIB
from ...types import Task
from ..core import Core
from ..seam import Owner
from ..subscriptions import Change
from .client import MAX_PUBLISHED_BYTES, RedisClient, milliseconds
from .records import Changed, Changes, Outcome

_MAX_CHANGE_BYTES = 64 * MIB
_OVERHEAD_BYTES = 256  # of the objects that hold one change


class _Kept(NamedTuple):
    task: Task
    owner: Owner
    scopes: frozenset[str]
    until: float


class Backlog:
    def __init__(self, redis: RedisClient, core: Core) -> None:
        self._redis = redis
        self._core = core
        self._changes: dict[str, Changed] = {}
        self._change_bytes = 0
        self._overflows = 0
        self._kept: dict[str, _Kept] = {}  # no more than the table of tasks has
        self._stored: set[str] = set()
        self._to_store: dict[str, None] = {}
        self._wakeup = trio.Event()
        self._emptied = trio.lowlevel.ParkingLot()

    def key_of(self, task_id: str) -> str:
        return f"{self._redis.prefix}task:{task_id}"

    def add_change(self, change: Change) -> None:
        if self._change_bytes > _MAX_CHANGE_BYTES:
            self._changes, self._change_bytes = {}, 0
            self._overflows += 1
        changed = Changed(change.topic, change.method, Raw(encode(change.params)))
        superseded = self._changes.get(change.topic)
        self._changes[change.topic] = changed
        self._change_bytes += _size(changed) - (_size(superseded) if superseded else 0)
        self._wakeup.set()

    def keep_task(self, task: Task, owner: Owner, scopes: frozenset[str]) -> None:
        ttl = min(self._core.limits.task_result_ttl, 1e9)
        self._kept[task.task_id] = _Kept(task, owner, scopes, trio.current_time() + ttl)
        self._to_store[task.task_id] = None
        self._wakeup.set()

    def forget_task(self, id: str) -> None:
        del self._kept[id]
        if id in self._stored:
            self._to_store[id] = None
            self._wakeup.set()
        else:
            self._to_store.pop(id, None)

    async def wait_until_empty(self) -> None:
        while self._to_store or self._changes:
            await self._emptied.park()

    async def keep_sending(self) -> None:
        """Run for as long as one connection lasts."""
        self._to_store.update(dict.fromkeys(self._kept))  # Redis may have come back empty
        while True:
            self._wakeup = trio.Event()
            while self._to_store or self._changes:
                if self._to_store:
                    await self._store(next(iter(self._to_store)))
                if self._changes:
                    await self._publish_some()
            self._emptied.unpark_all()
            await self._wakeup.wait()

    async def _store(self, id: str) -> None:
        redis, key = self._redis, self.key_of(id)
        if kept := self._kept.get(id):
            self._stored.add(id)
            ttl = kept.until - trio.current_time()
            outcome = Outcome(kept.owner, Raw(encode(self._core.signed(kept.task))), kept.scopes)
            record = redis.signer.sign(outcome, key, ttl)
            await redis.command(b"SET", key, record, b"PX", milliseconds(ttl))
        else:
            await redis.command(b"DEL", key)
            self._stored.discard(id)
        if self._kept.get(id) is kept:
            del self._to_store[id]

    async def _publish_some(self) -> None:
        redis, overflows = self._redis, self._overflows
        batch, size = [], 0
        for changed in self._changes.values():
            batch.append(changed)
            if (size := size + _size(changed)) > MAX_PUBLISHED_BYTES // 2:
                break
        if overflows:
            await redis.send(redis.everyone, Changes(redis.worker, [], incomplete=True))
            self._overflows -= overflows
        topics = [changed.topic for changed in batch]
        await redis.send(redis.everyone, Changes(redis.worker, batch), topics)
        for changed in batch:
            if self._changes.get(changed.topic) is changed:
                del self._changes[changed.topic]
                self._change_bytes -= _size(changed)


def _size(changed: Changed) -> int:
    return len(changed.topic) + len(changed.params) + _OVERHEAD_BYTES
