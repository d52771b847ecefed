"""Two replicas in processes of their own, on one Redis and behind nginx."""

import os
import signal
import subprocess
from collections import Counter
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import pytest
import trio

from mcp_trio import RpcError, connect
from mcp_trio._nursery import open_background
from tests.cli.running import MCP_TRIO
from tests.cluster.programs import Nginx, free_port
from tests.cluster.support import KEY, park
from tests.processes import listening
from tests.serving import eventually
from tests.tls.authority import client_tls

RUN = [*MCP_TRIO, "run", Path(__file__).with_name("app.py")]


def echo(question):
    return {"value": question.message}


class Cluster:
    def __init__(self, stack, folder, redis):
        self._stack, self._folder = stack, folder
        self._env = os.environ | {"MCP_TRIO_BACKEND": redis.url, "MCP_TRIO_STATE_KEYS": KEY}
        self.ports = [free_port(), free_port()]
        self.replicas = [self.start(port) for port in self.ports]
        self.nginx = stack.enter_context(Nginx(folder, self.ports))

    def start(self, port):
        options = ("--listen", f"http://127.0.0.1:{port}/mcp", "--trusted-proxy", "127.0.0.1")
        return self._stack.enter_context(listening(*RUN, *options, env=self._env, cwd=self._folder))

    def restart(self, index):
        self.replicas[index].terminate()
        assert self.replicas[index].wait(30) == 0
        self.replicas[index] = self.start(self.ports[index])

    def connect(self, index=None):
        """Through nginx, or straight to one replica."""
        if index is None:
            return connect(self.nginx.url, tls=client_tls(), on_elicit=echo)
        return connect(self.replicas[index].url, on_elicit=echo)

    def assert_spread(self, method, at_least):
        counts = Counter(self.nginx.upstreams_of(method))
        assert len(counts) == 2
        assert min(counts.values()) >= at_least


@pytest.fixture
def cluster(tmp_path, redis):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path, redis)


