"""A closed loop: each reply is checked, and releases the next call."""

import itertools
import selectors
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import msgspec

from .calls import CLIENT_INFO, HANDSHAKE_VERSION, Call, Failure, Request, wrong_reply
from .connections import PATIENCE_SECONDS, Address, Connection
from .wires import WIRES

_INITIALIZE = Call(
    "initialize",
    {"protocolVersion": HANDSHAKE_VERSION, "capabilities": {}, "clientInfo": CLIENT_INFO},
)
_INITIALIZED = b'{"jsonrpc":"2.0","method":"notifications/initialized"}'


class _Params(msgspec.Struct, rename="camel"):
    progress_token: int | None = None


class _Message(msgspec.Struct):
    id: int | None = None
    result: msgspec.Raw = msgspec.Raw()
    method: str = ""
    params: _Params | None = None


_decode = msgspec.json.Decoder(_Message).decode


@dataclass(slots=True)
class _Pending:
    request: Request
    started: float
    events: int = 0


@dataclass(frozen=True)
class Pattern:
    """How calls are spread over time and connections."""

    in_flight: int = 1
    """On HTTP each has a connection. Elsewhere they share one."""
    reconnect: bool = False
    pause: float = 0
    """Between a reply and the next call. It stops the generator, so it suits one in flight."""


class Generator:
    """Leaving its block closes its connections. After a `Failure` it cannot be used again."""

    def __init__(self, address: Address, pattern: Pattern = Pattern()) -> None:
        self.notifications = 0
        self._address = address
        self._pattern = pattern
        self._selector = selectors.DefaultSelector()
        self._ids = itertools.count(1)
        self._slots: list[Connection] = []
        self._open: set[Connection] = set()
        self._pending: dict[int | None, _Pending] = {}
        self._latencies: list[float] = []
        self._again: Request | None = None
        self._deadline = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.disconnect()
        self._selector.close()

    def disconnect(self) -> None:
        self._slots.clear()
        while self._open:
            self._open.pop().close()

    def connect(self) -> None:
        """Open the connections that the pattern needs, unless they are open."""
        while len(self._slots) < self._pattern.in_flight:
            shared = bool(self._slots) and WIRES[self._address.scheme].multiplexed
            self._slots.append(self._slots[0] if shared else self._dial())
            if self._address.legacy and not shared:
                self._shake_hands(self._slots[-1])

    def prepare(self, call: Call) -> Request:
        return Request(call, self._address.legacy)

    def run(self, request: Request, seconds: float) -> list[float]:
        """Call for `seconds`, and at least once in each slot. Give every call's duration."""
        self.connect()
        self._latencies = []
        self._again, self._deadline = request, time.perf_counter() + seconds
        self.start(request)
        self.finish()
        return self._latencies

    def start(self, request: Request) -> None:
        """Send the request in each slot, and do not wait."""
        for connection in self._slots:
            self._send(connection, request, time.perf_counter())

    def finish(self) -> None:
        self.wait_until(lambda: not self._pending)

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            ready = self._selector.select(PATIENCE_SECONDS)
            if not ready:
                raise Failure(f"No reply in {PATIENCE_SECONDS} s")
            for key, _ in ready:
                key.data()

    def _dial(self) -> Connection:
        connection = Connection(self._address, self._selector, self._on_message)
        self._open.add(connection)
        self.wait_until(lambda: connection.wire.ready)
        return connection

    def _shake_hands(self, connection: Connection) -> None:
        self._send(connection, self.prepare(_INITIALIZE), time.perf_counter())
        self.finish()
        connection.wire.send(_INITIALIZED, {"mcp-protocol-version": HANDSHAKE_VERSION})
        connection.flush()
        connection.wire.ready = connection.wire.multiplexed  # HTTP has a 202 to wait for
        self.wait_until(lambda: connection.wire.ready)

    def _send(self, connection: Connection, request: Request, started: float) -> None:
        id = next(self._ids)
        self._pending[id] = _Pending(request, started)
        connection.wire.send(request.body(id), request.headers)
        connection.flush()  # to wait for more requests would leave the server idle

    def _on_message(self, connection: Connection, data: bytes) -> None:
        try:
            message = _decode(data)
        except msgspec.DecodeError:
            raise wrong_reply(data, "Not JSON-RPC") from None
        if message.method:
            self.notifications += 1
            if message.params and message.params.progress_token in self._pending:
                self._pending[message.params.progress_token].events += 1
            return
        pending = self._pending.pop(message.id, None)
        if pending is None or not message.result:
            raise wrong_reply(data)
        if pending.events != (expected := pending.request.call.events):
            raise Failure(f"{pending.events} progress events came, not {expected}")
        if following := pending.request.follow(message.result):
            self._send(connection, following, pending.started)
            return
        now = time.perf_counter()
        self._latencies.append(now - pending.started)
        if self._again and now < self._deadline:
            self._call_again(connection, self._again)

    def _call_again(self, connection: Connection, request: Request) -> None:
        if self._pattern.pause:
            time.sleep(self._pattern.pause)
        started = time.perf_counter()
        if self._pattern.reconnect:
            self._open.remove(connection)
            connection.close()
            slot = self._slots.index(connection)
            self._slots[slot] = connection = self._dial()
        self._send(connection, request, started)
