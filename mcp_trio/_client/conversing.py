"""A request that a server may answer with questions, and the retries that bring the answers."""

from functools import cache
from typing import Any, TypeVar

import msgspec
import trio
from msgspec import Raw

from .. import types
from .._protocol.codec import DECODE_ERRORS
from .._protocol.errors import HEADER_MISMATCH, RpcError
from .._protocol.methods import CALL_TOOL
from .answering import keeps_asking
from .listing import Lists
from .rounds import CallOptions, Requester, decode_result

T = TypeVar("T")

# A server that keeps only state, and asks nothing, is waiting for something: do not hammer it.
_STATE_ONLY_PAUSE_SECONDS = 0.05


class Converser:
    def __init__(self, requester: Requester, lists: Lists) -> None:
        self._requester = requester
        self._lists = lists

    async def converse(
        self, method: str, params: types.JsonObject, kind: type[T], options: CallOptions
    ) -> T:
        """Send a request, and send it again with answers for as long as the server asks."""
        outcome = _decode_outcome(await self.round_trip(method, params, options), kind)
        rounds = 0
        while isinstance(asking := outcome, types.InputRequiredResult):
            rounds += 1
            try:
                with self._requester.while_open():
                    retry = params | await self._answers_to(asking, rounds)
                outcome = _decode_outcome(await self.round_trip(method, retry, options), kind)
            except BaseException:
                self._requester.abandon(asking.request_state)
                raise
        result: T = outcome
        return result

    async def round_trip(self, method: str, params: types.JsonObject, options: CallOptions) -> Raw:
        try:
            return await self._requester.round_trip(method, params, options)
        except RpcError as error:
            if error.code != HEADER_MISMATCH or method != CALL_TOOL:
                raise
        # The tool has headers that we did not know of, and has not run.
        await self._lists.relearn_tools(options)
        return await self._requester.round_trip(method, params, options)

    async def _answers_to(self, asking: types.InputRequiredResult, rounds: int) -> types.JsonObject:
        """What a retry adds to the request's parameters."""
        if rounds > (limit := self._requester.limits.max_input_rounds):
            raise keeps_asking(asking.input_requests or {}, limit)
        added: types.JsonObject = {}
        if asking.request_state is not None:
            added["requestState"] = asking.request_state
        if asking.input_requests:
            added["inputResponses"] = await self._requester.answerer.answer(asking.input_requests)
        else:
            await trio.sleep(_STATE_ONLY_PAUSE_SECONDS * min(rounds, 20))
        return added


@cache
def _outcome_decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    outcomes = kind | types.InputRequiredResult
    if kind is types.CallToolResult:
        outcomes |= types.CreateTaskResult
    return msgspec.json.Decoder(outcomes)


def _decode_outcome(result: Raw, kind: Any) -> Any:
    try:
        return _outcome_decoder(kind).decode(result)
    except DECODE_ERRORS:
        return decode_result(result, kind)  # an earlier revision's results have no `resultType`
