"""Doing the same small job for many connections in one go.

A system call between two stretches of Python evicts the interpreter from the processor's caches.
A busy server gains a fifth by reading all its sockets, then parsing all, and later writing all.
"""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial

import trio


class Batch:
    """Jobs that one task runs, once the tasks that are ready have had their turn. None may fail."""

    def __init__(self) -> None:
        self._jobs: dict[Callable[[], None], None] = {}
        self._context = copy_context()  # so that no connection's variables reach another's calls

    def add(self, job: Callable[[], None], nursery: trio.Nursery) -> None:
        if not self._jobs:
            self._context.run(partial(nursery.start_soon, name="mcp_trio batch"), self._run)
        self._jobs[job] = None

    async def _run(self) -> None:
        jobs, self._jobs = self._jobs, {}
        for job in jobs:
            job()
