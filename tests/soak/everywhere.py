"""The exhaustive form of tests/test_cancellation_everywhere.py."""

import random

import trio

from tests.checkpoints import TRANSPORTS, WITH_OLDER_ERA, disturb


async def every_checkpoint(short, seed, row):
    """The short form has only stdio, which the quick test leaves out: a trial starts a process."""
    chance = random.Random(seed)

    def every(count):
        return range(1, count + 1)

    def some(count):
        return chance.sample(every(count), chance.random() < 0.2 if short else 2)

    plans = [(one, every) for one in TRANSPORTS if not short] + [("stdio", some)]
    trials, failures = 0, []
    for transport, choose_steps in plans:
        for older in (False, True) if transport in WITH_OLDER_ERA else (False,):
            try:  # in a thread, because each trial is a Trio run of its own
                trials += await trio.to_thread.run_sync(disturb, transport, older, choose_steps)
            except Exception as failure:
                failures.append(failure)
    row("Cancellation and shutdown at checkpoints", f"{trials:,} trials")
    if failures:
        raise ExceptionGroup("Some trials failed", failures)
