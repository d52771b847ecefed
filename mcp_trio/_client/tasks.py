"""Following a call that the server has made a task of."""

from collections.abc import Callable
from typing import final

import msgspec
import trio

from .._protocol.errors import INTERNAL_ERROR, InvalidResponse, McpError, RpcError, quoted
from .._protocol.jsonrpc import ErrorObject
from ..types import CallToolResult, JsonObject, Task
from .answering import Answerer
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
        answerer: Answerer,
        options: CallOptions,
        check: Callable[[CallToolResult], None] = lambda result: None,
    ) -> None:
        self.id = id
        self._requester = requester
        self._answerer = answerer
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
        answered: set[str] = set()
        while (task := await self.status()).status in ("working", "input_required"):
            asked = task.input_requests or {}
            if new := {key: request for key, request in asked.items() if key not in answered}:
                await self.answer(await self._answerer.answer(new))
                answered = set(asked)
            else:
                interval = task.poll_interval_ms or _DEFAULT_POLL_MS
                await trio.sleep(min(max(interval, _MIN_POLL_MS), _MAX_POLL_MS) / 1000)
        return self._outcome(task)

    async def _result_or_cancel(self) -> CallToolResult:
        """For a caller who never sees the handle: giving up must stop the task."""
        try:
            return await self.result()
        except BaseException as error:
            if not isinstance(error, RpcError):
                with trio.move_on_after(_CANCEL_SECONDS, shield=True):
                    try:
                        await self.cancel()
                    except McpError:
                        pass  # the first error is the one to report
            raise

    async def _request(self, method: str, **params: object) -> msgspec.Raw:
        params["taskId"] = self.id
        return await self._requester.round_trip(method, params, self._options)

    def _outcome(self, task: Task) -> CallToolResult:
        try:
            if task.status == "completed":
                result = msgspec.convert(task.result, CallToolResult)
                self._check(result)
                return result
            sent = ErrorObject(INTERNAL_ERROR, f"The task was {task.status}")
            if task.error is not None:
                sent = msgspec.convert(task.error, ErrorObject)
        except msgspec.ValidationError as error:
            raise InvalidResponse(f"The task's outcome is invalid: {quoted(str(error))}") from None
        failure = RpcError(sent.code, sent.message, sent.data)
        failure.from_peer = True
        raise failure
