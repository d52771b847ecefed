"""One stream of an HTTP/2 connection, for either side.

Nothing here waits, except `drained`: output that the peer has no window for stays with its stream,
and the rest goes to the connection's outbox.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import trio
from h2 import events
from h2.errors import ErrorCodes

from ..outbox import spent_bytes
from .frames import CONNECTION_WINDOW, MAX_FRAME_BYTES, STREAM_WINDOW

if TYPE_CHECKING:
    from .channel import Channel

# For a client to stop sending a request that we have answered. A reset makes curl drop the answer.
_LINGER_SECONDS = 1

# Nothing checks what we send: names must be lower case, and values free of control characters.
Headers = Sequence[tuple[bytes, bytes]]


class Stream:
    """One request and its reply. A subclass takes the peer's half in the `on_*` methods.

    Once it is closed, sending does nothing. `on_closed` is called exactly once, whatever the cause.
    """

    def __init__(self, channel: Channel, id: int) -> None:
        self.channel = channel
        self.id = id
        self.closed = False
        self.peer_ended = False
        self.awaited_bytes = 0
        """The rest of a message whose length is known. The peer gets window for all of it at once:
        an update that reached a peer after its close would make TCP drop what it had not sent."""
        self._deadline = math.inf
        self._paused = False
        self._queue: deque[bytes | memoryview] | None = None
        self._unsent = self._sent = self._pinned = 0
        self._trailers: Headers | None = None  # once the stream is ending; it may be empty
        self._ended = False
        self._reset_at = math.inf
        self._unblocked: trio.Event | None = None
        channel.streams[id] = self

    def on_headers(self, headers: Headers) -> None:
        """A response's head, or trailers."""

    def on_data(self, data: bytes) -> None:
        """Part of the peer's body."""

    def on_end(self) -> None:
        """The peer has sent all of its half."""

    def on_deadline(self) -> None:
        """The time given to `set_deadline` has come."""

    def on_closed(self, error_code: int | None) -> None:
        """The stream is over. There is a code if either side reset it."""

    def set_deadline(self, deadline: float) -> None:
        self._deadline = deadline
        self.channel.wake_by(deadline)

    def pause(self) -> None:
        """Give the peer no more window than it has."""
        self._paused = True

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            self._reopen_window()
            self.channel.flush()

    @property
    def backed_up(self) -> bool:
        return bool(self._unsent) or self.channel.outbox.backed_up

    async def drained(self) -> None:
        """Wait until the stream is no longer backed up."""
        while self.backed_up:
            if self._unsent:
                if self._unblocked is None:
                    self._unblocked = trio.Event()
                await self._unblocked.wait()
            else:
                await self.channel.outbox.drained()

    def send_headers(self, headers: Headers) -> None:
        """Queue the head. It goes out with the next `send` or `end`."""
        if self.channel.client_side or self.channel.is_open(self.id):
            self.channel.machine.send_headers(self.id, headers)

    def send(self, data: bytes = b"") -> None:
        if self._trailers is None:
            self._enqueue(data)

    def end(self, data: bytes = b"", trailers: Headers = ()) -> None:
        """Send the last of our half. With no head before them, the trailers are the head."""
        if self._trailers is None:
            self._trailers = trailers
            self._enqueue(data)

    def reset(self, error_code: ErrorCodes) -> None:
        """Close now, and drop what is unsent."""
        if not self.closed:
            self.channel.reset(self.id, error_code)
            self.close(error_code)

    def handle(self, event: Any) -> None:
        """Act on one of h2's events."""
        kind = type(event)
        if kind is events.DataReceived:
            if event.stream_ended:
                self.peer_ended = True
            self.on_data(event.data)
            if not self.peer_ended:
                self._reopen_window()
        elif kind is events.StreamEnded:
            self.peer_ended = True
            self.on_end()
            if self._ended:
                self.close(None)
        elif kind is events.StreamReset:
            self.close(event.error_code)
        elif kind is events.ResponseReceived or kind is events.TrailersReceived:
            self.on_headers(event.headers)

    def check_time(self, now: float) -> float:
        """Do what is due, and return when to look again."""
        if self._reset_at <= now:
            self.reset(ErrorCodes.NO_ERROR if self._ended else ErrorCodes.CANCEL)
        elif self._deadline <= now and not self.closed:
            self._deadline = math.inf
            self.on_deadline()
        return math.inf if self.closed else min(self._deadline, self._reset_at)

    def _enqueue(self, data: bytes) -> None:
        if self.closed:
            return
        if data:
            if self._queue is None:
                self._queue = deque()
            self._queue.append(data)
            self._count(len(data))
        self.pump()
        self.channel.flush()

    def _count(self, change: int) -> None:
        self._unsent += change
        self.channel.hold(change)

    def _pin(self, size: int) -> None:
        self.channel.hold(size - self._pinned)
        self._pinned = size

    def _evict(self) -> None:
        self.reset(ErrorCodes.CANCEL)

    def pump(self) -> None:
        """Give h2 as much as the peer's windows allow."""
        channel, machine, queue = self.channel, self.channel.machine, self._queue
        if not channel.is_open(self.id):
            return  # it was reset by a frame whose turn has not come yet
        unsent = self._unsent
        while queue and (window := machine.local_flow_control_window(self.id)) > 0:
            room = min(window, machine.max_outbound_frame_size, MAX_FRAME_BYTES)
            piece = queue.popleft()
            if len(piece) > room:
                view = memoryview(piece)
                piece = view[:room]
                queue.appendleft(view[room:])
            self._ended = not queue and self._trailers == ()
            machine.send_data(self.id, piece, self._ended)
            channel.screen.sent_data_frame()
            self._count(-len(piece))
            self._sent += len(piece)
            if queue:  # h2 would copy a whole message over and over, as its buffer grew
                channel.outbox.send_soon(machine.data_to_send())
        if queue:
            if self._unsent < unsent or self.id not in channel.blocked:
                channel.blocked.pop(self.id, None)
                channel.blocked[self.id] = self  # at the back, so that streams take turns
                self._reset_after(channel.limits.write_timeout)
            self._pin(spent_bytes(queue))
            channel.budget.wait_on(self._evict, self._sent)
            return
        self._unblock()
        if self._trailers is not None:
            self._finish(self._trailers)

    def _finish(self, trailers: Headers) -> None:
        if trailers:
            self.channel.machine.send_headers(self.id, trailers, end_stream=True)
        elif not self._ended:
            self.channel.machine.end_stream(self.id)
        self._ended = True
        if self.peer_ended:
            self.close(None)
        elif not self.channel.client_side:
            self._reset_after(_LINGER_SECONDS)

    def _reset_after(self, seconds: float) -> None:
        self._reset_at = trio.current_time() + seconds
        self.channel.wake_by(self._reset_at)

    def _unblock(self) -> None:
        self._queue = None
        self._reset_at = math.inf
        if self.channel.blocked.pop(self.id, None):
            self._pin(0)
            self.channel.budget.stop_waiting(self._evict)
        if self._unblocked is not None:
            self._unblocked.set()
            self._unblocked = None

    def _reopen_window(self) -> None:
        if not (self._paused or self.closed) and self.channel.is_open(self.id):
            machine = self.channel.machine
            wanted = min(self.awaited_bytes + STREAM_WINDOW, CONNECTION_WINDOW)
            used = wanted - machine.streams[self.id].inbound_flow_control_window
            if used >= STREAM_WINDOW // 4:
                machine.increment_flow_control_window(used, self.id)

    def close(self, error_code: int | None) -> None:
        """Close without telling the peer."""
        if not self.closed:
            self.closed = True
            if self._queue:
                self._count(-self._unsent)
                self._unblock()
            del self.channel.streams[self.id]
            self.on_closed(error_code)
            if not self.channel.streams:
                self.channel.on_idle()
