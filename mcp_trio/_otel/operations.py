"""One request as a span and a duration, the same for the server and the client."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from opentelemetry import metrics, trace

from .._protocol.methods import CALL_TOOL, LISTEN
from .._protocol.version import PROTOCOL_VERSION
from ..types import RequestId

_NAME_ATTRIBUTES = {CALL_TOOL: "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}
_MAX_TEXT = 1024  # of a name, URI or id that a peer chose


class Side(NamedTuple):
    """Where the server's operations, or the client's, are recorded."""

    tracer: trace.Tracer
    kind: trace.SpanKind
    duration: metrics.Histogram


class Operation:
    """One request's span and its duration. `labels` go on both, and `details` on the span alone."""

    def __init__(
        self,
        side: Side,
        labels: dict[str, Any],
        details: Mapping[str, Any],
        links: list[trace.Link],
    ) -> None:
        self._method = labels["mcp.method.name"]
        target = labels.get(_NAME_ATTRIBUTES.get(self._method, ""))
        name = f"{self._method} {target}" if target else self._method
        self.span = side.tracer.start_span(name, None, side.kind, {**labels, **details}, links)
        self._duration = side.duration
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


def labels_of(method: str, name: str | None) -> dict[str, Any]:
    labels = {"mcp.method.name": method, "mcp.protocol.version": PROTOCOL_VERSION}
    if method == CALL_TOOL:
        labels["gen_ai.operation.name"] = "execute_tool"
    if name is not None and method in _NAME_ATTRIBUTES:
        labels[_NAME_ATTRIBUTES[method]] = name
    return labels


def details_of(id: RequestId, method: str, name: str | None) -> dict[str, Any]:
    details = {"jsonrpc.request.id": str(id)[:_MAX_TEXT]}
    key = "mcp.resource.uri" if method == "resources/read" else _NAME_ATTRIBUTES.get(method)
    if key and name is not None:
        details[key] = name[:_MAX_TEXT]
    return details
