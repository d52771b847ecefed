"""The server under test: `python -m tests.soak.app SETTINGS [ADDRESS...]`, with JSON settings."""

import dataclasses
import json
import logging
import os
import sys
import time
from collections import Counter

import trio

from mcp_trio import Context, Limits, Running, Server, ServerTls, ToolError
from tests.checkpoints import NETWORK, is_secure, seem_older


def make_server(limits=None, older=False):
    server = Server("soak", limits=Limits(**limits or {}))
    if older:
        server.middleware(seem_older)
    events, hoard = Counter(), []

    @server.tool
    async def echo(text: str, times: int = 1) -> str:
        return text * times

    @server.tool
    def echo_in_thread(text: str) -> str:
        return text

    async def nap(text: str, seconds: float) -> str:
        await trio.sleep(seconds)
        return text

    server.add_tool(nap)
    server.add_tool(nap, name="nap_as_task", task="optional")
    server.add_tool(nap, name="nap_briefly", timeout=0.005)

    @server.tool
    def block(seconds: float) -> None:
        events["threads"] += 1
        time.sleep(seconds)

    @server.tool
    async def count(text: str, steps: int, ctx: Context) -> str:
        for step in range(1, steps + 1):
            await ctx.progress(step, message=text)
        return text

    @server.tool
    async def ask(text: str, ctx: Context, times: int = 1) -> str:
        for _ in range(times - 1):
            await ctx.elicit(text, str)
        return await ctx.elicit(text, str)

    @server.tool
    async def fail(text: str) -> None:
        raise ToolError(text)

    @server.tool
    async def touch(uri: str) -> None:
        server.notify_resource_updated(uri)

    @server.tool
    async def touch_all(uris: list[str]) -> None:
        for uri in uris:
            server.notify_resource_updated(uri)
            await trio.lowlevel.checkpoint()

    @server.tool
    async def have_prompts(count: int) -> None:
        """Add prompts until there are `count`, with `greet`."""
        while events["prompts"] + 1 < count:
            events["prompts"] += 1
            server.add_prompt(greet, name=f"greet{events['prompts']}")

    @server.tool
    async def hoard_descriptors(seconds: float) -> None:
        """Take every descriptor that is free, as a handler with a leak would."""
        try:
            while True:
                hoard.append(os.dup(2))
        except OSError:
            await trio.sleep(seconds)
        finally:
            while hoard:
                os.close(hoard.pop())

    @server.tool
    async def holdings(ctx: Context) -> dict[str, int]:
        held = dataclasses.asdict(Running(ctx._call.round.engine, []).statistics())
        return {**held, **events, "trio_tasks": trio.lowlevel.current_statistics().tasks_living}

    @server.resource("notes://{name}")
    async def note(name: str) -> str:
        return name

    @server.prompt
    async def greet(name: str) -> str:
        return name

    return server


def endpoint(address, pem, older):
    scheme = address.partition(":")[0]
    if scheme not in NETWORK:
        return address
    tls = ServerTls(pem.encode()) if is_secure(scheme) else None
    return NETWORK[scheme](address, tls=tls, **({"legacy": True} if older else {}))


def main(settings, *addresses):
    logging.basicConfig(format="%(levelname)s %(name)s %(message)s")
    settings = json.loads(settings)
    older = settings.get("older", False)
    server = make_server(settings.get("limits"), older)
    server.run(*(endpoint(address, settings.get("pem"), older) for address in addresses))


if __name__ == "__main__":
    main(*sys.argv[1:])
