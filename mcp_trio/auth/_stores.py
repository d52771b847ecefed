"""Where a flow keeps its tokens.

A store is a dictionary that one task at a time may hold, in this process or any other. A flow holds
it from reading a refresh token until it has written the next one, so none is ever spent twice.
"""

import os
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any, Protocol, final

import msgspec
import trio

from .._protocol import codec
from ._errors import AuthError

_FORMAT_VERSION = 1
# Well over the time that another process can spend on one refresh.
_LOCK_SECONDS = 60
# A blocking lock call could not be cancelled.
_LOCK_RETRY_SECONDS = 0.02

if sys.platform == "win32":
    import msvcrt

    def _lock_nowait(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _lock_nowait(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


class TokenStore(Protocol):
    """Implement this to keep tokens in a keychain or a database."""

    def open(self) -> AbstractAsyncContextManager[dict[str, Any]]:
        """Lend out the JSON records, to one holder at a time.

        Changes must be kept however the block ends, even if it is cancelled.
        """


@final
class MemoryStore:
    """Keeps tokens for as long as this object lives. Each flow has its own by default."""

    def __init__(self) -> None:
        self._lock = trio.Lock()
        self._records: dict[str, Any] = {}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[dict[str, Any]]:
        """Lend out the records, to one holder at a time."""
        async with self._lock:
            yield self._records


class _Contents(msgspec.Struct):
    version: int
    tokens: dict[str, Any] = {}


@final
class FileStore:
    """Keeps tokens in a file that only its owner can read, and that processes can share.

    The default path is `mcp-trio/tokens.json` in the user's state directory. The file is replaced
    atomically, so a crash leaves the old contents or the new. Delete it to sign out.
    Cancellation loses no change that has been made.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        if path is None:
            variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_STATE_HOME"
            path = Path(os.environ.get(variable) or "~/.local/state", "mcp-trio", "tokens.json")
        self.path = Path(path).expanduser().resolve()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[dict[str, Any]]:
        """Lock and read the file, and write any changes at the end. Failure is `AuthError`."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # The lock has a file of its own, because it would not survive a replacement.
            descriptor = os.open(f"{self.path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                await self._lock(descriptor)
                contents = await trio.to_thread.run_sync(self._read)
                before = codec.encode(contents)
                try:
                    yield contents.tokens
                finally:
                    if (after := codec.encode(contents)) != before:
                        with trio.move_on_after(_LOCK_SECONDS, shield=True):
                            await trio.to_thread.run_sync(self._write, after)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise AuthError(f"Cannot use the token file {self.path}: {error}") from error

    async def _lock(self, descriptor: int) -> None:
        with trio.move_on_after(_LOCK_SECONDS):
            while True:
                try:
                    return _lock_nowait(descriptor)
                except (BlockingIOError, PermissionError):
                    await trio.sleep(_LOCK_RETRY_SECONDS)
        raise AuthError(f"Another process has held {self.path} for over {_LOCK_SECONDS} s")

    def _read(self) -> _Contents:
        try:
            data = self.path.read_bytes()
        except FileNotFoundError:
            data = b""
        if not data:
            return _Contents(_FORMAT_VERSION)
        try:
            contents = msgspec.json.decode(data, type=_Contents)
        except codec.DECODE_ERRORS as error:
            raise AuthError(f"{self.path} is not a token file: move or delete it") from error
        if contents.version != _FORMAT_VERSION:
            raise AuthError(
                f"{self.path} has format {contents.version}, and this version of mcp-trio reads "
                f"format {_FORMAT_VERSION}: upgrade, or use another file"
            )
        return contents

    def _write(self, data: bytes) -> None:
        descriptor, temporary = tempfile.mkstemp(dir=self.path.parent, prefix=self.path.name)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            os.replace(temporary, self.path)
        except OSError:
            os.unlink(temporary)
            raise
