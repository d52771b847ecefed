"""FastMCP: stateless, JSON replies, uvloop, httptools, and no logging or banner."""

import asyncio

import uvloop
from fastmcp import FastMCP

from . import shared
from .shared import Job


def build(job: Job) -> FastMCP:
    server = FastMCP("benchmark")
    for name, function in shared.tools(job, asyncio.sleep):
        # By default FastMCP would send text twice, once as structured content.
        server.tool(function, name=name, **{"output_schema": None} if name == "echo" else {})
    return server


async def use(job: Job) -> None:
    from fastmcp import Client

    async with Client(build(job) if job["connect"] == "memory" else job["connect"]) as client:
        await shared.time_calls(job, client.call_tool_mcp)


if __name__ == "__main__":
    job = shared.read_job()
    if "connect" in job:
        uvloop.run(use(job))
    elif job["serve"] == "stdio":
        uvloop.run(build(job).run_stdio_async(show_banner=False, log_level="CRITICAL"))
    else:
        app = build(job).http_app(
            json_response=True, stateless_http=True, host_origin_protection=True
        )
        shared.serve_asgi(app, job)
