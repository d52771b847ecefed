"""Running a server as the whole of a process: signals, descriptors and the heap are ours."""

import gc
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from .._nursery import open_background
from .._protocol.limits import MIB
from .running import Running

_YOUNG_OBJECTS = 10_000


def run_process(serve: Callable[..., Awaitable[None]]) -> None:
    """Run `serve(task_status=)`. One signal stops it gracefully, and a second at once."""
    _raise_descriptor_limit()
    _keep_large_blocks()
    _collect_less_often()
    trio.run(_serve_until_signalled, serve)
    gc.freeze()  # the interpreter's last collection would take longer than the shutdown


class _Supervisor(trio.TaskStatus[Running]):
    """Hears that the server has started, and passes signals on to it."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self._running: Running | None = None

    def started(self, value: Running | None = None) -> None:
        assert value is not None
        self._running = value
        gc.freeze()  # what start-up made is here to stay, so collections need not visit it
        for url in value.urls:
            if "://" in url:
                print(f"listening on {url}", file=sys.stderr, flush=True)

    async def obey(self, signals: AsyncIterator[int]) -> None:
        await anext(signals)
        if self._running:
            gc.freeze()  # collecting among connections that are about to go would delay the exit
            self._running.shutdown()
            await anext(signals)
        self.scope.cancel()


async def _serve_until_signalled(serve: Callable[..., Awaitable[None]]) -> None:
    supervisor = _Supervisor()
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with open_background() as nursery:
            nursery.start_soon(supervisor.obey, signals)
            with supervisor.scope:
                await serve(task_status=supervisor)


def _keep_large_blocks() -> None:
    """Have glibc reuse the memory of large messages.

    It gives each large block back to the kernel, and faults the next in page by page, until it has
    seen one of that size freed. This one is never touched, and is just under the most that counts.
    """
    bytes(31 * MIB)


def _collect_less_often() -> None:
    """The calls in flight hold more objects than Python's default lets pass uninspected."""
    if 0 < gc.get_threshold()[0] < _YOUNG_OBJECTS:
        gc.set_threshold(_YOUNG_OBJECTS)


def _raise_descriptor_limit() -> None:
    """The usual soft limit of 1,024 is far below `max_connections`."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        if 0 < soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
