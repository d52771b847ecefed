"""Stand-ins for objects that live on the Trio thread. They know none of those objects' methods."""

import inspect
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ClassVar, final

import trio

from .._client.listening import Events
from .._nursery import open_nursery
from .._server.running import Running
from .._server.server import Server
from .._transports.table import Servable
from ..types import Event
from .errands import Portal, Work, with_callbacks_sent_home


class Crossing(ABC):
    """How one kind of program waits for Trio. Its results come back through `stand_in`."""

    stand_ins: ClassVar[dict[type, type["Remote"]]]

    def __init__(self, portal: Portal) -> None:
        self._portal = portal

    @abstractmethod
    def call(self, work: Work) -> Any: ...

    @abstractmethod
    def hold(self, manager: AbstractAsyncContextManager[Any]) -> Any: ...

    def stand_in(self, value: Any) -> Any:
        kind = self.stand_ins.get(type(value))
        return kind(value, self) if kind else value


class Remote:
    def __init__(self, target: Any, crossing: Crossing) -> None:
        self._target = target
        self._crossing = crossing

    def __repr__(self) -> str:
        return f"<portal to {self._target!r}>"

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._target) if not name.startswith("_")]

    def _member(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self._target, name)
        return wraps(member)(partial(self._invoke, member)) if inspect.ismethod(member) else member

    if not TYPE_CHECKING:  # a checker would take this to mean that every name exists
        __getattr__ = _member

    def _invoke(self, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        work = partial(method, *arguments, **with_callbacks_sent_home(options))
        if inspect.iscoroutinefunction(method):
            return self._crossing.call(work)
        value = work()  # no plain method needs the Trio thread
        if isinstance(value, AbstractAsyncContextManager):
            return self._crossing.hold(value)
        return self._crossing.stand_in(value)


class RemoteEvents(Remote):
    """An event is kept until the caller takes it, so a wait that is given up loses none."""

    def __init__(self, target: Events, crossing: Crossing) -> None:
        super().__init__(target, crossing)
        self._kept: deque[Event] = deque()

    async def _fetch(self) -> bool:
        if not self._kept and (event := await anext(self._target, None)) is not None:
            self._kept.append(event)
        return bool(self._kept)


@final
class Serving:
    """A server that is serving on the Trio thread: a `Running` that can be waited for."""

    def __init__(self, running: Running, stopped: trio.Event) -> None:
        self.urls = running.urls
        self.statistics = running.statistics
        self._running = running
        self._stopped = stopped

    def shutdown(self) -> None:
        """Begin a graceful shutdown, from any task or thread."""
        if not self._stopped.is_set():
            self._running.shutdown()

    async def wait(self) -> None:
        """Wait until the server has stopped: after `shutdown`, or when a stdio host has gone."""
        await self._stopped.wait()


@asynccontextmanager
async def open_serving(server: Server, endpoints: tuple[Servable, ...]) -> AsyncIterator[Serving]:
    stopped = trio.Event()

    async def serve(task_status: trio.TaskStatus[Running]) -> None:
        try:
            await server.serve(*endpoints, task_status=task_status)
        finally:
            stopped.set()

    async with open_nursery() as nursery:
        serving = Serving(await nursery.start(serve), stopped)
        yield serving
        serving.shutdown()
