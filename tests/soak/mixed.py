"""Mixed calls over every transport, with random disconnects, cancellations and timeouts.

Each call carries a text of its own, which its reply must repeat. Our client would hide a second
reply, so one worker reads the wire itself.
"""

import itertools
import json
import os
import random
import sys
from collections import Counter
from contextlib import asynccontextmanager

import trio
import trio.testing

from mcp_trio import Command, RequestTimeout, connect
from mcp_trio._nursery import open_background, open_nursery
from mcp_trio.testing import request
from tests.checkpoints import NETWORK, OLDER
from tests.processes import ROOT
from tests.serving import text_of
from tests.soak.app import make_server
from tests.soak.rig import Process, app_argv, served

OLDER_SCHEMES = ("http", "ws", "unix")
# Parked calls, tasks and sessions that their clients abandon must be gone by the end.
LIMITS = {"max_parked_age": 5, "task_result_ttl": 5, "session_timeout": 5, "max_tasks": 8192}
KINDS = {
    "echo": 600,
    "thread": 50,
    "count": 50,
    "fail": 30,
    "prompt": 40,
    "resource": 40,
    "ask": 20,
    "task": 5,
    "listen": 10,
    "large": 3,
    "server timeout": 10,
    "cancel": 60,
    "timeout": 20,
}
# These cost a fraction of what the others do, so they take more of the calls.
_WEIGHTS = {"unix": 10, "stdio": 10, "memory": 10, "stream": 10, "raw": 60}
_CALLERS = 8
_WORKERS = 4
_MOST_FAILURES = 100


class Load:
    def __init__(self, seed, modern, older):
        self._random = random.Random(seed)
        self._modern, self._older = modern, older
        self._local = make_server(LIMITS)
        self._numbers = itertools.count()
        routes = [*modern.urls, *(f"older {one}" for one in older.urls)]
        self._routes = itertools.cycle([*routes, "stdio", "memory", "stream", "raw"])
        self.route_count = len(routes) + 4
        self.used = set()
        self.failures = []
        self.counts = Counter()

    async def run_until(self, calls, longest_visit):
        async def work():
            while self.counts["calls"] < calls and len(self.failures) < _MOST_FAILURES:
                route = next(self._routes)
                size = self._random.randint(1, longest_visit * _WEIGHTS.get(route, 1))
                chance = random.Random(self._random.random())
                self.used.add(route)
                try:
                    with trio.fail_after(120):
                        await (self._raw if route == "raw" else self._visit)(route, size, chance)
                except Exception as failure:
                    failure.add_note(f"over {route}")
                    self.failures.append(failure)
                    print(f"{route}: {failure!r:.300}", file=sys.stderr)

        async with open_nursery() as nursery:
            for _ in range(_WORKERS):
                nursery.start_soon(work)

    @asynccontextmanager
    async def _connect(self, route):
        options = {"on_elicit": lambda question: {"value": question.message}}
        async with open_background() as nursery:
            if route == "stdio":
                opening = connect(Command(app_argv(limits=LIMITS), cwd=ROOT), **options)
            elif route == "memory":
                opening = connect(self._local, **options)
            elif route == "stream":
                ours, theirs = trio.testing.memory_stream_pair()
                await nursery.start(self._local.serve, theirs)
                opening = connect(ours, **options)
            else:
                server = self._older if route.startswith("older") else self._modern
                opening = server.connect(route.removeprefix("older "), **options)
            async with opening as client:
                await client.discover(meta=OLDER)
                yield client

    async def _visit(self, route, size, chance):
        """Half of all visits end by a disconnect, with calls under way."""
        kinds, abrupt = chance.choices([*KINDS], [*KINDS.values()], k=size), chance.random() < 0.5

        async def call_until_done(client):
            while kinds:
                self.counts["calls"] += 1
                await self._call(client, kinds.pop(), route, chance)
            if abrupt:
                visit.cancel()

        with trio.CancelScope() as visit:
            async with self._connect(route) as client, open_nursery() as nursery:
                for _ in range(_CALLERS):
                    nursery.start_soon(call_until_done, client)
        self.counts["disconnects"] += abrupt

    async def _call(self, client, kind, route, chance):
        text = f"call-{next(self._numbers)}"

        async def tool(name, timeout=None, on_progress=None, **arguments):
            arguments["text"] = text
            options = {"timeout": timeout, "on_progress": on_progress}
            return text_of(await client.call_tool(name, arguments, **options))

        match kind:
            case "echo" | "ask" | "fail":
                reply = await tool(kind)
                assert reply == text, (kind, text, reply)
            case "thread":
                assert await tool("echo_in_thread") == text
            case "large":
                text *= chance.randint(5_000, 30_000)
                assert await tool("echo") == text
            case "count":
                reports = []
                assert await tool("count", on_progress=reports.append, steps=3) == text
                expected = [] if "typed" in route else [(1, text), (2, text), (3, text)]
                assert [(one.progress, one.message) for one in reports] == expected
            case "prompt":
                [message] = (await client.get_prompt("greet", {"name": text})).messages
                assert message.content.text == text
            case "resource":
                assert (await client.read_resource(f"notes://{text}")).contents[0].text == text
            case "task":
                assert await tool("nap_as_task", seconds=0.002) == text
            case "listen":
                async with client.listen(resources=[uri := f"notes://{text}"]) as events:
                    await client.call_tool("touch", {"uri": uri})
                    assert (await anext(events)).uri == uri
            case "server timeout":
                assert "timed out" in await tool("nap_briefly", seconds=60)
                self.counts["timeouts"] += 1
            case "timeout":
                try:
                    assert (
                        await tool("nap", timeout=0.005, seconds=chance.choice([0, 3600])) == text
                    )
                except RequestTimeout:
                    self.counts["timeouts"] += 1
            case "cancel":
                with trio.move_on_after(chance.random() / 100) as scope:
                    await self._call(client, chance.choice([*KINDS]), route, chance)
                self.counts["cancellations"] += scope.cancelled_caught

    async def _raw(self, route, size, chance):
        async with await self._modern.dial("unix") as stream:
            unread, cancelled = b"", set()
            for first in range(0, size, 100):
                owed, lines = set(), []
                for id in range(first, min(first + 100, size)):
                    arguments = {"text": str(id), "seconds": chance.choice([0, 0.002])}
                    lines.append(
                        request("tools/call", {"name": "nap", "arguments": arguments}, id=id)
                    )
                    (cancelled if chance.random() < 0.1 else owed).add(id)
                    if id in cancelled:
                        notice = {"method": "notifications/cancelled", "params": {"requestId": id}}
                        lines.append({"jsonrpc": "2.0", **notice})
                        self.counts["cancellations"] += 1
                await stream.send_all("".join(f"{json.dumps(one)}\n" for one in lines).encode())
                while owed:
                    data = await stream.receive_some()
                    assert data
                    *replies, unread = (unread + data).split(b"\n")
                    for reply in map(json.loads, replies):
                        assert reply["result"]["content"][0]["text"] == str(reply["id"])
                        (owed if reply["id"] in owed else cancelled).remove(reply["id"])
        self.counts["calls"] += size
        self.counts["of them raw"] += size


