"""The TLS stream, over both libraries."""

import itertools
import random
import socket

import pytest
import trio
import trio.testing

from mcp_trio import Limits
from mcp_trio._transports.outbox import Outbox
from mcp_trio._transports.streams import SocketStream
from mcp_trio._transports.tls import accept_tls, connect_tls
from tests.tls.authority import client_tls, server_tls


async def shake_hands(server, client, ours=("h2", "http/1.1"), theirs=("http/1.1", "h2")):
    near, far = map(SocketStream, socket.socketpair())
    ends = {}

    async def accept():
        ends["server"], _ = await accept_tls(far, server, ours)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(accept)
        ends["client"] = await connect_tls(near, client, "localhost", theirs)
    return ends["server"], ends["client"]


@pytest.fixture(params=itertools.product([False, True], repeat=2), ids=str)
def settings(request):
    return server_tls(stdlib=request.param[0]), client_tls(stdlib=request.param[1])


@pytest.fixture
async def pair(settings):
    server, client = await shake_hands(*settings)
    async with server, client:
        yield server, client


async def receive_exactly(stream, size, piece=None):
    data = bytearray()
    while len(data) < size:
        data += await stream.receive_some(piece) or pytest.fail("the stream ended early")
    return data


async def test_our_two_ends_agree_on_tls_13_with_a_post_quantum_key_exchange():
    server, client = await shake_hands(server_tls(), client_tls())
    async with server, client:
        assert client._session.get_protocol_version_name() == "TLSv1.3"
        assert client._session.get_group_name() == "X25519MLKEM768"


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [(["http/1.1", "h2"], "h2"), (["http/1.1"], "http/1.1"), (["other"], None), ([], None)],
)
async def test_the_servers_preference_chooses_the_protocol(settings, offered, chosen):
    server, client = await shake_hands(*settings, theirs=offered)
    async with server, client:
        assert server.alpn == client.alpn == chosen


async def test_both_ends_send_and_receive_at_once(pair):
    data = random.Random(0).randbytes(3_000_001)

    async def expect(stream):
        assert await receive_exactly(stream, len(data)) == data

    async with trio.open_nursery() as nursery:
        for stream in pair:
            nursery.start_soon(stream.send_all, data)
            nursery.start_soon(expect, stream)


async def test_an_outbox_that_fills_the_socket_loses_nothing(pair, nursery):
    server, client = pair
    chance = random.Random(1)
    messages = [chance.randbytes(chance.choice([1, 900, 16_385, 300_000])) for _ in range(40)]
    outbox = Outbox(server, nursery, Limits(), lambda: pytest.fail("the stream broke"))
    received = bytearray()
    for message in messages:
        outbox.send(message)
        received += await client.receive_some(20_000)
    expected = b"".join(messages)
    assert received + await receive_exactly(client, len(expected) - len(received)) == expected


async def test_small_and_cancelled_reads_lose_nothing(pair):
    server, client = pair
    await server.send_all(b"abcdefgh")
    received = b""
    while len(received) < 8:
        with trio.CancelScope() as scope:
            scope.cancel()
            await client.receive_some()
        received += await client.receive_some(3)
    with trio.move_on_after(0.01):
        await client.receive_some()
    await server.send_all(b"i")
    assert received + await client.receive_some() == b"abcdefghi"


@pytest.mark.parametrize("notifies", [True, False])
async def test_the_end_comes_after_the_data(pair, notifies):
    server, client = pair
    await server.send_all(b"x" * 16_384)
    (server if notifies else server._transport).close()
    assert len(await receive_exactly(client, 16_384)) == 16_384
    assert await client.receive_some() == await client.receive_some() == b""
    with pytest.raises(trio.ClosedResourceError):
        await server.receive_some()
    with pytest.raises(trio.ClosedResourceError):
        server.send_nowait(b"x")


async def test_a_stream_that_has_finished_sending_still_receives(pair):
    server, client = pair
    await server.send_eof()
    await client.send_all(b"late")
    assert await client.receive_some() == b""
    assert await server.receive_some() == b"late"


async def test_bytes_from_outside_the_session_break_it(pair):
    server, client = pair
    socket.socket.send(server.socket, b"\x17\x03\x03\x00\x20" + b"x" * 32)
    with pytest.raises(trio.BrokenResourceError, match=r"mac|record layer failure"):
        await client.receive_some()


async def test_closing_wakes_a_reader(pair, nursery):
    server, _ = pair

    async def close_soon():
        await trio.testing.wait_all_tasks_blocked()
        server.close()

    nursery.start_soon(close_soon)
    with pytest.raises(trio.ClosedResourceError):
        await server.receive_some()


async def test_a_peers_last_words_can_be_read_after_a_write_has_failed(pair):
    server, client = pair
    await server.send_all(b"bye")
    server._transport.close()
    with pytest.raises(trio.BrokenResourceError):
        client.send_nowait(b"x")
    assert await client.receive_some() == b"bye"


async def test_one_connections_failure_is_not_blamed_on_another(pair, settings):
    bystander, its_client = await shake_hands(*settings)
    async with bystander, its_client:
        server, client = pair
        server._transport.close()
        client.close()  # its close_notify cannot be written
        assert bystander.receive_nowait() is None
