"""A server on stdio that the client starts, and starts again if it may."""

import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TextIO, final

import trio

from .._client.link import Interrupted, Link, LinkOptions
from .._nursery import open_background
from .._protocol.errors import ConnectionLost
from .._protocol.limits import Limits
from .line_channel import LineChannel
from .multiplexed_link import open_multiplexed
from .process import Child, open_child

logger = logging.getLogger("mcp_trio.client")

_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 5


@final
class Command:
    """A server to run as a child process. Closing the client ends it and all that it started.

    Args:
        argv: The program and its arguments. No shell reads them.
        env: Variables for the child. Of ours it gets only `PATH`, `HOME` and the like, since the
            rest may be secrets; `env=os.environ` passes them all.
        cwd: The child's working directory.
        max_restarts: How many times to start the server again after it ends, in the life of one
            client. The wait before that doubles from 0.1 s, up to 5 s.
        stderr: The text file to copy the child's stderr to, in place of `sys.stderr`.
    """

    def __init__(
        self,
        argv: Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        max_restarts: int = 0,
        stderr: TextIO | None = None,
    ) -> None:
        if isinstance(argv, str | bytes | os.PathLike):
            raise TypeError('Command takes a list, such as ["python", "app.py"]')
        if not argv:
            raise ValueError("Command needs a program to run")
        if max_restarts < 0:
            raise ValueError(f"max_restarts must not be negative, and is {max_restarts}")
        if stderr is not None and not hasattr(stderr, "write"):
            raise TypeError('stderr= takes a text file; open(os.devnull, "w") silences the child')
        self.argv = [os.fspath(argument) for argument in argv]
        self.env = dict(env or {})
        self.cwd = cwd
        self.max_restarts = max_restarts
        self.stderr = stderr

    def __repr__(self) -> str:
        return f"<Command {self.argv[0]!r}>"  # the rest may hold secrets

    def open_link(self, options: LinkOptions) -> AbstractAsyncContextManager[Link]:
        """Start the server. This is for `connect` to call."""
        return open_multiplexed(_Supervisor(self, options.limits).open_channel, options)


class _Supervisor:
    """The runs of one command for one client."""

    def __init__(self, command: Command, limits: Limits) -> None:
        self._command = command
        self._limits = limits
        self._restarts_left = command.max_restarts
        self._backoff = _FIRST_BACKOFF_SECONDS
        self._next_start: float | None = None

    @asynccontextmanager
    async def open_channel(self) -> AsyncIterator[LineChannel]:
        command, limits = self._command, self._limits
        restarting = self._next_start is not None
        await trio.sleep_until(self._next_start or trio.current_time())
        try:
            async with open_child(
                command.argv,
                env=command.env,
                cwd=command.cwd,
                stderr=command.stderr,
                grace=limits.shutdown_grace,
            ) as child:
                async with open_background() as nursery:
                    yield _ChildChannel(child, self, nursery, limits)
        except ConnectionLost as error:  # it did not start, perhaps in the middle of an upgrade
            if not restarting:
                raise
            raise self.lost(str(error)) from error

    def lost(self, cause: str) -> ConnectionLost:
        """The error for a run that has ended, which says whether there will be another."""
        if self._restarts_left <= 0:
            return ConnectionLost(cause)
        logger.warning("%s\nThe next request will start it again", cause)
        self._restarts_left -= 1
        self._next_start = trio.current_time() + self._backoff
        self._backoff = min(2 * self._backoff, _MAX_BACKOFF_SECONDS)
        return Interrupted(cause)


class _ChildChannel(LineChannel):
    def __init__(
        self, child: Child, supervisor: _Supervisor, nursery: trio.Nursery, limits: Limits
    ) -> None:
        super().__init__(child.stream, nursery, limits)
        self._child = child
        self._supervisor = supervisor

    async def why_lost(self) -> ConnectionLost:
        return self._supervisor.lost(await self._child.why_ended())
