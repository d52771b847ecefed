"""The messages of one request, between whoever receives them and the caller's task."""

from collections import deque
from collections.abc import Callable

import trio

from .._client.notifications import merge_key
from .._protocol.errors import InvalidResponse, TransportError, over_limit
from .._protocol.jsonrpc import Message
from .._protocol.limits import Limits


class Mailbox:
    """An `Exchange`. `on_abandoned` is called if the caller lets go before the end has come."""

    __slots__ = (
        "_bytes",
        "_error",
        "_limits",
        "_on_abandoned",
        "_queue",
        "_reader",
        "_writers",
        "ended",
    )

    def __init__(self, limits: Limits, on_abandoned: Callable[[], object]) -> None:
        self._limits = limits
        self._on_abandoned = on_abandoned
        self._queue: deque[tuple[Message, int]] = deque()
        self._bytes = 0
        self._error: TransportError | None = None
        self._reader: trio.lowlevel.Task | None = None
        self._writers: trio.lowlevel.ParkingLot | None = None
        self.ended = False

    @property
    def full(self) -> bool:
        limits = self._limits
        return (
            len(self._queue) >= limits.max_pending_events or self._bytes > limits.max_message_bytes
        )

    async def wait_for_room(self) -> None:
        """Wait until the caller has caught up, or has gone."""
        while self.full:
            self._writers = self._writers or trio.lowlevel.ParkingLot()
            await self._writers.park()

    def put(self, message: Message, size: int) -> None:
        if not self.ended:
            self.ended = message.method is None
            self._queue.append((message, size))
            self._bytes += size
            self._wake_reader()

    def fail(self, error: TransportError) -> None:
        """End with an error, which the caller gets after the messages that came before it."""
        if not self.ended:
            self.ended, self._error = True, error
            self._wake_reader()

    def shed_load(self) -> None:
        """For a sender that cannot wait: if full, merge repeats, and if past a limit, give up."""
        if self.full:
            latest = {merge_key(item[0]): index for index, item in enumerate(self._queue)}
            kept = set(latest.values())
            self._queue = deque(item for index, item in enumerate(self._queue) if index in kept)
            self._bytes = sum(size for _, size in self._queue)
        held = ("max_pending_events", len(self._queue)), ("max_message_bytes", self._bytes)
        for name, amount in held:
            if amount > (limit := getattr(self._limits, name)):
                refusal = over_limit("The caller is too slow", name, limit)
                self.give_up(InvalidResponse(refusal.message))

    def give_up(self, error: TransportError) -> None:
        """Fail, and have the call cancelled."""
        if not self.ended:
            self.fail(error)
            self._on_abandoned()

    def unread(self) -> list[Message]:
        return [message for message, _ in self._queue]

    def take_response(self) -> Message | None:
        queue = self._queue
        return queue.popleft()[0] if queue and queue[0][0].method is None else None

    async def receive(self) -> Message:
        while not self._queue:
            if self._error:
                await trio.lowlevel.checkpoint_if_cancelled()  # that may be what closed the link
                raise self._error
            if self._reader:
                raise trio.BusyResourceError("another task is already reading these messages")
            self._reader = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._stop_waiting)
        message, size = self._queue.popleft()
        self._bytes -= size
        if self._writers and len(self._queue) <= self._limits.max_pending_events // 2:
            self._writers.unpark_all()
        return message

    def close(self) -> None:
        self._queue.clear()
        self._bytes = 0
        if self._writers:
            self._writers.unpark_all()
        if not self.ended:
            self.give_up(TransportError("The request was abandoned"))
        self._on_abandoned = _do_nothing  # its owner usually holds this, which makes a cycle

    def _wake_reader(self) -> None:
        if reader := self._reader:
            self._reader = None
            trio.lowlevel.reschedule(reader)

    def _stop_waiting(self, _raise_cancel: object) -> trio.lowlevel.Abort:
        self._reader = None
        return trio.lowlevel.Abort.SUCCEEDED


def _do_nothing() -> None:
    pass
