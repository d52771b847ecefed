"""Workers of one server, all in the test's own process."""

from contextlib import asynccontextmanager

import trio

from mcp_trio import Context, Http, InputRequired, Server, connect
from mcp_trio._nursery import open_background
from mcp_trio.auth import FixedTokens, Principal

KEY, OTHER_KEY = "k" * 32, "n" * 32
TOKENS = {
    "ann": Principal("ann", scopes={"secrets"}, claims={"team": "red"}),
    "ann-without-scope": Principal("ann"),
    "bob": Principal("bob"),
}


class Worker:
    """A server, and what its handlers have seen."""

    def __init__(self, backend, name="app", state_keys=KEY, **options):
        self.server = server = Server(name, backend=backend, state_keys=state_keys, **options)
        self.release, self.cancelled = trio.Event(), trio.Event()
        self.steps = 0

        @server.tool
        async def add(a: int, b: int) -> int:
            return a + b

        @server.tool(scopes=["secrets"])
        async def greet(ctx: Context) -> dict:
            name = await ctx.elicit("Name?", str)
            return {"name": name, "claims": dict(ctx.principal.claims), "headers": ctx.headers}

        @server.tool
        async def count(ctx: Context, to: int, padding: int = 0, hold: bool = False) -> str:
            await ctx.elicit("Ready?", str)
            try:
                for self.steps in range(1, to + 1):
                    await ctx.progress(self.steps, message="x" * padding)
                if hold:
                    await self.release.wait()
            except trio.Cancelled:
                self.cancelled.set()
                raise
            return "counted"

        @server.tool
        async def sealed(ctx: Context) -> str:
            return ctx.request_state or InputRequired({}, state="opened")

        @server.tool(task="required")
        async def job(ctx: Context, size: int = 4, ask: bool = False, hold: bool = False) -> str:
            if hold:
                await self.release.wait()
            return await ctx.elicit("Name?", str) if ask else "x" * size

        server.add_tool(job, name="secret_job", task="required", scopes=["secrets"])

        @server.resource("notes://{name}")
        async def note(name: str) -> str:
            return name

    async def serve(self, auth, task_status):
        self.stopped = trio.Event()
        endpoint = Http("http://127.0.0.1:0/mcp", auth=auth or FixedTokens(TOKENS))
        await self.server.serve(endpoint, task_status=task_status)
        self.stopped.set()

    async def shut_down(self):
        self.running.shutdown()
        await self.stopped.wait()

    def connect(self, token="ann", **options):
        return connect(self.running.urls[0], auth=token, on_elicit=answer, **options)


@asynccontextmanager
async def serving(*workers, auth=None):
    with trio.fail_after(60):
        async with open_background() as nursery:
            for worker in dict.fromkeys(workers):
                worker.running = await nursery.start(worker.serve, auth)
            yield workers


def answer(question):
    return {"value": "Ann"}


async def park(client, tool, **arguments):
    """Start a call that asks a question, and give the parameters of its retry."""
    return await advance(client, {"name": tool, "arguments": arguments})


async def advance(client, params):
    asked = await client.request("tools/call", params)
    accepted = {"action": "accept", "content": answer(None)}
    responses = dict.fromkeys(asked.get("inputRequests", ()), accepted)
    return params | {"requestState": asked["requestState"], "inputResponses": responses}
