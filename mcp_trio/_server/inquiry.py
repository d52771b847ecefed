"""The open questions of one call that asks from inside its handler."""

from collections.abc import Sequence
from typing import Any

import trio

from .._protocol.capabilities import require_capabilities
from .._protocol.errors import INTERNAL_ERROR, Declined, RpcError, over_limit, quoted
from ..types import InputRequest, JsonObject
from .call import Call
from .failures import logger
from .questions import Question, capabilities_for


class _Asked:
    def __init__(self, question: Question[Any]) -> None:
        self.question = question
        self.settled = trio.Event()
        self.answer: Any = None
        self.error: Exception | None = None

    def settle(self, answer: Any = None, error: Exception | None = None) -> None:
        self.answer, self.error = answer, error
        self.settled.set()


class Inquiry:
    """Sends questions by parking the call, or through its task if it has become one."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._open: dict[str, _Asked] = {}
        self._keys_used = 0
        self._resumed: trio.Event | None = None

    @property
    def requests(self) -> dict[str, InputRequest]:
        return {key: asked.question.request for key, asked in self._open.items()}

    async def ask(self, questions: Sequence[Question[Any]]) -> list[Any]:
        threads = self._check_may_wait()
        mine = [_Asked(question) for question in questions]
        for asked in mine:
            self._add(asked)
        self._call.core.waiting_threads += threads
        try:
            await trio.lowlevel.checkpoint()  # tasks that ask at the same time share a round
            self.send()
            for asked in mine:
                await asked.settled.wait()
                if asked.error:
                    raise asked.error
        finally:
            self._call.core.waiting_threads -= threads
            self._open = {key: asked for key, asked in self._open.items() if asked not in mine}
            if self._call.task:
                self._call.task.show_questions(self.requests)
        return [asked.answer for asked in mine]

    def answer(self, responses: JsonObject) -> None:
        """Take the answers that are valid, and ask again for the rest."""
        if self._resumed is not None:
            self._resumed.set()
            self._resumed = None
        for key in self._open.keys() & responses.keys():
            asked = self._open.pop(key)
            try:
                asked.settle(asked.question.read(responses[key]))
            except Declined as refusal:
                asked.settle(error=refusal)
            except ValueError as error:
                logger.info("Asking again, as the answer did not fit: %s", quoted(str(error)))
                # A task never repeats a key that has been answered.
                self._add(asked, None if self._call.task else key)
            except Exception as error:  # the form's own validation is the handler's code
                asked.settle(error=error)
        self.send()

    def send(self) -> None:
        """Put the open questions to the client, unless it already has a round of them."""
        call, requests = self._call, self.requests
        try:
            require_capabilities(capabilities_for(requests.values()), call.round.meta.capabilities)
            if call.task:
                call.task.show_questions(requests)
            elif requests and call.round.reply:
                call.core.parked.park(call, requests)
                self._resumed = trio.Event()
        except RpcError as refusal:
            self._fail(refusal)

    async def unparked(self) -> None:
        """Wait for the client's retry: a handler that stopped waiting still owes it a result."""
        while self._resumed is not None:
            await self._resumed.wait()

    def abandon(self) -> None:
        """The call has ended. Wake whoever was given its context, and waits outside its scope."""
        self._call.core.parked.forget(self._call)
        self._fail(_call_ended())

    def _check_may_wait(self) -> int:
        """Return how many worker threads waiting would hold."""
        core, handler = self._call.core, self._call.handler
        if self._call.ended:
            raise _call_ended()
        if core.stateless:
            advice = "return InputRequired(...) instead"
            raise RpcError(INTERNAL_ERROR, f"A stateless server cannot park a call: {advice}")
        if handler is None or not handler.may_ask:
            raise RuntimeError("Only a tool, a prompt or a resource can ask the client")
        if handler.in_thread and core.waiting_threads >= max(1, core.limits.max_threads // 2):
            what = "Half of the threads are waiting for answers"
            raise over_limit(what, "max_threads", core.limits.max_threads)
        return int(handler.in_thread)

    def _add(self, asked: _Asked, key: str | None = None) -> None:
        self._keys_used += 1
        self._open[key or f"q{self._keys_used}"] = asked

    def _fail(self, error: RpcError) -> None:
        for asked in self._open.values():
            asked.settle(error=error)
        self._open.clear()


def _call_ended() -> RpcError:
    return RpcError(INTERNAL_ERROR, "The call ended before its question was answered")
