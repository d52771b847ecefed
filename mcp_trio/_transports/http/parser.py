"""HTTP/1.1 requests out of bytes, strictly one at a time.

httptools would run on through every request in a buffer, has no limits, and skips the body of a
request that offers an upgrade. So it is fed no further than the next blank line, where every head
and every chunked body ends, and a body of known length does not go through it at all.
"""

import re

import httptools
from msgspec import Struct
from msgspec.structs import replace

from ..._protocol.errors import HEADER_MISMATCH, INVALID_REQUEST, RpcError, over_limit, quoted
from ..guard import Head, refusal

_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
_LENGTH_HEADER = re.compile(rb"\r\ncontent-length: *([0-9]+)\r\n", re.IGNORECASE)
_CONTROL_IN_MIRRORED_HEADER = re.compile(
    rb"^(mcp-(?:method|name|param-[^:\n]+)):[\t -~\x80-\xff]*+[^\r\n]", re.IGNORECASE | re.MULTILINE
)
_DIGITS = re.compile(rb"[0-9]{1,15}").match


class _HeadEvents:
    __slots__ = ("complete", "headers", "raw", "target")

    def __init__(self) -> None:
        self.raw = bytearray()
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


class _Precedent(Struct, gc=False):
    """The last head that was parsed, and its bytes on either side of the body's length."""

    before_length: bytes
    after_length: bytes
    head: Head


class RequestParser:
    """Call `read_head` until it gives one, then `read_body` while `in_body`. Both may refuse."""

    def __init__(self, max_head_bytes: int, address: str | None) -> None:
        self._max_head_bytes = max_head_bytes
        self._address = address
        self._data = b""  # its last `unread_bytes` are still to be parsed
        self._head: tuple[httptools.HttpRequestParser, _HeadEvents] | None = None
        self._chunks: tuple[httptools.HttpRequestParser, _ChunkEvents] | None = None
        self._precedent: _Precedent | None = None
        self._body_left = 0
        self._overhead = 0  # the chunk framing since the last data
        self.unread_bytes = 0
        self.in_body = False
        self.version = "1.1"
        self.keep_alive = True

    @property
    def in_head(self) -> bool:
        return self._head is not None and bool(self._head[1].target)

    def feed(self, data: bytes) -> None:
        self._data = self._data[-self.unread_bytes :] + data if self.unread_bytes else data
        self.unread_bytes = len(self._data)

    def take(self, size: int) -> bytes:
        """Up to `size` of the unread bytes."""
        start = len(self._data) - self.unread_bytes
        piece = self._data[start : start + size]
        self.unread_bytes -= len(piece)
        if not self.unread_bytes:
            self._data = b""
        return piece

    def read_head(self) -> Head | None:
        if self._head is None:
            if self._precedent and (head := self._read_repeated_head(self._precedent)):
                return head
            events = _HeadEvents()
            self._head = httptools.HttpRequestParser(events), events
        parser, events = self._head
        while not events.complete:
            if not self.unread_bytes:
                return None
            events.raw += (piece := self._take_to_blank_line())
            self._check_size(len(events.raw))
            _parse(parser, piece, events.raw)
        self._head, self._precedent, self.version = None, None, parser.get_http_version()
        target = events.target.decode("latin-1").partition("?")[0]
        headers = events.headers
        self._expect_body(headers)
        self.keep_alive = (
            self.version == "1.1" and "close" not in headers.get("connection", "").lower()
        )
        head = Head(parser.get_method().decode(), target, headers, self._address, self._body_left)
        if length := _LENGTH_HEADER.search(raw := bytes(events.raw)):
            before, after = raw[: length.start(1)], raw[length.end(1) :]
            self._precedent = _Precedent(before, after, replace(head, headers=headers.copy()))
        return head

    def read_body(self) -> bytes:
        """As much of the body as has arrived."""
        if self._chunks is None:
            piece = self.take(self._body_left)
            self._body_left -= len(piece)
            self.in_body = self._body_left > 0
            return piece
        parser, events = self._chunks
        while self.unread_bytes and not events.complete:
            pieces_before = len(events.pieces)
            _parse(parser, piece := self._take_to_blank_line())
            has_data = len(events.pieces) > pieces_before
            self._overhead = 0 if has_data else self._overhead + len(piece)
            self._check_size(self._overhead)
        if events.complete:
            self._chunks, self.in_body = None, False
        piece = b"".join(events.pieces)
        events.pieces.clear()
        return piece

    def _read_repeated_head(self, precedent: _Precedent) -> Head | None:
        """A client's heads often differ only in their length, and the same bytes parse the same."""
        before, after, head = precedent.before_length, precedent.after_length, precedent.head
        data, start = self._data, len(self._data) - self.unread_bytes
        if not (data.startswith(before, start) and (length := _DIGITS(data, start + len(before)))):
            return None
        end = length.end() + len(after)
        if not data.startswith(after, length.end()) or end - start > self._max_head_bytes:
            return None
        self.unread_bytes = len(data) - end
        size = self._body_left = int(length[0])
        self.in_body = size > 0
        return Head(head.method, head.path, head.headers.copy(), head.address, size)

    def _expect_body(self, headers: dict[str, str]) -> None:
        if self.version not in ("1.1", "1.0"):
            raise refusal(505, "This connection speaks HTTP/1.1")
        coding = headers.get("transfer-encoding")
        if coding is None:
            # httptools has checked that it is one number, but not how many zeros lead it.
            self._body_left = int(headers.pop("content-length", "").lstrip("0") or 0)
        elif coding.lower() != "chunked" or "content-length" in headers or self.version == "1.0":
            raise refusal(400, "Transfer-Encoding must be chunked alone, with no Content-Length")
        else:
            events = _ChunkEvents()
            self._chunks, self._overhead = (httptools.HttpRequestParser(events), events), 0
            self._chunks[0].feed_data(_CHUNKED_HEAD)
        self.in_body = self._body_left > 0 or self._chunks is not None

    def _take_to_blank_line(self) -> bytes:
        data, start = self._data, len(self._data) - self.unread_bytes
        if (end := data.find(b"\n", start, start + 3)) >= 0:
            return self.take(end + 1 - start)  # the blank line may have begun in an earlier piece
        if (end := data.find(b"\r\n\r\n", start)) >= 0:
            return self.take(end + 4 - start)
        return self.take(self.unread_bytes)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._max_head_bytes):
            what = "The request's head is too large"
            raise refusal(431, over_limit(what, "max_head_bytes", limit, INVALID_REQUEST))


def _parse(
    parser: httptools.HttpRequestParser, piece: bytes, head_so_far: bytes | bytearray = b""
) -> None:
    try:
        parser.feed_data(piece)
    except httptools.HttpParserUpgrade:
        pass
    except httptools.HttpParserError as error:
        if found := _CONTROL_IN_MIRRORED_HEADER.search(head_so_far):
            cause = f"{quoted(found[1].decode('latin-1'))} holds a control character"
            raise refusal(400, RpcError(HEADER_MISMATCH, f"Header mismatch: {cause}")) from None
        raise refusal(400, f"Malformed HTTP request: {error}") from None
