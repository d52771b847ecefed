"""The contract's checks of how calls, connections and servers end."""

import trio

from .._client.client import Client
from .._nursery import open_background
from .._protocol.errors import McpError, RequestTimeout, TransportError
from .._protocol.limits import MIB
from ._trial import Trial, check, expect, expect_echo, failure

# For what a client has let go of to be gone from the server too.
_SETTLE_SECONDS = 5


@check()
async def cancel(trial: Trial) -> None:
    """Cancelling a call cancels its handler, and no other."""
    async with trial.connect() as client, trial.held(client, 1) as other:
        async with trial.held(client, 2) as cancelled:
            pass
        await cancelled.reaches("cancelled")
        await other.finish()


@check()
async def timeout(trial: Trial) -> None:
    """The client's timeout cancels the handler, and so does the tool's own."""
    async with trial.connect() as client:
        await expect_echo(client)
        patience = 0.05
        while not trial.journal.has(1, "started"):  # on a busy machine, it may not get that far
            await failure(RequestTimeout, client.call_tool("hold", {"call": 1}, timeout=patience))
            patience *= 2
        await trial.journal.wait_for(1, "cancelled")
        expect((await client.call_tool("hold_briefly", {"call": 2})).is_error, True)
        expect(trial.journal.has(2, "cancelled"), True)


@check(shutdown_grace=0.1)
async def disconnect(trial: Trial) -> None:
    """A client that vanishes has its calls cancelled, and another client does not notice."""
    async with trial.connect() as other, trial.held(other, 1) as unaffected:
        await _vanish_during_call(trial, 2)
        await trial.journal.wait_for(2, "cancelled")
        await unaffected.finish()


@check()
async def separate_clients(trial: Trial) -> None:
    """Two clients use the same request ids, and neither cancels or hears the other's call."""
    async with trial.connect() as one, trial.connect() as two, trial.held(two, 2) as kept:
        async with trial.held(one, 1) as cancelled:
            pass
        await cancelled.reaches("cancelled")
        await expect_echo(one)
        await kept.finish()


@check(shutdown_grace=60)
async def graceful_shutdown(trial: Trial) -> None:
    """Listen streams end cleanly, a busy call finishes, and then the server stops at once."""
    async with trial.connect() as client, trial.held(client, 1) as busy:
        async with client.listen(resources=["notes://a"]) as events:
            trial.served.shutdown()
            expect([event async for event in events], [])
        await busy.finish()
        await trial.stopped.wait()


@check(shutdown_grace=0.05)
async def end_of_grace(trial: Trial) -> None:
    """A call that outlasts the grace is cancelled, its client is told, and the server stops."""
    async with trial.connect() as client, trial.held(client, 1) as straggler:
        trial.served.shutdown()
        await straggler.reaches("cancelled")
        await failure(McpError, straggler.result())
        await trial.stopped.wait()


@check(shutdown_grace=60)
async def immediate_shutdown(trial: Trial) -> None:
    """Cancelling the server cancels its calls with no grace, and their clients are told."""
    async with trial.connect() as client, trial.held(client, 1) as busy:
        trial.serving.cancel()
        await busy.reaches("cancelled")
        await failure(TransportError, busy.result())
        await trial.stopped.wait()


@check(shutdown_grace=0.1)
async def nothing_leaks(trial: Trial) -> None:
    """Once calls and clients have ended, however they did, nothing of them is still held."""
    async with trial.connect() as client:
        await expect_echo(client)
        before = await _holdings(client)
        await expect_echo(client, "x" * MIB)
        await failure(McpError, client.call_tool("absent"))
        async with client.listen(resources=["notes://a"]), trial.held(client, 1):
            pass
        async with trial.connect() as passing:
            await expect_echo(passing)
        await _vanish_during_call(trial, 2)
        deadline = trio.current_time() + _SETTLE_SECONDS
        while grown := {k: v for k, v in (await _holdings(client)).items() if v > before[k]}:
            if trio.current_time() > deadline:
                expect(grown, {name: before[name] for name in grown})
            await trio.sleep(0.01)


async def _vanish_during_call(trial: Trial, call: int) -> None:
    """Cancel a whole client, which gives it no time to say goodbye."""

    async def use() -> None:
        async with trial.connect() as client:
            await client.call_tool("hold", {"call": call})

    async with open_background() as nursery:
        nursery.start_soon(use)
        await trial.journal.wait_for(call, "started")


async def _holdings(client: Client) -> dict[str, int]:
    held: dict[str, int] = (await client.call_tool("holdings")).structured_content
    return held
