"""A server driven by raw frames, with no transport and no client in between."""

from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from types import TracebackType
from typing import Any, Self, final

import trio

from .._protocol import meta
from .._protocol.codec import DECODE_ERRORS, decode, encode
from .._protocol.jsonrpc import peek_id
from .._protocol.lines import message_too_large
from .._protocol.principal import Principal
from .._protocol.version import PROTOCOL_VERSION
from .._server.running import open_engine
from .._server.seam import Peer
from .._server.server import Server
from .._transports.multiplexed import MultiplexedPeer
from ..types import JsonObject, RequestId

Frame = bytes | str | JsonObject | list[Any]


def request(
    method: str,
    params: Mapping[str, Any] | None = None,
    *,
    id: RequestId = 1,
    capabilities: JsonObject | None = None,
) -> JsonObject:
    """A request with a valid `_meta`. Any `_meta` in `params` is laid over it."""
    params = params or {}
    filled = {meta.VERSION: PROTOCOL_VERSION, meta.CLIENT_CAPABILITIES: capabilities or {}}
    params = {**params, "_meta": filled | params.get("_meta", {})}
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


@final
class Harness:
    """One connection to `server`, as on stdio. Leaving its block cancels the open calls.

    Handlers see `principal` and `headers` as the caller's. `legacy` also serves `initialize`.
    """

    def __init__(
        self,
        server: Server,
        *,
        principal: Principal | None = None,
        headers: Mapping[str, str] | None = None,
        legacy: bool = True,
    ) -> None:
        self._server = server
        self._caller = Peer(None, {k.lower(): v for k, v in (headers or {}).items()}, principal)
        self._legacy = legacy
        self._limits = server._core.limits
        self._inbox = _Inbox(self._limits.max_unsent_bytes)
        self._peer: MultiplexedPeer | None = None
        self._block: AbstractAsyncContextManager[None]

    async def __aenter__(self) -> Self:
        self._block = self._connect()
        await self._block.__aenter__()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        return await self._block.__aexit__(kind, error, traceback)

    async def send(self, frame: Frame) -> None:
        """Send one message: bytes and text as they are, and anything else as JSON."""
        await trio.lowlevel.checkpoint()
        if self._peer is None:
            raise trio.ClosedResourceError("a Harness works only inside its `async with` block")
        data, limit = _as_bytes(frame), self._limits.max_message_bytes
        if len(data) > limit:
            self._peer.refuse(peek_id(data, data), message_too_large(limit))
        else:
            self._peer.receive(data)

    async def receive(self) -> Any:
        """The server's next message, decoded. Cancelling this loses none."""
        return decode(await self._inbox.take())

    async def exchange(self, frame: Frame) -> list[Any]:
        """Send a request, and return every message from now up to its response, which is last.

        An error with no id counts as the response, since the server may not have read the id.
        Cancelling this loses the messages that it has gathered, and leaves the call running.
        """
        data = _as_bytes(frame)
        try:
            sent = decode(data)
        except DECODE_ERRORS:
            sent = None
        await self.send(data)
        messages = [await self.receive()]
        while not _is_response_to(messages[-1], sent):
            messages.append(await self.receive())
        return messages

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[None]:
        async with open_engine(self._server._core) as engine:
            peer = MultiplexedPeer(engine, self._caller, self._inbox, legacy=self._legacy)
            self._peer = peer
            try:
                yield
            finally:
                self._peer = None
                peer.close()


class _Inbox:
    """The `Output` of the connection. Unread messages hold calls back, as on a real one."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._frames: deque[bytes] = deque()
        self._changed = trio.lowlevel.ParkingLot()

    @property
    def backed_up(self) -> bool:
        return self._room < 0

    async def drained(self) -> None:
        while self.backed_up:
            await self._changed.park()

    def send(self, frame: bytes, more: bool = False) -> None:
        self._frames.append(frame)
        self._room -= len(frame)
        self._changed.unpark_all()

    async def take(self) -> bytes:
        await trio.lowlevel.checkpoint()
        while not self._frames:
            await self._changed.park()
        self._room += len(self._frames[0])
        self._changed.unpark_all()
        return self._frames.popleft()


def _as_bytes(frame: Frame) -> bytes:
    if isinstance(frame, str):
        return frame.encode()
    return frame if isinstance(frame, bytes) else encode(frame)


def _is_response_to(message: Any, sent: Any) -> bool:
    if isinstance(message, list):  # a batch
        return True
    if "method" in message:
        return False
    return not isinstance(sent, dict) or message.get("id") in (None, sent.get("id"))
