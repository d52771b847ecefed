"""What a handler knows of its call, and can do besides returning."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    ParamSpec,
    TypeVar,
    Unpack,
    cast,
    final,
    get_args,
    overload,
)

import trio
from msgspec import Raw

from .._protocol.encoding import to_json
from .._protocol.jsonrpc import encode_notification
from .._protocol.methods import LOG, PROGRESS
from .._protocol.principal import Principal
from ..types import (
    ClientCapabilities,
    CreateMessageResult,
    Implementation,
    InputResponse,
    JsonObject,
    LoggingLevel,
    LogMessage,
    Progress,
    Root,
    SamplingMessage,
)
from .call import Call, Round
from .inquiry import Inquiry
from .questions import Elicit, Question, Roots, Sample, SamplingOptions

if TYPE_CHECKING:
    from .core import Core

P = ParamSpec("P")
T = TypeVar("T")
if TYPE_CHECKING:  # a default lets users write a bare `Context`
    import typing_extensions

    StateT = typing_extensions.TypeVar("StateT", covariant=True, default=Any)
else:
    StateT = TypeVar("StateT", covariant=True)

_SEVERITY = {level: rank for rank, level in enumerate(get_args(LoggingLevel))}
_CREDENTIAL_HEADERS = {"authorization", "proxy-authorization", "dpop", "cookie", "mcp-session-id"}


def wants_log(round: Round, level: str) -> bool:
    """Whether a round's client asked for log messages of this level."""
    wanted = round.meta.log_level
    return wanted is not None and _SEVERITY.get(level, -1) >= _SEVERITY[wanted]


@final
@dataclass(frozen=True, slots=True)
class ClientInfo:
    """What the client says of itself. Nobody has verified it."""

    info: Implementation | None
    capabilities: ClientCapabilities


