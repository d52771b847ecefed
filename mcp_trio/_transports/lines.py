"""Serving one message on each line of a byte stream: stdio, Unix sockets and users' own streams."""

import trio

from .._protocol.lines import DroppedLine, LineSplitter
from .._server.seam import Peer
from .connection import Connection
from .multiplexed import MultiplexedPeer
from .outbox import Outbox


class LineOutput:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    @property
    def backed_up(self) -> bool:
        return self._outbox.backed_up

    async def drained(self) -> None:
        await self._outbox.drained()

    def send(self, frame: bytes, more: bool = False) -> None:
        if more:
            self._outbox.send_soon(frame, b"\n")
        else:
            self._outbox.send(frame, b"\n")


async def serve_lines(connection: Connection, *, legacy: bool, eof_drains: bool = False) -> None:
    """Serve one peer. The end of its input cancels its calls, or else shuts the server down."""
    engine, outbox, reading = connection.engine, connection.outbox, trio.CancelScope()

    def on_idle() -> None:
        connection.mark_idle()
        if engine.draining and peer.idle:
            reading.cancel()

    peer = MultiplexedPeer(engine, Peer(), LineOutput(outbox), legacy=legacy, on_idle=on_idle)
    splitter = LineSplitter(engine.limits.max_message_bytes, engine.budget)
    connection.on_drain = on_idle
    on_idle()
    try:
        with reading:
            while True:
                data = await connection.stream.receive_some()
                for line in splitter.feed(bytes(data)):
                    if outbox.backed_up:
                        await outbox.drained()
                    if isinstance(line, DroppedLine):
                        peer.refuse(*line)
                    else:
                        peer.receive(line)
                if not peer.idle:
                    connection.mark_busy()
                if not data:
                    break
            if eof_drains:
                engine.drain()
                await trio.sleep_forever()
    finally:
        splitter.close()
        peer.close()
