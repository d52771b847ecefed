"""The client's side: a link around the real one."""

from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import msgspec
import trio
from opentelemetry import propagate, trace

from .._client.link import Exchange, Link, Outgoing
from .._protocol import errors
from .._protocol.codec import DECODE_ERRORS
from .._protocol.errors import McpError
from .._protocol.jsonrpc import TARGET_PARAMETER, Message, encode_request
from .._protocol.methods import CALL_TOOL
from .._transports.endpoints import SECURE_SCHEMES
from .operations import Operation, Side, details_of, labels_of


class TracedLink:
    def __init__(self, side: Side, link: Link, target: object) -> None:
        self.mirrors_headers = link.mirrors_headers
        self._side = side
        self._link = link
        self._labels = _describe(target)

    async def send(self, request: Outgoing) -> Exchange:
        id, method = request.id, request.method
        name = request.params.get(TARGET_PARAMETER.get(method, ""))
        name = name if isinstance(name, str) else None
        labels, details = labels_of(method, name) | self._labels, details_of(id, method, name)
        operation = Operation(self._side, labels, details, [])
        carrier: dict[str, str] = {}
        propagate.inject(carrier, trace.set_span_in_context(operation.span))
        if carrier:
            params = {**request.params, "_meta": {**request.params["_meta"], **carrier}}
            request = replace(request, params=params, frame=encode_request(id, method, params))
        traced = _TracedExchange(operation, request)
        try:
            traced.exchange = await self._link.send(request)
        except BaseException as error:
            traced.end(error)
            raise
        return traced


class _ToolOutcome(msgspec.Struct):
    isError: Any = False


class _TracedExchange:
    exchange: Exchange

    def __init__(self, operation: Operation, request: Outgoing) -> None:
        self._operation: Operation | None = operation
        self._request = request

    async def receive(self) -> Message:
        try:
            message = await self.exchange.receive()
        except Exception as error:
            self.end(error)
            raise
        if message.method is None:
            self.end(message)
        return message

    def close(self) -> None:
        self.exchange.close()
        self.end(None)

    def end(self, cause: Message | BaseException | None) -> None:
        operation, self._operation = self._operation, None
        if operation is None:
            return
        if isinstance(cause, Message):
            if cause.error:
                operation.refused(cause.error.code, cause.error.message)
            elif self._request.method == CALL_TOOL:
                operation.returned(_is_error(cause.result))
        elif isinstance(cause, Exception):
            status = (cause.http_status if isinstance(cause, McpError) else None) or 0
            operation.fail(str(status) if status >= 400 else type(cause).__qualname__, str(cause))
        elif trio.current_time() >= self._request.deadline:
            operation.fail(errors.RequestTimeout.__name__)
        else:
            operation.cancelled()
        operation.end()


def _is_error(result: msgspec.Raw) -> object:
    try:
        return msgspec.json.decode(result, type=_ToolOutcome).isError
    except DECODE_ERRORS:
        return False  # the client itself reports a result that is invalid


def _describe(target: object) -> dict[str, Any]:
    """How a client reaches its server, as far as the target tells."""
    if not isinstance(target, str):
        from .._transports.command import Command

        return {"network.transport": "pipe"} if isinstance(target, Command) else {}
    url = urlsplit(target.strip())
    if url.scheme == "unix":
        return {"network.transport": "unix", "server.address": url.path}
    return {
        "network.transport": "tcp",
        "network.protocol.name": "websocket" if url.scheme in ("ws", "wss") else "http",
        "server.address": url.hostname or "",
        "server.port": url.port or (443 if url.scheme in SECURE_SCHEMES else 80),
    }
