"""The one thing that a transport talks to."""

import math
from collections.abc import Callable, Sequence

import trio

from .._batch import Batch
from .._protocol.jsonrpc import Request
from .._protocol.methods import CALL_TOOL
from .._protocol.mirror import HeaderParameter
from .call import Round
from .lifetime import Lifetime
from .seam import Peer, Reply


class Engine:
    """A running server, as one `serve` or one in-memory client sees it.

    A transport starts requests with `start`, obeys `limits`, and adds a callback to `on_drain` to
    hear when a graceful shutdown begins.
    """

    def __init__(self, lifetime: Lifetime) -> None:
        self.lifetime = lifetime
        self.core = lifetime.core
        self.limits = self.core.limits
        self.budget = self.core.budget
        self.backend = self.core.backend
        self.batch = Batch()
        self.rounds: set[Round] = set()
        self.connections = 0
        self.draining = False
        self.grace_deadline = math.inf
        self.on_drain: set[Callable[[], object]] = set()

    def start(self, request: Request, peer: Peer, reply: Reply) -> Round:
        """Run a request in a task of its own, and return its `Handle`. It never raises or waits."""
        round = Round(self, request, peer, reply)
        self.batch.then(round.begin)
        return round

    def header_parameters(self, request: Request) -> Sequence[HeaderParameter]:
        """The arguments that a transport with headers must find mirrored in them."""
        if request.method == CALL_TOOL and (tool := self.core.tools.get(request.name)):
            return tool.header_parameters
        return ()

    def derive_key(self, purpose: str) -> bytes:
        """A secret that every replica with the same `state_keys=` has too."""
        return self.core.keys.derive(purpose)[self.core.keys.sealing]

    def drain(self) -> None:
        """Begin a graceful shutdown."""
        if not self.draining:
            self.draining = True
            self.grace_deadline = trio.current_time() + self.limits.shutdown_grace
            for callback in list(self.on_drain):
                callback()

    async def wait_for_drain(self) -> None:
        """Wait until a graceful shutdown begins."""
        began = trio.Event()
        self.on_drain.add(began.set)
        try:
            if not self.draining:
                await began.wait()
        finally:
            self.on_drain.discard(began.set)

    def abort(self) -> None:
        """Cancel every request that is still open."""
        for round in list(self.rounds):
            round.abort()
