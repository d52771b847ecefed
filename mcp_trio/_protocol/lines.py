"""The framing of stdio: one message on each line."""

import math
from typing import NamedTuple

from ..types import RequestId
from .budget import Accumulator, Budget
from .codec import BYTE_ORDER_MARK
from .errors import INVALID_REQUEST, RpcError, over_limit
from .jsonrpc import EDGE_BYTES, peek_id


class DroppedLine(NamedTuple):
    """A line that was over a limit."""

    id: RequestId | None
    error: RpcError


def message_too_large(limit: int) -> RpcError:
    """The refusal for a message over `Limits.max_message_bytes`."""
    return over_limit("The message is too large", "max_message_bytes", limit, INVALID_REQUEST)


class LineSplitter:
    """Splits bytes at LF in linear time. Blank lines, CRs and byte order marks are dropped."""

    def __init__(self, max_bytes: int, budget: Budget | None = None) -> None:
        self._max_bytes = max_bytes
        self._budget = budget or Budget(math.inf)
        self._partial = Accumulator(self._budget)
        self._refusal: RpcError | None = None
        self._start = self._end = b""  # of the unfinished line

    def feed(self, data: bytes) -> list[bytes | DroppedLine]:
        """The lines that `data` completes. Empty data is the end of input, and ends a line too."""
        if data and b"\n" not in data:  # much faster than a split that finds nothing
            self._keep(data)
            return []
        *ends, rest = (data or b"\n").split(b"\n")
        lines: list[bytes | DroppedLine] = []
        for line in ends:
            if self._start or len(line) > self._max_bytes:
                self._keep(line)
                refusal, start, end = self._refusal, self._start, self._end
                self._refusal, self._start, self._end = None, b"", b""
                if refusal:
                    lines.append(DroppedLine(peek_id(start, end), refusal))
                    continue
                line = self._partial.take()
            if line := line.removeprefix(BYTE_ORDER_MARK).strip():
                lines.append(line)
        if rest:
            self._keep(rest)
        return lines

    def close(self) -> None:
        """Forget an unfinished line."""
        self._partial.clear()

    def _keep(self, piece: bytes) -> None:
        self._start += piece[: EDGE_BYTES - len(self._start)]
        self._end = (self._end + piece[-EDGE_BYTES:])[-EDGE_BYTES:]
        if self._refusal:
            return
        if self._partial.size + len(piece) - self._end.endswith(b"\r") > self._max_bytes:
            self._refusal = message_too_large(self._max_bytes)
        elif not self._partial.add(piece):
            self._refusal = self._budget.refusal()
        if self._refusal:
            self._partial.clear()
