"""Dividing a bounded table among callers."""

from collections import Counter
from collections.abc import Hashable


class Shares:
    """Lets a caller take up to three quarters of the room that the others have left."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._held: Counter[Hashable] = Counter()

    def take(self, caller: Hashable) -> bool:
        if self._held[caller] >= 3 * self._free:
            return False
        self._held[caller] += 1
        self._free -= 1
        return True

    def give_back(self, caller: Hashable) -> None:
        self._free += 1
        self._held[caller] -= 1
        if not self._held[caller]:
            del self._held[caller]
