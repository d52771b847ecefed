"""Both ends of a WebSocket, frame by frame, with none of the libraries that we use."""

import base64
import hashlib
import json
import re
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import trio

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10

UPGRADE = {
    "Host": "127.0.0.1",
    "Upgrade": "websocket",
    "Connection": "Upgrade",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
    "Sec-WebSocket-Protocol": "mcp",
}


def header(opcode, length, *, last=True, masked=True):
    """A masked frame has a mask of zeros, which changes nothing."""
    width = 0 if length < 126 else 2 if length < 65536 else 8
    second = {0: length, 2: 126, 8: 127}[width] | masked << 7
    extended = length.to_bytes(width) if width else b""
    return bytes([last << 7 | opcode, second]) + extended + bytes(4 * masked)


def frame(opcode, payload=b"", **options):
    payload = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    return header(opcode, len(payload), **options) + payload


class RawSocket:
    def __init__(self, stream):
        self.stream = stream
        self.send = stream.send_all
        self._unread = b""

    async def read(self, size):
        while len(self._unread) < size:
            data = await self.stream.receive_some()
            assert data, "the connection ended"
            self._unread += data
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    async def head(self):
        self.received_head = ""
        while not self.received_head.endswith("\r\n\r\n"):
            self.received_head += (await self.read(1)).decode()
        return self.received_head

    async def frame(self):
        first, second = await self.read(2)
        width = {126: 2, 127: 8}.get(second & 127, 0)
        length = int.from_bytes(await self.read(width)) or second & 127
        mask = await self.read(4) if second & 128 else None
        payload = await self.read(length)
        if mask:
            payload = bytes(byte ^ mask[index % 4] for index, byte in enumerate(payload))
        return first & 15, payload

    async def message(self):
        opcode, payload = await self.frame()
        assert opcode == TEXT, payload
        return json.loads(payload)

    async def closing(self):
        """The code and the reason of the close frame, after any pings and pongs."""
        while (received := await self.frame())[0] in (PING, PONG):
            pass
        opcode, payload = received
        assert opcode == CLOSE, payload
        return int.from_bytes(payload[:2]), payload[2:].decode()

    async def accept(self, subprotocol="mcp", then=b""):
        """As a server, answer an upgrade."""
        key = re.search(r"(?i)sec-websocket-key: (\S+)", await self.head())[1]
        digest = hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
        lines = ["HTTP/1.1 101 Switching Protocols", "Upgrade: websocket", "Connection: Upgrade"]
        lines += [f"Sec-WebSocket-Accept: {base64.b64encode(digest).decode()}"]
        lines += [f"Sec-WebSocket-Protocol: {subprotocol}"] if subprotocol else []
        await self.send("\r\n".join([*lines, "", ""]).encode() + then)


@asynccontextmanager
async def upgrading(url, changes=(), *, line="GET /mcp HTTP/1.1", then=b""):
    """Ask for an upgrade, with some headers changed or, by `None`, left out. Sets `status`."""
    fields = [f"{k}: {v}" for k, v in (UPGRADE | dict(changes)).items() if v is not None]
    with trio.socket.socket() as sock:
        await sock.connect(("127.0.0.1", urlsplit(url).port))
        raw = RawSocket(trio.SocketStream(sock))
        await raw.send("\r\n".join([line, *fields, "", ""]).encode() + then)
        raw.status = int((await raw.head()).split()[1])
        yield raw
