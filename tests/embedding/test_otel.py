import subprocess
import sys

import pytest
import trio
from opentelemetry import baggage, context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from mcp_trio import RequestTimeout, RpcError, TransportError, connect
from mcp_trio.otel import Telemetry
from tests.embedding.sample import Sample

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Observed(Sample):
    def __init__(self):
        super().__init__()
        self._spans, self._metrics = InMemorySpanExporter(), InMemoryMetricReader()
        tracers = TracerProvider(shutdown_on_exit=False)
        tracers.add_span_processor(SimpleSpanProcessor(self._spans))
        meters = MeterProvider([self._metrics], shutdown_on_exit=False)
        self.tracer = tracers.get_tracer("test")
        self.telemetry = Telemetry(tracer_provider=tracers, meter_provider=meters)
        self.server.middleware(self.telemetry)

    def connect(self, target=None, **options):
        return connect(target or self.server, telemetry=self.telemetry, **options)

    def spans(self, kind):
        return [span for span in self._spans.get_finished_spans() if span.kind is kind]

    def points(self, side):
        [scope] = self._metrics.get_metrics_data().resource_metrics[0].scope_metrics
        [metric] = [m for m in scope.metrics if m.name == f"mcp.{side}.operation.duration"]
        assert metric.unit == "s"
        return metric.data.data_points


@pytest.fixture
def observed():
    return Observed()


@pytest.mark.parametrize("scheme", ["http", "ws"])
async def test_one_trace_runs_from_the_caller_into_the_handler(observed, nursery, scheme):
    @observed.server.tool
    def work() -> str:
        with observed.tracer.start_as_current_span("inner"):
            return baggage.get_baggage("user")

    running = await nursery.start(observed.server.serve, f"{scheme}://127.0.0.1:0/mcp")
    async with observed.connect(running.urls[0]) as client:
        token = context.attach(baggage.set_baggage("user", "ada"))
        with observed.tracer.start_as_current_span("outer"):
            assert (await client.call_tool("work")).content[0].text == "ada"
        context.detach(token)
    inner, outer = observed.spans(SpanKind.INTERNAL)
    sent, served = observed.spans(SpanKind.CLIENT)[-1], observed.spans(SpanKind.SERVER)[-1]
    parents = [span.parent.span_id for span in (sent, served, inner)]
    assert parents == [span.context.span_id for span in (outer, sent, served)]
    assert sent.name == served.name == "tools/call work"
    assert served.attributes == {
        "mcp.method.name": "tools/call",
        "mcp.protocol.version": "2026-07-28",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "work",
        "jsonrpc.request.id": "1",
        "client.address": "127.0.0.1",
    }
    assert f":{sent.attributes['server.port']}/" in running.urls[0]
    assert served.status.status_code is sent.status.status_code is StatusCode.UNSET


async def test_a_foreign_trace_context_is_joined_and_a_bad_one_ignored(observed):
    good = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1"}
    async with connect(observed.server) as client:
        for meta in good, {"traceparent": 5, "baggage": []}, {"traceparent": "nonsense"}:
            await client.read_resource("notes://a", meta=meta)
    joined, *others = observed.spans(SpanKind.SERVER)
    assert (joined.context.trace_id, joined.parent.span_id) == (int(TRACE, 16), int(PARENT, 16))
    assert joined.context.trace_state["vendor"] == "1"
    assert (joined.name, joined.attributes["mcp.resource.uri"]) == ("resources/read", "notes://a")
    assert [span.parent for span in others] == [None, None]


async def test_failures_are_classified_on_each_side(observed, autojump_clock):
    async with observed.connect() as client:
        await client.call_tool("fail")
        for name, arguments in ("fail", {"on_purpose": True}), ("unknown", {}):
            with pytest.raises(RpcError):
                await client.call_tool(name, arguments)
        with pytest.raises(RequestTimeout):
            await client.call_tool("hang", timeout=1)
        await trio.sleep(1)
        async with client.listen(tools=True):
            pass

    def kinds(side):
        return [span.attributes.get("error.type") for span in observed.spans(side)]

    assert kinds(SpanKind.CLIENT) == ["tool_error", "7", "-32602", "RequestTimeout", None]
    assert kinds(SpanKind.SERVER) == ["tool_error", "7", None, "cancelled", None]
    assert observed.spans(SpanKind.SERVER)[1].status.description == "refused"
    assert observed.spans(SpanKind.SERVER)[2].attributes["rpc.status_code"] == "-32602"


async def test_an_http_refusal_is_named_by_its_status(observed, nursery):
    running = await nursery.start(observed.server.serve, "http://127.0.0.1:0/mcp")
    async with observed.connect(running.urls[0] + "/elsewhere") as client:
        with pytest.raises(TransportError):
            await client.list_tools()
    assert observed.spans(SpanKind.CLIENT)[0].attributes["error.type"] == "404"


async def test_a_call_that_asks_is_one_server_span_and_a_client_span_a_round(observed):
    async with observed.connect(on_elicit=lambda _: {"name": "Ada"}) as client:
        await client.call_tool("greet")
    assert len(observed.spans(SpanKind.SERVER)) == 1
    assert len(observed.spans(SpanKind.CLIENT)) == 2


async def test_durations_are_recorded_and_invented_names_make_no_series(observed):
    async with observed.connect() as client:
        for _ in range(3):
            await client.get_prompt("review")
        for number in range(5):
            with pytest.raises(RpcError):
                await client.call_tool(f"tool{number}")
            with pytest.raises(RpcError):
                await client.request(f"method{number}")
    counts = {p.attributes["mcp.method.name"]: p.count for p in observed.points("server")}
    assert counts == {"prompts/get": 3, "tools/call": 5, "_OTHER": 5}
    first = observed.points("client")[0]
    assert (first.attributes["gen_ai.prompt.name"], first.count) == ("review", 3)


def test_nothing_else_loads_opentelemetry():
    check = "import sys; from mcp_trio import *; assert 'opentelemetry' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
