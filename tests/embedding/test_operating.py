import logging
import re

import pytest
import trio
import trio.testing

from mcp_trio import Http, RpcError, Statistics, connect
from mcp_trio.auth import FixedTokens
from tests.auth.provider import http
from tests.embedding.sample import Sample

ANY_PORT = "http://127.0.0.1:0/mcp"


async def test_the_access_log_has_one_harmless_line_for_each_request(nursery, caplog):
    caplog.set_level(logging.INFO, "mcp_trio.access")
    endpoint = Http(ANY_PORT, auth=FixedTokens({"secret": "ada"}))
    running = await nursery.start(Sample(access_log=True).server.serve, endpoint)
    async with connect(running.urls[0], auth="secret") as client:
        await client.call_tool("echo", {"text": "private"})
        with pytest.raises(RpcError):
            await client.call_tool("a\nb")
    assert [re.sub(r" [\d.]+ ms$", "", line) for line in caplog.messages] == [
        "127.0.0.1 'ada' 'tools/call' 'echo' ok",
        "127.0.0.1 'ada' 'tools/call' 'a\\nb' -32602",
    ]


async def test_the_access_log_is_off_by_default(caplog):
    caplog.set_level(logging.INFO, "mcp_trio.access")
    async with connect(Sample().server) as client:
        await client.list_tools()
    assert caplog.messages == []


async def test_the_health_path_needs_no_token_or_known_host_and_fails_on_shutdown(nursery):
    sample = Sample()
    endpoint = Http(ANY_PORT, auth=FixedTokens({"secret": "ada"}), allowed_hosts=["127.0.0.1"])
    running = await nursery.start(sample.server.serve, endpoint)
    health = running.urls[0].replace("/mcp", "/healthz")
    assert (await http("GET", health)).status == 200
    port = int(health.split(":")[2].split("/")[0])
    async with await trio.open_tcp_stream("127.0.0.1", port) as balancer:
        request = b"GET /healthz HTTP/1.1\r\nHost: 10.0.0.7\r\n\r\n"
        await balancer.send_all(request + request[:-2])
        assert (await balancer.receive_some()).startswith(b"HTTP/1.1 200")
        running.shutdown()
        await balancer.send_all(b"\r\n")
        assert (await balancer.receive_some()).startswith(b"HTTP/1.1 503")


async def test_the_health_path_can_be_moved_or_turned_off(nursery):
    for path, statuses in ("/up", [200, 404]), (None, [404, 404]):
        running = await nursery.start(Sample().server.serve, Http(ANY_PORT, health_path=path))
        urls = [running.urls[0].replace("/mcp", other) for other in ("/up", "/healthz")]
        assert [(await http("GET", url)).status for url in urls] == statuses


async def test_statistics_count_what_is_open(nursery):
    sample = Sample()
    running = await nursery.start(sample.server.serve, "ws://127.0.0.1:0")
    assert running.statistics() == Statistics(0, 0, 0, 0, 0, 0)
    async with connect(running.urls[0], on_elicit=print) as client, client.listen(tools=True):
        await (await client.start_tool("background")).result()
        await client.request("tools/call", {"name": "greet"})
        async with trio.open_nursery() as calls:
            calls.start_soon(client.call_tool, "hang")
            await sample.until(sample.hanging)
            now = running.statistics()
            assert (now.connections, now.calls, now.subscriptions) == (1, 2, 1)
            assert (now.parked_calls, now.tasks) == (1, 1)
            assert now.buffered_bytes > 0  # the task's result
            calls.cancel_scope.cancel()
