"""The official Python SDK: stateless, JSON replies, uvloop, httptools and no logging."""

import asyncio
from functools import cache
from typing import Annotated, Any

import uvloop
from mcp import Client, StdioServerParameters
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

from . import shared
from .shared import Job


class Verifier:
    """The SDK has no JWT verifier. This one remembers its verdicts, as mcp_trio's does."""

    def __init__(self, key: str) -> None:
        import jwt

        @cache
        def verify(token: str) -> AccessToken:
            claims = jwt.decode(
                token, key, ["ES256"], issuer=shared.ISSUER, audience=shared.AUDIENCE
            )
            return AccessToken(
                token=token, client_id=claims["sub"], scopes=[], expires_at=claims["exp"]
            )

        self._verify = verify

    async def verify_token(self, token: str) -> AccessToken:
        return self._verify(token)


def build(job: Job) -> MCPServer:
    options: dict[str, Any] = {}
    if "public_key" in job:
        options["token_verifier"] = Verifier(job["public_key"])
        options["auth"] = AuthSettings(issuer_url=shared.ISSUER, resource_server_url=None)
    server = MCPServer("benchmark", log_level="CRITICAL", **options)
    for name, function in shared.tools(job, asyncio.sleep):
        # By default the SDK would send text twice, once as structured content.
        server.add_tool(function, name=name, structured_output=function is not shared.echo)
    shared.register_others(job, server)
    match job["feature"]:
        case "progress":

            @server.tool()
            async def count(steps: int, ctx: Context) -> int:
                for step in range(steps):
                    await ctx.report_progress(step + 1, steps)
                return steps

        case "schema":
            from jsonschema import Draft202012Validator

            # The SDK enforces no hand-written schema, so the handler uses the SDK's validator.
            validator = Draft202012Validator(shared.ORDERS_SCHEMA)

            @server.tool()
            async def store(orders: list[Any]) -> int:
                validator.validate({"orders": orders})
                return sum(order["id"] for order in orders)

        case "error":

            @server.tool()
            async def fail(text: str) -> str:
                raise ToolError(text)

        case "question":

            class Confirm(BaseModel):
                sure: bool

            async def ask() -> Elicit[Confirm]:
                return Elicit("Sure?", Confirm)

            @server.tool(structured_output=False)
            async def echo(text: str, answer: Annotated[Confirm, Resolve(ask)]) -> str:
                return text if answer.sure else ""

        case "listen":

            @server.resource(shared.WATCHED_URI)
            def watched() -> str:
                return ""

            @server.tool()
            async def touch(ctx: Context) -> str:
                await ctx.notify_resource_updated(shared.WATCHED_URI)
                return "done"

    return server


async def use(job: Job) -> None:
    target = job["connect"]
    if isinstance(target, list):
        target = StdioServerParameters(command=target[0], args=target[1:])
    elif target == "memory":
        target = build(job)
    async with Client(target) as client:
        await shared.time_calls(job, client.call_tool)


if __name__ == "__main__":
    job = shared.read_job()
    if "connect" in job:
        uvloop.run(use(job))
    elif job["serve"] == "stdio":
        uvloop.run(build(job).run_stdio_async())
    else:
        app = build(job).streamable_http_app(
            json_response=job["feature"] != "progress",  # a JSON reply drops the events
            stateless_http=True,
            max_request_body_size=shared.MAX_MESSAGE_BYTES,
        )
        shared.serve_asgi(app, job)
