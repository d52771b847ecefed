"""A server as a child process, from its start to the end of everything that it started.

The end comes in bounded steps, under cancellation too: close its input and wait, terminate the
tree and wait, kill the tree, reap the child.
"""

import codecs
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TextIO

import trio

from .._nursery import open_nursery
from .._protocol.errors import ConnectionLost, quoted
from .._protocol.limits import KIB, MIB
from .process_tree import ProcessTree
from .streams import STREAM_ERRORS, PipeStream

# What programs need in order to run. Nothing else is passed on, since it may be a secret.
_INHERITED = (
    *("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ"),
    *("USER", "APPDATA", "COMSPEC", "HOMEDRIVE", "HOMEPATH", "LOCALAPPDATA", "PATHEXT"),
    *("PROCESSOR_ARCHITECTURE", "PROGRAMFILES", "SYSTEMDRIVE", "SYSTEMROOT", "TEMP", "TMP"),
    *("USERNAME", "USERPROFILE"),
)
STDERR_HEADING = " Its stderr ends:"
_TAIL_CHARACTERS, _TAIL_LINES = 4 * KIB, 10
# For an exit and the end of a pipe to follow each other, when a descendant does not hold the pipe.
_SETTLE_SECONDS = 0.25
# For the kernel to carry out a kill.
_KILL_SECONDS = 2


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


class _ChildPipes(PipeStream):
    """Pipes that can end with the child, though a descendant still holds their other ends."""

    _last_output = b""

    def end(self) -> None:
        try:
            self._last_output = self.receive_nowait(MIB) or b""  # all that a pipe can hold
        except STREAM_ERRORS:
            pass
        self.close()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        try:
            return await super().receive_some(max_bytes)
        except trio.ClosedResourceError:
            data = self._last_output[:max_bytes]
            self._last_output = self._last_output[len(data) :]
            return data


class Child:
    """A running child. `stream` is its standard input and output, and ends when it does."""

    def __init__(self, name: str, process: trio.Process, stream: trio.abc.HalfCloseableStream):
        self.stream = stream
        self._name = name
        self._process = process
        self._tail = ""
        self._stderr_ended = trio.Event()

    async def why_ended(self) -> str:
        """Say why the stream has ended, with the last lines of the child's stderr."""
        with trio.move_on_after(2 * _SETTLE_SECONDS):
            await self._process.wait()
            await self._stderr_ended.wait()
        status = self._process.returncode
        fate = "closed its standard input or output" if status is None else describe_exit(status)
        lines = [line for line in self._tail.splitlines() if line.strip()][-_TAIL_LINES:]
        shown = "".join(f"\n  {line if line.isprintable() else ascii(line)}" for line in lines)
        return f"The server {self._name} {fate}" + (f".{STDERR_HEADING}{shown}" if shown else "")

    async def copy_stderr(self, destination: TextIO | None) -> None:
        assert self._process.stderr is not None
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        try:
            async for data in self._process.stderr:
                text = decoder.decode(data)
                self._tail = (self._tail + text)[-_TAIL_CHARACTERS:]
                try:
                    if file := destination or sys.stderr:  # pythonw has no stderr
                        print(text, end="", file=file, flush=True)
                except (OSError, ValueError):
                    pass  # the pipe must be drained all the same, or the child would block
        except STREAM_ERRORS:
            pass
        self._stderr_ended.set()

    async def end_stream_at_exit(self) -> None:
        await self._process.wait()
        if isinstance(self.stream, _ChildPipes):
            self.stream.end()
        else:
            await trio.sleep(_SETTLE_SECONDS)
            await self.stream.aclose()

    async def _discard_output(self) -> None:
        try:
            await self.stream.send_eof()
            async for _data in self.stream:
                pass
        except STREAM_ERRORS:
            pass

    async def end(self, tree: ProcessTree, grace: float) -> None:
        tree.find_descendants()
        async with open_nursery() as nursery:
            nursery.start_soon(self._discard_output)
            with trio.move_on_after(grace):
                await self._process.wait()
            for step, patience in (tree.terminate, grace), (tree.kill, _KILL_SECONDS):
                tree.find_descendants()
                step()
                with trio.move_on_after(patience):
                    await self._process.wait()
                    pause = 0.002
                    while tree.is_alive():  # noqa: ASYNC110 - only a parent can wait for a process
                        await trio.sleep(pause := min(2 * pause, 0.1))
            with trio.move_on_after(_SETTLE_SECONDS):
                await self._stderr_ended.wait()
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def open_child(
    argv: Sequence[str],
    *,
    env: Mapping[str, str],
    cwd: str | os.PathLike[str] | None,
    stderr: TextIO | None,
    grace: float,
) -> AsyncIterator[Child]:
    """Start a child, or raise `ConnectionLost`. Leaving ends it and its descendants."""
    name = quoted(" ".join(argv[:2]))  # later arguments may be secrets
    try:
        process, stream, tree = await _start(argv, env, cwd)
    except OSError as error:
        where = f" ({quoted(os.fspath(error.filename))})" if error.filename else ""
        raise ConnectionLost(f"Cannot start {name}: {error.strerror or error}{where}") from error
    child = Child(name, process, stream)
    helpers = trio.CancelScope(shield=True)

    async def run_helpers() -> None:
        with helpers:  # it lasts as long as the child's end, which is bounded
            async with trio.open_nursery() as nursery:
                nursery.start_soon(child.copy_stderr, stderr)
                nursery.start_soon(child.end_stream_at_exit)

    async with open_nursery() as nursery:
        nursery.start_soon(run_helpers)
        try:
            yield child
        finally:
            try:
                with trio.move_on_after(2 * (grace + _KILL_SECONDS), shield=True):
                    await child.end(tree, grace)
            finally:
                helpers.cancel()
                tree.kill()  # a KeyboardInterrupt may have cut the steps short
                tree.close()
                await _close_all(stream, process.stderr)


async def _close_all(*resources: trio.abc.AsyncResource | None) -> None:
    for resource in filter(None, resources):
        with trio.CancelScope(deadline=trio.current_time(), shield=True):
            await resource.aclose()


async def _start(
    argv: Sequence[str], env: Mapping[str, str], cwd: str | os.PathLike[str] | None
) -> tuple[trio.Process, trio.abc.HalfCloseableStream, ProcessTree]:
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    options: dict[str, Any] = {"cwd": cwd, "env": environment, "stderr": subprocess.PIPE}
    options |= ProcessTree.START_OPTIONS
    if sys.platform == "win32":
        environment |= {name.upper(): value for name, value in env.items()}
        # CreateProcess looks only for .exe files, and npx is npx.cmd.
        program = shutil.which(argv[0], path=environment.get("PATH")) or argv[0]
        process = await trio.lowlevel.open_process(
            [program, *argv[1:]], stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
        )
        assert process.stdio is not None
        try:
            return process, process.stdio, ProcessTree(process.pid)
        except OSError:
            process.kill()
            await _close_all(process.stdio, process.stderr)
            raise
    else:
        environment |= env
        stdin, to_child = os.pipe()
        try:
            from_child, stdout = os.pipe()
        except OSError:
            os.close(stdin)
            os.close(to_child)
            raise
        stream = _ChildPipes(from_child, to_child)
        try:
            process = await trio.lowlevel.open_process(argv, stdin=stdin, stdout=stdout, **options)
        except BaseException:
            stream.close()
            raise
        finally:
            os.close(stdin)
            os.close(stdout)
        return process, stream, ProcessTree(process.pid)
