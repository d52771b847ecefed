"""mcp_trio, with its default settings."""

from dataclasses import dataclass
from typing import Any

import trio

import mcp_trio
from mcp_trio import Context, Server, ToolError

from . import shared
from .shared import Job


def build(job: Job) -> Server:
    server = Server("benchmark")
    for name, function in shared.tools(job, trio.sleep):
        server.add_tool(function, name=name)
    shared.register_others(job, server)
    match job["feature"]:
        case "progress":

            @server.tool
            async def count(steps: int, ctx: Context[None]) -> int:
                for step in range(steps):
                    await ctx.progress(step + 1, total=steps)
                return steps

        case "schema":

            @server.tool(input_schema=shared.ORDERS_SCHEMA)
            async def store(orders: list[Any]) -> int:
                return sum(order["id"] for order in orders)

        case "error":

            @server.tool
            async def fail(text: str) -> str:
                raise ToolError(text)

        case "question":

            @dataclass
            class Confirm:
                sure: bool

            @server.tool
            async def echo(text: str, ctx: Context[None]) -> str:
                return text if (await ctx.elicit("Sure?", Confirm)).sure else ""

        case "task":
            server.add_tool(shared.echo, task="required")
        case "listen":
            server.add_resource(shared.WATCHED_URI, lambda: "", name="watched")

            @server.tool
            async def touch() -> str:
                server.notify_resource_updated(shared.WATCHED_URI)
                return "done"

    return server


def endpoint(job: Job) -> Any:
    options: dict[str, Any] = {}
    if "certificate" in job:
        options["tls"] = mcp_trio.ServerTls(job["certificate"])
    if "public_key" in job:
        from mcp_trio.auth import JwtVerifier

        options["auth"] = JwtVerifier(shared.ISSUER, shared.AUDIENCE, keys=job["public_key"])
    if job["variant"] == "legacy" and job["serve"].startswith("http"):
        options["legacy"] = True
    return mcp_trio.Http(job["serve"], **options) if options else job["serve"]


async def use(job: Job, connect: Any) -> None:
    target = job["connect"]
    if isinstance(target, list):
        target = mcp_trio.Command(target)
    elif target == "memory":
        target = build(job)
    async with connect(target) as client:
        await shared.time_calls(job, client.call_tool)


if __name__ == "__main__":
    job = shared.read_job()
    if job["variant"] == "portal" and "connect" in job:
        import uvloop

        from mcp_trio import portal

        uvloop.run(use(job, portal.connect))
    elif "connect" in job:
        trio.run(use, job, mcp_trio.connect)
    elif job["variant"] == "asgi":
        from mcp_trio.asgi import AsgiApp

        shared.serve_asgi(AsgiApp(build(job)), job)
    else:
        build(job).run(endpoint(job))
