"""OpenTelemetry spans and duration metrics, by its semantic conventions for MCP.

The server's side is middleware, and the client's is a link around the real one. Nothing imports
this module unless the program does.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, final
from urllib.parse import urlsplit

import msgspec
import trio

from ._client.link import Exchange, Link, Outgoing
from ._protocol import errors
from ._protocol.codec import DECODE_ERRORS
from ._protocol.errors import McpError, RpcError
from ._protocol.jsonrpc import TARGET_PARAMETER, Message, encode_request
from ._protocol.methods import CALL_TOOL, LISTEN
from ._protocol.version import LIBRARY_VERSION, PROTOCOL_VERSION
from ._server.core import BUILT_IN_METHODS
from ._server.failures import is_deliberate
from ._server.middleware import CallNext, Request
from .types import RequestId

try:
    from opentelemetry import context, metrics, propagate, trace
except ModuleNotFoundError as error:
    raise ImportError("mcp_trio.otel needs OpenTelemetry: pip install 'mcp-trio[otel]'") from error

__all__ = ["Telemetry"]

_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_NAME_ATTRIBUTES = {CALL_TOOL: "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}
# The conventions count these against the caller, and not against the server.
_CALLERS_FAULTS = frozenset(
    {errors.PARSE_ERROR, errors.INVALID_REQUEST, errors.METHOD_NOT_FOUND, errors.INVALID_PARAMS}
)
_TLS_SCHEMES = ("https", "wss", "grpcs", "grpcs+typed")
_MAX_TEXT = 1024  # of a name, URI or id that a peer chose


@final
class Telemetry:
    """Give one to `server.middleware(...)`, and to `connect(..., telemetry=...)`.

    It uses the global providers unless it is given others, and the global propagator.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._tracer = trace.get_tracer("mcp_trio", LIBRARY_VERSION, tracer_provider)
        meter = metrics.get_meter("mcp_trio", LIBRARY_VERSION, meter_provider)
        self._durations = {
            kind: meter.create_histogram(
                f"mcp.{side}.operation.duration",
                unit="s",
                description=f"How long MCP requests take, as the {side} sees them",
                explicit_bucket_boundaries_advisory=_BUCKETS,
            )
            for kind, side in ((trace.SpanKind.SERVER, "server"), (trace.SpanKind.CLIENT, "client"))
        }

    async def __call__(self, request: Request, call_next: CallNext) -> Any:
        ambient = trace.get_current_span().get_span_context()
        carrier = {key: value for key, value in request.ctx.meta.items() if isinstance(value, str)}
        token = context.attach(propagate.extract(carrier, context.get_current()))
        try:
            operation = self._begin_serving(request, ambient)
            with trace.use_span(
                operation.span, record_exception=False, set_status_on_exception=False
            ):
                try:
                    answer = await call_next(request)
                    operation.returned(getattr(answer, "is_error", False))
                    return answer
                except BaseException as error:
                    _record_raised(operation, errors.sole_error(error))
                    raise
                finally:
                    operation.end()
        finally:
            context.detach(token)

    def wrap_link(self, link: Link, target: object) -> Link:
        """The hook that `connect` calls."""
        return _TracedLink(self, link, _describe(target))

    def _begin_serving(self, request: Request, ambient: trace.SpanContext) -> "_Operation":
        core, method, name = request._call.core, request.method, request.name
        catalog = core.tools if method == CALL_TOOL else core.prompts
        # Callers can invent names without end, and each would be a time series.
        known = method in BUILT_IN_METHODS or method in core.added_methods
        details = _details(request.id, method, name)
        if address := request._call.round.peer.address:
            details["client.address"] = address
        has_other_parent = ambient != trace.get_current_span().get_span_context()
        return _Operation(
            self,
            trace.SpanKind.SERVER,
            _labels(method if known else "_OTHER", name if catalog.get(name) else None),
            details,
            [trace.Link(ambient)] if ambient.is_valid and has_other_parent else [],
        )


