"""Checking a value by a server's schema in a child process, when that could take long.

The validator cannot be interrupted and holds the GIL, so a thread would stall the loop too.
"""

import sys
from pathlib import Path

import jsonschema_rs
import trio

from .._protocol.errors import quoted
from .._protocol.json_schema import MAX_BACKTRACKS

_MAX_SECONDS = 10
_MAX_MEMORY = 2**30

# It imports none of this package, which would take several times as long as all the rest.
_PROGRAM = f"""
import contextlib, json, sys
with contextlib.suppress(ImportError, OSError, ValueError):
    import resource
    resource.setrlimit(resource.RLIMIT_CPU, ({2 * _MAX_SECONDS},) * 2)  # should its parent die
    resource.setrlimit(resource.RLIMIT_DATA, ({_MAX_MEMORY},) * 2)
sys.path.append(sys.argv[1])
from jsonschema_rs import FancyRegexOptions, validator_for
schema, value = json.load(sys.stdin.buffer)
patterns = FancyRegexOptions(backtrack_limit={MAX_BACKTRACKS})
try:
    print(validator_for(schema, offline=True, pattern_options=patterns).is_valid(value))
except Exception as error:
    print("it has an unusable schema:", ascii(str(error).partition("\\n")[0][:200]))
"""


async def is_valid_in_child(schema: bytes, value: bytes) -> bool:
    """`ValueError` says why there is no verdict."""
    if getattr(sys, "frozen", False) or not sys.executable:
        raise ValueError("there is no Python to run the check in")
    packages = str(Path(jsonschema_rs.__path__[0]).parent)
    try:
        with trio.fail_after(_MAX_SECONDS):
            child = await trio.run_process(
                [sys.executable, "-I", "-S", "-c", _PROGRAM, packages],
                stdin=b"[%b,%b]" % (schema, value),
                capture_stdout=True,
                capture_stderr=True,
                check=False,
            )
    except trio.TooSlowError:
        raise ValueError(f"it takes more than {_MAX_SECONDS:g} s") from None
    except OSError as error:
        raise ValueError(f"the check did not start: {error}") from None
    verdict = child.stdout.decode(errors="replace").strip()
    if verdict not in ("True", "False"):
        raise ValueError(verdict or f"the check failed: {quoted(child.stderr[-200:])}")
    return verdict == "True"
