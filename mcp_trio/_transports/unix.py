"""Unix sockets, with the framing of stdio.

The file's mode is the only access control. So the socket is made where nobody else can reach it,
and appears under its name only when it is ready, in a directory that nobody else can change.
"""

# On Windows, `_checked_path` refuses before any of the names that it lacks is used.
# mypy: disable-error-code="attr-defined"

import errno
import os
import socket
import stat
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import trio

from .._client.link import Interrupted, Link, LinkOptions
from .byte_stream import open_line_channel
from .endpoints import Unix
from .line_channel import LineChannel
from .lines import serve_lines
from .listener import BACKLOG, Speak
from .multiplexed_link import open_multiplexed
from .streams import SocketStream

_MAX_PATH_BYTES = 107 if sys.platform == "linux" else 103


@contextmanager
def listen_unix(endpoint: Unix) -> Iterator[socket.socket]:
    """Listen at the endpoint's path, and remove the file afterwards if it is still ours."""
    given = Path(_checked_path(endpoint))
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path = given.parent.resolve() / given.name
            _prepare_directory(path, endpoint.mode)
            _remove_if_stale(given)
            ours = _bind(listener, path, endpoint.mode)
        except OSError as error:
            cause = error.strerror or error
            raise OSError(error.errno, f"Cannot listen on {given}: {cause}") from error
        try:
            yield listener
        finally:
            with suppress(FileNotFoundError):
                if os.path.samestat(path.lstat(), ours):
                    path.unlink()


def unix_speaker(endpoint: Unix) -> Speak:
    """What serves each connection. A worker that inherits the socket needs only this."""
    return partial(serve_lines, legacy=endpoint.legacy)


def _checked_path(endpoint: Unix) -> str:
    if sys.platform == "win32":
        raise ValueError("Unix sockets need a POSIX system: use http://127.0.0.1:PORT/mcp")
    if (size := len(os.fsencode(endpoint.path))) > _MAX_PATH_BYTES:
        raise ValueError(
            f"A socket's path can have {_MAX_PATH_BYTES} bytes, and {endpoint.path} has {size}"
        )
    return endpoint.path


def _prepare_directory(path: Path, mode: int) -> None:
    """Make the socket's directory if need be, and check that nobody else can change the way to it.

    Whoever can rename any part of the path can put a socket of their own in its place.
    """
    for directory in reversed(path.parents):
        if directory == path.parent and not directory.exists():
            directory.mkdir(0o700, exist_ok=True)
        status = directory.stat()
        if directory == path.parent:
            trusted = stat.S_IWGRP if mode & stat.S_IRWXG else 0
        else:  # in a sticky directory, others cannot touch what is ours
            trusted = 0o022 if status.st_mode & stat.S_ISVTX else 0
        if status.st_uid not in (0, os.geteuid()):
            fault = f"{directory} belongs to another user. Use a directory of your own"
        elif status.st_mode & 0o022 & ~trusted:
            fix = (
                f"Use a private directory, as in unix://{directory / 'mcp' / path.name}"
                if status.st_mode & stat.S_ISVTX
                else f"Run `chmod go-w {directory}`, or use a private directory"
            )
            fault = f"others can write to {directory}, and could replace the socket. {fix}"
        else:
            continue
        raise PermissionError(errno.EACCES, fault)


def _remove_if_stale(path: Path) -> None:
    try:
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise FileExistsError(errno.EEXIST, "a file that is no socket has that name")
        with socket.socket(socket.AF_UNIX) as probe, suppress(BlockingIOError):  # live, but busy
            probe.setblocking(False)
            probe.connect(str(path))
    except FileNotFoundError:
        pass
    except ConnectionRefusedError:
        path.unlink(missing_ok=True)
    else:
        raise OSError(errno.EADDRINUSE, "another server is listening there")


def _bind(listener: socket.socket, path: Path, mode: int) -> os.stat_result:
    with TemporaryDirectory(prefix=".", dir=path.parent) as private:
        hidden = Path(private, "s")
        if (excess := len(bytes(hidden)) - _MAX_PATH_BYTES) > 0:
            raise OSError(errno.ENAMETOOLONG, f"the directory's path is {excess} bytes too long")
        listener.bind(str(hidden))
        hidden.chmod(mode)
        listener.listen(BACKLOG)
        os.link(hidden, path)  # unlike a rename, this cannot replace a server that has just started
        return hidden.stat()


def open_link(url: str, options: LinkOptions) -> AbstractAsyncContextManager[Link]:
    """A link that connects now, and again for the next request after the server has gone."""
    return open_multiplexed(partial(_open_channel, _checked_path(Unix(url)), options), options)


@asynccontextmanager
async def _open_channel(path: str, options: LinkOptions) -> AsyncIterator[LineChannel]:
    try:
        with trio.socket.socket(socket.AF_UNIX) as connecting:
            await connecting.connect(path)
            stream = SocketStream(socket.socket(fileno=connecting.detach()))
    except OSError as error:
        raise Interrupted(f"Cannot connect to {path}: {error.strerror}") from error
    async with open_line_channel(stream, options, _UnixChannel) as channel:
        yield channel


class _UnixChannel(LineChannel):
    async def why_lost(self) -> Interrupted:
        return Interrupted("The server closed the connection")
