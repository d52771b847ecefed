"""Running one check: serving the subject, connecting to it, and saying what went wrong."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MappingProxyType
from typing import Any, TypeVar, final

import trio

from .._client.client import Client
from .._nursery import open_background, open_nursery
from .._protocol.errors import McpError, quoted
from .._protocol.limits import Limits
from ..types import CallToolResult
from ._subject import Journal, Subject

E = TypeVar("E", bound=McpError)

# A check takes a fraction of a second. This only turns a hang into a failure.
_PATIENCE_SECONDS = 30


@final
@dataclass(frozen=True)
class Served:
    """A subject that is being served."""

    connect: Callable[..., AbstractAsyncContextManager[Client]]
    """Given options of `connect`, opens a new client, as `partial(connect, url)` does."""
    shutdown: Callable[[], object]
    """Begins a graceful shutdown, as `Running.shutdown` does."""


Start = Callable[[trio.Nursery, Subject], Awaitable[Served]]
Check = Callable[[Start], Awaitable[None]]

_checks: dict[str, Check] = {}

CHECKS: Mapping[str, Check] = MappingProxyType(_checks)
"""The contract, by name. `await check(start)` raises if the transport breaks it.

`await start(nursery, subject)` must serve the subject in that nursery and return a `Served`. The
nursery's tasks must end after `shutdown`, and cancelling them must stop the server at once.
"""


class Trial:
    """One check's server."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.stopped = trio.Event()
        self.serving = trio.CancelScope()
        self.served: Served

    def connect(self, **options: Any) -> AbstractAsyncContextManager[Client]:
        return self.served.connect(**options)

    @asynccontextmanager
    async def held(self, client: Client, call: int) -> AsyncIterator["HeldCall"]:
        """A call whose handler has started, and waits. Leaving cancels it if it is still open."""
        held = HeldCall(self.journal, call)
        async with open_background() as nursery:
            nursery.start_soon(held.run, client)
            await held.reaches("started")
            yield held

    async def serve(self, start: Start, subject: Subject, task_status: trio.TaskStatus) -> None:
        with self.serving:
            async with open_nursery() as nursery:
                self.served = await start(nursery, subject)
                task_status.started()
        self.stopped.set()


class HeldCall:
    def __init__(self, journal: Journal, call: int) -> None:
        self._journal = journal
        self._call = call
        self._ended = trio.Event()
        self._outcome: CallToolResult | McpError

    async def run(self, client: Client) -> None:
        try:
            self._outcome = await client.call_tool("hold", {"call": self._call})
        except McpError as error:
            self._outcome = error
            if not self._journal.has(self._call, "started"):
                raise
        self._ended.set()

    async def reaches(self, event: str) -> None:
        await self._journal.wait_for(self._call, event)

    async def result(self) -> CallToolResult:
        await self._ended.wait()
        if isinstance(self._outcome, McpError):
            raise self._outcome
        return self._outcome

    async def finish(self) -> None:
        """Let the handler return, and see that its own answer arrives."""
        self._journal.note(self._call, "released")
        expect((await self.result()).structured_content, {"result": self._call})


Body = Callable[[Trial], Awaitable[None]]


def check(**limits: Any) -> Callable[[Body], Body]:
    """Add a function to the contract. Its server gets these limits."""

    def register(body: Body) -> Body:
        async def run(start: Start) -> None:
            with TemporaryDirectory() as path, trio.move_on_after(_PATIENCE_SECONDS) as patience:
                trial, subject = Trial(Journal(Path(path))), Subject(Path(path), Limits(**limits))
                async with open_background() as nursery:
                    await nursery.start(trial.serve, start, subject)
                    await body(trial)
            if patience.cancelled_caught:
                raise AssertionError(f"Not so after {_PATIENCE_SECONDS} s: {body.__doc__}")

        run.__name__, run.__doc__ = body.__name__, body.__doc__
        _checks[body.__name__] = run
        return body

    return register


def expect(actual: object, wanted: object) -> None:
    if actual != wanted:
        raise AssertionError(f"Expected {quoted(wanted)}, and got {quoted(actual)}")


def expect_mention(text: object, words: str) -> None:
    if words not in str(text):
        raise AssertionError(f"Expected a mention of {words!r}, and got {quoted(text)}")


async def failure(kind: type[E], call: Awaitable[object]) -> E:
    try:
        outcome = await call
    except kind as error:
        return error
    raise AssertionError(f"Expected {kind.__name__}, and got {quoted(outcome)}")


async def expect_echo(client: Client, text: str = "still here") -> None:
    expect((await client.call_tool("echo", {"text": text})).text, text)
