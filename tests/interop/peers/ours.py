"""The server that other SDKs' clients use. Every peer's server has the same things."""

import sys

from mcp_trio import Context, Http, Server

server = Server("peer", version="1.0")
runs = []


@server.tool
async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


@server.tool
async def interview(ctx: Context) -> str:
    """Ask two questions."""
    runs.append(None)
    await ctx.progress(1, total=2)
    first, second = await ctx.elicit("First?", str), await ctx.elicit("Second?", str)
    return f"{first} {second} runs={len(runs)}"


@server.resource("notes://{name}")
def note(name: str) -> str:
    return f"note {name}"


@server.prompt
def review(code: str) -> str:
    return f"review {code}"


if __name__ == "__main__":
    http = Http("http://127.0.0.1:0/mcp", legacy="--legacy" in sys.argv)
    server.run(http if "--http" in sys.argv else "stdio")
