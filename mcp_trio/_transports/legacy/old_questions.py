"""An older server's own requests, which become `input_required` results of waiting calls."""

import logging
import os
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from msgspec import Raw

from ... import types
from ..._client.link import Exchange, LinkOptions, Outgoing
from ..._protocol.codec import encode
from ..._protocol.errors import INTERNAL_ERROR, METHOD_NOT_FOUND, InvalidResponse, RpcError, quoted
from ..._protocol.jsonrpc import Message, encode_error, encode_result
from ..mailbox import Mailbox
from .revisions import CONVERSATIONS

logger = logging.getLogger("mcp_trio.client")


class Questions:
    def __init__(
        self,
        options: LinkOptions,
        post: Callable[[bytes], Awaitable[None]],
        in_background: Callable[[Callable[[], Awaitable[None]]], None],
    ) -> None:
        self._options = options
        self._post = post
        self._in_background = in_background
        self._calls: dict[Mailbox, int] = {}  # how many questions each has had, oldest call first
        self._asking: dict[str, tuple[Mailbox, Message]] = {}
        self._guesses_askers = False

    def follow(self, request: Outgoing, mailbox: Mailbox) -> Exchange:
        """The exchange of a request that has just been sent."""
        if request.method in CONVERSATIONS:
            self._calls[mailbox] = 0
        return _OldExchange(self, mailbox)

    async def resume(self, request: Outgoing) -> Exchange | None:
        """If a request is a retry, send its answer, and go on with the call that asked."""
        if not (asking := self._asking.pop(request.params.get("requestState", ""), None)):
            return None
        mailbox, question = asking
        self._calls[mailbox] = self._calls.pop(mailbox, 0)  # it is the latest again
        try:
            await self._post(_response(question, request.params.get("inputResponses", {})))
        except BaseException:
            self.let_go(mailbox)
            raise
        return _OldExchange(self, mailbox)

    def abandon(self, request_state: str) -> None:
        if asking := self._asking.pop(request_state, None):
            mailbox, question = asking
            self.let_go(mailbox)
            if self._guesses_askers and not all(call.ended for call in self._calls):
                self._in_background(partial(self._answer_alone, question))  # it may be another's
            else:
                self._refuse(question, INTERNAL_ERROR, "The call was abandoned")

    def take(self, message: Message, origin: Mailbox | None) -> None:
        if _as_question(message) is None:
            self._refuse(message, METHOD_NOT_FOUND, f"Cannot answer {quoted(message.method)}")
            return
        self._guesses_askers |= origin is None
        if call := origin if origin in self._calls else self._carrier():
            self._calls[call] += 1
            call.put(message, 0)
        else:
            self._in_background(partial(self._answer_alone, message))

    def suspend(self, mailbox: Mailbox, message: Message) -> Message:
        """Keep a call open while its caller answers, and return the result that asks it to."""
        if len(self._asking) >= self._options.limits.max_parked_calls:
            self.abandon(next(iter(self._asking)))
        state = os.urandom(16).hex()  # behind a bridge, many callers share this link
        self._asking[state] = (mailbox, message)
        question = _as_question(message)
        assert question is not None
        result = types.InputRequiredResult({"question": question}, state)
        return Message("2.0", result=Raw(encode(result)))

    def let_go(self, mailbox: Mailbox) -> None:
        self._calls.pop(mailbox, None)
        unread = mailbox.unread()
        mailbox.close()
        for message in unread:
            if message.method and message.id is not None:  # it may have been another call's
                self.take(message, None)

    def _carrier(self) -> Mailbox | None:
        """A call to put a question of unknown origin to: the callbacks are the whole client's.

        Questions are spread, so that no call uses up its rounds on those of others.
        """
        answering = {mailbox for mailbox, _ in self._asking.values()}
        waiting = [call for call in reversed(self._calls) if not (call.ended or call.full)]
        return min(waiting, key=lambda call: (call in answering, self._calls[call]), default=None)

    async def _answer_alone(self, message: Message) -> None:
        question, answer = _as_question(message), self._options.answer
        try:
            if answer is None or question is None:
                raise InvalidResponse("No call is open that could answer")
            responses = await answer({"question": question})
        except Exception as error:
            logger.warning("Could not answer the server's %s", message.method, exc_info=error)
            self._refuse(message, INTERNAL_ERROR, "The client could not answer")
        else:
            await self._post(_response(message, responses))

    def _refuse(self, message: Message, code: int, text: str) -> None:
        refusal = encode_error(message.id, RpcError(code, text))
        self._in_background(partial(self._post, refusal))


class _OldExchange:
    def __init__(self, questions: Questions, mailbox: Mailbox) -> None:
        self._questions = questions
        self._mailbox = mailbox
        self._suspended = False

    async def receive(self) -> Message:
        message = await self._mailbox.receive()
        if message.method is None or message.id is None:
            return message
        self._suspended = True
        return self._questions.suspend(self._mailbox, message)

    def close(self) -> None:
        if not self._suspended:
            self._questions.let_go(self._mailbox)


def _as_question(message: Message) -> types.InputRequest | None:
    try:
        fields = {"method": message.method, "params": message.params}
        question: types.InputRequest = msgspec.convert(fields, types.InputRequest)
    except msgspec.ValidationError:
        return None
    return question


def _response(message: Message, responses: types.JsonObject) -> bytes:
    """The answer to a server's request. In that era, the client filled in a form's defaults."""
    assert message.id is not None
    answer = responses.get("question")
    if not isinstance(answer, dict):
        return encode_error(message.id, RpcError(INTERNAL_ERROR, "The client gave no answer"))
    question = _as_question(message)
    if isinstance(question, types.ElicitRequest) and answer.get("action") == "accept":
        fields = (question.params.requested_schema or {}).get("properties")
        if isinstance(fields, dict):
            defaults = {
                name: field["default"]
                for name, field in fields.items()
                if isinstance(field, dict) and "default" in field
            }
            answer = {**answer, "content": defaults | (answer.get("content") or {})}
    return encode_result(message.id, answer)
