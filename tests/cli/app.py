"""The server that the command-line tests use."""

import os
from dataclasses import dataclass
from typing import Annotated, Literal

import trio
from msgspec import Meta

from mcp_trio import Context, Declined, RateLimit, Server, ToolError
from mcp_trio.types import ImageContent

HOSTILE = "a\x1b]0;title\x07\x9b2J\u202e[bold]b"

print("stray output on import")
server = Server("demo")


@server.tool
def add(a: int, b: int) -> int:
    """Add two integers.

    More than a table has room for.
    """
    os.write(1, b"stray output from a tool\n")
    return a + b


@server.tool
async def echo(
    text: str = "", ids: list[int] | None = None, on: bool = False, anything=None
) -> dict:
    return {"text": text, "ids": ids, "on": on, "anything": anything}


@server.tool(description=HOSTILE)
async def hostile(ctx: Context, fail: bool = False) -> str:
    await ctx.log("warning", HOSTILE)
    await ctx.progress(1, total=2, message=HOSTILE)
    if fail:
        raise ToolError(f"{HOSTILE}\nsecond line")
    return HOSTILE


@server.tool
async def work(ctx: Context, seconds: float) -> ImageContent:
    for step in range(4):
        await ctx.progress(step + 1, total=4, message=f"step {step + 1}")
        await trio.sleep(seconds / 4)
    return ImageContent(b"png", "image/png")


@dataclass
class Order:
    size: Literal["small", "large"]
    sure: bool
    count: Annotated[int, Meta(ge=1, description="How many you want.")] = 1


@server.tool
async def order(ctx: Context) -> str:
    try:
        return repr(await ctx.elicit("What will it be?", Order))
    except Declined as refusal:
        return refusal.action


@server.tool
async def visit(ctx: Context, url: str) -> str:
    try:
        await ctx.elicit("Sign the form", url=url)
    except Declined as refusal:
        return refusal.action
    return "signed"


@server.tool(scopes=["write"])
async def erase() -> str:
    return "erased"


@server.tool(rate_limit=RateLimit(1, period=3600))
async def once() -> None: ...


@server.tool
async def whoami(ctx: Context) -> list:
    return [ctx.principal.subject, sorted(ctx.principal.scopes), ctx.headers.get("x-team")]


@server.tool
async def touch(uri: str) -> None:
    server.notify_resource_updated(uri)


@server.resource("notes://{name}")
def note(name: str) -> str:
    """A note."""
    return f"note {name}\r\n"


@server.resource("files://logo")
def logo() -> bytes:
    return b"\x89PNG\x00"


@server.prompt
def review(code: str, tone: str = "kindly") -> str:
    return f"Review {code} {tone}"


if __name__ == "__main__":
    server.run()
