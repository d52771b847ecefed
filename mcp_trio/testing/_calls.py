"""The contract's checks of what a transport carries."""

from typing import Any

from .. import types
from .._client.tasks import TaskHandle
from .._nursery import open_nursery
from .._protocol.errors import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    McpError,
    ResourceNotFound,
    RpcError,
)
from .._protocol.limits import KIB, MIB, Limits
from .._protocol.version import PROTOCOL_VERSION
from ._subject import EVERY_BYTE, SECRET
from ._trial import Trial, check, expect, expect_echo, expect_mention, failure

_AWKWARD_TEXT = 'é 漢字 🦉 \ufeff \x00 \x1b \r\n \r \n\ndata: \x85 \u2028 \u2029 "\\" '
_ANSWERS: dict[str, Any] = {
    "on_elicit": lambda question: {"value": "Zoë"},
    "on_roots": lambda: ["file:///work"],
    "on_sample": lambda ask: types.CreateMessageResult("assistant", types.TextContent("hi"), "m"),
}
_INTERVIEW = "Zoë file:///work m, started 1"


@check(page_size=3)
async def results(trial: Trial) -> None:
    """Every kind of request gets its result."""
    async with trial.connect() as client:
        expect(PROTOCOL_VERSION in (await client.discover()).supported_versions, True)
        expect({"add", "confirm"} <= {tool.name for tool in await client.list_tools()}, True)
        expect((await client.call_tool("add", {"a": 2, "b": 3})).structured_content, {"result": 5})
        value = {"list": [1, -2.5, "three", True, None, {"nested": []}], "empty": {}}
        expect((await client.call_tool("reflect", {"value": value})).structured_content, value)
        expect([each.uri for each in await client.list_resources()], ["bytes://all"])
        expect([each.name for each in await client.list_resource_templates()], ["note"])
        expect((await client.read_resource("notes://a")).contents[0].text, "about a")
        expect((await client.read_resource("bytes://all")).contents[0].blob, EVERY_BYTE)
        expect([each.name for each in await client.list_prompts()], ["greet"])
        prompt = await client.get_prompt("greet", {"name": "you"})
        expect(prompt.messages, [types.PromptMessage("user", types.TextContent("Hello, you"))])
        expect((await client.complete("greet", "name", "a")).values, ["a1", "a2"])


@check()
async def errors(trial: Trial) -> None:
    """Errors keep their code, message and data, and the client goes on working."""
    async with trial.connect() as client:
        error = await failure(RpcError, client.call_tool("fail", {"how": "rpc"}))
        expect(error.args, (-31000, "on purpose", {"detail": [1, "two"]}))
        result = await client.call_tool("fail", {"how": "tool"})
        expect((result.is_error, result.text), (True, "on purpose"))
        result = await client.call_tool("fail", {"how": "crash"})
        expect((result.is_error, SECRET in result.text), (True, False))
        expect((await client.call_tool("add", {"a": "many"})).is_error, True)
        expect((await failure(RpcError, client.call_tool("absent"))).code, INVALID_PARAMS)
        expect((await failure(RpcError, client.request("absent/too"))).code, METHOD_NOT_FOUND)
        await failure(ResourceNotFound, client.read_resource("absent://as-well"))
        await expect_echo(client)


@check()
async def unicode(trial: Trial) -> None:
    """Any text arrives unchanged, in the body and in what headers mirror."""
    async with trial.connect() as client:
        await expect_echo(client, _AWKWARD_TEXT)
        await expect_echo(client, "é漢🦉" * 40_000)  # reads end inside characters
        result = await client.call_tool("mirrored", {"region": _AWKWARD_TEXT})
        expect(result.text, _AWKWARD_TEXT)
        expect((await client.read_resource("notes://漢字")).contents[0].text, "about 漢字")


@check()
async def large_messages(trial: Trial) -> None:
    """Large messages cross in both directions at once, with small ones between them."""
    async with trial.connect() as client, open_nursery() as nursery:
        for text in "a" * 3 * MIB, "small", "b" * 2 * MIB, "small too":
            nursery.start_soon(expect_echo, client, text)


@check()
async def big_integers(trial: Trial) -> None:
    """Integers that no float can hold arrive exactly."""
    async with trial.connect() as client:
        for number in 2**53 + 1, -(2**63) - 1, 10**30 + 1:
            result = await client.call_tool("add", {"a": number, "b": 2})
            expect(result.structured_content, {"result": number + 2})


