"""The official Python SDK's server, on stdio or with `--http`."""

import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("peer", log_level="WARNING")


@server.tool()
async def add(a: int, b: int, ctx: Context) -> int:
    await ctx.report_progress(1, 2)
    return a + b


@server.resource("notes://{name}")
def note(name: str) -> str:
    return f"note {name}"


@server.prompt()
def review(code: str) -> str:
    return f"review {code}"


if "--http" in sys.argv:
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}/mcp", file=sys.stderr)
    config = uvicorn.Config(server.streamable_http_app(), log_level="warning")
    uvicorn.Server(config).run([listener])
else:
    server.run()
