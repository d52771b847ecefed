"""The least framing that each transport needs. No I/O.

A wire puts what is to be sent in `output`, and turns what arrives into JSON-RPC messages.
"""

import struct
from collections import deque
from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import urlsplit

import hpack
import httptools

from .calls import Failure, wrong_reply

Headers = Mapping[str, str]

# A header with this name and the value "unnumbered" differs in every request, as behind a gateway.
NUMBERED_HEADER = "x-request-id"


class Wire:
    multiplexed = True
    """Whether one connection carries many calls at once."""

    def __init__(self, url: str, headers: Headers) -> None:
        self.output: list[bytes] = []
        self.ready = True
        """Whether the opening exchange is over."""
        self.headers = dict(headers)
        self._url = urlsplit(url)
        self._input = bytearray()
        self._unended: list[bytes] = []

    def send(self, body: bytes, headers: Headers) -> None:
        raise NotImplementedError

    def receive(self, data: bytes) -> list[bytes]:
        raise NotImplementedError

    def _head(self, method: str, headers: Headers) -> bytes:
        path = self._url._replace(scheme="", netloc="").geturl() or "/mcp"
        fields = {"host": self._url.netloc, **headers, **self.headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        return f"{method} {path} HTTP/1.1\r\n{lines}".encode()

    def _lines(self, data: bytes) -> list[bytes]:
        if b"\n" not in data:
            self._unended.append(data)
            return []
        first, *lines, rest = data.split(b"\n")
        first = b"".join([*self._unended, first])
        self._unended = [rest] if rest else []
        return [first, *lines]


class Lines(Wire):
    """stdio and Unix sockets."""

    def send(self, body: bytes, headers: Headers) -> None:
        self.output += (body, b"\n")

    def receive(self, data: bytes) -> list[bytes]:
        return [line for line in self._lines(data) if line and not line.isspace()]


class Http(Wire):
    """Streamable HTTP on HTTP/1.1."""

    multiplexed = False
    _ALWAYS: ClassVar[Headers] = {
        "content-type": "application/json",
        "accept": "application/json, text/event-stream",
    }

    def __init__(self, url: str, headers: Headers) -> None:
        super().__init__(url, headers)
        self._parser = httptools.HttpResponseParser(self)
        self._last_head: tuple[Headers | None, bytes] = None, b""
        self._requests_sent = 0
        self._is_stream = False
        self._chunks: list[bytes] = []
        self._messages: list[bytes] = []

    def send(self, body: bytes, headers: Headers) -> None:
        if headers is not self._last_head[0]:
            self._last_head = headers, self._head("POST", {**self._ALWAYS, **headers})
        head = self._last_head[1]
        if NUMBERED_HEADER in self.headers:
            self._requests_sent += 1
            head = head.replace(b": unnumbered", b": %d" % self._requests_sent)
        self.output += (head, b"content-length: %d\r\n\r\n" % len(body), body)

    def receive(self, data: bytes) -> list[bytes]:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, Failure):
                raise error.__context__ from None
            raise wrong_reply(data, "Not HTTP") from None
        if self._is_stream:
            self._take_events()
        messages, self._messages = self._messages, []
        return messages

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self._is_stream = value.startswith(b"text/event-stream")
        elif name == b"mcp-session-id":
            self.headers["mcp-session-id"] = value.decode()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        if self._is_stream:
            self._take_events()
            self._is_stream = False
            return
        body = b"".join(self._chunks)
        self._chunks.clear()
        status = self._parser.get_status_code()
        if status == 200:
            self._messages.append(body)
        elif status == 202:
            self.ready = True
        else:
            raise wrong_reply(body, f"HTTP {status}")

    def _take_events(self) -> None:
        lines = self._lines(b"".join(self._chunks))
        self._chunks.clear()
        self._messages += [line[5:] for line in lines if line[:5] == b"data:" and len(line) > 7]


