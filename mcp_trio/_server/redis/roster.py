"""Which workers there are, and which state keys they have.

Each worker publishes a heartbeat every second and must hear it back, which proves both its
connections and bounds how far behind its reading can fall. Another worker is gone once Redis has
dropped its subscription, or its heartbeats have stopped.
"""

from collections.abc import Callable, Iterable

import trio

from ..keys import Keys
from .client import MESSAGE_SECONDS, PATIENCE_SECONDS, RedisClient, logger, milliseconds
from .records import BadRecord, Expired, Heartbeat

HEARTBEAT_SECONDS = 1.0


class Roster:
    def __init__(self, redis: RedisClient, keys: Keys, on_gone: Callable[[str], None]) -> None:
        self._redis = redis
        self._keys = keys
        self._on_gone = on_gone
        self._table = f"{redis.prefix}workers"
        key_ids = [key[:8].hex() for key in keys.derive("key id")]
        self._heartbeat = Heartbeat(redis.worker, 0, key_ids)
        self._others: dict[str, tuple[Heartbeat, float]] = {}
        self._echo = trio.Event()

    def __contains__(self, worker: str) -> bool:
        return worker in self._others

    async def join(self, *, strict: bool) -> None:
        """Register, and read who else has. If `strict`, one we cannot work with is an error."""
        self._heartbeat.connection += 1
        self._others.clear()
        redis = self._redis
        with trio.fail_after(PATIENCE_SECONDS):
            await self._register()  # first, so that of two who start together one sees the other
            table = await redis.command(b"HGETALL", self._table)
            records = {name.decode(errors="replace"): data for name, data in table.items()}
            del records[redis.worker]
            for worker in await self._unsubscribed(records):
                await redis.command(b"HDEL", self._table, worker)
                del records[worker]
            for worker, data in records.items():
                try:
                    if isinstance(heartbeat := redis.signer.read(data, self._table), Heartbeat):
                        self.hear(heartbeat)
                except Expired:  # it is frozen, or its machine went without closing its connections
                    await redis.command(b"HDEL", self._table, worker)
                except BadRecord as fault:
                    problem = f"This server has another worker, {worker!a}, whose record {fault}"
                    if strict:
                        raise ValueError(problem) from None
                    logger.error("%s", problem)
            await redis.send(redis.everyone, self._heartbeat)

    async def send_heartbeats(self) -> None:
        while True:
            await trio.sleep(HEARTBEAT_SECONDS)
            with trio.fail_after(PATIENCE_SECONDS):
                await self._register()
                absent = await self._unsubscribed(self._others)
                # Once the echo is here, so is all that the absent ones sent before they left.
                self._echo, sent_at = trio.Event(), trio.current_time()
                await self._redis.send(self._redis.everyone, self._heartbeat)
                await self._echo.wait()
            for worker, (_, heard_at) in list(self._others.items()):
                if sent_at - heard_at > (0 if worker in absent else PATIENCE_SECONDS):
                    del self._others[worker]
                    self._choose_sealing_key()
                    self._on_gone(worker)

    def hear(self, heartbeat: Heartbeat) -> None:
        if heartbeat.worker == self._redis.worker:
            self._echo.set()
            return
        known = self._others.get(heartbeat.worker)
        self._others[heartbeat.worker] = (heartbeat, trio.current_time())
        if known is None:
            self._choose_sealing_key()
        elif known[0].connection != heartbeat.connection:
            self._on_gone(heartbeat.worker)

    async def _register(self) -> None:
        redis = self._redis
        seconds, _ = await redis.command(b"TIME")
        redis.signer.set_clock(int(seconds))
        record = redis.signer.sign(self._heartbeat, self._table, MESSAGE_SECONDS)
        await redis.command(b"HSET", self._table, redis.worker, record)
        await redis.command(b"PEXPIRE", self._table, milliseconds(MESSAGE_SECONDS))

    async def _unsubscribed(self, workers: Iterable[str]) -> list[str]:
        asked, redis = list(workers), self._redis
        counts = await redis.command(b"PUBSUB", b"NUMSUB", *map(redis.channel_of, asked))
        return [worker for worker, count in zip(asked, counts[1::2], strict=True) if not count]

    def _choose_sealing_key(self) -> None:
        """In a rotation, a new key starts sealing when the last worker without it has gone."""
        ours = self._heartbeat.key_ids
        common = set(ours).intersection(*(other.key_ids for other, _ in self._others.values()))
        self._keys.sealing = min(map(ours.index, common), default=0)
