"""Token buckets for tool calls and log messages."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, final

import trio

from .._protocol.errors import RATE_LIMITED, RpcError
from .._protocol.methods import CALL_TOOL

if TYPE_CHECKING:
    from .call import Round
    from .handler import Handler

# The least recently seen caller is forgotten past this many, and starts again with a full bucket.
_MAX_BUCKETS = 4096


@final
@dataclass(frozen=True, slots=True)
class RateLimit:
    """`count` calls each `period` seconds, `burst` of them (by default all) at once."""

    count: int
    period: float = 1.0
    burst: int | None = None

    def __post_init__(self) -> None:
        if not (self.count > 0 and self.period > 0 and self.capacity > 0):
            raise ValueError("A rate limit's count, period and burst must be positive")

    @property
    def capacity(self) -> int:
        """How many calls may come at once."""
        return self.count if self.burst is None else self.burst

    @property
    def per_second(self) -> float:
        """The steady rate."""
        return self.count / self.period


class Charge(NamedTuple):
    """One token, to be taken from the bucket named `key`."""

    kind: str
    key: str
    limit: RateLimit


class Shortfall(NamedTuple):
    """The kind of bucket that was empty, and the seconds until it has a token."""

    kind: str
    wait: float


@dataclass(slots=True)
class _Bucket:
    tokens: float
    filled_at: float
    refused: int = 0


class Buckets:
    def __init__(self) -> None:
        self._buckets: OrderedDict[str, _Bucket] = OrderedDict()

    def take(self, charges: Sequence[Charge]) -> Shortfall | None:
        """Take every token, or none."""
        buckets = [self.refilled(charge.key, charge.limit) for charge in charges]
        for charge, bucket in zip(charges, buckets, strict=True):
            if bucket.tokens < 1:
                return Shortfall(charge.kind, (1 - bucket.tokens) / charge.limit.per_second)
        for bucket in buckets:
            bucket.tokens -= 1
        return None

    def refilled(self, key: str, limit: RateLimit) -> _Bucket:
        now = trio.current_time()
        bucket = self._buckets.setdefault(key, _Bucket(limit.capacity, now))
        self._buckets.move_to_end(key)
        if len(self._buckets) > _MAX_BUCKETS:
            self._buckets.popitem(last=False)
        earned = max(0, now - bucket.filled_at) * limit.per_second
        bucket.tokens, bucket.filled_at = min(limit.capacity, bucket.tokens + earned), now
        return bucket


class RateLimiter:
    def __init__(
        self,
        per_caller: RateLimit | None,
        total: RateLimit | None,
        logs: RateLimit | None,
    ) -> None:
        self._per_caller, self._total, self._logs = per_caller, total, logs
        self._log_buckets = Buckets()
        self.limits_every_tool = bool(per_caller or total)

    async def charge(self, round: Round, handler: Handler) -> None:
        """Pay for one round of a tool call, or raise the error that says when to try again."""
        if round.request.method != CALL_TOOL or not (handler.rate_limit or self.limits_every_tool):
            return
        caller = repr(round.peer.caller)
        charges = []
        if handler.rate_limit:
            charges.append(Charge("tool", f"{round.request.name} {caller}", handler.rate_limit))
        elif self._per_caller:
            charges.append(Charge("caller", caller, self._per_caller))
        if self._total:
            charges.append(Charge("total", "total", self._total))
        if shortfall := await round.engine.backend.take(charges):
            wait_ms = max(1, math.ceil(shortfall.wait * 1000))
            data = {"reason": "rate_limited", "retryAfterMs": wait_ms, "limit": shortfall.kind}
            raise RpcError(RATE_LIMITED, "Too many tool calls", data)

    def admit_log(self, round: Round) -> int | None:
        """`None` if a message must be dropped; else how many were, since the last one sent."""
        if self._logs is None:
            return 0
        bucket = self._log_buckets.refilled(repr(round.peer.caller), self._logs)
        if bucket.tokens < 1:
            bucket.refused += 1
            return None
        bucket.tokens -= 1
        dropped, bucket.refused = bucket.refused, 0
        return dropped
