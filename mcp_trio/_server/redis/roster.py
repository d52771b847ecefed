"""Which workers there are, and which state keys they have.

Each worker publishes a beat every second and must hear it back, which proves both its connections
and bounds how far behind its reading can fall. Another worker is gone once Redis has dropped its
subscription, or its beats have stopped.
"""

from collections.abc import Callable, Iterable

import trio

from ..keys import Keys
from .link import MESSAGE_SECONDS, PATIENCE_SECONDS, Link, logger, milliseconds
from .records import BadRecord, Beat, Expired

BEAT_SECONDS = 1.0


class Roster:
    def __init__(self, link: Link, keys: Keys, on_gone: Callable[[str], None]) -> None:
        self._link = link
        self._keys = keys
        self._on_gone = on_gone
        self._table = f"{link.prefix}workers"
        self._beat = Beat(link.worker, 0, [key[:8].hex() for key in keys.derive("key id")])
        self._others: dict[str, tuple[Beat, float]] = {}
        self._echo = trio.Event()

    def __contains__(self, worker: str) -> bool:
        return worker in self._others

    async def join(self, *, strict: bool) -> None:
        """Sign in, and read who else has. If `strict`, one that we cannot work with is an error."""
        self._beat.connection += 1
        self._others.clear()
        link = self._link
        with trio.fail_after(PATIENCE_SECONDS):
            await self._sign_in()  # first, so that of two who start together one sees the other
            table = await link.command(b"HGETALL", self._table)
            records = {name.decode(errors="replace"): data for name, data in table.items()}
            del records[link.worker]
            for worker in await self._unsubscribed(records):
                await link.command(b"HDEL", self._table, worker)
                del records[worker]
            for worker, data in records.items():
                try:
                    if isinstance(beat := link.signer.read(data, self._table), Beat):
                        self.hear(beat)
                except Expired:  # it is frozen, or its machine went without closing its connections
                    await link.command(b"HDEL", self._table, worker)
                except BadRecord as fault:
                    problem = f"This server has another worker, {worker!a}, whose record {fault}"
                    if strict:
                        raise ValueError(problem) from None
                    logger.error("%s", problem)
            await link.send(link.everyone, self._beat)

    async def keep_beating(self) -> None:
        while True:
            await trio.sleep(BEAT_SECONDS)
            with trio.fail_after(PATIENCE_SECONDS):
                await self._sign_in()
                absent = await self._unsubscribed(self._others)
                # Once the echo is here, so is all that the absent ones sent before they left.
                self._echo, sent_at = trio.Event(), trio.current_time()
                await self._link.send(self._link.everyone, self._beat)
                await self._echo.wait()
            for worker, (_, heard_at) in list(self._others.items()):
                if sent_at - heard_at > (0 if worker in absent else PATIENCE_SECONDS):
                    del self._others[worker]
                    self._choose_sealing_key()
                    self._on_gone(worker)

    def hear(self, beat: Beat) -> None:
        if beat.worker == self._link.worker:
            self._echo.set()
            return
        known = self._others.get(beat.worker)
        self._others[beat.worker] = (beat, trio.current_time())
        if known is None:
            self._choose_sealing_key()
        elif known[0].connection != beat.connection:
            self._on_gone(beat.worker)

    async def _sign_in(self) -> None:
        link = self._link
        seconds, _ = await link.command(b"TIME")
        link.signer.set_clock(int(seconds))
        record = link.signer.sign(self._beat, self._table, MESSAGE_SECONDS)
        await link.command(b"HSET", self._table, link.worker, record)
        await link.command(b"PEXPIRE", self._table, milliseconds(MESSAGE_SECONDS))

    async def _unsubscribed(self, workers: Iterable[str]) -> list[str]:
        asked = list(workers)
        counts = await self._link.command(b"PUBSUB", b"NUMSUB", *map(self._link.channel_of, asked))
        return [worker for worker, count in zip(asked, counts[1::2], strict=True) if not count]

    def _choose_sealing_key(self) -> None:
        """In a rotation, a new key starts sealing when the last worker without it has gone."""
        ours = self._beat.key_ids
        common = set(ours).intersection(*(beat.key_ids for beat, _ in self._others.values()))
        self._keys.sealing = min(map(ours.index, common), default=0)
