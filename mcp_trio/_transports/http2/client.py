"""A client's HTTP/2 connections to one origin.

Usually there is one. Another is opened when it is full, lost or retired; a retired connection
takes no new streams, and closes when those that it has are over.
"""

import math

import trio
from h2.errors import ErrorCodes

from ..._client.link import client_closed
from ..._nursery import open_nursery
from ..._protocol.budget import Budget
from ..._protocol.errors import ConnectionLost, quoted
from ..._protocol.limits import Limits
from ..dialer import Dialer
from ..http.url import Origin
from ..outbox import Outbox
from ..streams import STREAM_ERRORS, EagerStream
from .channel import Channel
from .frames import SPARE_FRAMES
from .stream import Stream

# Servers take many resets for an attack and drop the connection, with all the calls on it.
_MAX_RESETS = SPARE_FRAMES // 2
# For the last frames of a connection to be written, or read.
_FAREWELL_SECONDS = 1


class ClientChannel(Channel):
    def __init__(self, stream: EagerStream, nursery: trio.Nursery, limits: Limits) -> None:
        outbox = Outbox(stream, nursery, limits, self._on_broken)
        super().__init__(outbox, limits, Budget(math.inf), client_side=True)
        self.settled = trio.Event()
        """Set when the server's settings have come, or never will."""
        self._stream = stream
        self._reading = trio.CancelScope()
        self._retired = False
        self._resets = 0
        self._last_heard = trio.current_time()

    @property
    def has_room(self) -> bool:
        machine = self.machine
        return (
            not (self._retired or self.failure)
            and len(self.streams) < machine.remote_settings.max_concurrent_streams
            and machine.highest_outbound_stream_id < machine.HIGHEST_ALLOWED_STREAM_ID
        )

    def abandon(self, stream: Stream, opened_at: float) -> None:
        """Cancel a stream. If it waited long and nothing came, the connection may be dead."""
        self._resets += 1
        silence = trio.current_time() - max(opened_at, self._last_heard)
        if self._resets >= _MAX_RESETS or silence > 2 * self.limits.keepalive_interval:
            self._retired = True
        stream.reset(ErrorCodes.CANCEL)

    def retire(self) -> None:
        self._retired = True
        if not self.streams:
            self.on_idle()

    def on_settings(self) -> None:
        self.settled.set()

    def on_idle(self) -> None:
        if self._retired:
            self.close("it was retired")

    def close(self, reason: str, error_code: ErrorCodes | None = ErrorCodes.NO_ERROR) -> None:
        super().close(reason, error_code)
        self.settled.set()
        self._reading.cancel()

    async def run(self) -> None:
        """Read until the connection ends. It never pauses, so the two sides cannot deadlock."""
        try:
            with self._reading:
                async with open_nursery() as nursery:
                    nursery.start_soon(self.keep_time)
                    await self._read()
            self.close("it takes no more data", None)
            with trio.move_on_after(_FAREWELL_SECONDS):
                await self.outbox.flushed()
        finally:
            self.close("the client was closed")
            self.outbox.send()
            self.outbox.close()
            self._stream.close()

    async def _read(self) -> None:
        try:
            while data := await self._stream.receive_some():
                self._last_heard = trio.current_time()
                self.receive(data)
                if self.screen.goaway:
                    self._go_away()
            self.close("the server closed it", None)
        except STREAM_ERRORS as error:
            self.close(str(error), None)

    def _on_broken(self) -> None:
        """Nothing more can be written, but the server's last replies may be there to read."""
        self._retired = True
        self._reading.relative_deadline = _FAREWELL_SECONDS

    def _go_away(self) -> None:
        goaway, self.screen.goaway = self.screen.goaway, None
        assert goaway
        self._retired = True
        for stream in list(self.streams.values()):
            if stream.id > goaway.last_stream_id:
                stream.reset(ErrorCodes.REFUSED_STREAM)
        if goaway.error_code:
            self.close(f"the server sent error {goaway.error_code}, {quoted(goaway.reason)}", None)
        self.retire()


class Connections:
    """Its tasks run in `nursery`, and end soon after `close`."""

    def __init__(self, dialer: Dialer, origin: Origin, nursery: trio.Nursery) -> None:
        self._dialer = dialer
        self._origin = origin
        self._nursery = nursery
        self._channels: list[ClientChannel] = []
        self._dial_lock = trio.Lock()
        self._dialing = trio.CancelScope()
        self._closed = False

    async def with_room(self) -> ClientChannel:
        """A connection on which a stream can be opened now. Failure is `ConnectionLost`."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if channel := self._find_room():
            return channel
        async with self._dial_lock:
            if not self._closed:
                with trio.CancelScope() as self._dialing:
                    return self._find_room() or await self._dial()
        raise client_closed()

    def close(self) -> None:
        self._closed = True
        self._dialing.cancel()
        for channel in self._channels:
            channel.close("the client was closed")

    def _find_room(self) -> ClientChannel | None:
        for channel in self._channels:
            if channel.has_room and channel.settled.is_set():
                return channel
        return None

    async def _dial(self) -> ClientChannel:
        stream = await self._dialer.dial(self._origin, ("h2",))
        if self._closed:
            stream.close()
            raise client_closed()
        channel = ClientChannel(stream, self._nursery, self._dialer.limits)
        self._channels.append(channel)
        self._nursery.start_soon(self._run, channel, name="mcp_trio HTTP/2 connection")
        try:
            await channel.settled.wait()
        finally:
            if not (usable := channel.settled.is_set() and channel.has_room):
                channel.close("it takes no streams")
        if not usable:
            raise ConnectionLost(
                f"Cannot start HTTP/2 with {self._origin.host_header}: {channel.failure}. "
                f"Check that it serves gRPC {'with' if self._origin.secure else 'without'} TLS"
            )
        return channel

    async def _run(self, channel: ClientChannel) -> None:
        try:
            await channel.run()
        finally:
            self._channels.remove(channel)
