"""Cancellation and shutdown at a sample of checkpoints. `nox -s soak` tries every one."""

import random

import pytest

from tests.checkpoints import TRANSPORTS, WITH_OLDER_ERA, Trial, disturb

ERAS = [(one, older) for one in TRANSPORTS for older in {False, one in WITH_OLDER_ERA}]


@pytest.mark.parametrize(("transport", "older"), ERAS)
def test_a_disturbance_at_any_checkpoint_leaves_nothing_behind(transport, older):
    chance = random.Random(f"{transport} {older}")
    tries = {"memory": 5, "stream": 2}.get(transport, 1)
    assert disturb(transport, older, lambda count: chance.sample(range(1, count + 1), tries))


@pytest.mark.parametrize(
    ("transport", "operation", "disturbance"),
    [
        ("stream", "task", "cancel_client"),  # it cancels its task while its link is closing
        ("stream", "call", "cancel_server"),  # half a reply is a lost connection
        ("unix", "listen", "cancel_client"),  # its link may close before it sees the cancellation
        ("ws", "start", "cancel_call"),  # the next call needs a connection of its own
    ],
)
def test_every_checkpoint_of_a_delicate_case(transport, operation, disturbance):
    steps = Trial(transport, False, operation, disturbance).run().steps
    for step in range(1, min(steps, 70) + 1):
        Trial(transport, False, operation, disturbance, step).run()


def test_a_cancelled_server_does_not_call_its_task_unknown():
    """It takes one order of the tasks in a turn, which Trio chooses at random."""
    for step in [*range(13, 23)] * 60:
        Trial("memory", False, "task", "cancel_client", step).run()
