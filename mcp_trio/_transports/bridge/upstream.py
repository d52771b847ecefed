"""One connection to a bridge's target, and the requests that cross it.

Parameters and results cross untouched, `_meta` included, so each request declares its own client,
and questions and tasks need nothing kept here. No header crosses, and so no credential does.
"""

import logging
from collections.abc import Callable, Sequence

import msgspec
import trio

from ..._client.client import Client
from ..._client.rounds import CallOptions, Relay, Requester, decode_result, result_type
from ..._protocol import meta, methods
from ..._protocol.capabilities import require_capabilities
from ..._protocol.errors import HEADER_MISMATCH, METHOD_NOT_FOUND, RpcError, quoted
from ..._protocol.jsonrpc import Message, encode_notification
from ..._protocol.mirror import (
    HeaderParameter,
    check_headers,
    check_sent_headers,
    header_parameters,
)
from ..._protocol.version import PROTOCOL_VERSION
from ..._server.call import Answer, Encoded, Round
from ..._server.context import wants_log
from ..._server.questions import capabilities_for
from ...types import InputRequiredResult, JsonObject

logger = logging.getLogger("mcp_trio.bridge")

_EVERYTHING: JsonObject = {
    meta.CLIENT_CAPABILITIES: {"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}},
    meta.LOG_LEVEL: "debug",
}
_NOT_CACHED: JsonObject = {"ttlMs": 0, "cacheScope": "private"}


class Upstream:
    def __init__(self, requester: Requester) -> None:
        self.requester = requester
        self._client = Client(requester)
        self._is_old: bool | None = None
        self._preparing = trio.Lock()
        self._tools: dict[str, Sequence[HeaderParameter]] = {}

    async def greet(self) -> bool:
        """Whether it is an older server, which hears of capabilities once for all its clients."""
        if self._is_old is None:
            async with self._preparing:
                try:
                    if self._is_old is None:
                        found = await self._client.discover(meta=_EVERYTHING)
                        self._is_old = PROTOCOL_VERSION not in found.supported_versions
                except RpcError as error:
                    if error.code == METHOD_NOT_FOUND:
                        self._is_old = False
        return bool(self._is_old)

    async def answer(
        self,
        round: Round,
        owns_logs: Callable[[], bool] = lambda: True,
        on_question: Callable[[str], None] = lambda state: None,
    ) -> Answer:
        """`owns_logs` says whether a log message that comes now is certainly this caller's.

        `on_question` may raise `RpcError`, to give up the call in place of passing a question on.
        """
        token, method = round.meta.progress_token, round.request.method

        async def relay(message: Message) -> None:
            params = message.params
            if message.method == methods.PROGRESS and isinstance(params, dict):
                if token is not None:
                    await notify(round, message, {**params, meta.PROGRESS_TOKEN: token})
            elif message.method != methods.LOG:
                await notify(round, message, params)
            elif not owns_logs():
                logger.info("The server logs, for one of several clients: %s", quoted(params, 2000))
            elif isinstance(params, dict) and wants_log(round, str(params.get("level"))):
                await notify(round, message, params)

        # Having a callback makes the client send a token of its own. The relay hears the reports.
        options: CallOptions = {} if token is None else {"on_progress": lambda report: None}
        if method == methods.CALL_TOOL:
            result = await self._call_tool(round, options, relay)
        else:
            result = await self.send(round, options, relay)
        if method == methods.DISCOVER:
            return {**decode_result(result, dict), "supportedVersions": [PROTOCOL_VERSION]}
        if method == "tools/list":
            self.forget_tools()
        kind = result_type(result)
        if kind is None:
            return _modernized(method, result)
        if kind == "input_required":
            self._check_questions(round, result, on_question)
        return Encoded(dict, result)

    async def send(self, round: Round, options: CallOptions, relay: Relay) -> msgspec.Raw:
        request = round.request
        params = request.params
        params["_meta"].pop(meta.PROGRESS_TOKEN, None)
        try:
            return await self.requester.round_trip(request.method, params, options, relay)
        except ValueError as error:  # an argument that cannot travel in its header
            raise RpcError(HEADER_MISMATCH, str(error)) from None

    def forget_tools(self) -> None:
        self._tools = {}

    async def _call_tool(self, round: Round, options: CallOptions, relay: Relay) -> msgspec.Raw:
        """The mirrored headers are checked on the way in, and made afresh on the way out."""
        headers, request = round.peer.headers, round.request
        if not (self.requester.link.mirrors_headers or _has_mirrored_headers(round)):
            return await self.send(round, options, relay)
        modern = "mcp-method" in headers and headers.get("mcp-protocol-version") == PROTOCOL_VERSION
        check = check_headers if modern else check_sent_headers
        if request.name in self._tools:
            known = self._tools[request.name]
            sent = {name for name in headers if name.startswith("mcp-param-")}
            try:
                if sent <= {parameter.header for parameter in known}:
                    check(headers, request, known)
                    return await self.send(round, options, relay)
            except RpcError as error:
                if error.code != HEADER_MISMATCH:
                    raise
            self._tools.pop(request.name, None)  # the tool may have changed
        check(headers, request, await self._learn_headers(round))
        return await self.send(round, options, relay)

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

    def _check_questions(
        self, round: Round, result: msgspec.Raw, on_question: Callable[[str], None]
    ) -> None:
        """An older server asks without knowing what this one client can answer."""
        try:
            asking = msgspec.json.decode(result, type=InputRequiredResult)
            on_question(asking.request_state or "")
            needed = capabilities_for((asking.input_requests or {}).values())
            require_capabilities(needed, round.meta.capabilities)
        except msgspec.ValidationError:
            pass  # a kind of question that we do not know is the client's business
        except RpcError:
            self.requester.abandon(asking.request_state)
            raise


async def notify(round: Round, message: Message, params: object) -> None:
    assert message.method is not None
    round.notify(encode_notification(message.method, params))
    await round.drained()


def _modernized(method: str, result: msgspec.Raw) -> JsonObject:
    """An older server's result, with the members that today's clients may insist on."""
    cacheable = method.endswith("/list") or method == "resources/read"
    return (_NOT_CACHED if cacheable else {}) | decode_result(result, dict)


def _has_mirrored_headers(round: Round) -> bool:
    return any(name.startswith(("mcp-method", "mcp-param-")) for name in round.peer.headers)


def _parameters(schema: JsonObject) -> Sequence[HeaderParameter]:
    try:
        return header_parameters(schema)
    except ValueError:
        return ()  # clients drop such a tool
