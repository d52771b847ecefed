"""The client's end of one connection that has been upgraded, and why it ended."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio
from trio_websocket import WebSocketConnection, wrap_client_stream
from wsproto.frame_protocol import CloseReason

from ..._client.link import Interrupted
from ..._nursery import open_background
from ..._protocol.budget import Budget
from ..._protocol.errors import InvalidResponse, TransportError, quoted
from ..._protocol.limits import Limits
from ..multiplexed_link import Deliver
from ..outbox import Outbox
from ..streams import STREAM_ERRORS
from .meter import Ending
from .upgrade import SUBPROTOCOL, stand_in_reply
from .wire import SETTINGS, Wire

# For the server's last words to arrive, after a write has failed or we have said ours.
_FAREWELL_SECONDS = 0.25


@asynccontextmanager
async def open_channel(
    stream: trio.abc.Stream, unread: bytes, limits: Limits
) -> AsyncIterator["WebSocketChannel"]:
    """Speak WebSocket on a stream, of which `unread` has come. The caller closes the stream."""
    async with open_background() as writer:
        channel = WebSocketChannel(stream, unread, writer, limits)
        try:
            async with open_background() as reader:
                await channel.start(reader)
                yield channel
            await channel.say_goodbye()
        finally:
            channel.ended.set()
            channel.outbox.close()  # or a late cancellation would start a task in `writer`


class WebSocketChannel(Wire):
    """A `Channel` for `multiplexed_link`, which is never opened again."""

    _websocket: WebSocketConnection

    def __init__(
        self, stream: trio.abc.Stream, unread: bytes, nursery: trio.Nursery, limits: Limits
    ) -> None:
        outbox = Outbox(stream, nursery, limits, self._on_broken)
        super().__init__(stream, unread, outbox, limits, Budget(math.inf), client_side=True)
        self.error: TransportError | None = None
        self.ended = trio.Event()

    async def start(self, nursery: trio.Nursery) -> None:
        self._websocket = await wrap_client_stream(
            nursery,
            self,  # type: ignore[arg-type]  # any stream works
            "localhost",
            "/",
            subprotocols=[SUBPROTOCOL],
            **SETTINGS,
        )

    def on_handshake(self, data: bytes) -> None:
        self.stand_in = stand_in_reply(data)

    async def read_into(self, deliver: Deliver) -> None:
        if not self.error:
            ending = await self.read_messages(self._websocket, deliver)
            self.error = self._why_lost(ending)
            self.ended.set()
        raise self.error

    async def flushed(self) -> None:
        await self.outbox.flushed()

    async def say_goodbye(self) -> None:
        """Close, and wait a moment for the server to, so that it reads all that we sent."""
        self.close(Ending(CloseReason.NORMAL_CLOSURE))
        with suppress(*STREAM_ERRORS), trio.move_on_after(_FAREWELL_SECONDS):
            while await self.stream.receive_some():
                pass

    def _why_lost(self, ending: Ending) -> TransportError:
        if ending.code == CloseReason.ABNORMAL_CLOSURE:
            return Interrupted("The server dropped the connection")
        why = f"{quoted(ending.reason)} " * bool(ending.reason) + f"(code {ending.code:d})"
        if not self.ending:
            return Interrupted(f"The server closed the connection: {why}")
        kind = Interrupted if ending.code == CloseReason.GOING_AWAY else InvalidResponse
        return kind(f"Gave up on the server's WebSocket: {why}")

    def _on_broken(self) -> None:
        self.reading.deadline = trio.current_time() + _FAREWELL_SECONDS