class WebSocket(Wire):
    """The masking key is zero, which spares the generator the work but not the server."""

    _TEXT, _CLOSE, _PING, _PONG, _FINAL, _MASKED = 1, 8, 9, 10, 0x80, 0x80
    _UPGRADE: ClassVar[Headers] = {
        "connection": "upgrade",
        "upgrade": "websocket",
        "sec-websocket-key": "YSBiZW5jaG1hcmsncyBrZQ==",
        "sec-websocket-protocol": "mcp",
        "sec-websocket-version": "13",
    }

    def __init__(self, url: str, headers: Headers) -> None:
        super().__init__(url, headers)
        self.ready = False
        self.output += (self._head("GET", self._UPGRADE), b"\r\n")

    def send(self, body: bytes, headers: Headers) -> None:
        self._frame(self._TEXT, body)

    def _frame(self, opcode: int, payload: bytes) -> None:
        first, size = self._FINAL | opcode, len(payload)
        if size < 126:
            head = struct.pack("!BB4x", first, self._MASKED | size)
        elif size < 1 << 16:
            head = struct.pack("!BBH4x", first, self._MASKED | 126, size)
        else:
            head = struct.pack("!BBQ4x", first, self._MASKED | 127, size)
        self.output += (head, payload)

    def receive(self, data: bytes) -> list[bytes]:
        buffer, messages = self._input, []
        buffer += data
        if not self.ready:
            head, found, rest = buffer.partition(b"\r\n\r\n")
            if not found:
                return []
            if not head.startswith(b"HTTP/1.1 101"):
                raise wrong_reply(bytes(head), "No upgrade to WebSocket")
            self.ready, buffer[:] = True, rest
        while len(buffer) >= 2:
            first, size = buffer[:2]
            start = {126: 4, 127: 10}.get(size, 2)
            end = start + (size if start == 2 else int.from_bytes(buffer[2:start]))
            if len(buffer) < end:
                break
            payload, opcode = bytes(memoryview(buffer)[start:end]), first & 0x0F
            del buffer[:end]
            if opcode == self._CLOSE:
                raise wrong_reply(payload[2:], f"Closed with {int.from_bytes(payload[:2])}")
            if opcode == self._PING:
                self._frame(self._PONG, payload)
            elif opcode < self._CLOSE:
                self._unended.append(payload)
                if first & self._FINAL:
                    messages.append(b"".join(self._unended))
                    self._unended.clear()
        return messages


_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_INITIAL_WINDOW_SIZE = 4
_DEFAULT_WINDOW, _OUR_WINDOW, _FRAME_SIZE = 65_535, 1 << 30, 16_384


