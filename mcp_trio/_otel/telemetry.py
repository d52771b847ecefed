"""`Telemetry`, which on the server's side is middleware."""

from typing import Any, final

from opentelemetry import context, metrics, propagate, trace

from .._client.link import Link
from .._protocol import errors
from .._protocol.errors import RpcError
from .._protocol.methods import CALL_TOOL
from .._protocol.version import LIBRARY_VERSION
from .._server.core import BUILT_IN_METHODS
from .._server.failures import is_deliberate
from .._server.middleware import CallNext, Request
from .client import TracedLink
from .operations import Operation, Side, details_of, labels_of

_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
# The conventions count these against the caller, and not against the server.
_CALLERS_FAULTS = frozenset(
    {errors.PARSE_ERROR, errors.INVALID_REQUEST, errors.METHOD_NOT_FOUND, errors.INVALID_PARAMS}
)


@final
class Telemetry:
    """Give one to `server.middleware(...)`, and to `connect(..., telemetry=...)`.

    It uses the global providers unless it is given others, and the global propagator. A request
    that is cancelled ends its span with the error type "cancelled".
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        tracer = trace.get_tracer("mcp_trio", LIBRARY_VERSION, tracer_provider)
        meter = metrics.get_meter("mcp_trio", LIBRARY_VERSION, meter_provider)
        self._server = Side(tracer, trace.SpanKind.SERVER, _durations(meter, "server"))
        self._client = Side(tracer, trace.SpanKind.CLIENT, _durations(meter, "client"))

    async def __call__(self, request: Request, call_next: CallNext) -> Any:
        """Run one request inside its span. This is for the server to call."""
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
        """Trace a link's requests. This is for `connect` to call."""
        return TracedLink(self._client, link, target)

    def _begin_serving(self, request: Request, ambient: trace.SpanContext) -> Operation:
        core, method, name = request._call.core, request.method, request.name
        catalog = core.tools if method == CALL_TOOL else core.prompts
        # Callers can invent names without end, and each would be a time series.
        known = method in BUILT_IN_METHODS or method in core.added_methods
        details = details_of(request.id, method, name)
        if address := request._call.round.peer.address:
            details["client.address"] = address
        has_other_parent = ambient != trace.get_current_span().get_span_context()
        return Operation(
            self._server,
            labels_of(method if known else "_OTHER", name if catalog.get(name) else None),
            details,
            [trace.Link(ambient)] if ambient.is_valid and has_other_parent else [],
        )


def _record_raised(operation: Operation, error: BaseException) -> None:
    if isinstance(error, RpcError) and is_deliberate(error):
        operation.refused(error.code, error.message, is_failure=error.code not in _CALLERS_FAULTS)
    elif isinstance(error, Exception):
        operation.span.record_exception(error)
        operation.refused(errors.INTERNAL_ERROR, type(error).__qualname__)
    else:
        operation.cancelled()


def _durations(meter: metrics.Meter, side: str) -> metrics.Histogram:
    return meter.create_histogram(
        f"mcp.{side}.operation.duration",
        unit="s",
        description=f"How long MCP requests take, as the {side} sees them",
        explicit_bucket_boundaries_advisory=_BUCKETS,
    )
