"""What is wrong with a value, and where, in words short enough to show to a model."""

import re
from collections.abc import Iterable

from ..._protocol.errors import place, problem, quoted

MAX_PROBLEMS = 8
_MSGSPEC_PLACE = re.compile(r"(.*) - at (?:`key` in )?`\$(.*)`", re.DOTALL)


class InvalidArguments(Exception):
    """Values do not fit their types. The text names each one and says what was expected."""

    def __init__(self, *problems: str) -> None:
        super().__init__("; ".join(problems[:MAX_PROBLEMS]))


class Mismatch(Exception):
    """Faults in part of a value. Each container that it passes on the way out adds its key."""

    def __init__(self, *faults: tuple[str, str]) -> None:
        self._faults = faults
        self._path: list[str | int] = []

    @classmethod
    def from_error(cls, error: Exception) -> "Mismatch":
        """Restate an error from msgspec, or from a class that refused its fields."""
        found = _MSGSPEC_PLACE.fullmatch(str(error))
        return cls((found[2], found[1]) if found else ("", str(error)))

    def inside(self, key: str | int, depth: int = 0) -> "Mismatch":
        self._path.insert(depth, key)
        return self

    @property
    def where(self) -> str:
        """The place of the first fault."""
        return place(self._path) + (self._faults[0][0] if self._faults else "")

    def problems(self) -> list[str]:
        return [problem(place(self._path) + where, text) for where, text in self._faults]


def listed(values: Iterable[object]) -> str:
    return ", ".join(quoted(value, 60) for value in values)
