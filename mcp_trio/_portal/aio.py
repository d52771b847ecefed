"""For asyncio programs. Cancelling a task cancels whatever it is waiting for on Trio."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, ClassVar, ParamSpec, Self, TypeVar, Unpack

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
from .jobs import Handoff, Job, Portal, Work, hold_open, open_portal, with_callbacks_in_caller
from .serving import Serving, open_serving
from .stand_ins import Caller, EventsStandIn, StandIn

P = ParamSpec("P")
T = TypeVar("T")

asyncio_loop: ContextVar[asyncio.AbstractEventLoop] = ContextVar("mcp_trio asyncio loop")


class _AsyncStandIn(StandIn):
    """Its methods have the target's own signatures, so `isinstance` may take it for one."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)


class _AsyncEvents(EventsStandIn, _AsyncStandIn):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not await self._caller.call(self._fetch):
            raise StopAsyncIteration
        return self._kept.popleft()


class _Wait:
    """The asyncio side of one job. Leaving early cancels the job, and waits for its end."""

    def __init__(self, portal: Portal, work: Work) -> None:
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Handoff | None] = asyncio.Queue()
        self._callback: anyio.CancelScope | None = None
        self._over = False
        self.job = Job(portal, partial(self._run, work), self._post)

    async def __aenter__(self) -> Self:
        self.job.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._over:
            self.job.cancel()
            with anyio.CancelScope(shield=True):  # Trio's own clean-up has deadlines
                while await self.next_handoff():
                    pass

    async def next_handoff(self) -> Handoff | None:
        return None if self._over else await self._inbox.get()

    async def run_callback(self, handoff: Handoff) -> None:
        """It is cancelled if the job ends first, as it does on a timeout."""
        try:
            with anyio.CancelScope() as self._callback:
                if not self._over:
                    handoff.reply(await invoke(handoff.value, *handoff.arguments))
        except Exception as error:
            handoff.reply(error=error)

    async def _run(self, work: Work) -> Any:
        asyncio_loop.set(self._loop)
        return await work()

    def _post(self, handoff: Handoff | None) -> None:
        try:
            self._loop.call_soon_threadsafe(self._receive, handoff)
        except RuntimeError:
            pass  # the loop has closed, so nobody is waiting

    def _receive(self, handoff: Handoff | None) -> None:
        self._inbox.put_nowait(handoff)
        if handoff is None:
            self._over = True
            if self._callback:
                self._callback.cancel()


class AsyncioCaller(Caller):
    stand_ins: ClassVar = {
        Client: _AsyncStandIn,
        Events: _AsyncEvents,
        Serving: _AsyncStandIn,
        TaskHandle: _AsyncStandIn,
    }

    async def call(self, work: Work) -> Any:
        async with _Wait(self._portal, work) as wait:
            while handoff := await wait.next_handoff():
                await wait.run_callback(handoff)
        return self.stand_in(wait.job.outcome.result())

    @asynccontextmanager
    async def hold(self, manager: AbstractAsyncContextManager[Any]) -> AsyncIterator[Any]:
        async with _Wait(self._portal, partial(hold_open, manager, call_asyncio)) as wait:
            if handoff := await wait.next_handoff():
                try:
                    yield self.stand_in(handoff.value)
                except Exception:
                    await _release(handoff, wait)
                    raise
                await _release(handoff, wait)
        wait.job.outcome.result()


async def _release(handoff: Handoff, wait: _Wait) -> None:
    handoff.reply()
    await wait.next_handoff()


@asynccontextmanager
async def connect(
    target: Target, **options: Unpack[connecting.ConnectOptions]
) -> AsyncIterator[Client]:
    """`mcp_trio.connect` for asyncio. Callbacks run in the task that made the call.

    Cancelling a call cancels it on the server. Cancelling the block closes the client.
    """
    manager = connecting.connect(target, **with_callbacks_in_caller({**options}))
    with open_portal() as portal:
        async with AsyncioCaller(portal).hold(manager) as client:
            yield client


@asynccontextmanager
async def serve(server: Server, *endpoints: Servable) -> AsyncIterator[Serving]:
    """Serve for the length of a block. Leaving it is graceful, and cancelling it is immediate.

    Handlers run on Trio, and reach the program's own coroutines with `call_asyncio`.
    """
    with open_portal() as portal:
        async with AsyncioCaller(portal).hold(open_serving(server, endpoints)) as serving:
            yield serving


async def call_asyncio(
    function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """In a handler, await `function` on the asyncio loop of the portal or the ASGI server.

    Cancelling this cancels its asyncio task, and does not wait for that to finish.
    """
    if (loop := asyncio_loop.get(None)) is None:
        raise RuntimeError("call_asyncio works only under the portal, or an AsgiApp on asyncio")
    token, done = trio.lowlevel.current_trio_token(), trio.Event()
    work: Coroutine[Any, Any, T] = invoke(partial(function, *args, **kwargs))
    future = asyncio.run_coroutine_threadsafe(work, loop)
    future.add_done_callback(lambda _: call_soon(token, done.set))
    try:
        await done.wait()
    finally:
        future.cancel()
    return future.result()
