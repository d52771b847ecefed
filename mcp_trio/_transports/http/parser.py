"""HTTP/1.1 requests out of bytes, strictly one at a time.

httptools would run on through every request in a buffer, has no limits, and skips the body of a
request that offers an upgrade. So it is fed no further than the next blank line, where every head
and every chunked body ends, and a body of known length does not go through it at all.
"""

from collections.abc import Callable

import httptools

from ..._protocol.errors import INVALID_REQUEST, over_limit
from ..guard import Head, Refusal, refusal

_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


class _HeadEvents:
    __slots__ = ("complete", "headers", "target")

    def __init__(self) -> None:
        self.target = b""
        self.headers: dict[str, str] = {}
        self.complete = False

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_header(self, raw_name: bytes, raw_value: bytes) -> None:
        name, value = raw_name.lower().decode(), raw_value.decode("latin-1").rstrip(" \t")
        headers = self.headers
        headers[name] = f"{headers[name]}, {value}" if name in headers else value

    def on_headers_complete(self) -> None:
        self.complete = True


class _ChunkEvents:
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.complete = False

    def on_message_complete(self) -> None:
        self.complete = True


class RequestParser:
    """Call `read_head` until it gives one, then `read_body` while `in_body`. Both may refuse."""

    def __init__(self, max_head_bytes: int, address: str | None) -> None:
        self._max_head_bytes = max_head_bytes
        self._address = address
        self._data = b""
        self._position = 0
        self._head: tuple[httptools.HttpRequestParser, _HeadEvents] | None = None
        self._chunks: tuple[httptools.HttpRequestParser, _ChunkEvents] | None = None
        self._body_left = 0
        self._overhead = 0  # the head so far, or the chunk framing since the last data
        self.version = "1.1"

    @property
    def unread_bytes(self) -> int:
        return len(self._data) - self._position

    @property
    def in_head(self) -> bool:
        return self._head is not None and bool(self._head[1].target)

    @property
    def in_body(self) -> bool:
        return self._body_left > 0 or self._chunks is not None

    def feed(self, data: bytes) -> None:
        self._data, self._position = self._data[self._position :] + data, 0

    def take_unread(self) -> bytes:
        return self._take(len(self._data))

    def read_head(self) -> Head | None:
        if self._head is None:
            events = _HeadEvents()
            self._head, self._overhead = (httptools.HttpRequestParser(events), events), 0
        parser, events = self._head
        while not events.complete:
            if not self._data:
                return None
            self._parse_some(parser, in_head=True)
        self._head, self.version = None, parser.get_http_version()
        self._expect_body(events.headers)
        target = events.target.decode("latin-1").partition("?")[0]
        return Head(parser.get_method().decode(), target, events.headers, self._address)

    def read_body(self, keep: Callable[[bytes], None]) -> None:
        if self._chunks is None:
            piece = self._take(self._position + self._body_left)
            self._body_left -= len(piece)
            keep(piece)
            return
        parser, events = self._chunks
        while self._data and not events.complete:
            pieces_before = len(events.pieces)
            self._parse_some(parser, in_head=False)
            if len(events.pieces) > pieces_before:
                self._overhead = 0
            self._check_overhead()
        if events.complete:
            self._chunks = None
        piece = b"".join(events.pieces)
        events.pieces.clear()
        keep(piece)

    def _expect_body(self, headers: dict[str, str]) -> None:
        if self.version not in ("1.1", "1.0"):
            raise refusal(505, "This connection speaks HTTP/1.1")
        coding = headers.get("transfer-encoding")
        if coding is None:
            # httptools has checked that it is one number, but not how many zeros lead it.
            self._body_left = int(headers.get("content-length", "").lstrip("0") or 0)
        elif coding.lower() != "chunked" or "content-length" in headers or self.version == "1.0":
            raise refusal(400, "Transfer-Encoding must be chunked alone, with no Content-Length")
        else:
            events = _ChunkEvents()
            self._chunks, self._overhead = (httptools.HttpRequestParser(events), events), 0
            self._chunks[0].feed_data(_CHUNKED_HEAD)

    def _parse_some(self, parser: httptools.HttpRequestParser, *, in_head: bool) -> None:
        data, start = self._data, self._position
        if (end := data.find(b"\n", start, start + 3)) >= 0:
            piece = self._take(end + 1)  # the blank line may have begun in what was fed before
        elif (end := data.find(b"\r\n\r\n", start)) >= 0:
            piece = self._take(end + 4)
        else:
            piece = self.take_unread()
        self._overhead += len(piece)
        if in_head:
            self._check_overhead()
        try:
            parser.feed_data(piece)
        except httptools.HttpParserUpgrade:
            pass
        except httptools.HttpParserError as error:
            raise refusal(400, f"Malformed HTTP request: {error}") from None

    def _check_overhead(self) -> None:
        if self._overhead > (limit := self._max_head_bytes):
            raise _head_too_large(limit)

    def _take(self, end: int) -> bytes:
        piece = self._data[self._position : end]
        self._position += len(piece)
        if self._position == len(self._data):
            self._data, self._position = b"", 0
        return piece


def _head_too_large(limit: int) -> Refusal:
    error = over_limit("The request's head is too large", "max_head_bytes", limit, INVALID_REQUEST)
    return refusal(431, error)
