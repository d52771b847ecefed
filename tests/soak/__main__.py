"""Real processes under load and faults, on loopback. Linux only, as it reads /proc."""

import argparse
import resource
import sys
import traceback
import warnings

import trio

from tests.soak import edges, everywhere, mixed, pressure, shutdown

SCENARIOS = {
    "shutdown": shutdown.sigterm,
    "slow": pressure.slow_peers,
    "bodies": pressure.unfinished_bodies,
    "readers": pressure.peers_that_never_read,
    "descriptors": pressure.descriptor_exhaustion,
    "limits": edges.each_limit,
    "checkpoints": everywhere.every_checkpoint,
    "mixed": mixed.mixed_calls,
}
MEMORY_CAP = 2 << 30  # for each process: the servers inherit it
TIME_CAP_SECONDS = 1800  # for each scenario


async def report(scenario, short, seed):
    with trio.fail_after(TIME_CAP_SECONDS):
        await scenario(short, seed, lambda name, figures: print(f"| {name} | {figures} |"))


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(SCENARIOS)}")
    parser.add_argument("--short", action="store_true", help="the form that takes under a minute")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.names) - SCENARIOS.keys():
        parser.error(f"there is no scenario {min(unknown)!r}")

    warnings.simplefilter("error")
    sys.stdout.reconfigure(line_buffering=True)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65_536)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    print("| Scenario | Result |\n|---|---|")
    failed = False
    for name in options.names or SCENARIOS:
        try:
            trio.run(report, SCENARIOS[name], options.short, options.seed)
        except Exception:
            traceback.print_exc()
            print(f"| {name} | FAILED |")
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
