"""The Tasks extension: calls that go on after their request, and are polled for their result."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import trio
from msgspec import Raw
from msgspec.structs import asdict, replace

from .._protocol.capabilities import TASKS, missing_capabilities, require_capabilities
from .._protocol.codec import decode, encode
from .._protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, RpcError, over_limit, quoted
from .._protocol.jsonrpc import ErrorObject, Request
from .._protocol.methods import CALL_TOOL, TASK_UPDATED
from ..types import CreateTaskResult, InputRequest, Result, Task
from .call import Answer, Call
from .failures import as_rpc_error
from .retries import responses_in
from .seam import Owner, Peer
from .shares import Shares
from .subscriptions import Change

if TYPE_CHECKING:
    from .core import Core
    from .handler import Handler

# A client is told to poll after a quarter of the task's age, within these bounds.
_MIN_POLL_MS, _MAX_POLL_MS = 10, 2000
_MAX_TTL_MS = 2**53 - 1

TASK_TOPIC_PREFIX = "task "


def task_topic(id: str, owner: Owner) -> str:
    """The owner is part of the topic, so nobody else can be listening to it."""
    return f"{TASK_TOPIC_PREFIX}{id} {owner!r}"


class ServerTask:
    """One task, from its creation until its result expires."""

    def __init__(self, call: Call, handler: Handler, running_time: float) -> None:
        self._core = call.core
        self._started = trio.current_time()
        self.call: Call | None = call
        self.id = call.core.backend.new_id()
        self.owner, self.caller = call.round.peer.owner, call.round.peer.caller
        self.handler = handler
        self.kept_bytes = 0
        self.expiry = trio.CancelScope()
        now = _timestamp()
        self._status = Task(self.id, "working", now, now, self._ttl_ms(running_time))

    @property
    def status(self) -> Task:
        age_ms = int((trio.current_time() - self._started) * 1000)
        interval = min(max(age_ms // 4, _MIN_POLL_MS), _MAX_POLL_MS)
        return replace(self._status, poll_interval_ms=interval)

    def as_change(self) -> Change:
        return _as_change(self.id, self.owner, encode(self.status))

    def show_questions(self, requests: dict[str, InputRequest]) -> None:
        if self.call and requests != (self._status.input_requests or {}):
            status = "input_required" if requests else "working"
            self._update(status=status, input_requests=requests or None)

    def cancel(self) -> None:
        if call := self.call:
            call.scope.cancel()
            self._end(call, status="cancelled")

    def finish(self, outcome: Answer | RpcError | None) -> None:
        if not (call := self.call):
            return
        try:
            result = self._keep(outcome, call)
        except Exception as failure:
            error = as_rpc_error(failure, call.round.request)
            fields = ErrorObject(error.code, error.message, error.data)
            self._end(call, status="failed", status_message=error.message, error=fields)
        else:
            self._end(call, status="completed", result=result)

    def _keep(self, outcome: Answer | RpcError | None, call: Call) -> Raw:
        core = self._core
        if outcome is None and call.scope.cancel_called:
            raise over_limit("The task ran too long", "task_timeout", core.limits.task_timeout)
        if outcome is None:
            raise RpcError(INTERNAL_ERROR, "The server stopped before the task finished")
        if isinstance(outcome, RpcError):
            encode(outcome.data)  # what cannot be sent must fail now, not on every poll
            raise outcome
        result = encode(core.signed(outcome))
        core.check_size(result)
        self.kept_bytes = len(result)
        core.budget.used += self.kept_bytes
        return Raw(result)

    def _end(self, call: Call, **changes: Any) -> None:
        self.call = None
        ttl_ms = self._ttl_ms(trio.current_time() - self._started)
        self._update(ttl_ms=ttl_ms, input_requests=None, **changes)
        self._core.backend.keep_task(self._status, self.owner, self.handler.scopes)
        self._core.tasks.expire_later(self, call.round.engine.lifetime.nursery)

    def _update(self, **changes: Any) -> None:
        self._status = replace(self._status, last_updated_at=_timestamp(), **changes)
        core = self._core
        if core.backend.shared or core.subscriptions.has_listeners(task_topic(self.id, self.owner)):
            core.publish(self.as_change())

    def _ttl_ms(self, running_time: float) -> int:
        return int(min((running_time + self._core.limits.task_result_ttl) * 1000, _MAX_TTL_MS))


class Tasks:
    """The table of tasks, and the methods that reach them."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._tasks: dict[str, ServerTask] = {}
        self._collected: dict[ServerTask, None] = {}  # their results were fetched; oldest first
        self._shares = Shares(core.limits.max_tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, call: Call) -> bool:
        """Make a task of a call, if its client can follow one."""
        round, limits = call.round, self._core.limits
        if round.request.method != CALL_TOOL or call.handler is None:
            raise RuntimeError("Only a tool can become a task")
        if call.task:
            return True
        if self._core.stateless or missing_capabilities(TASKS, round.meta.capabilities):
            return False
        if round.reply is None:
            return False
        while not self._shares.take(round.peer.caller):
            if not self._collected:
                raise over_limit("There are too many tasks", "max_tasks", limits.max_tasks)
            self._forget(next(iter(self._collected)))
        running_time = call.handler.timeout or limits.task_timeout
        if call.handler.timeout is None:
            call.scope.deadline = trio.current_time() + running_time
        task = call.task = ServerTask(call, call.handler, running_time)
        self._tasks[task.id] = task
        round.finish(CreateTaskResult(**asdict(task.status)))
        return True

    async def may_listen(self, id: str, call: Call) -> bool:
        """Whether the caller has such a task, on any worker. Too few scopes raise `RpcError`."""
        return bool(self.find(id, call.round.peer) or await self._remote_status(id, call))

    def find(self, id: str | None, peer: Peer) -> ServerTask | None:
        """A peer's own task. Its token must still have the scopes that the tool needs."""
        task = self._tasks.get(id or "")
        if task is None or task.owner != peer.owner:
            return None
        task.handler.check_scopes(peer)
        return task

    async def ending(self, id: str, call: Call) -> Change | None:
        """The last change of the caller's task, if it has ended. One that is gone raises."""
        if task := self._tasks.get(id):
            return None if task.call else task.as_change()
        if not (status := await self._remote_status(id, call)):
            raise _unknown(id)
        return status if status.is_last else None

    async def _remote_status(self, id: str, call: Call) -> Change | None:
        """Ask the worker that has the task, which checks its owner and scopes."""
        backend = self._core.backend
        if not backend.is_remote(id):
            return None
        request = Request.build(0, "tasks/get", {"taskId": id})
        try:
            status = await backend.relay(id, call, _unknown(id), request)
        except RpcError as error:
            if error.code != INVALID_PARAMS:
                raise
            return None
        return _as_change(id, call.round.peer.owner, status.json)

    async def serve(self, call: Call) -> Answer | None:
        """Answer `tasks/get`, `tasks/update` and `tasks/cancel`."""
        round, request = call.round, call.round.request
        require_capabilities(TASKS, round.meta.capabilities)
        if request.name and not self._core.backend.is_local(request.name):
            return await self._core.backend.relay(request.name, call, _unknown(request.name))
        await trio.lowlevel.checkpoint_if_cancelled()  # a cancelled server is forgetting its tasks
        return self.answer(request, round.peer)

    def answer(self, request: Request, peer: Peer) -> Result:
        """Answer for one of this worker's tasks, whichever worker took the request."""
        task = self.find(request.name, peer)
        if task is None:
            raise _unknown(request.name)
        if request.method == "tasks/get":
            if not task.call:
                self._collected[task] = None
            return task.status
        if request.method == "tasks/cancel":
            task.cancel()
        elif task.call and task.call.inquiry:
            task.call.inquiry.answer(responses_in(request))
        return Result()

    def expire_later(self, task: ServerTask, nursery: trio.Nursery) -> None:
        nursery.start_soon(self._expire, task, name="mcp_trio task result")

    async def _expire(self, task: ServerTask) -> None:
        try:
            with task.expiry:
                await trio.sleep(self._core.limits.task_result_ttl)
            self._core.backend.forget_task(task.id)  # not at shutdown, which it must outlast
        finally:
            self._forget(task)

    def _forget(self, task: ServerTask) -> None:
        if self._tasks.pop(task.id, None):
            self._collected.pop(task, None)
            self._shares.give_back(task.caller)
            self._core.budget.used -= task.kept_bytes
            task.expiry.cancel()


def _as_change(id: str, owner: Owner, status: bytes | Raw) -> Change:
    params = {k: v for k, v in decode(status).items() if k not in ("resultType", "_meta")}
    return Change(task_topic(id, owner), TASK_UPDATED, params)


def _unknown(id: str | None) -> RpcError:
    return RpcError(INVALID_PARAMS, f"Unknown or expired task: {quoted(id)}")


def _timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
