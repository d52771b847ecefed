"""Callers who must share a connection on which log messages and questions name no call."""

import math
from collections import Counter
from collections.abc import Hashable

import trio

from ..._protocol.errors import INTERNAL_ERROR, ConnectionLost, RpcError
from ..._server.call import Answer, Round
from ..legacy.revisions import CONVERSATIONS
from .upstream import Upstream, logger

# How long a caller waits for another to answer a question, before it moves to a new session.
_PATIENCE_SECONDS = 5


class Turns:
    """For an older server. A client that it can ask, or that reads its log, has it to itself.

    The others go together, as the party `None`, since nothing is passed on to them. The server
    need not stop a cancelled call, or say when it has, so such a call counts as running for ever.
    """

    def __init__(self) -> None:
        self._queue = trio.Lock()
        self._changed = trio.lowlevel.ParkingLot()
        self._party: Hashable = None
        self._rounds = 0
        self._cancellers: set[Hashable] = set()
        self.asking: set[str] = set()
        """The states of the questions that the party has yet to answer."""
        self.was_asked = False
        self.is_retired = False

    def expects(self, round: Round) -> bool:
        return type(state := round.request.request_state) is str and state in self.asking

    async def answer(self, upstream: Upstream, round: Round, may_ask: bool) -> Answer | None:
        """`None` means that the session is retired, as another's call on it may yet ask.

        That costs its state, so it is only for a server that is known to ask: `may_ask`.
        """
        if round.request.method not in CONVERSATIONS:
            return await upstream.answer(round, lambda: False)
        is_retry = self.expects(round)
        if not (is_retry or await self._take_turn(_party_of(round), may_ask)):
            return None
        asked: list[str] = []

        def on_question(state: str) -> None:
            self.was_asked = True
            asked.append(state)
            if self._party is not None and not self._is_alone():
                reason = "The server asked a question that may be for another client. Call again"
                raise RpcError(INTERNAL_ERROR, reason)

        self._rounds += 1
        try:
            answer = await upstream.answer(round, self._is_alone, on_question)
        except BaseException as error:
            if isinstance(error, RpcError) and not (error.from_peer or asked):
                is_retry = False  # it was not sent
            elif asked or not isinstance(error, RpcError | ConnectionLost):
                self._note_cancellation()
            raise
        finally:
            if is_retry:
                self.asking.discard(round.request.request_state)
            self._rounds -= 1
            self._changed.unpark_all()
        self.asking.update(asked)
        if len(self.asking) > round.engine.limits.max_parked_calls:
            upstream.requester.abandon(self.asking.pop())
            self._note_cancellation()
        return answer

    async def _take_turn(self, party: Hashable, may_ask: bool) -> bool:
        async with self._queue:
            deadline = trio.current_time() + _PATIENCE_SECONDS
            while self._party != party and not self.is_retired:
                if self._rounds or (self.asking and trio.current_time() < deadline):
                    with trio.move_on_at(math.inf if self._rounds else deadline):
                        await self._changed.park()
                elif self.asking:
                    self._retire()
                else:
                    self._party = party
            if (may_ask or self.was_asked) and party is not None and not self._is_alone():
                self._retire()
            return not self.is_retired

    def _is_alone(self) -> bool:
        return self._cancellers <= {self._party}

    def _note_cancellation(self) -> None:
        if len(self._cancellers) < 2:  # with two, no party is alone
            self._cancellers.add(self._party)

    def _retire(self) -> None:
        if not self.is_retired:
            self.is_retired = True
            logger.info("Moving to a new session, as a call on the last one may still ask")


def client_of(round: Round) -> Hashable:
    """Anonymous requests are known to be one client's if they share a connection or a session."""
    return round.peer.owner or round.peer.headers.get("mcp-session-id") or round.peer


def _party_of(round: Round) -> Hashable:
    can = round.meta.capabilities
    hears = (can.elicitation, can.sampling, can.roots, round.meta.log_level)
    return None if all(one is None for one in hears) else client_of(round)


class LogReaders:
    """For one of today's servers, which logs only for the calls that ask it to."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._callers: Counter[Hashable] = Counter()
        self._overlaps = 0

    async def answer(self, round: Round) -> Answer:
        if round.meta.log_level is None:
            return await self._upstream.answer(round)
        caller, overlaps = client_of(round), self._overlaps
        self._callers[caller] += 1
        self._overlaps += len(self._callers) > 1
        try:
            return await self._upstream.answer(round, lambda: self._overlaps == overlaps)
        finally:
            self._callers[caller] -= 1
            if not self._callers[caller]:
                del self._callers[caller]
