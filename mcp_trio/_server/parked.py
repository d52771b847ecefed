"""Calls that are waiting for a client's retry, each under a state that works once."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import trio

from .._protocol.errors import over_limit
from .._protocol.jsonrpc import Request
from ..types import InputRequest, InputRequiredResult
from .call import Answer, Call
from .retries import binding, invalid_state, responses_in
from .shares import Shares

if TYPE_CHECKING:
    from .core import Core

PARKED_PREFIX = "parked."


def resumes_parked_call(request: Request) -> bool:
    state = request.request_state
    return type(state) is str and state.startswith(PARKED_PREFIX)


class _Place(NamedTuple):
    call: Call
    caller: Hashable
    binding: bytes
    time_left: float
    """Of the handler's `timeout=`, which stands still while a person thinks."""


class ParkedCalls:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._places: dict[str, _Place] = {}
        self._states: dict[Call, str] = {}
        self._shares = Shares(core.limits.max_parked_calls)

    def __len__(self) -> int:
        return len(self._places)

    def park(self, call: Call, requests: dict[str, InputRequest]) -> None:
        """End the call's round with questions. From here on, only its age can cancel it."""
        limits, round, now = self._core.limits, call.round, trio.current_time()
        caller, bound_to = round.peer.caller, binding(round)
        if not self._shares.take(caller):
            what = "Too many calls are waiting for answers"
            raise over_limit(what, "max_parked_calls", limits.max_parked_calls)
        time_left = math.inf
        if call.timer:
            time_left, call.timer.deadline = call.timer.deadline - now, math.inf
        state = self._states[call] = PARKED_PREFIX + self._core.backend.new_id()
        self._places[state] = _Place(call, caller, bound_to, time_left)
        call.scope.deadline = now + limits.max_parked_age
        round.finish(InputRequiredResult(requests, state))

    async def resume(self, retry: Call, state: str) -> Answer | None:
        """Hand a retry's round to the call that is waiting for it, which then owes the answer."""
        core, round = self._core, retry.round
        if not core.backend.is_local(id := state.removeprefix(PARKED_PREFIX)):
            return await core.backend.relay(id, retry, invalid_state())
        handler = self._claim(retry, state).call.handler
        assert handler is not None
        handler.authorize(round)
        responses = responses_in(round.request)
        await core.rate_limiter.charge(round, handler)
        call, _, _, time_left = self._claim(retry, state)  # a twin may have got here first
        if round.reply:
            self.forget(call)
            call.scope.deadline = math.inf
            if call.timer:
                call.timer.deadline = trio.current_time() + time_left
            call.bind(round)
            assert call.inquiry is not None
            call.inquiry.answer(responses)
        return None

    def forget(self, call: Call) -> None:
        if state := self._states.pop(call, None):
            self._shares.give_back(self._places.pop(state).caller)

    def _claim(self, retry: Call, state: str) -> _Place:
        place = self._places.get(state)
        if not place or place.call.scope.cancel_called or place.binding != binding(retry.round):
            raise invalid_state()
        return place
