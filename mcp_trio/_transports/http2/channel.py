"""One HTTP/2 connection and its streams, for either side.

The owner of a channel reads the socket and calls `receive`, and runs `keep_time` beside that.
Nothing else here waits, except `Stream.drained`: output that the peer has no window for stays with
its stream, and the rest goes to the outbox.

The connection's window is always given back at once, so one paused stream holds up no other.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import trio
from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from ..._protocol.budget import Budget
from ..._protocol.errors import quoted
from ..._protocol.limits import KIB, Limits
from ..outbox import Outbox, spent_bytes
from .frames import (
    CONNECTION_WINDOW,
    MAX_FRAME_BYTES,
    STREAM_WINDOW,
    Machine,
    Screen,
    Violation,
    is_head,
)

# Small frames share a write. Past this much they go at once, so that the peer can work meanwhile.
_BATCH_BYTES = 2 * KIB
# For a client to stop sending a request that we have answered. A reset makes curl drop the answer.
_LINGER_SECONDS = 1
# The alarm looks at every stream, so it rests for this long for each before it goes off again.
_SECONDS_PER_STREAM = 1e-4
_HEADER_EVENTS = (events.RequestReceived, events.ResponseReceived, events.TrailersReceived)

# Nothing checks what we send: names must be lower case, and values free of control characters.
Headers = Sequence[tuple[bytes, bytes]]


def decode_headers(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Headers by name, with the values of a repeated one joined."""
    decoded: dict[str, str] = {}
    for raw_name, raw_value in headers:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        decoded[name] = f"{decoded[name]}, {value}" if name in decoded else value
    return decoded


def encode_headers(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]


class Stream:
    """One request and its reply. A subclass takes the peer's half in the `on_*` methods.

    Once it is closed, sending does nothing. `on_closed` is called exactly once, whatever the cause.
    """

    def __init__(self, channel: "Channel", id: int) -> None:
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
            self._close(error_code)

    def _enqueue(self, data: bytes) -> None:
        if self.closed:
            return
        if data:
            if self._queue is None:
                self._queue = deque()
            self._queue.append(data)
            self._count(len(data))
        self._pump()
        self.channel.flush()

    def _count(self, change: int) -> None:
        self._unsent += change
        self.channel.blocked_bytes += change
        self.channel.budget.used += change

    def _pin(self, size: int) -> None:
        self.channel.budget.used += size - self._pinned
        self._pinned = size

    def _evict(self) -> None:
        self.reset(ErrorCodes.CANCEL)

    def _pump(self) -> None:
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
            self._close(None)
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

    def _close(self, error_code: int | None) -> None:
        if not self.closed:
            self.closed = True
            if self._queue:
                self._count(-self._unsent)
                self._unblock()
            del self.channel.streams[self.id]
            self.on_closed(error_code)
            if not self.channel.streams:
                self.channel.on_idle()


