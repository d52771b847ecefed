"""A client's connection with one message on each line: a child process, or any byte stream."""

import trio

from .._protocol.codec import DECODE_ERRORS, decode
from .._protocol.errors import ConnectionLost
from .._protocol.limits import Limits
from .._protocol.lines import DroppedLine, LineSplitter
from .lines import LineOutput
from .multiplexed_link import Deliver
from .outbox import Outbox
from .streams import STREAM_ERRORS


class LineChannel(LineOutput):
    """A `Channel` for `multiplexed_link`. Its writer runs in `nursery`."""

    def __init__(self, stream: trio.abc.Stream, nursery: trio.Nursery, limits: Limits) -> None:
        self._stream = stream
        self._splitter = LineSplitter(limits.max_message_bytes)
        self._reading = trio.CancelScope()
        super().__init__(Outbox(stream, nursery, limits, self._on_broken))

    async def read_into(self, deliver: Deliver) -> None:
        try:
            with self._reading:
                while data := await self._stream.receive_some():
                    await deliver(self._splitter.feed(bytes(data)))
                await deliver([line for line in self._splitter.feed(b"") if not _is_cut_off(line)])
        except STREAM_ERRORS:
            pass
        finally:
            self._outbox.close()
        raise await self.why_lost()

    async def why_lost(self) -> ConnectionLost:
        """The error for the calls that were open when the stream ended."""
        return ConnectionLost("The server closed the connection")

    async def flushed(self) -> None:
        await self._outbox.flushed()

    def _on_broken(self) -> None:
        # What the server wrote before it stopped reading is still worth having.
        self._reading.deadline = trio.current_time() + 0.25


def _is_cut_off(last_line: bytes | DroppedLine) -> bool:
    """Half a message means that the connection was lost, not that the server wrote nonsense."""
    try:
        if isinstance(last_line, bytes):
            decode(last_line)
    except DECODE_ERRORS:
        return True
    return False
