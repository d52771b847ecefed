"""What the workers of one server share. This base class is for a server that is one process."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

import trio

from .._protocol.errors import INTERNAL_ERROR, RpcError
from .rate_limits import Buckets, Charge, Shortfall

if TYPE_CHECKING:
    from .._protocol.jsonrpc import Request
    from ..types import Task
    from .call import Call, Encoded
    from .core import Core
    from .seam import Owner
    from .subscriptions import Change

# About 60 MiB when full. Forgetting a key early would let it be replayed, so we refuse instead.
_MAX_USED_KEYS = 400_000


class Backend:
    shared = False
    """Whether other workers may be serving the same server."""

    def __init__(self) -> None:
        self.worker = new_worker_name()
        self._buckets = Buckets()
        self._used_until: OrderedDict[int, float] = OrderedDict()

    @staticmethod
    def at(url: str | None) -> Backend:
        """The backend at a URL. No error repeats the URL, which may hold a password."""
        if url is None:
            return Backend()
        if find_spec("coredis") is None:
            raise ValueError("A backend needs the extra `redis`: pip install 'mcp-trio[redis]'")
        from .redis.backend import RedisBackend

        return RedisBackend(url)

    @asynccontextmanager
    async def serving(self, core: Core) -> AsyncIterator[None]:
        """Entered before the lifespan, and left after its teardown."""
        yield

    def new_id(self) -> str:
        """An unguessable name for a task or a parked call, which says where it lives."""
        return f"{self.worker}-{os.urandom(16).hex()}"

    def is_local(self, id: str) -> bool:
        return worker_of(id) == self.worker

    def is_remote(self, id: str) -> bool:
        """Whether another worker made `id`, and is still there."""
        return False

    async def relay(
        self, id: str, call: Call, unknown: RpcError, request: Request | None = None
    ) -> Encoded:
        """Have the worker that made `id` answer a call's request, or another from its caller.

        If there is no such worker, raise `unknown`.
        """
        raise unknown

    async def finish_relayed(self) -> None:
        """Wait until this worker is running no request for another."""

    def publish(self, change: Change) -> None:
        """Pass a change to the other workers, without waiting. This is called from any thread."""

    def check_listening(self) -> None:
        """Raise `RpcError` if a listen stream that opened now could miss changes."""

    def keep_task(self, finished: Task, owner: Owner, scopes: frozenset[str]) -> None:
        """Make a task's outcome outlast this worker, without waiting."""

    def forget_task(self, id: str) -> None:
        """Undo `keep_task`, without waiting."""

    async def take(self, charges: Sequence[Charge]) -> Shortfall | None:
        """Take a token from every bucket, or from none."""
        return self._buckets.take(charges)

    async def first_use(self, key: str, ttl: float, made: float) -> bool:
        """Whether `key`, which dates from the Unix time `made`, is new. It is kept for `ttl`.

        `RpcError` means that we cannot tell.
        """
        now, used, digest = trio.current_time(), self._used_until, hash(key)
        while used and next(iter(used.values())) <= now:
            used.popitem(last=False)
        if used.get(digest, now) > now:
            return False
        if len(used) >= _MAX_USED_KEYS:
            raise RpcError(INTERNAL_ERROR, "Too many proofs are being checked for replay")
        used[digest] = now + ttl
        return True


def new_worker_name() -> str:
    return os.urandom(6).hex()


def worker_of(id: str) -> str:
    return id.partition("-")[0]
