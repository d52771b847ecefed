"""The checks that every worker must agree on: rate limits, and the first use of a proof.

Redis works on these records itself, so they carry no MAC. They are named by a digest, and hold
nothing about the caller.
"""

import time
from collections.abc import Sequence
from hashlib import sha256

from ..rate_limits import Charge, Shortfall
from .client import RedisClient, Unavailable, milliseconds
from .records import VERSION

# ARGV has the capacity and the rate of each bucket in KEYS. A bucket expires once it is full.
_TAKE = """
local time = redis.call('TIME')
local now, left = time[1] + time[2] / 1e6, {}
for i, key in ipairs(KEYS) do
  local capacity, rate = tonumber(ARGV[2 * i - 1]), tonumber(ARGV[2 * i])
  local tokens, at = string.match(redis.call('GET', key) or '', '^1 (%S+) (%S+)$')
  left[i] = tokens and math.min(capacity, tokens + math.max(0, now - at) * rate) or capacity
  if left[i] < 1 then return {i - 1, tostring((1 - left[i]) / rate)} end
end
for i, key in ipairs(KEYS) do
  local refill = math.min(1e9, (ARGV[2 * i - 1] - left[i] + 1) / ARGV[2 * i])
  local record = string.format('1 %.6f %.6f', left[i] - 1, now)
  redis.call('SET', key, record, 'PX', string.format('%d', refill * 1000 + 1))
end
"""
# KEYS has the proof's record and the time of the last outage. ARGV has its life and its own time.
_FIRST_USE = """
local outage = string.match(redis.call('GET', KEYS[2]) or '', '^1 (%S+)$')
if outage and tonumber(ARGV[2]) < tonumber(outage) then return -1 end
return redis.call('SET', KEYS[1], '1', 'NX', 'PX', ARGV[1]) and 1 or 0
"""
# Far longer than any proof is good for.
_OUTAGE_SECONDS = 24 * 3600


async def take(redis: RedisClient, charges: Sequence[Charge]) -> Shortfall | None:
    keys = [_key(redis, "bucket", f"{charge.kind} {charge.key}") for charge in charges]
    terms = [term for _, _, limit in charges for term in (limit.capacity, limit.per_second)]
    empty = await redis.command(b"EVAL", _TAKE, len(keys), *keys, *terms)
    return Shortfall(charges[empty[0]].kind, float(empty[1])) if empty else None


async def first_use(redis: RedisClient, name: str, ttl: float, made: float) -> bool:
    keys = _key(redis, "used", name), f"{redis.prefix}outage"
    is_first = await redis.command(b"EVAL", _FIRST_USE, 2, *keys, milliseconds(ttl), made)
    if is_first < 0:
        raise Unavailable("the proof dates from before it came back")
    return bool(is_first)


async def note_outage(redis: RedisClient) -> None:
    """Redis may have come back without the proofs that were used before now."""
    record, ttl = b"%b %f" % (VERSION, time.time()), milliseconds(_OUTAGE_SECONDS)
    await redis.command(b"SET", f"{redis.prefix}outage", record, b"PX", ttl)


def _key(redis: RedisClient, kind: str, name: str) -> str:
    return f"{redis.prefix}{kind}:{sha256(ascii(name).encode()).hexdigest()[:32]}"
