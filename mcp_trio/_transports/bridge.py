"""A server that passes every request on to another, and everything that answers it back.

Parameters and results cross untouched, `_meta` included, so each request declares its own client,
and questions and tasks need nothing kept here. No header crosses, and so no credential does.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, get_args

import msgspec
import trio

from .._client.client import Client
from .._client.connecting import ConnectOptions, connect
from .._client.link import Interrupted
from .._client.listening import all_changed
from .._client.rounds import CallOptions, decode_result
from .._protocol import meta, methods
from .._protocol.capabilities import require_capabilities
from .._protocol.errors import (
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    McpError,
    ResourceNotFound,
    RpcError,
    over_limit,
    quoted,
)
from .._protocol.jsonrpc import Message, encode_notification
from .._protocol.mirror import HeaderParameter, check_headers, check_sent_headers, header_parameters
from .._protocol.version import LIBRARY_VERSION, PROTOCOL_VERSION
from .._server.call import Answer, Call, Encoded, Round
from .._server.questions import capabilities_for
from .._server.server import Server
from ..types import InputRequiredResult, JsonObject, LoggingLevel, Result, SubscriptionFilter
from .table import Target

logger = logging.getLogger("mcp_trio.bridge")

_EVERYTHING: JsonObject = {
    meta.CLIENT_CAPABILITIES: {"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}},
    meta.LOG_LEVEL: "debug",
}
_NOT_CACHED: JsonObject = {"ttlMs": 0, "cacheScope": "private"}
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.05, 2


def bridge_to(target: Target, options: ConnectOptions, *, shared: bool) -> Server:
    """A server that connects to `target` while it runs. If `shared`, it may have many clients."""

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        async with connect(target, **options) as client:
            server._core.forward = _Bridge(client, shared).forward
            yield

    limits = options.get("limits")
    server = Server("mcp-trio bridge", LIBRARY_VERSION, limits=limits, lifespan=lifespan)
    return server


class _Bridge:
    def __init__(self, client: Client, shared: bool) -> None:
        self._client = client
        self._requester = client._requester
        self._link = client._requester.link
        self._must_greet = shared
        self._preparing = trio.Lock()
        self._tools: dict[str, Sequence[HeaderParameter]] = {}
        self._log_readers = _LogReaders()
        self._listens = 0

    async def forward(self, call: Call) -> Answer:
        try:
            if self._must_greet:
                await self._greet()
            return await self._answer(call.round)
        except RpcError as error:
            if isinstance(error, ResourceNotFound) and error.code != INVALID_PARAMS:
                raise ResourceNotFound(error.uri) from None  # an older server's code for it
            raise RpcError(error.code, error.message, error.data) from None
        except McpError as error:
            logger.warning("%s", error)
            # The cause may show an address or a child's stderr, which are not for the network.
            local = call.round.peer.address is None
            cause = str(error) if local else "The server behind this bridge failed: see its log"
            raise RpcError(INTERNAL_ERROR, cause) from None

    async def _greet(self) -> None:
        """An older server hears of capabilities once, and that must do for every client."""
        async with self._preparing:
            if self._must_greet:
                try:
                    await self._client.request(methods.DISCOVER, meta=_EVERYTHING)
                except RpcError:
                    pass
                self._must_greet = False

    async def _answer(self, round: Round) -> Answer:
        match round.request.method:
            case methods.LISTEN:
                return await self._listen(round)
            case methods.DISCOVER:
                discovered = decode_result(await self._ask(round), dict)
                return {**discovered, "supportedVersions": [PROTOCOL_VERSION]}
            case methods.CALL_TOOL:
                result = await self._call_tool(round)
            case method:
                result = await self._ask(round)
                if method == "tools/list":
                    self._tools = {}
        kind = decode_result(result, _Kind).resultType
        if kind is None:
            return _modernized(round.request.method, result)
        if kind == "input_required":
            self._check_questions(round, result)
        return Encoded(dict, result)

    async def _call_tool(self, round: Round) -> msgspec.Raw:
        """The mirrored headers are checked on the way in, and made afresh on the way out."""
        headers, request = round.peer.headers, round.request
        if not (self._link.mirrors_headers or _has_mirrored_headers(round)):
            return await self._ask(round)
        modern = "mcp-method" in headers and headers.get("mcp-protocol-version") == PROTOCOL_VERSION
        check = check_headers if modern else check_sent_headers
        if request.name in self._tools:
            known = self._tools[request.name]
            sent = {name for name in headers if name.startswith("mcp-param-")}
            try:
                if sent <= {parameter.header for parameter in known}:
                    check(headers, request, known)
                    return await self._ask(round)
            except RpcError as error:
                if error.code != HEADER_MISMATCH:
                    raise
            self._tools.pop(request.name, None)  # the tool may have changed
        check(headers, request, await self._learn_headers(round))
        return await self._ask(round)

    async def _learn_headers(self, round: Round) -> Sequence[HeaderParameter]:
        name = round.request.name or ""
        async with self._preparing:
            if name not in self._tools:
                # What a server lists may depend on the client, and on nothing else in `_meta`.
                capabilities = (round.request.meta or {})[meta.CLIENT_CAPABILITIES]
                try:
                    tools = await self._client.list_tools(
                        meta={meta.CLIENT_CAPABILITIES: capabilities}
                    )
                except RpcError as error:
                    if error.code != METHOD_NOT_FOUND and _has_mirrored_headers(round):
                        raise  # a gateway may have trusted headers that we cannot check
                    tools = []
                self._tools = {tool.name: _parameters(tool.input_schema) for tool in tools}
            return self._tools.get(name, ())

    async def _ask(self, round: Round) -> msgspec.Raw:
        token = round.meta.progress_token
        with self._log_readers.reading(round) as is_only_reader:

            async def relay(message: Message) -> None:
                params = message.params
                if message.method == methods.PROGRESS and isinstance(params, dict):
                    if token is not None:
                        await _notify(round, message, {**params, meta.PROGRESS_TOKEN: token})
                elif message.method != methods.LOG:
                    await _notify(round, message, params)
                elif not (self._link.mirrors_headers or is_only_reader()):
                    logger.info("The server logs, for one of several clients: %s", quoted(params))
                elif isinstance(params, dict) and _wants_log(round, params.get("level")):
                    await _notify(round, message, params)

            params = round.request.params
            params["_meta"].pop(meta.PROGRESS_TOKEN, None)
            options: CallOptions = {} if token is None else {"on_progress": _asks_for_progress}
            try:
                return await self._requester.round_trip(
                    round.request.method, params, options, relay
                )
            except ValueError as error:  # an argument that cannot travel in its header
                raise RpcError(HEADER_MISMATCH, str(error)) from None

    def _check_questions(self, round: Round, result: msgspec.Raw) -> None:
        """An older server asks without knowing what this one client can answer."""
        if abandon := getattr(self._link, "abandon", None):
            try:
                asking = msgspec.json.decode(result, type=InputRequiredResult)
                needed = capabilities_for((asking.input_requests or {}).values())
                require_capabilities(needed, round.meta.capabilities)
            except msgspec.ValidationError:
                pass  # a kind of question that we do not know is the client's business
            except RpcError:
                abandon(asking.request_state)
                raise

    async def _listen(self, round: Round) -> Answer:
        engine, principal = round.engine, round.peer.principal
        if self._listens >= (limit := engine.limits.max_subscriptions):
            raise over_limit("Too many listen streams", "max_subscriptions", limit)
        stream = _ListenStream(round, self._client, self._forget_tools)
        expires_at = (principal and principal.expires_at) or math.inf
        with trio.move_on_after(0 if engine.draining else max(0, expires_at - time.time())) as end:
            self._listens += 1
            engine.on_drain.add(end.cancel)
            try:
                await stream.relay()
            finally:
                self._listens -= 1
                engine.on_drain.discard(end.cancel)
        return Result(meta={meta.SUBSCRIPTION_ID: round.request.id})

    def _forget_tools(self) -> None:
        self._tools = {}


class _ListenStream:
    """One client's stream, which lasts while the server behind it is started again."""

    def __init__(self, round: Round, client: Client, on_tools_changed: Callable[[], None]) -> None:
        self._round = round
        self._requester = client._requester
        self._on_tools_changed = on_tools_changed
        self._acknowledged = False
        self._pause = _FIRST_PAUSE_SECONDS
        self._scope = trio.CancelScope()

    async def relay(self) -> None:
        params = self._round.request.params
        params["_meta"].pop(meta.PROGRESS_TOKEN, None)
        with self._scope:
            while True:
                began = trio.current_time()
                try:
                    options: CallOptions = {"timeout": math.inf}
                    await self._requester.round_trip(methods.LISTEN, params, options, self._hear)
                    return
                except Interrupted:
                    if not self._acknowledged and self._pause > _FIRST_PAUSE_SECONDS:
                        raise
                await trio.sleep_until(began + self._pause)
                self._pause = min(2 * self._pause, _MAX_PAUSE_SECONDS)

    async def _hear(self, message: Message) -> None:
        if message.method == methods.CANCELLED:
            self._scope.cancel()
        elif message.method != methods.ACKNOWLEDGED:
            await self._pass_on(message)
        elif not self._acknowledged:
            self._acknowledged = True
            await self._pass_on(message)
        else:
            self._pause = _FIRST_PAUSE_SECONDS
            granted = msgspec.convert(message.params["notifications"], SubscriptionFilter)
            for event in all_changed(granted):
                await self._pass_on(event)

    async def _pass_on(self, message: Message) -> None:
        if message.method == methods.TOOLS_CHANGED:
            self._on_tools_changed()
        params = message.params or {}
        stamp = {**(params.get("_meta") or {}), meta.SUBSCRIPTION_ID: self._round.request.id}
        await _notify(self._round, message, {**params, "_meta": stamp})


