"""Holding incoming frames to the limits, from their headers alone.

trio-websocket measures a message only once it holds the pieces, and in characters. This runs ahead
of it, so a message is refused before it is kept. Whether a frame is valid is not judged here.
"""

from collections.abc import Callable
from typing import NamedTuple

from wsproto.frame_protocol import CloseReason, Opcode

from ..._protocol.budget import SMALL_MESSAGE_BYTES, Budget
from ..._protocol.lines import message_too_large

# What keeping a fragment costs, however little is in it.
_MIN_FRAGMENT_BYTES = 64
# A read full of tiny frames would take long enough to hold up other connections.
_FRAMES_PER_TURN = 256
_LENGTH_BYTES = {126: 2, 127: 8}


class Ending(NamedTuple):
    """Why a connection closes."""

    code: int
    reason: str = ""


class Meter:
    """Once `fault` is set, the connection must close with it.

    A message that the budget has no room for is only refused, and `on_refused` hears of it.
    """

    def __init__(self, max_bytes: int, budget: Budget, on_refused: Callable[[], object]) -> None:
        self._on_refused = on_refused
        self._max_bytes = max_bytes
        self._budget = budget
        self._header = b""  # the start of one that is still arriving
        self._to_skip = 0  # the rest of the current frame
        self._in_control = False
        self._is_last = False
        self._size = 0  # of the current message, with all of its current frame
        self._fragments = 0
        self.held_bytes = 0
        """Of a large message that is partly here. They are counted in the budget."""
        self.messages = 0
        """How many have arrived whole."""
        self.refused: set[int] = set()
        """The messages that found no room, counting from 1. Whoever takes one removes it."""
        self.fault: Ending | None = None

    @property
    def skipping(self) -> bool:
        """Whether the message that is arriving has been refused, and must not be kept."""
        return self.messages + 1 in self.refused

    def admit(self, data: bytes) -> bytes:
        """The part of `data` to parse now. It stops at a fault, or else the rest comes again."""
        carried = len(self._header)
        frames, position, self._header = self._header + data, self._to_skip, b""
        seen = 0
        while position < len(frames):
            if (seen := seen + 1) > _FRAMES_PER_TURN:
                frames, data = frames[:position], data[: position - carried]
                break
            self._end_frame()
            start = position
            second = frames[start + 1] if start + 1 < len(frames) else 0
            position += 2 + _LENGTH_BYTES.get(second & 0x7F, 0)
            if position > len(frames):
                self._header, position = frames[start:], len(frames)
                break
            length = int.from_bytes(frames[start + 2 : position]) or second & 0x7F
            self._begin_frame(frames[start], length)
            if self.fault:
                return data[: max(0, start - carried)]
            position += length + (4 if second & 0x80 else 0)
        self._to_skip = position - len(frames)
        if not self._to_skip:
            self._end_frame()
        arrived = self._size - (0 if self._in_control else self._to_skip)
        self._hold(max(arrived, self._fragments * _MIN_FRAGMENT_BYTES))
        return data

    def close(self) -> None:
        """Repay the budget."""
        self._hold(0)

    def _begin_frame(self, first_byte: int, length: int) -> None:
        opcode = first_byte & 0x0F
        self._in_control = opcode >= Opcode.CLOSE
        if self._in_control:
            return
        self._is_last = first_byte >= 0x80
        self._size += length
        self._fragments += 1
        overhead = self._fragments * _MIN_FRAGMENT_BYTES - SMALL_MESSAGE_BYTES
        if opcode == Opcode.BINARY:
            self.fault = Ending(CloseReason.UNSUPPORTED_DATA, "Messages must be text, not binary")
        elif max(self._size, overhead) > self._max_bytes:
            error = message_too_large(self._max_bytes)
            self.fault = Ending(CloseReason.MESSAGE_TOO_BIG, error.message)

    def _end_frame(self) -> None:
        if self._is_last:
            self._is_last = False
            self.messages += 1
            self._size = self._fragments = 0

    def _hold(self, size: int) -> None:
        budget, size = self._budget, size if size > SMALL_MESSAGE_BYTES else 0
        more = size - self.held_bytes
        if more > 0 and not self.skipping and not budget.make_room(more):
            self._refuse()
        if self.skipping:
            size = 0
        budget.used += size - self.held_bytes
        self.held_bytes = size
        if size:
            budget.wait_on(self._refuse, size)
        else:
            budget.stop_waiting(self._refuse)

    def _refuse(self) -> None:
        self.refused.add(self.messages + 1)
        self._hold(0)
        self._on_refused()
