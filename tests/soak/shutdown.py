"""SIGTERM, with everything that could hold a shutdown up."""

import trio

from mcp_trio import ConnectionLost, Limits, McpError
from mcp_trio._nursery import open_nursery
from tests.serving import text_of
from tests.soak.rig import served
from tests.soak.wire import LISTEN, calls, crowd, framed, read_to_end

SCHEMES = ("http", "ws", "unix", "grpc")


async def sigterm(short, seed, row):
    listeners, grace = (2000, 2.5) if short else (10_000, Limits().shutdown_grace)
    finished, busy = [], 25 * len(SCHEMES)

    async def finish(client, number):
        result = await client.call_tool("nap", {"text": str(number), "seconds": grace * 0.8})
        finished.append(text_of(result) == str(number))

    async def outlast(client):
        try:
            await client.call_tool("block", {"seconds": 3600})
        except McpError as error:
            finished.append(isinstance(error, ConnectionLost) or error.http_status == 503)

    async def keep_busy(scheme):
        async with server.connect(scheme) as client, open_nursery() as nursery:
            nursery.start_soon(outlast, client)
            for number in range(busy // len(SCHEMES)):
                nursery.start_soon(finish, client, number)

    # Our peers neither read nor answer pings, and must last however long they take to gather.
    limits = {"shutdown_grace": grace, "idle_timeout": 600, "write_timeout": 600}
    with served(*SCHEMES, limits=limits) as server:
        async with crowd(server) as peers:
            streams = []
            for number in range(listeners):
                scheme = {0: "ws", 1: "unix"}.get(number % 10, "http")
                streams.append(await peers.join(scheme, framed(scheme, LISTEN)))
                if number % 500 == 0:  # a Unix socket whose backlog is full refuses
                    await server.until(lambda held: held["subscriptions"] == len(streams))
            for scheme in (*SCHEMES, "h2"):
                await peers.join(scheme, calls(scheme, 1, "echo", text="x", times=15_000_000))
            await server.until(lambda held: held["buffered_bytes"] > 45_000_000)
            await server.until(lambda held: held["subscriptions"] == listeners)
            memory = server.memory()
            async with open_nursery() as nursery:
                for scheme in SCHEMES:
                    nursery.start_soon(keep_busy, scheme)
                await server.until(lambda held: held["calls"] == busy + len(SCHEMES) + 1)
                began = trio.current_time()
                server.popen.terminate()
                await trio.to_thread.run_sync(server.popen.wait, grace + 20)
                seconds = trio.current_time() - began
                assert server.popen.poll() == 0
            ended = sum([b'"resultType":"complete"' in await read_to_end(one) for one in streams])
    row(
        f"SIGTERM with {listeners:,} listeners, {busy} calls, 5 stalled readers, 4 stuck threads",
        f"exit in {seconds:.2f} s of a {grace} s grace; {ended:,} final results; {memory:.0f} MiB",
    )
    assert finished == [True] * (busy + len(SCHEMES))
    assert ended == listeners
    assert seconds <= grace + 1
