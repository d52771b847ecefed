"""The count behind `Limits.max_buffered_bytes`."""

from .errors import RpcError, over_limit
from .limits import KIB

# Up to this size a message is not counted, so that large ones cannot shut small ones out.
SMALL_MESSAGE_BYTES = 64 * KIB


class Budget:
    """The bytes that one server holds on behalf of all its peers."""

    __slots__ = ("limit", "used")

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.used = 0

    def has_room(self, size: int) -> bool:
        return size <= SMALL_MESSAGE_BYTES or self.used + size <= self.limit

    def refusal(self) -> RpcError:
        return over_limit("The server holds too much data", "max_buffered_bytes", self.limit)


class Accumulator:
    """The pieces of one message as they arrive, counted against a budget once it is large."""

    __slots__ = ("_budget", "_counted", "_data", "size")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._counted = 0
        self._data: list[bytes | bytearray] = []
        self.size = 0

    def add(self, piece: bytes) -> bool:
        """Keep a piece, unless the budget has no room for it."""
        size = self.size + len(piece)
        if size > SMALL_MESSAGE_BYTES:
            budget = self._budget
            if budget.used + size - self._counted > budget.limit:
                return False
            budget.used += size - self._counted
            self._counted = size
        self.size = size
        data = self._data
        data.append(piece)
        # A message that trickles in must not cost an object for every byte.
        if len(data) > 1 and len(piece) < KIB:
            if not isinstance(data[-2], bytearray):
                data[-2] = bytearray(data[-2])
            data[-2] += piece
            data.pop()
        return True

    def take(self) -> bytes:
        """The message so far. This leaves the accumulator empty and its budget repaid."""
        message = b"".join(self._data)
        self.clear()
        return message

    def clear(self) -> None:
        self._budget.used -= self._counted
        self._counted = self.size = 0
        self._data.clear()
