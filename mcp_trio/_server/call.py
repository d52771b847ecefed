"""A call is one task with one cancel scope. A round is one request and its reply.

Most calls have a single round. One that asks a question or becomes a task ends its round early and
lives on, and a retry then binds a new round to it.
"""

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import trio
from msgspec import Raw

from .._protocol.budget import SMALL_MESSAGE_BYTES
from .._protocol.capabilities import RequestMeta, read_meta
from .._protocol.codec import encode
from .._protocol.errors import INTERNAL_ERROR, RpcError, over_limit, quoted
from .._protocol.jsonrpc import Message, Request, encode_error
from .._protocol.methods import LISTEN
from ..types import InputRequiredResult, JsonObject, Result
from .failures import as_rpc_error, failure_in
from .seam import Peer, Reply

if TYPE_CHECKING:
    from .engine import Engine
    from .handler import Handler
    from .inquiry import Inquiry
    from .tasks import ServerTask

access_logger = logging.getLogger("mcp_trio.access")

# Only a transport counts a reply against the budget, so few may wait for it, and only small ones.
_MAX_WAITING_REPLIES = 128


class Encoded(NamedTuple):
    """A result that is already JSON, and the type that would decode it."""

    kind: type[Any]
    json: Raw


Answer: TypeAlias = Result | JsonObject | Encoded


class Round:
    """One request, open until it is finished or cancelled. To a transport it is the `Handle`."""

    __slots__ = ("_opened_at", "call", "engine", "meta", "peer", "received", "reply", "request")

    meta: RequestMeta

    def __init__(self, engine: Engine, request: Request, peer: Peer, reply: Reply) -> None:
        self.engine = engine
        self.request = self.received = request
        """Middleware may replace `request`, but `received` stays as the client sent it."""
        self.peer = peer
        self.reply: Reply | None = reply
        self.call: Call | None = None
        self._opened_at = trio.current_time() if engine.core.access_log else 0.0
        engine.rounds.add(self)

    def begin(self) -> None:
        """Start its call, or refuse it."""
        lifetime = self.engine.lifetime
        try:
            self.meta = read_meta(self.request)
            if not lifetime.open:
                raise RpcError(INTERNAL_ERROR, "The server has stopped")
            call = Call(self)
        except Exception as failure:
            self.finish(as_rpc_error(failure, self.request))
        else:
            lifetime.nursery.start_soon(call.run, name="mcp_trio call")

    @property
    def backed_up(self) -> bool:
        return self.reply is not None and self.reply.backed_up

    async def drained(self) -> None:
        if self.reply and self.reply.backed_up:
            await self.reply.drained()

    def notify(self, frame: bytes) -> None:
        if self.reply:
            self.reply.notify(frame)

    def cancel(self) -> None:
        if self.reply:
            self.abandon()

    def abandon(self) -> None:
        """Cancel the call even if it has outlived this round, as nobody will come back for it."""
        self._close("cancelled")
        if self.call:
            self.call.scope.cancel()

    def abort(self) -> None:
        """Cancel the call from the server's side, and tell the transport."""
        reply = self.reply
        self.cancel()
        if reply:
            reply.finish(None)

    def finish(self, outcome: Answer | RpcError, *, with_others: bool = False) -> None:
        """Encode the reply, and send it: now, or `with_others` that are ready in this turn."""
        if self.reply is None:
            return
        id, core, error = self.request.id, self.engine.core, None
        try:
            if isinstance(outcome, RpcError):
                frame, error = encode_error(id, outcome), outcome
            else:
                frame = encode(Message("2.0", id, None, None, core.signed(outcome)))
                core.check_size(frame)
        except Exception as failure:
            error = as_rpc_error(failure, self.request)
            frame = encode_error(id, error)
            if self.call:  # it meant to live on, but its client cannot know how to come back
                self.call.scope.cancel()
        batch = self.engine.batch
        if with_others and len(frame) <= SMALL_MESSAGE_BYTES and len(batch) < _MAX_WAITING_REPLIES:
            batch.add(partial(self._deliver, frame, error), self.engine.lifetime.nursery)
        else:
            self._deliver(frame, error)

    def _deliver(self, frame: bytes, error: RpcError | None) -> None:
        if reply := self._close(error.code if error else "ok"):
            reply.finish(frame, error)

    def _close(self, ending: str | int) -> Reply | None:
        reply, self.reply = self.reply, None
        if reply:
            self.engine.rounds.discard(self)
            if self.engine.core.access_log:
                self._log(ending)
        return reply

    def _log(self, ending: str | int) -> None:
        request, peer = self.request, self.peer
        access_logger.info(
            "%s %s %s %s %s %.1f ms",
            peer.address or "-",
            quoted(peer.principal.subject) if peer.principal else "-",
            quoted(request.method),
            "-" if request.name is None else quoted(request.name),
            ending,
            (trio.current_time() - self._opened_at) * 1000,
        )


