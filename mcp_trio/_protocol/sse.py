"""Reading server-sent events, as the WHATWG's HTML standard defines them (section 9.2.6).

Each byte is looked at a fixed number of times, however the stream is split. An event's data stays
as bytes, for the JSON decoder.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .codec import BYTE_ORDER_MARK
from .errors import InvalidResponse

# An id goes back to the server in a header.
MAX_ID_BYTES = 256
# What a line may hold beside its share of the data.
_LINE_OVERHEAD = len(BYTE_ORDER_MARK + b"data: ")
_MAX_RETRY_DIGITS = 15


class Event(NamedTuple):
    type: str
    data: bytes
    id: str


class EventParser:
    """One stream of events, each with at most `max_bytes` of data.

    `last_id` and `retry` (in milliseconds) are what a client needs to reconnect.
    """

    def __init__(self, max_bytes: int, last_id: str = "") -> None:
        self._max_bytes = max_bytes
        self._partial = bytearray()
        self._at_start = True
        self._after_cr = False
        self._type = b""
        self._data: bytes | bytearray | None = None
        self._id = self.last_id = last_id
        self.retry: int | None = None

    def feed(self, data: bytes) -> Iterator[Event]:
        """The events that `data` completes. One over the limit raises `InvalidResponse` in turn."""
        if not data:
            return
        skip_lf, self._after_cr = self._after_cr, data.endswith(b"\r")
        if skip_lf:
            data = data.removeprefix(b"\n")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        # Looking for one byte is much faster than a split that finds nothing.
        *lines, rest = data.split(b"\n") if b"\n" in data else [data]
        for line in lines:
            if self._partial:
                line = b"".join((self._partial, line))
                self._partial.clear()
            if line:
                self._check_size(len(line) - _LINE_OVERHEAD)
            if self._at_start:
                line, self._at_start = line.removeprefix(BYTE_ORDER_MARK), False
            if line:
                self._read_field(line)
            elif event := self._dispatch():
                yield event
        self._partial += rest
        self._check_size(len(self._partial) - _LINE_OVERHEAD)

    def _read_field(self, line: bytes) -> None:
        name, _, value = line.partition(b": " if line.startswith(b"data: ") else b":")
        if name == b"data":
            self._add_data(value)
            return
        value = value.removeprefix(b" ")
        if name == b"event":
            self._type = value
        elif name == b"id" and len(value) <= MAX_ID_BYTES and b"\0" not in value:
            self._id = value.decode(errors="replace")
        elif name == b"retry" and value.isdigit() and len(value) <= _MAX_RETRY_DIGITS:
            self.retry = int(value)

    def _add_data(self, value: bytes) -> None:
        if self._data is None:
            self._data = value
        else:
            if not isinstance(self._data, bytearray):
                self._data = bytearray(self._data)
            self._data += b"\n" + value
        self._check_size(len(self._data))

    def _dispatch(self) -> Event | None:
        kind, data = self._type, self._data
        self._type, self._data, self.last_id = b"", None, self._id
        if data is None:
            return None
        return Event(kind.decode(errors="replace") or "message", bytes(data), self._id)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise InvalidResponse(
                f"An event is too large: the limit max_message_bytes is {self._max_bytes}"
            )
