"""The server that the replicas run. Each body that starts leaves a line in `runs.txt`."""

import os

import trio

from mcp_trio import Context, RateLimit, Server

server = Server("replicated")


def record(line):
    with open("runs.txt", "a") as file:
        file.write(f"{line}\n")


@server.tool
async def process(wait: float = 0) -> int:
    await trio.sleep(wait)
    return os.getpid()


@server.tool(rate_limit=RateLimit(1000))
async def limited() -> str:
    return "allowed"


@server.tool
async def touch(uri: str) -> None:
    server.notify_resource_updated(uri)


@server.tool
async def report(ctx: Context, ask: bool = False) -> str:
    """Does not end until the test has seen its progress."""
    if ask:
        await ctx.elicit("Ready?", str)
    await ctx.progress(1)
    while not await trio.Path("seen").exists():  # noqa: ASYNC110
        await trio.sleep(0.02)
    return "reported"


@server.tool
async def interview(number: int, ctx: Context) -> str:
    record(f"interview {number}")
    return f"{number} {await ctx.elicit('First?', str)} {await ctx.elicit('Second?', str)}"


@server.tool(task="required")
async def job(number: int, ctx: Context) -> str:
    record(f"job {number}")
    return f"{number} {await ctx.elicit('Only?', str)}"


@server.resource("notes://{name}")
async def note(name: str) -> str:
    return name
