"""The socket file, and reconnecting. What all transports share is in test_contract.py."""

import json
import os
import socket
import stat
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import trio

from mcp_trio import ConnectionLost, InvalidResponse, Limits, Server, Unix, connect
from mcp_trio.testing import request
from tests.serving import eventually, serving, text_of
from tests.test_websocket import INITIALIZE


@pytest.fixture
def path():
    with TemporaryDirectory() as directory:  # tmp_path is too long for a socket on macOS
        yield Path(directory).resolve() / "mcp.sock"


@pytest.fixture
def server():
    server = Server("unix")
    server.add_tool(lambda: "hello", name="hello")
    server.add_tool(trio.sleep_forever, name="wait")
    return server


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


async def assert_served(url):
    async with connect(url) as client:
        assert text_of(await client.call_tool("hello")) == "hello"


async def test_the_socket_is_never_within_others_reach(server, path, monkeypatch):
    directories, bind = [], socket.socket.bind

    def watched_bind(self, address):
        directories.append(mode_of(Path(address).parent))
        bind(self, address)

    monkeypatch.setattr(socket.socket, "bind", watched_bind)
    path.parent.chmod(0o755)
    umask = os.umask(0)
    try:
        async with serving(server, f"unix://{path}") as running:
            assert (directories, mode_of(path)) == ([0o700], 0o600)
            assert list(path.parent.iterdir()) == [path]
            await assert_served(running.url)
    finally:
        os.umask(umask)
    assert not path.exists()


async def test_a_group_may_write_to_the_directory_only_if_it_may_use_the_socket(server, path):
    path.parent.chmod(0o770)
    with pytest.raises(PermissionError, match="chmod go-w"):
        await server.serve(f"unix://{path}")
    async with serving(server, Unix(f"unix://{path}", mode=0o660)):
        assert mode_of(path) == 0o660


@pytest.mark.parametrize(
    ("mode", "below", "fix"),
    [(0o777, "", "chmod go-w"), (0o1777, "", "mcp/mcp.sock"), (0o777, "private", "chmod go-w")],
)
async def test_a_directory_that_others_can_write_to_is_refused(server, path, mode, below, fix):
    path.parent.chmod(mode)
    with pytest.raises(PermissionError, match=f"others can write to {path.parent},.*{fix}"):
        await server.serve(f"unix://{path.parent / below / path.name}")
    assert not list(path.parent.iterdir())


async def test_the_advice_for_a_shared_directory_works(server, path):
    path.parent.chmod(0o1777)
    async with serving(server, f"unix://{path.parent}/mcp/mcp.sock") as running:
        assert mode_of(path.parent / "mcp") == 0o700
        await assert_served(running.url)


async def test_a_link_does_not_hide_a_shared_directory(server, path):
    (shared := path.parent / "shared").mkdir()
    shared.chmod(0o777)
    (path.parent / "link").symlink_to(shared)
    with pytest.raises(PermissionError, match="shared"):
        await server.serve(f"unix://{path.parent}/link/mcp.sock")


async def test_a_directory_of_another_user_is_refused(server, path, monkeypatch):
    if os.geteuid() == 0:
        os.chown(path.parent, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="belongs to another user"):
        await server.serve(f"unix://{path}")


async def test_a_stale_socket_is_replaced_and_a_live_one_is_not(server, path):
    with socket.socket(socket.AF_UNIX) as crashed:
        crashed.bind(str(path))
    async with serving(server, f"unix://{path}") as running:
        with pytest.raises(OSError, match="another server is listening"):
            await Server("second").serve(running.url)
        await assert_served(running.url)


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, lambda path: path.symlink_to("nowhere")])
async def test_what_is_no_socket_is_left_alone(server, path, make):
    make(path)
    before = path.lstat()
    with pytest.raises(FileExistsError, match="no socket"):
        await server.serve(f"unix://{path}")
    assert path.lstat() == before


async def test_shutdown_leaves_a_successors_socket_alone(server, path, nursery):
    async with serving(server, f"unix://{path}") as running:
        path.unlink()
        await nursery.start(server.serve, running.url)
    await assert_served(running.url)


async def test_a_path_may_be_relative_or_percent_encoded(server, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    async with serving(server, "unix:a%20b.sock"):
        await assert_served(f"unix://{path.parent}/a b.sock")
        monkeypatch.chdir("/")
    assert not list(path.parent.iterdir())


async def test_a_path_that_is_too_long_is_refused_with_its_length(server, path):
    with pytest.raises(ValueError, match=r"can have 10\d bytes"):
        await server.serve(f"unix://{path}{'x' * 100}")
    with pytest.raises(OSError, match=r"\d+ bytes too long"):
        await server.serve(f"unix://{f'{path.parent}/'.ljust(100, 'x')}/s")


async def test_windows_is_told_what_to_use(server, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ValueError, match="POSIX"):
        await assert_served("unix:///mcp.sock")


async def test_a_half_close_cancels_that_peers_calls(server, path):
    async with serving(server, f"unix://{path}") as running:
        async with await trio.open_unix_socket(path) as stream:
            call = json.dumps(request("tools/call", {"name": "wait"}))
            await stream.send_all(f"\ufeff{call}\r\n".encode())
            await eventually(lambda: running.statistics().calls)
            await stream.send_eof()
            await eventually(lambda: not running.statistics().calls)
        await assert_served(running.url)


@pytest.mark.parametrize(("options", "key"), [({}, "result"), ({"legacy": False}, "error")])
async def test_the_handshake_era_is_served_by_default(server, path, options, key):
    async with serving(server, Unix(f"unix://{path}", **options)):
        async with await trio.open_unix_socket(path) as stream:
            await stream.send_all(json.dumps(INITIALIZE).encode() + b"\n")
            assert key in json.loads(await stream.receive_some())


async def test_connecting_to_nothing_names_the_path(path):
    with pytest.raises(ConnectionLost, match=f"{path}: No such file"):
        await assert_served(f"unix://{path}")


async def test_a_client_outlives_a_restart_of_the_server(server, path, nursery):
    url, first = f"unix://{path}", trio.CancelScope()

    async def serve_first(task_status):
        with first:
            await server.serve(url, task_status=task_status)

    await nursery.start(serve_first)
    async with connect(url) as client:
        await client.call_tool("hello")
        first.cancel()
        await eventually(lambda: not path.exists())
        for _ in range(2):
            with pytest.raises(ConnectionLost):
                await client.call_tool("hello")
        await nursery.start(server.serve, url)
        assert text_of(await client.call_tool("hello")) == "hello"


@pytest.mark.parametrize("count", [4, 5])
async def test_a_listener_may_leave_exactly_max_pending_events_unread(path, count):
    server, uris = Server("test"), [f"n://{number}" for number in range(count)]
    server.add_resource("n://{name}", lambda name: name, name="note")
    async with serving(server, f"unix://{path}") as running:
        async with connect(running.url, limits=Limits(max_pending_events=4)) as client:
            async with client.listen(resources=uris) as events:
                for uri in uris:
                    server.notify_resource_updated(uri)
                await client.discover()  # answered behind the events
                assert [(await anext(events)).uri for _ in uris] == uris
                server.notify_resource_updated(uris[0])
                if count == 4:
                    assert (await anext(events)).uri == uris[0]
                else:
                    with pytest.raises(InvalidResponse, match="max_pending_events"):
                        await anext(events)
