"""One peer's stream on the server: its task, its writer and its deadline."""

import math
from collections.abc import Awaitable, Callable

import trio

from .._server.engine import Engine
from .._server.failures import failure_in, logger
from .outbox import Outbox
from .poller import Deliver, Poller
from .streams import STREAM_ERRORS, EagerStream

# At shutdown, for a request that is already on its way to a connection that looks idle.
LAST_CALL_SECONDS = 0.05
# For a peer that is still sending to read our last reply, which a close would destroy.
_LINGER_SECONDS = 2


class Alarm:
    """A deadline that costs next to nothing to postpone.

    Its scope is moved only when the deadline comes closer, so it may go off early. Its owner then
    finds that it is not `due`, and arms it again.
    """

    __slots__ = ("_now", "_rings_at", "_scope", "deadline")

    def __init__(self) -> None:
        self._now = trio.lowlevel.current_clock().current_time
        self.deadline = self._rings_at = math.inf
        self._scope: trio.CancelScope | None = None

    @property
    def due(self) -> bool:
        return self._now() >= self.deadline

    def armed(self) -> trio.CancelScope:
        self._rings_at = self.deadline
        self._scope = trio.CancelScope(deadline=self.deadline)
        return self._scope

    def set(self, seconds: float) -> None:
        deadline = self.deadline = self._now() + seconds
        if deadline < self._rings_at and self._scope:
            self._scope.deadline = self._rings_at = deadline

    def hasten(self, seconds: float) -> None:
        self.set(min(seconds, self.deadline - self._now()))

    def ring(self) -> None:
        """Go off now, to make the owner look at something else."""
        if self._scope:
            self._scope.cancel()


class Connection:
    """What every protocol on a stream needs. Cancelling `scope` drops the peer."""

    def __init__(
        self,
        stream: trio.abc.Stream,
        engine: Engine,
        nursery: trio.Nursery,
        address: str | None = None,
        idle: dict["Connection", None] | None = None,
        poller: Poller | None = None,
    ) -> None:
        self.engine = engine
        self.nursery = nursery
        self.address = address
        self.scope = trio.CancelScope()
        self.alarm = Alarm()
        self.on_drain: Callable[[], object] = self._last_call
        """Called when a graceful shutdown begins. A protocol puts its own here."""
        self._poller = poller
        self._idle = {} if idle is None else idle
        self._is_one_of_many = idle is not None  # otherwise, to drop the peer is to stop serving
        self.use(stream)

    def use(self, stream: trio.abc.Stream) -> None:
        """From now on, speak through this stream: the first one, or TLS on top of it."""
        engine = self.engine
        self.stream = stream
        self.outbox = Outbox(
            stream,
            self.nursery,
            engine.limits,
            self.scope.cancel,
            engine.budget,
            expendable=self._is_one_of_many,
            batch=engine.batch,
        )

    async def read(self, deliver: Deliver) -> None:
        """Deliver what the peer sends, until it ends its side. Cancelling this loses nothing."""
        if self._poller and isinstance(self.stream, EagerStream):
            await self._poller.read(self.stream, deliver)
        else:
            while data := await self.stream.receive_some():
                deliver(bytes(data))

    def mark_idle(self) -> None:
        """No call is running, so the connection may be dropped to make room for another."""
        self._idle[self] = None

    def mark_busy(self) -> None:
        self._idle.pop(self, None)

    async def run(self, speak: Callable[["Connection"], Awaitable[None]]) -> None:
        """Run a protocol, flush its output and close the stream. No failure leaves this method."""
        engine = self.engine
        engine.connections += 1
        engine.on_drain.add(self._drain)
        self.mark_idle()
        try:
            with self.scope:
                await speak(self)
                await self.outbox.flushed()
        except BaseException as error:
            if not isinstance(failure := failure_in(error), STREAM_ERRORS):
                logger.error("A connection failed", exc_info=failure)
        finally:
            engine.connections -= 1
            engine.on_drain.discard(self._drain)
            self.mark_busy()
            self.outbox.close()
            del self.on_drain  # it leads back here, and would leave all this to the collector
            if isinstance(self.stream, EagerStream):
                self.stream.close()  # at a small part of the cost
            else:
                await trio.aclose_forcefully(self.stream)

    async def linger(self) -> None:
        """End our side, and discard what the peer is still sending."""
        await self.outbox.flushed()
        with trio.move_on_after(_LINGER_SECONDS):
            if isinstance(self.stream, trio.abc.HalfCloseableStream):
                await self.stream.send_eof()
            while await self.stream.receive_some():
                pass

    def _drain(self) -> None:
        self.on_drain()

    def _last_call(self) -> None:
        self.alarm.hasten(LAST_CALL_SECONDS)
