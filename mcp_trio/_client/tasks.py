"""Following a call that the server has made a task of."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import final

import msgspec
import trio

from .._protocol.errors import INTERNAL_ERROR, InvalidResponse, McpError, RpcError, quoted
from .._protocol.jsonrpc import ErrorObject
from .._protocol.methods import UNFINISHED
from ..types import CallToolResult, JsonObject, Task
from .answering import keeps_asking
from .rounds import CallOptions, Requester, decode_result

_DEFAULT_POLL_MS, _MIN_POLL_MS, _MAX_POLL_MS = 1000, 10, 60_000
# For the server to hear that nobody is waiting for a task any more.
_CANCEL_SECONDS = 1


@final
class TaskHandle:
    """A task on the server. Keep its `id` to come back to it later with `client.task(id)`.

    Dropping the handle, or cancelling one of its methods, leaves the task running.
    """

    def __init__(
        self,
        id: str,
        requester: Requester,
        options: CallOptions,
        check: Callable[[CallToolResult], Awaitable[None]] | None = None,
    ) -> None:
        self.id = id
        self._requester = requester
        self._options: CallOptions = {**options, "on_progress": None}
        self._check = check

    def __repr__(self) -> str:
        return f"<TaskHandle {self.id!r}>"

    async def status(self) -> Task:
        """Where the task stands now."""
        return decode_result(await self._request("tasks/get"), Task)

    async def answer(self, responses: JsonObject) -> None:
        """Answer some of the questions in the task's `input_requests`, by key."""
        await self._request("tasks/update", inputResponses=responses)

    async def cancel(self) -> None:
        """Ask the server to stop the task."""
        await self._request("tasks/cancel")

    async def result(self) -> CallToolResult:
        """Poll until the task ends, answering its questions. If it fails, raise `RpcError`."""
        result = _outcome(await self._wait())
        if self._check:
            await self._check(result)
        return result

    async def _wait(self) -> Task:
        requester, rounds = self._requester, 0
        answered: set[str] = set()
        while (task := await self.status()).status in UNFINISHED:
            asked = task.input_requests or {}
            with requester.while_open():
                if new := {key: request for key, request in asked.items() if key not in answered}:
                    rounds += 1
                    if rounds > (limit := requester.limits.max_input_rounds):
                        raise keeps_asking(new, limit)
                    await self.answer(await requester.answerer.answer(new))
                    answered = set(asked)
                else:
                    interval = task.poll_interval_ms or _DEFAULT_POLL_MS
                    await trio.sleep(min(max(interval, _MIN_POLL_MS), _MAX_POLL_MS) / 1000)
        return task

    async def _request(self, method: str, **params: object) -> msgspec.Raw:
        params["taskId"] = self.id
        return await self._requester.round_trip(method, params, self._options)


async def follow(handle: TaskHandle) -> CallToolResult:
    """The result, for a caller who never sees the handle: giving up must stop the task."""
    try:
        task = await handle._wait()
    except BaseException:
        # The first error is the one to report.
        with trio.move_on_after(_CANCEL_SECONDS, shield=True), suppress(McpError):
            await handle.cancel()
        raise
    return _outcome(task)


def _outcome(task: Task) -> CallToolResult:
    try:
        if task.status == "completed":
            return msgspec.convert(task.result, CallToolResult)
        sent = ErrorObject(INTERNAL_ERROR, f"The task was {task.status}")
        if task.error is not None:
            sent = msgspec.convert(task.error, ErrorObject)
    except msgspec.ValidationError as error:
        raise InvalidResponse(f"The task's outcome is invalid: {quoted(str(error))}") from None
    failure = RpcError(sent.code, sent.message, sent.data)
    failure.from_peer = True
    raise failure
