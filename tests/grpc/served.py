"""A small server for the gRPC and HTTP/2 tests, which records what became of its calls."""

from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import trio

from mcp_trio import Context, Header, Limits, RpcError, Server
from mcp_trio._protocol import meta
from mcp_trio._protocol.jsonrpc import encode_request
from mcp_trio._protocol.mirror import mirror_headers
from tests.serving import serving

META = {meta.VERSION: "2026-07-28", meta.CLIENT_CAPABILITIES: {}}


@dataclass
class Confirm:
    sure: bool


class App:
    def __init__(self, **limits):
        self.server = server = Server("app", version="1", limits=Limits(**limits))
        self.started = self.cancelled = self.reported = 0
        self.release = trio.Event()

        @server.tool
        async def add(a: int, b: int) -> int:
            return a + b

        @server.tool
        async def echo(text: str) -> str:
            return text

        @server.tool
        async def repeat(times: int) -> str:
            return "x" * times

        @server.tool
        async def wait() -> str:
            self.started += 1
            try:
                await self.release.wait()
            except trio.Cancelled:
                self.cancelled += 1
                raise
            return "released"

        @server.tool
        async def report(ctx: Context, steps: int, size: int = 0) -> str:
            for step in range(steps):
                await ctx.progress(step + 1, message="x" * size)
                self.reported += 1
            return "reported"

        @server.tool
        async def ask(ctx: Context) -> bool:
            return (await ctx.elicit("Sure?", Confirm)).sure

        @server.tool
        async def refuse(code: int) -> None:
            raise RpcError(code, "No: 100% é", {"why": "because"})

        @server.tool
        async def routed(region: Annotated[str, Header("Region")]) -> str:
            return region

        @server.tool
        async def whoami(ctx: Context) -> dict[str, Any]:
            return {"subject": ctx.principal and ctx.principal.subject, **ctx.headers}

        @server.resource("notes://fixed")
        async def fixed() -> bytes:
            return b"\x00\x01"

        @server.resource("notes://by/{name}")
        async def note(name: str) -> str:
            return f"note {name}"

        @server.prompt
        async def review(code: str) -> str:
            return f"Review {code}"

    @asynccontextmanager
    async def serving(self, *endpoints):
        """Serve for the length of a block, and give the first URL."""
        async with serving(self.server, *endpoints) as self.running:
            self.port = int(self.running.url.split("/")[2].rpartition(":")[2])
            yield self.running.url


def tool_call(name, arguments=None, **extra_meta):
    """The headers and the frame of a request."""
    params = {"name": name, "arguments": arguments or {}, "_meta": META | extra_meta}
    return mirror_headers("tools/call", params), encode_request(1, "tools/call", params)


async def text_of(client, name, arguments=None, **options):
    return (await client.call_tool(name, arguments, **options)).content[0].text