class _Operation:
    """One request's span and its duration. `labels` go on both, and `details` on the span alone."""

    def __init__(
        self,
        telemetry: Telemetry,
        kind: trace.SpanKind,
        labels: dict[str, Any],
        details: Mapping[str, Any],
        links: list[trace.Link],
    ) -> None:
        self._method = labels["mcp.method.name"]
        target = labels.get(_NAME_ATTRIBUTES.get(self._method, ""))
        name = f"{self._method} {target}" if target else self._method
        self.span = telemetry._tracer.start_span(name, None, kind, {**labels, **details}, links)
        self._duration = telemetry._durations[kind]
        self._labels = labels
        self._began = time.perf_counter()

    def returned(self, is_error: object) -> None:
        if is_error is True:
            self.fail("tool_error")

    def refused(self, code: int, message: str, *, is_failure: bool = True) -> None:
        self._label("rpc.status_code", str(code))
        if is_failure:
            self.fail(str(code), message[:_MAX_TEXT])

    def cancelled(self) -> None:
        if self._method != LISTEN:  # for which it is the usual end
            self.fail("cancelled")

    def fail(self, kind: str, description: str | None = None) -> None:
        self._label("error.type", kind)
        self.span.set_status(trace.StatusCode.ERROR, description)

    def end(self) -> None:
        seconds = time.perf_counter() - self._began
        self._duration.record(seconds, self._labels, trace.set_span_in_context(self.span))
        self.span.end()

    def _label(self, key: str, value: str) -> None:
        self._labels[key] = value
        self.span.set_attribute(key, value)


def _record_raised(operation: _Operation, error: BaseException) -> None:
    if isinstance(error, RpcError) and is_deliberate(error):
        operation.refused(error.code, error.message, is_failure=error.code not in _CALLERS_FAULTS)
    elif isinstance(error, Exception):
        operation.span.record_exception(error)
        operation.refused(errors.INTERNAL_ERROR, type(error).__qualname__)
    else:
        operation.cancelled()


class _TracedLink:
    def __init__(self, telemetry: Telemetry, link: Link, labels: dict[str, Any]) -> None:
        self.mirrors_headers = link.mirrors_headers
        self._telemetry = telemetry
        self._link = link
        self._labels = labels

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    async def send(self, request: Outgoing) -> Exchange:
        id, method = request.id, request.method
        name = request.params.get(TARGET_PARAMETER.get(method, ""))
        name = name if isinstance(name, str) else None
        labels, details = _labels(method, name) | self._labels, _details(id, method, name)
        operation = _Operation(self._telemetry, trace.SpanKind.CLIENT, labels, details, [])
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

    def __init__(self, operation: _Operation, request: Outgoing) -> None:
        self._operation: _Operation | None = operation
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


def _labels(method: str, name: str | None) -> dict[str, Any]:
    labels = {"mcp.method.name": method, "mcp.protocol.version": PROTOCOL_VERSION}
    if method == CALL_TOOL:
        labels["gen_ai.operation.name"] = "execute_tool"
    if name is not None and method in _NAME_ATTRIBUTES:
        labels[_NAME_ATTRIBUTES[method]] = name
    return labels


def _details(id: RequestId, method: str, name: str | None) -> dict[str, Any]:
    details = {"jsonrpc.request.id": str(id)[:_MAX_TEXT]}
    key = "mcp.resource.uri" if method == "resources/read" else _NAME_ATTRIBUTES.get(method)
    if key and name is not None:
        details[key] = name[:_MAX_TEXT]
    return details


def _describe(target: object) -> dict[str, Any]:
    """How a client reaches its server, as far as the target tells."""
    if not isinstance(target, str):
        from ._transports.command import Command

        return {"network.transport": "pipe"} if isinstance(target, Command) else {}
    url = urlsplit(target.strip())
    if url.scheme == "unix":
        return {"network.transport": "unix", "server.address": url.path}
    return {
        "network.transport": "tcp",
        "network.protocol.name": "websocket" if url.scheme in ("ws", "wss") else "http",
        "server.address": url.hostname or "",
        "server.port": url.port or (443 if url.scheme in _TLS_SCHEMES else 80),
    }
