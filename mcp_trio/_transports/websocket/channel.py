"""The client's end of one connection: its handshake, and why it ended."""

import math
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import h11
import trio
from trio_websocket import ConnectionRejected, WebSocketConnection, wrap_client_stream
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import LocalProtocolError

from ..._client.link import Interrupted
from ..._nursery import open_background
from ..._protocol.budget import Budget
from ..._protocol.codec import DECODE_ERRORS, decode
from ..._protocol.errors import ConnectionLost, InvalidResponse, TransportError, quoted
from ..._protocol.limits import Limits
from ..dialer import Dialer
from ..http.url import Url
from ..multiplexed_link import Deliver
from ..outbox import Outbox
from ..streams import STREAM_ERRORS
from .meter import Ending
from .wire import SETTINGS, SUBPROTOCOL, Wire

# For the server's last words to arrive, after a write has failed or we have said ours.
_FAREWELL_SECONDS = 0.25
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_UPGRADING = re.compile(rb"HTTP/1\.\d 101\b")
_REFUSING = re.compile(rb"HTTP/1\.\d ([2-5]\d\d)\b")


class Rejected(InvalidResponse):
    """The server answered the upgrade with another status."""

    headers: dict[str, str]


@asynccontextmanager
async def open_channel(
    dialer: Dialer, url: Url, headers: Mapping[str, str]
) -> AsyncIterator["WebSocketChannel"]:
    """Connect and upgrade, within the caller's cancel scope. Failure is a `TransportError`."""
    fields = dict(_checked_header(*header) for header in headers.items())
    host = fields.pop(b"host", b"").decode() or url.origin.host_header
    stream = await dialer.dial(url.origin.host, url.origin.port, secure=url.origin.secure)
    try:
        async with open_background() as writer:
            channel = WebSocketChannel(stream, writer, dialer.limits)
            try:
                async with open_background() as reader:
                    await channel.upgrade(reader, host, url.target, list(fields.items()))
                    yield channel
                await channel.say_goodbye()
            finally:
                channel.outbox.close()  # or a late cancellation would start a task in `writer`
    except ConnectionRejected as rejection:
        raise _explain(rejection) from None
    # trio-websocket meets a handshake that it cannot parse by trying to send a server's answer.
    except (h11.LocalProtocolError, LocalProtocolError, UnicodeError):
        raise channel.not_an_upgrade("is not valid") from None
    finally:
        stream.close()


class WebSocketChannel(Wire):
    """A `Channel` for `multiplexed_link`, which is never opened again."""

    _websocket: WebSocketConnection

    def __init__(self, stream: trio.abc.Stream, nursery: trio.Nursery, limits: Limits) -> None:
        outbox = Outbox(stream, nursery, limits, self._on_broken)
        super().__init__(stream, outbox, limits, Budget(math.inf), True)
        self.error: TransportError | None = None
        self.ended = trio.Event()
        self._reply = b""

    async def upgrade(
        self, nursery: trio.Nursery, host: str, target: str, fields: list[tuple[bytes, bytes]]
    ) -> None:
        self._websocket = await wrap_client_stream(
            nursery,
            self,  # type: ignore[arg-type]  # any stream works
            host,
            target,
            subprotocols=[SUBPROTOCOL],
            extra_headers=fields,
            **SETTINGS,
        )
        self._reply = b""
        if self._websocket.subprotocol != SUBPROTOCOL:
            text = f"The server does not speak the WebSocket subprotocol {SUBPROTOCOL}"
            raise InvalidResponse(text, http_status=101)

    async def receive_handshake(self) -> bytes | None:
        # Errors are raised here, because trio-websocket would go on waiting for the handshake.
        try:
            data = bytes(await self.stream.receive_some())
        except STREAM_ERRORS as error:
            raise ConnectionLost(f"The server broke the connection: {error}") from error
        start, self._reply = len(self._reply), self._reply + data
        if not self._reply:
            raise ConnectionLost("The server closed the connection with no reply")
        limit = self.limits.max_head_bytes
        if _UPGRADING.match(self._reply) and (end := _END_OF_HEAD.search(self._reply, 0, limit)):
            self.upgraded, self.unread = True, self._reply[end.end() :]
            return self._reply[start : end.end()]
        if data and len(self._reply) <= limit:
            return data
        if status := _REFUSING.match(self._reply):  # its body has no length, or is too long to show
            head = self._reply[:limit].partition(b"\r\n\r\n")[0].split(b"\r\n")[1:]
            fields = [line.partition(b":") for line in head]
            headers = tuple((name.lower(), value.strip()) for name, _, value in fields)
            raise ConnectionRejected(int(status[1]), headers, None)
        too_large = f"is too large: the limit max_head_bytes is {limit}"
        raise self.not_an_upgrade(too_large if data else "ended early")

    async def read_into(self, deliver: Deliver) -> None:
        if not self.error:
            ending = await self.read_messages(self._websocket, deliver)
            self.error = self._why_lost(ending)
            self.ended.set()
        raise self.error

    async def flushed(self) -> None:
        await self.outbox.flushed()

    async def say_goodbye(self) -> None:
        """Close, and wait a moment for the server to, so that it reads all that we sent."""
        self.close(Ending(CloseReason.NORMAL_CLOSURE))
        try:
            with trio.move_on_after(_FAREWELL_SECONDS):
                while await self.stream.receive_some():
                    pass
        except STREAM_ERRORS:
            pass

    def not_an_upgrade(self, fault: str) -> InvalidResponse:
        status_line = quoted(self._reply.partition(b"\r")[0], 80)
        return InvalidResponse(f"The reply to the WebSocket upgrade, {status_line}, {fault}")

    def _why_lost(self, ending: Ending) -> TransportError:
        if ending.code == CloseReason.ABNORMAL_CLOSURE:
            return Interrupted("The server dropped the connection")
        why = f"{quoted(ending.reason)} " * bool(ending.reason) + f"(code {ending.code:d})"
        if not self.ending:
            return Interrupted(f"The server closed the connection: {why}")
        kind = Interrupted if ending.code == CloseReason.GOING_AWAY else InvalidResponse
        return kind(f"Gave up on the server's WebSocket: {why}")

    def _on_broken(self) -> None:
        self.reading.deadline = trio.current_time() + _FAREWELL_SECONDS


def _checked_header(name: str, value: str) -> tuple[bytes, bytes]:
    try:
        return h11.Response(status_code=200, headers=[(name, value.strip())]).headers[0]
    except (h11.LocalProtocolError, UnicodeError):  # h11 would show the value, which may be secret
        raise ValueError(f"The header {quoted(name)} cannot be sent in HTTP") from None


def _explain(rejection: ConnectionRejected) -> Rejected:
    status = rejection.status_code
    text = f"The server refused the WebSocket with status {status}"
    try:
        body = decode(rejection.body or b"")
        text += f": {quoted(body.get('error_description') or body['error']['message'])}"
    except (*DECODE_ERRORS, AttributeError, KeyError, TypeError):
        text += ". Check the URL's scheme and path"
    error = Rejected(text, http_status=status)
    error.headers = {}
    for raw_name, raw_value in rejection.headers:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        error.headers[name] = f"{error.headers[name]}, {value}" if name in error.headers else value
    return error
