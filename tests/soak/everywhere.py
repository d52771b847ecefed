"""The exhaustive form of tests/test_cancellation_everywhere.py."""

import random

import trio

from tests.checkpoints import TRANSPORTS, WITH_OLDER_ERA, disturb


async def every_checkpoint(short, seed, row):
    chance = random.Random(seed)

    def every(count):
        return range(1, count + 1)

    def some(count):
        """A trial on stdio starts a process, so it costs as much as a hundred of the others."""
        return (
            chance.sample(every(count), 3) if not short else [count // 2] * (chance.random() < 0.2)
        )

    plans = [("stdio", some)] + [(one, every) for one in TRANSPORTS if not short]
    trials = 0
    for transport, choose_steps in plans:
        for older in (False, True) if transport in WITH_OLDER_ERA else (False,):
            # Each trial is a Trio run of its own.
            trials += await trio.to_thread.run_sync(disturb, transport, older, choose_steps)
    row("Cancellation and shutdown at checkpoints", f"{trials:,} trials")
