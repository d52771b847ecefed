"""The server that the contract is checked against.

It may be in another process, and out of reach when a check wants to know what became of a call. So
a handler says how far it has got by making empty files in a directory, its journal.
"""

import dataclasses
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, final

import trio

from .._protocol.errors import RpcError, ToolError
from .._protocol.limits import Limits
from .._server.context import Context
from .._server.questions import Elicit, InputRequired
from .._server.schemas import Header
from .._server.server import Server

EVERY_BYTE = bytes(range(256))
SECRET = "the text of an exception"

_POLL_SECONDS = 0.002


async def until(condition: Callable[[], object]) -> None:
    while not condition():  # noqa: ASYNC110 - it may be another process that makes it true
        await trio.sleep(_POLL_SECONDS)


class Journal:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def note(self, call: int, event: str) -> None:
        (self.directory / f"{call} {event}").touch()

    def has(self, call: int, event: str) -> bool:
        return (self.directory / f"{call} {event}").exists()

    async def wait_for(self, call: int, event: str) -> None:
        await until(lambda: self.has(call, event))


@final
class Subject:
    """What a check wants served."""

    def __init__(self, journal: Path, limits: Limits) -> None:
        self.server: Server = _build_server(Journal(journal), limits)
        """The server, for a transport that can serve it in this process."""
        self.argv: list[str] = [
            *(sys.executable, "-c", f"from {__name__} import main; main()"),
            *(str(journal), json.dumps(dataclasses.asdict(limits))),
        ]
        """A command that runs the same server: on stdio, or on the addresses that you append."""


def main() -> None:
    journal, limits, *addresses = sys.argv[1:]
    Subject(Path(journal), Limits(**json.loads(limits))).server.run(*addresses)


def _build_server(journal: Journal, limits: Limits) -> Server:
    server = Server("contract", "1.0", limits=limits)
    _add_answers(server)
    _add_waits(server, journal)
    _add_questions(server)
    return server


def _add_answers(server: Server) -> None:
    @server.tool
    async def add(a: int, b: int) -> int:
        return a + b

    @server.tool
    def echo(text: str, times: int = 1) -> str:
        return text * times

    @server.tool
    async def mirrored(region: Annotated[str, Header("Region")]) -> str:
        return region

    @server.tool
    async def reflect(value: dict[str, Any]) -> dict[str, Any]:
        return value

    @server.tool
    async def fail(how: str) -> str:
        if how == "rpc":
            raise RpcError(-31000, "on purpose", {"detail": [1, "two"]})
        raise ToolError("on purpose") if how == "tool" else RuntimeError(SECRET)

    @server.tool
    async def count(steps: int, ctx: Context[None]) -> int:
        for step in range(1, steps + 1):
            await ctx.progress(step, total=steps)
        return steps

    @server.tool
    async def log(ctx: Context[None]) -> None:
        await ctx.log("debug", "too quiet")
        await ctx.log("info", "first")
        await ctx.log("error", {"second": 2}, logger="contract")

    @server.tool
    async def touch(uri: str) -> None:
        server.notify_resource_updated(uri)

    @server.tool
    async def holdings(ctx: Context[None]) -> dict[str, int]:
        engine = ctx._call.round.engine
        return {
            "connections": engine.connections,
            "requests": len(engine.rounds),
            "calls": engine.core.running_calls,
            "subscriptions": engine.core.subscriptions.count,
            "buffered bytes": engine.budget.used,
            "Trio tasks": trio.lowlevel.current_statistics().tasks_living,
            "descriptors": 0 if sys.platform == "win32" else len(os.listdir("/dev/fd")),
        }

    @server.resource("notes://{name}")
    async def note(name: str) -> str:
        return f"about {name}"

    @server.resource("bytes://all")
    async def every_byte() -> bytes:
        return EVERY_BYTE

    @server.prompt
    async def greet(name: str) -> str:
        return f"Hello, {name}"

    @server.completion
    async def suggest(value: str) -> list[str]:
        return [f"{value}1", f"{value}2"]


def _add_waits(server: Server, journal: Journal) -> None:
    async def hold(call: int) -> int:
        journal.note(call, "started")
        try:
            await journal.wait_for(call, "released")
        except trio.Cancelled:
            journal.note(call, "cancelled")
            raise
        return call

    server.add_tool(hold)
    server.add_tool(hold, name="hold_briefly", timeout=0.05)
    server.add_tool(hold, name="hold_as_task", task="required")


def _add_questions(server: Server) -> None:
    starts: list[None] = []

    async def interview(ctx: Context[None]) -> str:
        starts.append(None)
        name = await ctx.elicit("Name?", str)
        [root] = await ctx.roots()
        said = await ctx.sample(name)
        return f"{name} {root.uri} {said.model}, started {len(starts)}"

    server.add_tool(interview)
    server.add_tool(interview, name="interview_as_task", task="required")

    @server.tool
    async def confirm(ctx: Context[None]) -> str | InputRequired:
        question = Elicit("Name?", str)
        if "name" not in ctx.responses:
            return InputRequired({"name": question}, state={"kept": "é"})
        return f"{question.read(ctx.responses['name'])} {ctx.request_state['kept']}"
