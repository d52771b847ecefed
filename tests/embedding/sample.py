"""A server with one of everything, which tells what has happened to it in any thread."""

import threading
from dataclasses import dataclass
from typing import Annotated

import trio

from mcp_trio import Context, Header, RpcError, Server, ToolError


@dataclass
class Person:
    name: str


class Sample:
    def __init__(self, **options):
        self.lifespan_events = []
        self.hanging, self.cancelled = threading.Event(), threading.Event()
        server = self.server = Server("sample", "1.2", lifespan=self._lifespan, **options)

        @server.tool
        async def echo(text: str) -> str:
            return text

        @server.tool
        async def state(ctx: Context) -> str:
            return ctx.state

        @server.tool
        async def whoami(ctx: Context) -> str:
            return ctx.principal.subject

        @server.tool
        async def count(to: int, ctx: Context) -> None:
            for step in range(to):
                await ctx.progress(step + 1)
            await ctx.log("info", "counted")

        @server.tool
        async def greet(ctx: Context) -> str:
            return f"Hello, {(await ctx.elicit('Who?', Person)).name}"

        @server.tool(task=True)
        async def background() -> str:
            return "done"

        @server.tool
        async def hang() -> None:
            self.hanging.set()
            try:
                await trio.sleep_forever()
            finally:
                self.cancelled.set()

        @server.tool
        async def fail(on_purpose: bool = False) -> None:
            raise RpcError(7, "refused", {"why": 1}) if on_purpose else ToolError("failed")

        @server.tool
        async def route(region: Annotated[str, Header("Region")]) -> str:
            return region

        @server.resource("notes://{name}")
        async def note(name: str) -> str:
            return f"note {name}"

        @server.prompt
        async def review() -> str:
            return "Review it"

    async def _lifespan(self):
        self.lifespan_events.append("start")
        yield "ready"
        self.lifespan_events.append("stop")

    async def until(self, event):
        assert await trio.to_thread.run_sync(event.wait, 20)
