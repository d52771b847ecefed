"""Callers who must share a connection on which log messages and questions name no call."""

from collections import Counter
from collections.abc import Hashable

import trio

from ..._server.call import Answer, Round
from ..legacy.revisions import CONVERSATIONS
from .upstream import Upstream


class Turns:
    """For an older server. A client that it can ask, or that reads its log, has it to itself.

    The others go together, since nothing is passed on to them. A turn ends with its round, so
    nobody waits for a person to answer.
    """

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._queue = trio.Lock()
        self._emptied = trio.lowlevel.ParkingLot()
        self._party: object = None
        self._rounds = 0
        self._last_call: object = None

    async def answer(self, round: Round) -> Answer:
        if round.request.method not in CONVERSATIONS:
            return await self._upstream.answer(round, lambda: False)
        params, can = round.request.params, round.meta.capabilities
        hears = (can.elicitation, can.sampling, can.roots, round.meta.log_level)
        party = round.peer if any(one is not None for one in hears) else None
        async with self._queue:
            while self._rounds and self._party is not party:
                await self._emptied.park()
            self._party = party
            self._rounds += 1
        # While a call waited for its answer, the logs of later calls may have been kept for it.
        call = (round.request.name, params.get("arguments"))
        owns_logs = "requestState" not in params or call == self._last_call
        self._last_call = call
        try:
            return await self._upstream.answer(round, lambda: owns_logs)
        finally:
            self._rounds -= 1
            self._emptied.unpark_all()


class LogReaders:
    """For one of today's servers, which logs only for the calls that ask it to."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._callers: Counter[Hashable] = Counter()
        self._overlaps = 0

    async def answer(self, round: Round) -> Answer:
        if round.meta.log_level is None:
            return await self._upstream.answer(round)
        caller, overlaps = round.peer.caller, self._overlaps
        self._callers[caller] += 1
        self._overlaps += len(self._callers) > 1
        try:
            return await self._upstream.answer(round, lambda: self._overlaps == overlaps)
        finally:
            self._callers[caller] -= 1
            if not self._callers[caller]:
                del self._callers[caller]