class Call:
    """The work that a request started. `round` is its latest round, which may be closed."""

    __slots__ = (
        "_counted",
        "_held_bytes",
        "core",
        "handler",
        "inquiry",
        "round",
        "scope",
        "strays",
        "task",
        "timer",
    )

    def __init__(self, round: Round) -> None:
        """Take a share of the server until `run` ends, or raise `RpcError` if there is none."""
        core = self.core = round.engine.core
        size = len(round.request.frame)
        self._counted = round.request.method != LISTEN  # those have a limit of their own
        self._held_bytes = size if size > SMALL_MESSAGE_BYTES else 0
        if core.running_calls >= (limit := core.limits.max_calls) and self._counted:
            raise over_limit("The server is too busy", "max_calls", limit)
        if self._held_bytes and not core.budget.has_room(size):
            raise core.budget.refusal()
        core.running_calls += self._counted
        core.budget.used += self._held_bytes
        self.scope = trio.CancelScope()
        self.timer: trio.CancelScope | None = None
        """Enforces the handler's `timeout=`, if it has one."""
        self.handler: Handler | None = None
        self.inquiry: Inquiry | None = None
        self.task: ServerTask | None = None
        self.strays: set[trio.CancelScope] | None = None
        """The scopes of what its thread has asked Trio to run, which are not inside `scope`."""
        self.round, round.call = round, self

    @property
    def ended(self) -> bool:
        return self.round.call is not self

    def bind(self, round: Round) -> None:
        self.round = round
        round.call = self

    async def run(self) -> None:
        """Work out the outcome and deliver it. No failure leaves this method."""
        outcome: Answer | RpcError | None = None
        try:
            with self.scope:
                if self.round.reply is None:  # cancelled before it began
                    return
                try:
                    outcome = await self.core.dispatch(self)
                except BaseException as error:
                    shown = self.handler.shown_errors if self.handler else ()
                    outcome = as_rpc_error(failure_in(error), self.round.request, shown)
                if self.inquiry:
                    await self.inquiry.unparked()
        finally:
            self._end(outcome)

    def _end(self, outcome: Answer | RpcError | None) -> None:
        self.core.running_calls -= self._counted
        self.core.budget.used -= self._held_bytes
        if self.inquiry:
            self.inquiry.abandon()
        if self.strays:
            for stray in self.strays:
                stray.cancel()
        if self.round.call is not self:  # handed to the call that it resumed
            return
        self.round.call = None
        if self.task:
            self.task.finish(outcome)
        elif outcome is None:
            self.round.abort()
        else:
            # A line of the access log needs this call's context variables, and so does the next
            # round, if it is started on an older client's behalf.
            needs_context = self.core.access_log or type(outcome) is InputRequiredResult
            others_run = self.core.running_calls > 0
            self.round.finish(outcome, with_others=others_run and not needs_context)
