"""The count behind `Limits.max_buffered_bytes`.

Bytes that wait on a peer, to take a reply or to finish a request, are held only as long as nobody
else needs the room. So peers that stall cannot shut out those that do not.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic

from .errors import RpcError, over_limit
from .limits import KIB, MIB

# Up to this size a message is not refused, so that large ones cannot shut small ones out.
SMALL_MESSAGE_BYTES = 64 * KIB
# An unfinished message of this size costs no more than the connection or stream that it is on.
_UNCOUNTED_BYTES = 4 * KIB
# A peer has stalled if it takes longer than this to move this much.
_PATIENCE_SECONDS, _STRIDE_BYTES = 1, 256 * KIB
# Small messages may take the count this far past the limit. Then there is no patience.
_OVERDRAFT_BYTES = 64 * MIB

Evict = Callable[[], object]


class Budget:
    """The bytes that one server holds on behalf of all its peers."""

    __slots__ = ("_waits", "limit", "used")

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.used = 0
        self._waits: OrderedDict[Evict, tuple[float, int]] = OrderedDict()  # the longest first

    def has_room(self, size: int) -> bool:
        """Whether a message may be held. This evicts stalled peers, if it must."""
        return size <= SMALL_MESSAGE_BYTES or self.make_room(size)

    def make_room(self, size: int) -> bool:
        return self._evict_down_to(self.limit - size, monotonic() - _PATIENCE_SECONDS)

    def wait_on(self, evict: Evict, moved: int) -> None:
        """Some of `used` waits on a peer, which has sent or taken `moved` bytes so far.

        Until `stop_waiting`, `evict` may be called once, even from here. It must repay those bytes.
        """
        waits = self._waits
        if evict not in waits or moved - waits[evict][1] >= _STRIDE_BYTES:
            waits[evict] = monotonic(), moved
            waits.move_to_end(evict)
        self._evict_down_to(self.limit + _OVERDRAFT_BYTES, math.inf)

    def stop_waiting(self, evict: Evict) -> None:
        self._waits.pop(evict, None)

    def refusal(self) -> RpcError:
        return over_limit("The server holds too much data", "max_buffered_bytes", self.limit)

    def _evict_down_to(self, level: float, stalled_since: float) -> bool:
        while self.used > level:
            longest = next(iter(self._waits), None)
            if longest is None or self._waits[longest][0] > stalled_since:
                return False
            del self._waits[longest]
            longest()
        return True


class Accumulator:
    """The pieces of one message as they arrive, counted against a budget.

    It may be evicted between two pieces, so a message is whole only if the last `add` succeeded.
    """

    __slots__ = ("_budget", "_counted", "_data", "_evicted", "size")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._counted = 0
        self._data: list[bytes | bytearray] = []
        self._evicted = False
        self.size = 0

    def add(self, piece: bytes) -> bool:
        """Keep a piece, unless the budget has no room for the message."""
        size = self.size + len(piece)
        if size > _UNCOUNTED_BYTES and not self._count(size):
            return False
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
        if self._counted:
            self._repay()
        self.size, self._evicted = 0, False
        self._data.clear()

    def _count(self, size: int) -> bool:
        budget, more = self._budget, size - self._counted
        if (size > SMALL_MESSAGE_BYTES and not budget.make_room(more)) or self._evicted:
            return False
        budget.used += more
        self._counted = size
        budget.wait_on(self._evict, size)
        return not self._evicted

    def _evict(self) -> None:
        self._repay()
        self._evicted = True
        self._data.clear()

    def _repay(self) -> None:
        self._budget.stop_waiting(self._evict)
        self._budget.used -= self._counted
        self._counted = 0