@final
class Context(Generic[StateT]):
    """Given to the parameter of a handler that is annotated with it. It shows no transport."""

    __slots__ = ("_call", "_home", "_progress", "request_state", "responses")

    def __init__(
        self,
        call: Call,
        request_state: Any = None,
        responses: Mapping[str, InputResponse] | None = None,
        *,
        home: Core | None = None,
    ) -> None:
        self._call = call
        self._home = home or call.core
        self._progress = -math.inf
        self.request_state = request_state
        """On a retry after `InputRequired`, the `state` that was sealed into it."""
        self.responses: Mapping[str, InputResponse] = responses or {}
        """On a retry after `InputRequired`, the client's answers by key."""

    @property
    def state(self) -> StateT:
        """What the lifespan yielded."""
        states = self._call.round.engine.lifetime.states
        return cast(StateT, states.get(self._home, states.get(self._call.core)))

    @property
    def principal(self) -> Principal | None:
        """The verified caller, if the endpoint has `auth=`."""
        return self._call.round.peer.principal

    @property
    def client(self) -> ClientInfo:
        """The client's name and capabilities."""
        return ClientInfo(self._call.round.meta.client, self._call.round.meta.capabilities)

    @property
    def meta(self) -> JsonObject:
        """The request's `_meta`."""
        return self._call.round.request.meta or {}

    @property
    def headers(self) -> Mapping[str, str]:
        """The request's headers by lower-case name, without credentials. Empty if it has none."""
        headers = self._call.round.peer.headers
        return {name: value for name, value in headers.items() if name not in _CREDENTIAL_HEADERS}

    async def progress(
        self, progress: float, total: float | None = None, message: str | None = None
    ) -> None:
        """Report progress, if the client asked for it and it has increased.

        This then waits while the client is far behind. Cancelling that wait loses no report.
        """
        token = self._call.round.meta.progress_token
        if token is not None and self._progress < progress < math.inf:
            self._progress = progress
            total = total if total is None or math.isfinite(total) else None
            self._notify(PROGRESS, Progress(token, progress, total, message))
        await self._pace()

    async def log(self, level: LoggingLevel, data: Any, *, logger: str | None = None) -> None:
        """Send the client a log message, if it asked for this level. It waits like `progress`."""
        if level not in _SEVERITY:
            raise ValueError(f"{level!r} is not one of the levels {', '.join(_SEVERITY)}")
        round = self._call.round
        if wants_log(round, level):
            dropped = self._call.core.rate_limiter.admit_log(round)
            if dropped:
                summary = {"reason": "rate_limited", "dropped": dropped}
                loud_enough = "warning" if wants_log(round, "warning") else round.meta.log_level
                self._notify(LOG, LogMessage(cast(Any, loud_enough), summary, "rate_limit"))
            if dropped is not None:
                self._notify(LOG, LogMessage(level, Raw(to_json(data, "data")), logger))
        await self._pace()

    # These four are not `async def`, so that a `def` handler that calls one fails at once. It would
    # otherwise get a coroutine, which is true, and take that for consent.

    @overload
    def elicit(self, message: str, kind: type[T]) -> Coroutine[Any, Any, T]: ...
    @overload
    def elicit(
        self, message: str, kind: Any = None, *, url: str | None = None
    ) -> Coroutine[Any, Any, Any]: ...
    def elicit(
        self, message: str, kind: Any = None, *, url: str | None = None
    ) -> Coroutine[Any, Any, Any]:
        """Ask the user to fill in a form for `kind` (a type or a schema), or to visit `url`.

        The call is parked until the answer comes, and cancelled if none comes in `max_parked_age`.
        A refusal raises `Declined`. If only the wait is cancelled, the answer is thrown away.
        """
        _refuse_threads("elicit")
        return self._ask_one(Elicit(message, kind, url=url))

    def sample(
        self, messages: str | Sequence[SamplingMessage], **options: Unpack[SamplingOptions]
    ) -> Coroutine[Any, Any, CreateMessageResult]:
        """Ask the client's model. The call is parked as it is for `elicit`."""
        _refuse_threads("sample")
        return self._ask_one(Sample(messages, **options))

    def roots(self) -> Coroutine[Any, Any, list[Root]]:
        """Ask for the client's roots. The call is parked as it is for `elicit`."""
        _refuse_threads("roots")
        return self._ask_one(Roots())

    def ask(self, *questions: Question[Any]) -> Coroutine[Any, Any, list[Any]]:
        """Put several questions in one round, and return their answers in order."""
        _refuse_threads("ask")
        call = self._call
        call.inquiry = call.inquiry or Inquiry(call)
        return call.inquiry.ask(questions)

    async def start_task(self) -> bool:
        """Go on as a task, if the client can follow one. Returns whether this call now is one.

        If this is cancelled, no task has been made.
        """
        await trio.lowlevel.checkpoint()
        if self._call.inquiry:
            await self._call.inquiry.unparked()
        return self._call.core.tasks.start(self._call)

    def check_cancelled(self) -> None:
        """In a `def` handler, raise `trio.Cancelled` if nobody wants the result any more."""
        if not trio.lowlevel.in_trio_task():
            trio.from_thread.check_cancelled()

    def from_thread(
        self, method: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """In a `def` handler, wait for an async method: `ctx.from_thread(ctx.progress, 1)`.

        If the call is cancelled, so is the method, and this raises `trio.Cancelled`.
        """
        self.check_cancelled()
        try:
            return trio.from_thread.run(self._run_for_thread, partial(method, *args, **kwargs))
        finally:
            self.check_cancelled()

    async def _run_for_thread(self, work: Callable[[], Awaitable[T]]) -> T:
        """Trio runs this outside the call's scope, as the thread may be abandoned."""
        call = self._call
        if not call.ended:
            strays = call.strays = call.strays or set()
            with trio.CancelScope() as scope:
                strays.add(scope)
                try:
                    return await work()
                finally:
                    strays.discard(scope)
        raise RuntimeError("The call has ended")

    async def _ask_one(self, question: Question[T]) -> T:
        answers: list[T] = await self.ask(question)
        return answers[0]

    def _notify(self, method: str, params: Progress | LogMessage) -> None:
        frame = encode_notification(method, params)
        self._call.core.check_size(frame)
        self._call.round.notify(frame)

    async def _pace(self) -> None:
        await trio.lowlevel.checkpoint()
        await self._call.round.drained()


def _refuse_threads(method: str) -> None:
    if not trio.lowlevel.in_trio_run():
        raise RuntimeError(f"In a def handler, write ctx.from_thread(ctx.{method}, ...)")
