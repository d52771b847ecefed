"""For programs with no event loop. Ctrl-C cancels whatever they are waiting for."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    final,
)

import trio

from .. import types
from .._client.client import Client
from .._client.connecting import ConnectOptions, connect
from .._client.listening import Events
from .._client.rounds import CallOptions
from .._client.tasks import TaskHandle
from .._server.running import Statistics
from .._server.server import Server
from .._transports.table import Servable, Target
from .jobs import Handoff, Job, Work, hold_open, open_portal, with_callbacks_in_caller
from .serving import Serving, open_serving
from .stand_ins import Caller, EventsStandIn, StandIn

if TYPE_CHECKING:  # each method's type is derived from the async one's
    P = ParamSpec("P")
    T = TypeVar("T")
    PageT = TypeVar("PageT", bound=types.PaginatedResult)
    _Method = Callable[Concatenate[Any, P], T]

    def _awaited(method: _Method[P, Awaitable[T]]) -> _Method[P, T]: ...

    def _giving(result: Callable[[], T], method: _Method[P, Any]) -> _Method[P, T]: ...


@final
class BlockingEvents(EventsStandIn):
    """The `Events` of a listen stream, for a plain `for` loop."""

    granted: types.SubscriptionFilter

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> types.Event:
        if not self._caller.call(self._fetch):
            raise StopIteration
        return self._kept.popleft()


@final
class BlockingTask(StandIn):
    """A `TaskHandle` whose methods block."""

    id: str
    if TYPE_CHECKING:
        answer = _awaited(TaskHandle.answer)
        cancel = _awaited(TaskHandle.cancel)
        result = _awaited(TaskHandle.result)
        status = _awaited(TaskHandle.status)


@final
class BlockingServing(StandIn):
    """A `Serving` whose `wait` blocks."""

    urls: list[str]
    if TYPE_CHECKING:
        wait = _awaited(Serving.wait)

        def shutdown(self) -> None: ...
        def statistics(self) -> Statistics: ...


if TYPE_CHECKING:

    def _events() -> AbstractContextManager[BlockingEvents]: ...
    def _outcome() -> types.CallToolResult | BlockingTask: ...
    def _task() -> BlockingTask: ...


@final
class BlockingClient(StandIn):
    """A `Client` whose methods block. Any thread may use it."""

    if TYPE_CHECKING:
        call_tool = _awaited(Client.call_tool)
        complete = _awaited(Client.complete)
        discover = _awaited(Client.discover)
        get_prompt = _awaited(Client.get_prompt)
        list_prompts = _awaited(Client.list_prompts)
        list_resource_templates = _awaited(Client.list_resource_templates)
        list_resources = _awaited(Client.list_resources)
        list_tools = _awaited(Client.list_tools)
        read_resource = _awaited(Client.read_resource)
        request = _awaited(Client.request)
        listen = _giving(_events, Client.listen)
        start_tool = _giving(_outcome, Client.start_tool)
        task = _giving(_task, Client.task)

        def page(
            self, kind: type[PageT], cursor: str | None = None, **options: Unpack[CallOptions]
        ) -> PageT: ...


class _BlockingCaller(Caller):
    stand_ins: ClassVar = {
        Client: BlockingClient,
        Events: BlockingEvents,
        Serving: BlockingServing,
        TaskHandle: BlockingTask,
    }

    def call(self, work: Work) -> Any:
        with self._job(work) as (job, inbox):
            while handoff := inbox.get():
                _run_callback(handoff)
        return self.stand_in(job.outcome.result())

    @contextmanager
    def hold(self, manager: AbstractAsyncContextManager[Any]) -> Iterator[Any]:
        in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)
        with self._job(partial(hold_open, manager, in_thread)) as (job, inbox):
            if handoff := inbox.get():
                try:
                    yield self.stand_in(handoff.value)
                finally:
                    handoff.reply()
                    inbox.get()
        job.outcome.result()

    @contextmanager
    def _job(self, work: Work) -> Iterator[tuple[Job, SimpleQueue[Handoff | None]]]:
        inbox: SimpleQueue[Handoff | None] = SimpleQueue()
        job = Job(self._portal, work, inbox.put)
        try:
            job.start()
            yield job, inbox
        finally:
            if not job.outcome.done():
                job.cancel()
                job.outcome.exception()


def _run_callback(handoff: Handoff) -> None:
    try:
        if inspect.iscoroutinefunction(handoff.value):
            raise TypeError(f"{handoff.value!r} is async, and a blocking program cannot await it")
        result = handoff.value(*handoff.arguments)
    except Exception as error:
        handoff.reply(error=error)
    else:
        handoff.reply(result)


@contextmanager
def connect_blocking(target: Target, **options: Unpack[ConnectOptions]) -> Iterator[BlockingClient]:
    """`mcp_trio.connect` for blocking code. Callbacks run in the thread that made the call.

    Ctrl-C during a call cancels it on the server, and leaves the client usable.
    """
    manager = connect(target, **with_callbacks_in_caller({**options}))
    with open_portal() as portal, _BlockingCaller(portal).hold(manager) as client:
        yield client


@contextmanager
def serve_blocking(server: Server, *endpoints: Servable) -> Iterator[BlockingServing]:
    """Serve in the background for the length of a block.

    Leaving it shuts down gracefully, and Ctrl-C during that stops at once.
    """
    with (
        open_portal() as portal,
        _BlockingCaller(portal).hold(open_serving(server, endpoints)) as serving,
    ):
        yield serving