async def text_of(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error
    return result.content[0].text


async def test_one_event_reaches_every_listener_and_progress_is_not_buffered(cluster, tmp_path):
    with trio.fail_after(30):
        async with cluster.connect() as client, AsyncExitStack() as stack:
            streams = [
                await stack.enter_async_context(client.listen(resources=["notes://a"]))
                for _ in range(20)
            ]
            await client.call_tool("touch", {"uri": "notes://a"})
            assert [(await anext(events)).uri for events in streams] == ["notes://a"] * 20
            await stack.aclose()

            seen = tmp_path / "seen"
            for ask in False, True:  # round robin sends the retry to the other replica
                seen.unlink(missing_ok=True)
                result = await client.call_tool(
                    "report", {"ask": ask}, on_progress=lambda report: seen.touch(), timeout=10
                )
                assert result.content[0].text == "reported"
    cluster.assert_spread("subscriptions/listen", 10)


async def test_questions_and_tasks_finish_across_replicas_and_run_once(cluster, tmp_path):
    results, at_once = {}, trio.Semaphore(40)

    async def call(client, tool, number):
        async with at_once:
            results[f"{tool} {number}"] = await text_of(client, tool, number=number)

    async with cluster.connect() as client, trio.open_nursery() as nursery:
        for number in range(100):
            nursery.start_soon(call, client, "interview", number)
            nursery.start_soon(call, client, "job", number)
    assert results == {
        **{f"interview {number}": f"{number} First? Second?" for number in range(100)},
        **{f"job {number}": f"{number} Only?" for number in range(100)},
    }
    assert sorted((tmp_path / "runs.txt").read_text().splitlines()) == sorted(results)
    cluster.assert_spread("tools/call", 100)
    cluster.assert_spread("tasks/get", 40)
    cluster.assert_spread("tasks/update", 20)


async def test_a_rolling_restart_fails_no_plain_call(cluster):
    served_by = Counter()

    async def load(client):
        while True:
            served_by[int(await text_of(client, "process", wait=0.02))] += 1

    def both_are_serving():
        return all(served_by[replica.pid] > 20 for replica in cluster.replicas)

    with trio.fail_after(90):
        async with cluster.connect() as client, open_background() as nursery:
            for _ in range(8):
                nursery.start_soon(load, client)
            for index in 0, 1:
                await eventually(both_are_serving)
                await trio.to_thread.run_sync(cluster.restart, index)
            await eventually(both_are_serving)
    assert len(served_by) == 4


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_dead_replica_gives_errors_and_no_hang(cluster, redis, fate):
    # nginx itself would wait for a frozen replica, whose kernel still accepts connections.
    survivor = None if fate == signal.SIGKILL else 1
    with trio.fail_after(60):
        async with cluster.connect(0) as doomed, cluster.connect(survivor) as client:
            finished = await doomed.start_tool("job", {"number": 1})
            await finished.result()
            await eventually(lambda: redis.cli("KEYS", "*:task:*"))
            running = await doomed.start_tool("job", {"number": 2})
            parked = await park(doomed, "interview", number=3)
            resumed = await park(doomed, "report", ask=True)

            def strike(report):
                cluster.replicas[0].send_signal(fate)

            async with cluster.connect(1) as other, other.listen(tasks=[running.id]) as events:
                with pytest.raises(RpcError, match="worker stopped before it answered"):
                    await other.request("tools/call", resumed, on_progress=strike)
                with pytest.raises(RpcError, match="has stopped"):
                    _ = [event async for event in events]
            with pytest.raises(RpcError, match=r"has stopped\. Unknown or expired task"):
                await client.task(running.id).result()
            with pytest.raises(RpcError, match=r"has stopped.*Send the request again"):
                await client.request("tools/call", parked)
            assert (await client.task(finished.id).result()).content[0].text == "1 Only?"
            assert await text_of(client, "interview", number=4) == "4 First? Second?"


async def test_plain_calls_outlast_redis_and_all_recovers(cluster, redis):
    async def listen_on(client):
        async with client.listen(tools=True):
            return True

    with trio.fail_after(60):
        async with cluster.connect() as client, cluster.connect(0) as a, cluster.connect(1) as b:
            task = await a.start_tool("job", {"number": 1})
            parked = await park(a, "interview", number=2)
            async with client.listen(tools=True) as one, client.listen(tools=True) as other:
                redis.stop()
                for events in one, other:
                    with pytest.raises(RpcError, match="events may have been missed"):
                        await anext(events)

            pids = {int(await text_of(client, "process")) for _ in range(4)}
            assert pids == {replica.pid for replica in cluster.replicas}
            for refused in (
                lambda: client.call_tool("limited"),
                lambda: listen_on(client),
                lambda: b.request("tools/call", parked),
                b.task(task.id).status,
            ):
                with pytest.raises(RpcError, match="cannot reach its backend"):
                    await refused()

            redis.start()
            await eventually(lambda: listen_on(b), ignoring=RpcError)
            assert (await b.task(task.id).result()).content[0].text == "1 Only?"
            assert (await b.request("tools/call", parked))["resultType"] == "input_required"
            assert await text_of(client, "limited") == "allowed"
            async with b.listen(resources=["notes://a"]) as events:
                await a.call_tool("touch", {"uri": "notes://a"})
                assert (await anext(events)).uri == "notes://a"


async def test_workers_act_as_one_server_through_a_backend(redis, tmp_path):
    options = ("--listen", "http://127.0.0.1:0/mcp", "--workers", 2, "--backend", redis.url)
    with listening(*RUN, *options, cwd=tmp_path) as supervisor, trio.fail_after(60):
        async with AsyncExitStack() as stack:
            clients = {}  # each keeps its one connection, and so its worker
            while len(clients) < 2:
                client = await stack.enter_async_context(connect(supervisor.url, on_elicit=echo))
                if clients.setdefault(await text_of(client, "process"), client) is not client:
                    await client.aclose()
            one, other = clients.values()
            task = await one.start_tool("job", {"number": 1})
            assert (await other.task(task.id).result()).content[0].text == "1 Only?"
        supervisor.terminate()
        assert supervisor.wait(30) == 0


@pytest.mark.parametrize("workers", [[], ["--workers", "2"]])
def test_the_command_says_in_one_line_why_it_cannot_share(redis, workers):
    def last_words(*options):
        argv = [*RUN, "--listen", "http://127.0.0.1:0", *workers, *options]
        ended = subprocess.run(argv, capture_output=True, text=True, timeout=60)
        assert ended.returncode
        assert all(line.startswith("Error: ") for line in ended.stderr.splitlines())
        return ended.stderr

    assert "legacy=True (--legacy)" in last_words("--backend", redis.url, "--legacy")
    with listening(*RUN, "--listen", "http://127.0.0.1:0", "--backend", redis.url):
        assert "needs the same state_keys" in last_words("--backend", redis.url)
    redis.stop()
    assert "Cannot join Redis" in last_words("--backend", redis.url)