@check()
async def progress(trial: Trial) -> None:
    """Each call gets its own progress, all of it, in order and before its result."""

    async def count(steps: int) -> None:
        seen: list[types.Progress] = []
        await client.call_tool("count", {"steps": steps}, on_progress=seen.append)
        wanted = [(step + 1, steps) for step in range(steps)]
        expect([(each.progress, each.total) for each in seen], wanted)

    async with trial.connect() as client, open_nursery() as nursery:
        for steps in 200, 100, 1:
            nursery.start_soon(count, steps)


@check()
async def logs(trial: Trial) -> None:
    """Log messages at the level that was asked for arrive in order, before the result."""
    seen: list[types.LogMessage] = []
    async with trial.connect(on_log=seen.append, log_level="info") as client:
        await client.call_tool("log")
    wanted = [("info", "first", None), ("error", {"second": 2}, "contract")]
    expect([(each.level, each.data, each.logger) for each in seen], wanted)


@check()
async def listen(trial: Trial) -> None:
    """Each listen stream gets the events that it asked for, and no others."""
    async with trial.connect() as client:
        async with client.listen(resources=["notes://a", "notes://b"]) as both:
            async with client.listen(resources=["notes://b"]) as one:
                expect(one.granted.resource_subscriptions, ["notes://b"])
                for name in "cab":
                    await client.call_tool("touch", {"uri": f"notes://{name}"})
                expect(await anext(one), types.ResourceUpdated("notes://b"))
            await client.call_tool("touch", {"uri": "notes://a"})
            for name in "aba":
                expect(await anext(both), types.ResourceUpdated(f"notes://{name}"))


@check()
async def concurrent_calls(trial: Trial) -> None:
    """Calls overtake one that is waiting, and each gets its own answer."""
    async with trial.connect() as client, trial.held(client, 1) as slow:
        async with open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(expect_echo, client, str(number))
        await slow.finish()


@check()
async def slow_callback(trial: Trial) -> None:
    """A callback that waits holds up no other call, and loses nothing."""
    seen: list[float] = []

    async def on_progress(report: types.Progress) -> None:
        if not seen:
            await expect_echo(client)
        seen.append(report.progress)

    async with trial.connect() as client:
        await client.call_tool("count", {"steps": 50}, on_progress=on_progress)
    expect(seen, list(range(1, 51)))


@check(max_message_bytes=128 * KIB)
async def message_limits(trial: Trial) -> None:
    """A message over either side's limit fails with its name, and the client goes on working."""
    async with trial.connect() as client:
        await expect_echo(client, "x" * 127 * KIB)
        too_large = client.call_tool("add", {"a": 1, "b": "é" * 65 * KIB})
        expect_mention(await failure(McpError, too_large), "max_message_bytes")
        await expect_echo(client)
    async with trial.connect(limits=Limits(max_message_bytes=32 * KIB)) as client:
        too_large = client.call_tool("echo", {"text": "é", "times": 17 * KIB})
        expect_mention(await failure(McpError, too_large), "max_message_bytes")
        await expect_echo(client)


@check(max_calls=2)
async def call_limit(trial: Trial) -> None:
    """Over the limit a call is refused, and a cancellation still gets through to make room."""
    async with trial.connect() as client, trial.held(client, 1) as first:
        async with trial.held(client, 2) as second:
            expect_mention(await failure(RpcError, expect_echo(client)), "max_calls")
        await second.reaches("cancelled")
        await expect_echo(client)
        await first.finish()


@check()
async def asking(trial: Trial) -> None:
    """A handler that asks three questions runs once."""
    async with trial.connect(**_ANSWERS) as client:
        expect((await client.call_tool("interview")).text, _INTERVIEW)


@check()
async def asking_with_state(trial: Trial) -> None:
    """`InputRequired` gets its answers and its state back."""
    async with trial.connect(**_ANSWERS) as client:
        expect((await client.call_tool("confirm")).text, "Zoë é")


@check()
async def tasks(trial: Trial) -> None:
    """A task outlives its request, asks questions, gives its result, and can be cancelled."""
    journal = trial.journal
    async with trial.connect(**_ANSWERS) as client:
        expect((await client.call_tool("interview_as_task")).text, _INTERVIEW)
        kept, dropped = [await client.start_tool("hold_as_task", {"call": n}) for n in (1, 2)]
        if not (isinstance(kept, TaskHandle) and isinstance(dropped, TaskHandle)):
            raise AssertionError(f"Expected two tasks, and got {kept} and {dropped}")
        await dropped.cancel()
        await journal.wait_for(2, "cancelled")
        expect([(await task.status()).status for task in (kept, dropped)], ["working", "cancelled"])
        journal.note(1, "released")
        expect((await kept.result()).structured_content, {"result": 1})
