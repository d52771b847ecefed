"""One HTTP/2 connection, for either side.

The owner of a channel reads the socket and calls `receive`, and runs `keep_time` beside that.

The connection's window is always given back at once, so one paused stream holds up no other.
"""

from typing import Any

import trio
from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from ..._protocol.budget import Budget
from ..._protocol.errors import quoted
from ..._protocol.limits import KIB, Limits
from ..outbox import Outbox
from .frames import CONNECTION_WINDOW, Machine, Screen, Violation, is_head
from .stream import Headers, Stream

# Small frames share a write. Past this much they go at once, so that the peer can work meanwhile.
_BATCH_BYTES = 2 * KIB
# The alarm looks at every stream, so it rests for this long for each before it goes off again.
_SECONDS_PER_STREAM = 1e-4
_HEADER_EVENTS = (events.RequestReceived, events.ResponseReceived, events.TrailersReceived)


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
        self.held_bytes = 0
        """This connection's share of the budget: unsent output, and the heads of requests."""
        self.failure: str | None = None
        self._alarm = trio.CancelScope()
        self._reopen_window()
        self.flush()

    def on_request(self, stream_id: int, headers: Headers) -> None:
        """The peer has opened a stream. A server makes a `Stream` for it, or resets it."""
        self.close("HTTP/2 error: the server opened a stream", ErrorCodes.PROTOCOL_ERROR)

    def on_settings(self) -> None:
        """The peer's settings have come, or changed."""

    def on_idle(self) -> None:
        """The last open stream has closed."""

    def hold(self, change: int) -> None:
        self.held_bytes += change
        self.budget.used += change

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
                stream.close(None)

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
                    self.streams[stream_id].close(event.error_code)
            elif kind is events.RequestReceived:
                self.on_request(stream_id, event.headers)
            elif stream := self.streams.get(stream_id):
                stream.handle(event)
        if more_window:
            for stream in list(self.blocked.values()):
                if not stream.closed:
                    stream.pump()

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
                self.wake_by(max(soonest, stream.check_time(now)))
