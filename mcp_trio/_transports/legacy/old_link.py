"""The client's translator. It makes a server of the handshake era look like one of today's.

Discovery and listen streams are answered here, from the handshake and from what the server sends
unasked.
"""

import dataclasses
import itertools
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

import msgspec
import trio
from msgspec import Raw

from ... import types
from ..._client.link import Exchange, LinkOptions, Outgoing
from ..._client.rounds import decode_result, result_of
from ..._protocol import meta, methods
from ..._protocol.codec import encode
from ..._protocol.errors import (
    InvalidResponse,
    McpError,
    RpcError,
    TransportError,
    quoted,
)
from ..._protocol.jsonrpc import (
    Message,
    encode_notification,
    encode_request,
    encode_result,
)
from ..mailbox import Mailbox
from .old_listeners import Listeners
from .old_questions import Questions
from .revisions import VERSIONS, without_tasks

logger = logging.getLogger("mcp_trio.client")

_NEW_META = (meta.VERSION, meta.CLIENT_INFO, meta.CLIENT_CAPABILITIES, meta.LOG_LEVEL)


class SessionGone(TransportError):
    """The server has forgotten the handshake, and has not run the request."""


class Wire(Protocol):
    """A link that also carries the messages which today's revision has done away with."""

    mirrors_headers: bool
    on_unasked: Callable[[Message, Mailbox | None], None]
    """Hears the server's requests and events, with the call that they came on if that is known."""
    on_lost: Callable[[TransportError], None]

    async def send(self, request: Outgoing) -> Mailbox: ...

    async def post(self, frame: bytes) -> None:
        """Send a message that gets no answer."""

    async def begin_session(self, version: str, initialized: bytes) -> None:
        """The handshake has settled on `version`: send its last message."""

    async def end_session(self) -> None: ...


class _Greeting(msgspec.Struct, rename="camel"):
    protocol_version: str
    capabilities: types.ServerCapabilities = msgspec.field(default_factory=types.ServerCapabilities)
    server_info: types.JsonObject | None = None
    instructions: str | None = None


class OldLink:
    mirrors_headers = False

    def __init__(self, wire: Wire, options: LinkOptions, nursery: trio.Nursery) -> None:
        self._wire = wire
        self._limits = options.limits
        self._nursery = nursery
        self._ids = itertools.count(-1, -1)  # the client's own count up
        self._handshake = trio.Lock()
        self._greeting: _Greeting | None = None
        self._identity: types.JsonObject = {}
        self._listeners = Listeners(options.limits, self._unsubscribe, self._in_background)
        self._questions = Questions(options, wire.post, self._in_background)
        self._chores = 0
        wire.on_unasked, wire.on_lost = self._on_unasked, self._on_lost

    async def shake_hands(self, request: Outgoing) -> _Greeting:
        """Open a session unless there is one, as the client that the first request described."""
        if self._greeting is None:
            async with self._handshake:
                self._greeting = self._greeting or await self._initialize(request)
        return self._greeting

    async def say_goodbye(self) -> None:
        await self._wire.end_session()

    async def send(self, request: Outgoing) -> Exchange:
        try:
            return await self._send(request)
        except SessionGone:
            return await self._send(request)

    def abandon(self, request_state: str) -> None:
        self._questions.abandon(request_state)

    async def _send(self, request: Outgoing) -> Exchange:
        greeting = await self.shake_hands(request)
        if request.method == methods.DISCOVER:
            return self._discovery(greeting)
        if request.method == methods.LISTEN:
            subscribe = partial(self._call, request, "resources/subscribe")
            return await self._listeners.open(request, greeting.capabilities, subscribe)
        if resumed := await self._questions.resume(request):
            return resumed
        params = dict(request.params)
        if rest := {k: v for k, v in params.pop("_meta").items() if k not in _NEW_META}:
            params["_meta"] = rest
        frame = encode_request(request.id, request.method, params)
        mailbox = await self._wire.send(dataclasses.replace(request, frame=frame))
        return self._questions.follow(request, mailbox)

    async def _initialize(self, request: Outgoing) -> _Greeting:
        # Behind a bridge, the request that meets a restarted server speaks for one client only.
        identity = self._identity = self._identity or request.params["_meta"]
        params = {
            "protocolVersion": VERSIONS[0],
            "capabilities": without_tasks(identity.get(meta.CLIENT_CAPABILITIES)),
            "clientInfo": identity.get(meta.CLIENT_INFO, {"name": "unknown", "version": "0"}),
        }
        greeting = decode_result(await self._call(request, "initialize", params), _Greeting)
        if greeting.protocol_version not in VERSIONS:
            raise InvalidResponse(f"The server speaks only {quoted(greeting.protocol_version)}")
        initialized = encode_notification("notifications/initialized")
        await self._wire.begin_session(greeting.protocol_version, initialized)
        if meta.LOG_LEVEL in identity and greeting.capabilities.logging is not None:
            try:
                await self._call(request, "logging/setLevel", {"level": identity[meta.LOG_LEVEL]})
            except RpcError:
                pass  # many declare logging, and send it, without having the method
        return greeting

    async def _call(self, like: Outgoing, method: str, params: types.JsonObject) -> Raw:
        """A request of our own, within the time and with the headers of the caller's."""
        id = next(self._ids)
        frame = encode_request(id, method, params)
        request = dataclasses.replace(like, id=id, method=method, params=params, frame=frame)
        mailbox = await self._wire.send(request)
        try:
            while (message := await mailbox.receive()).method is not None:
                pass
        finally:
            mailbox.close()
        return result_of(message, request)

    def _discovery(self, greeting: _Greeting) -> Mailbox:
        result = types.DiscoverResult(
            [greeting.protocol_version], greeting.capabilities, greeting.instructions
        )
        result.meta = {meta.SERVER_INFO: greeting.server_info} if greeting.server_info else None
        mailbox = Mailbox(self._limits, lambda: None)
        mailbox.put(Message("2.0", result=Raw(encode(result))), 0)
        return mailbox

    def _on_unasked(self, message: Message, origin: Mailbox | None) -> None:
        if message.id is None:
            self._listeners.deliver(message)
        elif message.method == "ping":
            self._in_background(partial(self._wire.post, encode_result(message.id, {})))
        else:
            self._questions.take(message, origin)

    def _on_lost(self, error: TransportError) -> None:
        self._greeting = None
        self._listeners.fail(error)

    async def _unsubscribe(self, uri: str) -> None:
        frame = encode_request(next(self._ids), "resources/unsubscribe", {"uri": uri})
        await self._wire.post(frame)

    def _in_background(self, chore: Callable[[], Awaitable[None]]) -> None:
        closing = self._nursery.cancel_scope.cancel_called
        if self._chores < self._limits.max_in_flight and not closing:
            self._chores += 1
            self._nursery.start_soon(self._do, chore)

    async def _do(self, chore: Callable[[], Awaitable[None]]) -> None:
        try:
            with trio.move_on_after(self._limits.max_parked_age):
                await chore()
        except McpError as error:
            logger.debug("A message to the server was lost: %s", error)
        finally:
            self._chores -= 1
