"""For asyncio programs. Cancelling a task cancels whatever it is waiting for on Trio."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec, Self, TypeVar, Unpack

import anyio
import trio

from .._client import connecting
from .._client.answering import invoke
from .._client.client import Client
from .._client.listening import Events
from .._client.tasks import TaskHandle
from .._nursery import call_soon
from .._server.server import Server
from .._transports.table import Servable, Target
from ..types import Event
from .errands import Errand, Portal, Visit, Work, lend, open_portal, with_callbacks_sent_home
from .remote import Crossing, Remote, RemoteEvents, Serving, open_serving

P = ParamSpec("P")
T = TypeVar("T")

_loop: ContextVar[asyncio.AbstractEventLoop] = ContextVar("mcp_trio asyncio loop")


class _Lookalike(Remote):
    """Its methods have the target's own signatures, so `isinstance` may take it for one."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)


class _AsyncEvents(RemoteEvents, _Lookalike):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not await self._crossing.call(self._fetch):
            raise StopAsyncIteration
        return self._kept.popleft()


_STAND_INS: dict[type, type[Remote]] = {
    Client: _Lookalike,
    Events: _AsyncEvents,
    Serving: _Lookalike,
    TaskHandle: _Lookalike,
}


class _Wait:
    """The asyncio side of one errand. Leaving early cancels the errand, and waits for its end."""

    def __init__(self, portal: Portal, work: Work) -> None:
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Visit | None] = asyncio.Queue()
        self._callback: anyio.CancelScope | None = None
        self._over = False
        self.errand = Errand(portal, partial(self._run, work), self._post)

    async def __aenter__(self) -> Self:
        self.errand.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._over:
            self.errand.cancel()
            with anyio.CancelScope(shield=True):  # Trio's own clean-up has deadlines
                while await self.next_visit():
                    pass

    async def next_visit(self) -> Visit | None:
        return None if self._over else await self._inbox.get()

    async def run_callback(self, visit: Visit) -> None:
        """It is cancelled if the errand ends first, as it does on a timeout."""
        try:
            with anyio.CancelScope() as self._callback:
                if not self._over:
                    visit.reply(await invoke(visit.subject, *visit.arguments))
        except Exception as error:
            visit.reply(error=error)

    async def _run(self, work: Work) -> Any:
        _loop.set(self._loop)
        return await work()

    def _post(self, visit: Visit | None) -> None:
        try:
            self._loop.call_soon_threadsafe(self._receive, visit)
        except RuntimeError:
            pass  # the loop has closed, so nobody is waiting

    def _receive(self, visit: Visit | None) -> None:
        self._inbox.put_nowait(visit)
        if visit is None:
            self._over = True
            if self._callback:
                self._callback.cancel()


class _Crossing(Crossing):
    stand_ins = _STAND_INS

    async def call(self, work: Work) -> Any:
        async with _Wait(self._portal, work) as wait:
            while visit := await wait.next_visit():
                await wait.run_callback(visit)
        return self.stand_in(wait.errand.outcome.result())

    @asynccontextmanager
    async def hold(self, manager: AbstractAsyncContextManager[Any]) -> AsyncIterator[Any]:
        async with _Wait(self._portal, partial(lend, manager, call_asyncio)) as wait:
            if visit := await wait.next_visit():
                try:
                    yield self.stand_in(visit.subject)
                except Exception:
                    await _give_back(visit, wait)
                    raise
                await _give_back(visit, wait)
        wait.errand.outcome.result()


async def _give_back(visit: Visit, wait: _Wait) -> None:
    visit.reply()
    await wait.next_visit()


@asynccontextmanager
async def connect(
    target: Target, **options: Unpack[connecting.ConnectOptions]
) -> AsyncIterator[Client]:
    """`mcp_trio.connect` for asyncio. Callbacks run in the task that made the call.

    Cancelling a call cancels it on the server. Cancelling the block closes the client.
    """
    manager = connecting.connect(target, **with_callbacks_sent_home({**options}))
    with open_portal() as portal:
        async with _Crossing(portal).hold(manager) as client:
            yield client


@asynccontextmanager
async def serve(server: Server, *endpoints: Servable) -> AsyncIterator[Serving]:
    """Serve for the length of a block. Leaving it is graceful, and cancelling it is immediate.

    Handlers run on Trio, and reach the program's own coroutines with `call_asyncio`.
    """
    with open_portal() as portal:
        async with _Crossing(portal).hold(open_serving(server, endpoints)) as serving:
            yield serving


async def call_asyncio(
    function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """In a handler, await `function` on the asyncio loop that opened the portal.

    Cancelling this cancels its asyncio task, and does not wait for that to finish.
    """
    if (loop := _loop.get(None)) is None:
        raise RuntimeError("call_asyncio works only under portal.serve or portal.connect")
    token, done = trio.lowlevel.current_trio_token(), trio.Event()
    work: Coroutine[Any, Any, T] = invoke(partial(function, *args, **kwargs))
    future = asyncio.run_coroutine_threadsafe(work, loop)
    future.add_done_callback(lambda _: call_soon(token, done.set))
    try:
        await done.wait()
    finally:
        future.cancel()
    return future.result()