class Grpc(Wire):
    """The gRPC tunnel. The h2 package would cost as much here as the server does."""

    def __init__(self, url: str, headers: Headers) -> None:
        super().__init__(url, headers)
        self.ready = False
        self._encoder = hpack.Encoder()
        self._indexed: tuple[Headers | None, bytes] = None, b""
        self._stream = -1
        self._initial_window = _DEFAULT_WINDOW
        self._windows = {0: _DEFAULT_WINDOW}
        self._unsent: deque[tuple[int, memoryview]] = deque()
        self._bodies: dict[int, bytearray] = {}
        self._unanswered: set[int] = set()
        self._consumed = 0
        self.output.append(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._frame(_SETTINGS, 0, 0, struct.pack("!HI", _INITIAL_WINDOW_SIZE, _OUR_WINDOW))
        self._frame(_WINDOW_UPDATE, 0, 0, _OUR_WINDOW.to_bytes(4))

    def _frame(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        self.output += (struct.pack("!IBI", len(payload) << 8 | kind, flags, stream), payload)

    def _header_block(self, headers: Headers) -> bytes:
        if headers is self._indexed[0]:
            return self._indexed[1]
        fields = {
            ":method": "POST",
            ":scheme": "https" if self._url.scheme == "grpcs" else "http",
            ":authority": self._url.netloc,
            ":path": "/mcp.zig.transport.v1.Mcp/Call",
            "content-type": "application/grpc",
            "te": "trailers",
            **headers,
            **self.headers,
        }
        block = self._encoder.encode(fields.items())
        # A block of one index a field changes no table, so it can be sent again as it is.
        self._indexed = headers if len(block) == len(fields) else None, block
        return block

    def send(self, body: bytes, headers: Headers) -> None:
        self._stream = stream = self._stream + 2
        self._frame(_HEADERS, _END_HEADERS, stream, self._header_block(headers))
        field, size = bytearray(b"\n"), len(body)
        while size > 0x7F:
            field.append(size & 0x7F | 0x80)
            size >>= 7
        field.append(size)
        message = struct.pack("!xI", len(field) + len(body)) + field + body
        self._unsent.append((stream, memoryview(message)))
        self._windows[stream] = self._initial_window
        self._bodies[stream] = bytearray()
        self._unanswered.add(stream)
        self._send_what_fits()

    def _send_what_fits(self) -> None:
        while self._unsent:
            stream, rest = self._unsent[0]
            size = min(len(rest), _FRAME_SIZE, self._windows[0], self._windows[stream])
            if size <= 0:
                return
            self._frame(_DATA, _END_STREAM * (size == len(rest)), stream, bytes(rest[:size]))
            self._windows[0] -= size
            self._windows[stream] -= size
            self._unsent[0] = stream, rest[size:]
            if size == len(rest):
                self._unsent.popleft()
                del self._windows[stream]

    def receive(self, data: bytes) -> list[bytes]:
        buffer = self._input
        buffer += data
        messages: list[bytes] = []
        while len(buffer) >= 9:
            word, flags, stream = struct.unpack_from("!IBI", buffer)
            kind, end = word & 0xFF, 9 + (word >> 8)
            if len(buffer) < end:
                break
            payload = bytes(buffer[9:end])
            del buffer[:end]
            if kind == _DATA:
                self._on_data(stream, payload, messages)
            elif kind != _HEADERS:
                self._on_control(kind, flags, stream, payload)
            elif flags & _END_STREAM:
                del self._bodies[stream]
                if stream in self._unanswered:
                    raise Failure("The gRPC call was refused: check the address and the token")
        self._send_what_fits()
        return messages

    def _on_data(self, stream: int, payload: bytes, messages: list[bytes]) -> None:
        body = self._bodies[stream]
        body += payload
        while len(body) >= (end := 5 + int.from_bytes(body[1:5])):
            last_of_length = 6
            while body[last_of_length] & 0x80:
                last_of_length += 1
            messages.append(bytes(memoryview(body)[last_of_length + 1 : end]))
            self._unanswered.discard(stream)
            del body[:end]
        self._consumed += len(payload)
        if self._consumed > _OUR_WINDOW // 2:
            self._frame(_WINDOW_UPDATE, 0, 0, self._consumed.to_bytes(4))
            self._consumed = 0

    def _on_control(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _WINDOW_UPDATE and stream in self._windows:
            self._windows[stream] += int.from_bytes(payload)
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack("!HI", payload))
            self._initial_window = settings.get(_INITIAL_WINDOW_SIZE, self._initial_window)
            self._frame(_SETTINGS, _ACK, 0, b"")
            self.ready = True
        elif kind == _PING and not flags & _ACK:
            self._frame(_PING, _ACK, 0, payload)
        elif kind == _GOAWAY or (kind == _RESET and stream in self._unanswered):
            raise Failure(f"The server reset the {'stream' if stream else 'connection'}")


WIRES: dict[str, type[Wire]] = {
    "stdio": Lines,
    "unix": Lines,
    "http": Http,
    "https": Http,
    "ws": WebSocket,
    "wss": WebSocket,
    "grpc": Grpc,
    "grpcs": Grpc,
}
