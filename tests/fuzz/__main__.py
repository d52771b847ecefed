"""`python -m tests.fuzz` has atheris search for input that breaks each target.

It prints such input: call the target with it to see the failure again. Logs go to `build/fuzz/`.
"""

import argparse
import os
import sys
from multiprocessing import get_context
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["mcp_trio", "tests"]):
    from tests.fuzz.targets import TARGETS

FOLDER = Path("build/fuzz")


def search(name, log, flags):
    """libFuzzer ends its process when it is done, so this runs in one of its own."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)

    def attempt(data):
        try:
            TARGETS[name](data)
        except Exception:
            print(f"The input: bytes.fromhex({data.hex()!r})", flush=True)
            raise

    flags += ["-max_len=512", "-len_control=0", "-timeout=30", f"-artifact_prefix={FOLDER / name}-"]
    atheris.Setup([name, *flags], attempt)
    atheris.Fuzz()


def survives(name, options):
    log = FOLDER / f"{name}.log"
    flags = [f"-max_total_time={options.seconds}", f"-runs={options.runs}", f"-seed={options.seed}"]
    process = get_context("fork").Process(target=search, args=(name, log, flags))
    process.start()
    process.join()
    lines = log.read_text(errors="replace").splitlines()
    print(f"{name}:", *lines[-20 if process.exitcode else -1 :], sep="\n    ", flush=True)
    return process.exitcode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"default: {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=20, help="for each target (default: 20)")
    parser.add_argument("--runs", type=int, default=-1, help="the most inputs for each target")
    parser.add_argument("--seed", type=int, default=0, help="default: a new one each time")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no such target: {', '.join(unknown)}")
    FOLDER.mkdir(parents=True, exist_ok=True)
    names = options.targets or TARGETS
    if failed := [name for name in names if not survives(name, options)]:
        sys.exit(f"Failed: {', '.join(failed)}")


main()
