"""Checking a value by a server's schema in a child process, when that could take long.

The validator cannot be interrupted and holds the GIL, so a thread would stall the loop too.
"""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import trio

from .._protocol.errors import quoted
from .._protocol.json_schema import MAX_BACKTRACKS

_MAX_SECONDS = 10
_MAX_MEMORY = 2**30
_MAX_COMPILED_SCHEMAS = 128
# For the kernel to carry out a kill.
_KILL_SECONDS = 2
_APART: dict[str, Any] = {"start_new_session": True}  # Ctrl-C is its parent's to act on

# It reads a schema and a value, a line each, and writes its verdict or else why it has none.
# It imports none of this package, which would take several times as long as all the rest.
_PROGRAM = f"""
import contextlib, functools, json, signal, sys
sys.tracebacklimit = 0
with contextlib.suppress(ImportError, OSError, ValueError):
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, ({_MAX_MEMORY},) * 2)
sys.path.append(sys.argv[1])
from jsonschema_rs import FancyRegexOptions, validator_for

@functools.lru_cache({_MAX_COMPILED_SCHEMAS})
def compiled(schema):
    patterns = FancyRegexOptions(backtrack_limit={MAX_BACKTRACKS})
    return validator_for(json.loads(schema), offline=True, pattern_options=patterns)

alarm = getattr(signal, "alarm", int)
for schema in sys.stdin.buffer:
    alarm({2 * _MAX_SECONDS})  # should its parent die
    try:
        verdict = compiled(schema).is_valid(json.loads(sys.stdin.buffer.readline()))
    except Exception as error:
        sys.exit("it has an unusable schema: " + str(error)[:200])
    alarm(0)
    print(verdict, flush=True)
"""


class Checker:
    """One client's child. It starts when first needed, and again after a check with no verdict."""

    def __init__(self) -> None:
        self._child: trio.Process | None = None
        self._turn = trio.Lock()

    async def is_valid(self, schema: bytes, value: bytes) -> bool:
        """`ValueError` says why there is no verdict."""
        async with self._turn:
            try:
                with trio.fail_after(_MAX_SECONDS):
                    return await self._ask(b"%b\n%b\n" % (schema, value))
            except BaseException as error:
                await self._end_child()
                if isinstance(error, trio.TooSlowError):
                    raise ValueError(f"it takes more than {_MAX_SECONDS:g} s") from None
                raise

    async def aclose(self) -> None:
        """End the child, even if cancelled. The caller has cancelled any check that is open."""
        if self._child or self._turn.locked():
            with trio.move_on_after(2 * _KILL_SECONDS, shield=True):
                async with self._turn:
                    await self._end_child()

    async def _ask(self, question: bytes) -> bool:
        if not self._child or self._child.poll() is not None:
            await self._end_child()
            self._child = await _start_child()
        pipes, answer = self._child.stdio, b""
        assert pipes is not None
        with suppress(trio.BrokenResourceError):  # it has died, and may have said why
            await pipes.send_all(question)
        while b"\n" not in answer and (more := await pipes.receive_some()):
            answer += more
        verdict = answer.partition(b"\n")[0].decode(errors="replace").strip()
        if verdict not in ("True", "False"):
            raise ValueError(f"the check failed: {quoted(verdict or 'its process ended', 300)}")
        return verdict == "True"

    async def _end_child(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            with trio.move_on_after(_KILL_SECONDS, shield=True):
                assert child.stdio is not None
                await child.stdio.aclose()
                await child.wait()


async def _start_child() -> trio.Process:
    import jsonschema_rs

    if getattr(sys, "frozen", False) or not sys.executable:
        raise ValueError("there is no Python to run the check in")
    packages = str(Path(jsonschema_rs.__path__[0]).parent)
    try:
        return await trio.lowlevel.open_process(
            [sys.executable, "-I", "-S", "-c", _PROGRAM, packages],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **_APART,
        )
    except OSError as error:
        raise ValueError(f"the check did not start: {error}") from None