async def _at_rest(server):
    idle = {"connections": 1, "calls": 1, "subscriptions": 0, "parked_calls": 0, "tasks": 0}
    held = await server.until(lambda held: idle.items() <= held.items())
    assert not held["buffered_bytes"]
    return held["trio_tasks"]


async def _counts(servers):
    """Tasks, descriptors and children, of each server and then of this process."""
    tasks = [await _at_rest(server) for server in servers]
    tasks.append(trio.lowlevel.current_statistics().tasks_living)
    await trio.sleep(0.3)  # for the connection that asked to be closed
    processes = [*servers, Process(os.getpid())]
    return tasks, [one.descriptors() for one in processes], [one.children() for one in processes]


async def mixed_calls(short, seed, row):
    calls, visit = (12_000, 150) if short else (1_000_000, 1000)
    with (
        served("unix", *NETWORK, limits=LIMITS) as modern,
        served(*OLDER_SCHEMES, limits=LIMITS, older=True) as older,
    ):
        load, processes = Load(seed, modern, older), [modern, older, Process(os.getpid())]
        before, began = await _counts(processes[:2]), trio.current_time()
        await load.run_until(calls * (0.6 if short else 0.2), visit)
        warm = [one.memory() for one in processes]
        await load.run_until(calls, visit)
        seconds = trio.current_time() - began
        after = await _counts(processes[:2])
        final = [one.memory() for one in processes]
    counts = ", ".join(f"{count:,} {name}" for name, count in sorted(load.counts.items()))
    row("Mixed calls", f"{counts}; {len(load.used)} routes, {seconds:.0f} s")
    assert len(load.used) == load.route_count
    assert after == before, (before, after)
    row("Tasks, descriptors, children", "back at their starting counts, in servers and client")
    for name, start, end in zip(["server", "older-era server", "client"], warm, final, strict=True):
        row(f"Memory of the {name}", f"{start:.1f} MiB after warm-up, {end:.1f} MiB at the end")
    # The short form ends before the allocator has settled.
    growth = max(end / start for start, end in zip(warm, final, strict=True))
    if load.failures:
        raise ExceptionGroup("Some visits failed", load.failures)
    assert growth <= (1.25 if short else 1.1)
