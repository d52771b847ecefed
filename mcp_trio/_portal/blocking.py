"""For programs with no event loop. Ctrl-C cancels whatever they are waiting for."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, final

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
from .errands import Errand, Visit, Work, lend, open_portal, with_callbacks_sent_home
from .remote import Crossing, Remote, RemoteEvents, Serving, open_serving

if TYPE_CHECKING:  # each method's type is derived from the async one's
    P = ParamSpec("P")
    T = TypeVar("T")
    PageT = TypeVar("PageT", bound=types.PaginatedResult)
    _Method = Callable[Concatenate[Any, P], T]

    def _awaited(method: _Method[P, Awaitable[T]]) -> _Method[P, T]: ...

    def _giving(result: Callable[[], T], method: _Method[P, Any]) -> _Method[P, T]: ...


@final
class BlockingEvents(RemoteEvents):
    """The `Events` of a listen stream, for a plain `for` loop."""

    granted: types.SubscriptionFilter

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> types.Event:
        if not self._crossing.call(self._fetch):
            raise StopIteration
        return self._kept.popleft()


@final
class BlockingTask(Remote):
    """A `TaskHandle` whose methods block."""

    id: str
    if TYPE_CHECKING:
        answer = _awaited(TaskHandle.answer)
        cancel = _awaited(TaskHandle.cancel)
        result = _awaited(TaskHandle.result)
        status = _awaited(TaskHandle.status)


@final
class BlockingServing(Remote):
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
class BlockingClient(Remote):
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


_STAND_INS: dict[type, type[Remote]] = {
    Client: BlockingClient,
    Events: BlockingEvents,
    Serving: BlockingServing,
    TaskHandle: BlockingTask,
}


class _Crossing(Crossing):
    stand_ins = _STAND_INS

    def call(self, work: Work) -> Any:
        with self._errand(work) as (errand, inbox):
            while visit := inbox.get():
                _run_callback(visit)
        return self.stand_in(errand.outcome.result())

    @contextmanager
    def hold(self, manager: AbstractAsyncContextManager[Any]) -> Iterator[Any]:
        in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)
        with self._errand(partial(lend, manager, in_thread)) as (errand, inbox):
            if visit := inbox.get():
                try:
                    yield self.stand_in(visit.subject)
                finally:
                    visit.reply()
                    inbox.get()
        errand.outcome.result()

    @contextmanager
    def _errand(self, work: Work) -> Iterator[tuple[Errand, SimpleQueue[Visit | None]]]:
        inbox: SimpleQueue[Visit | None] = SimpleQueue()
        errand = Errand(self._portal, work, inbox.put)
        try:
            errand.start()
            yield errand, inbox
        finally:
            if not errand.outcome.done():
                errand.cancel()
                errand.outcome.exception()


def _run_callback(visit: Visit) -> None:
    try:
        if inspect.iscoroutinefunction(visit.subject):
            raise TypeError(f"{visit.subject!r} is async, and a blocking program cannot await it")
        value = visit.subject(*visit.arguments)
    except Exception as error:
        visit.reply(error=error)
    else:
        visit.reply(value)


@contextmanager
def connect_blocking(target: Target, **options: Unpack[ConnectOptions]) -> Iterator[BlockingClient]:
    """`mcp_trio.connect` for blocking code. Callbacks run in the thread that made the call.

    Ctrl-C during a call cancels it on the server, and leaves the client usable.
    """
    manager = connect(target, **with_callbacks_sent_home({**options}))
    with open_portal() as portal, _Crossing(portal).hold(manager) as client:
        yield client


@contextmanager
def serve_blocking(server: Server, *endpoints: Servable) -> Iterator[BlockingServing]:
    """Serve in the background for the length of a block.

    Leaving it shuts down gracefully, and Ctrl-C during that stops at once.
    """
    with (
        open_portal() as portal,
        _Crossing(portal).hold(open_serving(server, endpoints)) as serving,
    ):
        yield serving