class Channel:
    """The state of one connection. `failure` says why it can no longer be used, once that is so."""

    def __init__(
        self, outbox: Outbox, limits: Limits, budget: Budget, *, client_side: bool
    ) -> None:
        self.outbox = outbox
        self.limits = limits
        self.budget = budget
        self.client_side = client_side
        self.machine = Machine(limits, client_side=client_side)
        self.screen = Screen(limits, client_side=client_side)
        self.streams: dict[int, Stream] = {}
        self.blocked: dict[int, Stream] = {}
        self.blocked_bytes = 0
        self.failure: str | None = None
        self._alarm = trio.CancelScope()
        self._reopen_window()
        self.flush()

    def on_request(self, stream_id: int, headers: Headers) -> None:
        """A client has opened a stream. Make a `Stream` for it, or `reset` it."""

    def on_settings(self) -> None:
        """The peer's settings have come, or changed."""

    def on_idle(self) -> None:
        """The last open stream has closed."""

    def flush(self) -> None:
        if data := self.machine.data_to_send():
            if self.outbox.unsent_bytes + len(data) < _BATCH_BYTES:
                self.outbox.send_soon(data)
            else:
                self.outbox.send(data)

    def is_open(self, stream_id: int) -> bool:
        """Whether h2, which may be some frames ahead of our streams, lets this one send."""
        stream = self.machine.streams.get(stream_id)
        return self.failure is None and stream is not None and not stream.closed

    def reset(self, stream_id: int, error_code: ErrorCodes) -> None:
        if self.is_open(stream_id):
            self.machine.reset_stream(stream_id, error_code)
            self.flush()

    def close(self, reason: str, error_code: ErrorCodes | None = ErrorCodes.NO_ERROR) -> None:
        """Queue GOAWAY, unless there is no code for it, and close every stream."""
        if self.failure is None:
            self.failure = reason
            if error_code is not None:
                self.machine.close_connection(error_code, reason.encode() if error_code else b"")
            self.flush()
            for stream in list(self.streams.values()):
                stream._close(None)

    def receive(self, data: bytes) -> None:
        """Act on the peer's bytes. If they break the protocol, this closes the channel."""
        if self.failure is not None:
            return
        try:
            batch = self.machine.receive_data(self.screen.feed(data, trio.current_time()))
        except Violation as violation:
            self.close(f"HTTP/2 error: {violation}", violation.error_code)
        except ProtocolError as error:
            # h2 has queued its GOAWAY. Its message may quote a header, such as a credential.
            self.close(f"HTTP/2 error: {quoted(type(error).__name__)}", None)
        else:
            self._dispatch(batch)
            self._reopen_window()
            self.flush()

    def _dispatch(self, batch: list[Any]) -> None:
        # A request that is already withdrawn is not worth starting. A reply counts all the same.
        withdrawn = set()
        if not self.client_side:
            withdrawn = {e.stream_id for e in batch if type(e) is events.StreamReset}
        more_window = False
        for event in batch:
            kind = type(event)
            if self.failure is not None:
                return
            if kind in _HEADER_EVENTS and is_head(event.headers) == (
                kind is events.TrailersReceived
            ):
                self.close("HTTP/2 error: misplaced pseudo-headers", ErrorCodes.PROTOCOL_ERROR)
            elif kind is events.WindowUpdated:
                more_window = True
            elif kind is events.RemoteSettingsChanged:
                more_window = True
                self.machine.bound_remote_settings()
                self.on_settings()
            elif (stream_id := getattr(event, "stream_id", 0)) in withdrawn:
                if kind is events.StreamReset and stream_id in self.streams:
                    self.streams[stream_id]._close(event.error_code)
            elif kind is events.RequestReceived:
                self.on_request(stream_id, event.headers)
            elif stream := self.streams.get(stream_id):
                self._deliver(stream, event)
        if more_window:
            for stream in list(self.blocked.values()):
                if not stream.closed:
                    stream._pump()

    def _deliver(self, stream: Stream, event: Any) -> None:
        kind = type(event)
        if kind is events.DataReceived:
            if event.stream_ended:
                stream.peer_ended = True
            stream.on_data(event.data)
            if not stream.peer_ended:
                stream._reopen_window()
        elif kind is events.StreamEnded:
            stream.peer_ended = True
            stream.on_end()
            if stream._ended:
                stream._close(None)
        elif kind is events.StreamReset:
            stream._close(event.error_code)
        elif kind is events.ResponseReceived or kind is events.TrailersReceived:
            stream.on_headers(event.headers)

    def _reopen_window(self) -> None:
        used = CONNECTION_WINDOW - self.machine.inbound_flow_control_window
        if used >= CONNECTION_WINDOW // 4 and self.failure is None:
            self.machine.increment_flow_control_window(used)

    def wake_by(self, deadline: float) -> None:
        if deadline < self._alarm.deadline:
            self._alarm.deadline = deadline

    async def keep_time(self) -> None:
        """Enforce the streams' deadlines, until cancelled. One alarm serves them all."""
        while True:
            with self._alarm:
                await trio.sleep_forever()
            self._alarm = trio.CancelScope()
            now = trio.current_time()
            soonest = now + _SECONDS_PER_STREAM * len(self.streams)
            for stream in list(self.streams.values()):
                if stream._reset_at <= now:
                    stream.reset(ErrorCodes.NO_ERROR if stream._ended else ErrorCodes.CANCEL)
                elif stream._deadline <= now and not stream.closed:
                    stream._deadline = math.inf
                    stream.on_deadline()
                if not stream.closed:
                    self.wake_by(max(soonest, min(stream._deadline, stream._reset_at)))
