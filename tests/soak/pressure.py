"""Peers that take and do not give back, beside one that behaves."""

from contextlib import asynccontextmanager, suppress

import trio

from mcp_trio import Limits
from mcp_trio._nursery import open_nursery
from tests.http.raw import call, post
from tests.soak.rig import MIB, served, standing_by
from tests.soak.wire import calls, crowd, framed, read_to_end

# How long a peer may stall before it is evicted, and a little more.
_PATIENCE_SECONDS = 1.2
# For the copies of the messages that are being worked on, and for what the allocator keeps.
_WORKING_MIB = 128
_OVERDRAFT_MIB = 64
# msgspec leaves up to half again unused behind what it encodes, which is resident if recycled.
_SPARE_CAPACITY = 1.5


@asynccontextmanager
async def _pressing(name, scheme, short, row, overdraft=0):
    """The block fills the budget. Large calls must then be served, and memory be within bounds."""
    budget = 32 * MIB if short else Limits().max_buffered_bytes
    with served(
        "http" if scheme == "h2" else scheme, limits={"max_buffered_bytes": budget}
    ) as server:
        async with standing_by(server) as bystander:
            await bystander.call(server)
            before = server.memory()
            async with crowd(server) as peers:
                yield peers
                held = await server.until(lambda held: held["buffered_bytes"] > budget - 16 * MIB)
                await server.until(lambda held: held["calls"] == 1)
                await trio.sleep(_PATIENCE_SECONDS)
                await bystander.call(server, 15 * MIB)
                growth = server.memory("VmHWM") - before
        await server.until(lambda held: (held["connections"], held["buffered_bytes"]) == (1, 0))
    counted = f"{held['buffered_bytes'] / MIB:.0f} MiB counted, peak memory +{growth:.0f} MiB"
    row(f"{name}, {scheme}", f"{counted}; {bystander}")
    assert growth <= budget / MIB * _SPARE_CAPACITY + overdraft + _WORKING_MIB


async def _on_each(schemes, press, short):
    """The short form does them all at once, which spoils its timings."""
    async with open_nursery() as nursery:
        for scheme in schemes:
            if short:
                nursery.start_soon(press, scheme)
            else:
                await press(scheme)


async def unfinished_bodies(short, seed, row):
    count = 40 if short else 150

    async def press(scheme):
        most = framed(scheme, call(text="x" * 4_000_000))[:-1]
        async with _pressing(f"{count} unfinished 4 MB bodies", scheme, short, row) as peers:
            for _ in range(count):
                await peers.join(scheme, most)

    await _on_each(("http", "ws", "unix"), press, short)


async def peers_that_never_read(short, seed, row):
    count = 15 if short else 100

    async def large(scheme):
        async with _pressing(f"{count} unread 12 MB replies", scheme, short, row) as peers:
            for _ in range(count):
                await peers.join(scheme, calls(scheme, 1, "echo", text="x", times=12_000_000))

    async def small(scheme):
        """Small replies are never refused, so only eviction bounds them."""
        name = f"{count * 2} peers that each leave 100 replies of 60 kB unread"
        async with _pressing(name, scheme, short, row, _OVERDRAFT_MIB) as peers:
            for _ in range(count * 2):
                await peers.join(scheme, calls(scheme, 100, "echo", text="x", times=60_000))

    await _on_each(("http", "h2", "ws", "unix", "grpc"), large, short)
    await _on_each(("h2", "unix"), small, short)


async def slow_peers(short, seed, row):
    count, seconds = (200, 1.5) if short else (2000, 10)
    request = post(call(text="x" * 1000))
    body_start = request.index(b"\r\n\r\n") + 4
    endings = []

    async def trickle(start, limit):
        began = trio.current_time()
        stream = await peers.join("http", request[:start])
        for position in range(start, start + 30):
            with trio.move_on_after(seconds / 5):
                reply = await stream.receive_some()
                break
            with suppress(trio.BrokenResourceError):
                await stream.send_all(request[position : position + 1])
        else:
            raise AssertionError(f"{limit} was not enforced")
        endings.append(trio.current_time() - began)
        reply += await read_to_end(stream)
        assert reply.startswith(b"HTTP/1.1 408")
        assert limit.encode() in reply

    with served(limits={"head_timeout": seconds, "idle_timeout": seconds}) as server:
        async with standing_by(server) as bystander, crowd(server) as peers:
            async with open_nursery() as nursery:
                for _ in range(count):
                    nursery.start_soon(trickle, 1, "head_timeout")
                    nursery.start_soon(trickle, body_start, "idle_timeout")
                    await trio.sleep(0.001)
    row(
        f"{count:,} slow heads and {count:,} slow bodies",
        f"408 after {min(endings):.1f} to {max(endings):.1f} s of {seconds} s; {bystander}",
    )
    assert min(endings) >= seconds


async def descriptor_exhaustion(short, seed, row):
    count = 1000 if short else 10_000
    with served(descriptors=256) as server:
        before = server.descriptors()
        async with standing_by(server) as bystander, crowd(server) as peers:
            for number in range(count):
                await peers.join("http", b"POST /m" * (number % 2))
                if number % 100 == 0:
                    await bystander.call(server)
            # Now `accept` itself fails, and again the idle connections must make room.
            async with server.connect() as hoarder:
                await hoarder.call_tool("hoard_descriptors", {"seconds": 1})
        await server.until(lambda held: held["connections"] == 1)
        await trio.sleep(0.3)
        assert server.descriptors() == before
    row(f"{count:,} idle connections to a server with 256 descriptors", bystander)
