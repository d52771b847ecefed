"""Work that another thread has Trio do for it.

A job posts handoffs to its caller, and then `None` once it is over. A handoff is a callback for the
caller to run, or a value that it may use until it replies. So callbacks run in the caller's thread
or task, as they do on Trio. A caller that gives up cancels the job, and waits for its end.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

import trio
from anyio.from_thread import BlockingPortalProvider

from .._client.link import client_closed
from .._nursery import open_background

# One Trio thread serves all the blocks that are open, and ends with the last. Blocks may share a
# `Server`, a flow or a verifier, none of which is safe across threads.
_trio_threads: dict[int, BlockingPortalProvider] = {}  # by process id: a fork copies no thread

RunCallback = Callable[..., Awaitable[Any]]

_run_callback: ContextVar[RunCallback] = ContextVar("mcp_trio callbacks")

Work = Callable[[], Awaitable[Any]]


class Portal:
    """A nursery on the Trio thread, for the jobs of one client or server."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self.nursery = nursery
        self._token = trio.lowlevel.current_trio_token()

    def run_soon(self, function: Callable[..., object], *arguments: object) -> bool:
        """Return whether the Trio thread is still there to run it."""
        try:
            self._token.run_sync_soon(function, *arguments)
        except trio.RunFinishedError:
            return False
        return True


@contextmanager
def open_portal() -> Iterator[Portal]:
    if trio.lowlevel.in_trio_task():
        raise RuntimeError("This is Trio: use mcp_trio.connect and server.serve, with no portal")
    stack = ExitStack()
    try:
        provider = _trio_threads.setdefault(os.getpid(), BlockingPortalProvider("trio"))
        thread = stack.enter_context(provider)
        yield stack.enter_context(thread.wrap_async_context_manager(_hold_portal()))
    finally:
        stack.close()  # the caller's exception must not reach a thread that others share


@asynccontextmanager
async def _hold_portal() -> AsyncIterator[Portal]:
    async with open_background() as nursery:
        yield Portal(nursery)


class Handoff:
    def __init__(self, portal: Portal, value: Any, arguments: tuple[Any, ...]) -> None:
        self.value = value
        self.arguments = arguments
        self.answer: Future[Any] = Future()
        self.answered = trio.Event()
        self._portal = portal

    def reply(self, value: object = None, error: Exception | None = None) -> None:
        if error is None:
            self.answer.set_result(value)
        else:
            self.answer.set_exception(error)
        self._portal.run_soon(self.answered.set)


class Job:
    def __init__(
        self, portal: Portal, work: Work, post: Callable[[Handoff | None], object]
    ) -> None:
        self.outcome: Future[Any] = Future()
        self._portal = portal
        self._work = work
        self._post = post
        self._scope = trio.CancelScope()
        self._spawned = False

    def start(self) -> None:
        """The work sees the caller's context variables, its tracing span among them."""
        if not self._portal.run_soon(copy_context().run, self._spawn):
            self._end()

    def cancel(self) -> None:
        if not self._portal.run_soon(self._cancel):
            self._end()

    async def hand_off(self, value: Any, *arguments: Any) -> Any:
        handoff = Handoff(self._portal, value, arguments)
        self._post(handoff)
        await handoff.answered.wait()
        return handoff.answer.result()

    def _spawn(self) -> None:
        try:
            self._portal.nursery.start_soon(self._run, name="mcp_trio job")
            self._spawned = True
        except RuntimeError:  # the nursery has closed
            self._end()

    def _cancel(self) -> None:
        self._scope.cancel()
        if not self._spawned:  # Ctrl-C came before `start` was through
            self._end()

    async def _run(self) -> None:
        _run_callback.set(self.hand_off)
        try:
            with self._scope:
                self.outcome.set_result(await self._work())
        except Exception as error:
            self.outcome.set_exception(error)
        finally:
            self._end()

    def _end(self) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(client_closed())
        self._post(None)


async def hold_open(manager: AbstractAsyncContextManager[Any], elsewhere: RunCallback) -> None:
    """The work of a block: hold a context manager open while the caller has its value.

    The caller is busy in the block, so callbacks that no call is waiting for run `elsewhere`.
    """
    hand_off = _run_callback.get()
    _run_callback.set(elsewhere)
    async with manager as value:
        await hand_off(value)


def with_callbacks_in_caller(options: dict[str, Any]) -> dict[str, Any]:
    """The same options, with each `on_*` callback run by whoever made the call that needs it."""
    return {
        name: _in_caller(value) if name.startswith("on_") and callable(value) else value
        for name, value in options.items()
    }


def _in_caller(callback: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    return lambda *arguments: _run_callback.get()(callback, *arguments)
