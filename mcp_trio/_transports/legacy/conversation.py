"""One request of an older client, as one or more of today's.

When the engine answers with questions, they go to the client as requests of the server's own, and
the answers go back to the engine in a retry. The client sees a single request throughout.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw

from ..._protocol.codec import decode
from ..._protocol.errors import (
    INSUFFICIENT_SCOPE,
    INTERNAL_ERROR,
    RATE_LIMITED,
    RpcError,
    over_limit,
    quoted,
    shutting_down,
)
from ..._protocol.jsonrpc import (
    Message,
    Request,
    encode_error,
    encode_notification,
    encode_request,
    encode_result,
)
from ..._protocol.methods import CANCELLED, PROGRESS
from ..._server.call import Round
from ..._server.parked import PARKED_PREFIX
from ..._server.seam import Peer, Reply
from ...types import JsonObject, RequestId
from .relay import Relay
from .revisions import older_error

if TYPE_CHECKING:
    from .session import Session

logger = logging.getLogger("mcp_trio.server")

_USER_REJECTED = -1


class _Answer(msgspec.Struct):
    result: dict[str, Raw]


_decode_answer = msgspec.json.Decoder(_Answer).decode


class Conversation(Relay):
    """The engine's `Reply`, and the transport's `Handle`. `translate` makes the final result."""

    def __init__(self, session: Session, id: RequestId, peer: Peer, reply: Reply) -> None:
        super().__init__(reply)
        self.id = id
        self._session = session
        self._peer = peer
        self._rounds: list[Round] = []  # the first, whose call may be parked, and the latest
        self._silent_rounds = 0
        self._asked: dict[str, str] = {}  # the key of each open question, by its request's id
        self._retry: JsonObject = {}
        self._progress = -math.inf
        self._over = False

    @property
    def asking(self) -> bool:
        return bool(self._asked)

    def begin(
        self, method: str, params: JsonObject, translate: Callable[[dict[str, Raw]], JsonObject]
    ) -> None:
        self._method, self._params, self._translate = method, params, translate
        self._start_round()

    def succeed(self, result: JsonObject) -> None:
        if self._end():
            self._reply.finish(encode_result(self.id, result))

    def fail(self, error: RpcError) -> None:
        self._withdraw_questions()
        if self._end():
            # In that era 404 meant that the session was gone, and 400 that the message was bad.
            has_status = error.code in (INSUFFICIENT_SCOPE, RATE_LIMITED)
            frame = encode_error(self.id, older_error(error))
            self._reply.finish(frame, error if has_status else None)

    def cancel(self) -> None:
        self._withdraw_questions()
        self._end()

    def abort(self) -> None:
        """Cancel at the client's wish, of which the transport has not heard."""
        self._withdraw_questions()
        if self._end():
            self._reply.finish(None)

    def take_response(self, id: str, response: Message, peer: Peer) -> None:
        key = self._asked.pop(id)
        answer: object = response.result
        if error := response.error:
            cause = f"The client did not answer a question: {quoted(error.message)}"
            if not str(self._retry.get("requestState")).startswith(PARKED_PREFIX):
                self.fail(RpcError(INTERNAL_ERROR, cause))  # a new run would only ask again
                return
            logger.info("%s", cause)
            answer = {"action": "decline" if error.code == _USER_REJECTED else "cancel"}
        self._retry.setdefault("inputResponses", {})[key] = answer
        if not self._asked:
            self._peer = peer  # the retry is authorized afresh
            self._start_round()

    def notify(self, frame: bytes) -> None:
        """A handler that is run again counts afresh, but the client's one token may only go up."""
        if PROGRESS.encode() in frame[:64]:
            progress = decode(frame)["params"].get("progress")
            if not (isinstance(progress, int | float) and progress > self._progress):
                return
            self._progress = progress
        self._reply.notify(frame)

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        if frame is None:
            self.fail(shutting_down())
        elif error:
            self.fail(error)
        else:
            try:
                result = _decode_answer(frame).result
                if decode(result["resultType"]) == "input_required":
                    self._ask(decode(frame)["result"])
                else:
                    self.succeed(self._translate(result))
            except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
                # Middleware and bridges can return any object.
                self.fail(RpcError(INTERNAL_ERROR, f"The result of {self._method} is malformed"))

    def _start_round(self) -> None:
        try:
            request = Request.build(self.id, self._method, self._params | self._retry)
        except RpcError as error:
            self.fail(error)
        else:
            self._rounds[1:] = [self._session.engine.start(request, self._peer, self)]

    def _ask(self, result: JsonObject) -> None:
        questions: dict[str, Any] = result.get("inputRequests", {})
        self._retry = {"requestState": result["requestState"]} if "requestState" in result else {}
        if not questions:
            self._silent_rounds += 1
            if self._silent_rounds > (limit := self._session.engine.limits.max_input_rounds):
                self.fail(over_limit("The call makes no progress", "max_input_rounds", limit))
            else:
                self._start_round()
        for key, question in questions.items():
            id = self._session.expect_response(self)
            self._asked[id] = key
            params = question.get("params", {})
            if params.get("mode") == "url":
                params["elicitationId"] = id
            self._reply.notify(encode_request(id, question["method"], params))

    def _withdraw_questions(self) -> None:
        while self._asked:
            id, _ = self._asked.popitem()
            self._session.forget_question(id)
            self._reply.notify(encode_notification(CANCELLED, {"requestId": id}))

    def _end(self) -> bool:
        """Let go of the call, which may be parked. Return false if that was done before."""
        if self._over:
            return False
        self._over = True
        self._session.forget(self)
        while self._rounds:
            self._rounds.pop().abandon()
        return True