class _LogReaders:
    """On a shared connection a log message names no request, and must reach no other caller."""

    def __init__(self) -> None:
        self._callers: Counter[Hashable] = Counter()
        self._overlaps = 0

    @contextmanager
    def reading(self, round: Round) -> Iterator[Callable[[], bool]]:
        """Gives a test of whether only this caller has had calls open since the block began."""
        caller, overlaps = round.caller, self._overlaps
        self._callers[caller] += 1
        self._overlaps += len(self._callers) > 1
        try:
            yield lambda: self._overlaps == overlaps
        finally:
            self._callers[caller] -= 1
            if not self._callers[caller]:
                del self._callers[caller]


class _Kind(msgspec.Struct):
    resultType: Any = None


def _modernized(method: str, result: msgspec.Raw) -> JsonObject:
    """An older server's result, with the members that today's clients may insist on."""
    cacheable = method.endswith("/list") or method == "resources/read"
    return (_NOT_CACHED if cacheable else {}) | decode_result(result, dict)


def _has_mirrored_headers(round: Round) -> bool:
    return any(name.startswith(("mcp-method", "mcp-param-")) for name in round.peer.headers)


def _asks_for_progress(progress: object) -> None:
    """Having a callback makes the client send a token of its own. The relay hears the reports."""


def _wants_log(round: Round, level: object) -> bool:
    levels, wanted = get_args(LoggingLevel), round.meta.log_level
    return wanted is not None and level in levels[levels.index(wanted) :]


def _parameters(schema: JsonObject) -> Sequence[HeaderParameter]:
    try:
        return header_parameters(schema)
    except ValueError:
        return ()  # clients drop such a tool


async def _notify(round: Round, message: Message, params: object) -> None:
    assert message.method is not None
    round.notify(encode_notification(message.method, params))
    await round.drained()
