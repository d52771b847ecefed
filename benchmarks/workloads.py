"""What is measured, and what it must reach. This file is data: `measures` does the work."""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .load.calls import Call, Json
from .programs.shared import WATCHED_URI

KIB, MIB = 1 << 10, 1 << 20
OURS, PYTHON, FASTMCP, TYPESCRIPT = "mcp_trio", "python-sdk", "fastmcp", "typescript-sdk"
PEERS = (PYTHON, FASTMCP, TYPESCRIPT)
# On one core, Node goes on compiling, and getting faster, for well over ten seconds.
NODE_WARM_UP_FACTOR = 20
SERVED = ("http", "stdio", "unix", "ws", "grpc")
TRANSPORTS = (*SERVED, "grpc+typed", "memory")

Metric = Literal["rate", "p50", "p99", "cpu", "memory", "memory_each"]
Measure = Literal["load", "reconnect", "beside", "start", "client", "command", "listeners"]
Variant = Literal["", "numbered", "tls", "jwt", "legacy", "bridge", "asgi", "portal"]


@dataclass(frozen=True)
class Target:
    """Be `factor` times as good as a subject, on this row unless another is named."""

    factor: float
    subject: str = PYTHON
    transport: str = ""
    workload: str = ""


@dataclass(frozen=True)
class Workload:
    """One row of the results for each of its transports and sizes."""

    name: str
    title: str
    """`{}` stands for the size."""
    feature: str
    """What the server registers. See `programs`."""
    call: Callable[[int], Call]
    sizes: Sequence[int] = (0,)
    transports: Sequence[str] = ("http",)
    in_flight: int | None = 32
    """None means as many as the size."""
    measure: Measure = "load"
    metric: Metric = "rate"
    variant: Variant = ""
    peers: Sequence[str] = (PYTHON,)
    targets: Mapping[str, Sequence[Target]] = field(default_factory=dict)
    """By transport."""
    at_most: float | None = None
    """A target of its own for the metric."""
    constant: bool = False
    """Whether a call should cost the same at every size."""
    node_warm_up_factor: int = NODE_WARM_UP_FACTOR


def _text(result: Json) -> Any:
    return result["content"][0]["text"]


def _returns(value: object) -> Callable[[Json], bool]:
    return lambda result: result["structuredContent"] == {"result": value}


def _tool(name: str, arguments: Json, is_right: Callable[[Json], bool], **more: Any) -> Call:
    return Call("tools/call", {"name": name, "arguments": arguments}, is_right, **more)


def prose(size: int) -> str:
    line = 'A line of text with a "quotation" in it, as long as lines usually are.\n'
    return (line * (size // len(line) + 1))[:size]


def add(size: int) -> Call:
    return _tool("add", {"a": 2, "b": 3}, _returns(5))


def echo(size: int, **more: Any) -> Call:
    text = prose(size)
    return _tool("echo", {"text": text}, lambda result: _text(result) == text, **more)


def _orders(size: int) -> list[Json]:
    customer = {"name": "A customer", "tags": ["new", "retail"]}
    return [{"id": number, "price": 9.5, "customer": customer} for number in range(size)]


def store(size: int) -> Call:
    return _tool("store", {"orders": _orders(size)}, _returns(sum(range(size))))


def store_badly(size: int) -> Call:
    orders = _orders(size)
    orders[-1]["price"] = "free"
    return _tool("store", {"orders": orders}, lambda r: r["isError"] and "price" in _text(r))


def fail(size: int) -> Call:
    text = "x" * size
    return _tool("fail", {"text": text}, lambda r: r["isError"] and _text(r).endswith(text))


def list_tools(size: int) -> Call:
    return Call("tools/list", {}, lambda result: len(result["tools"]) == size)


def _read(uri: str, key: str, content: str) -> Call:
    return Call("resources/read", {"uri": uri}, lambda r: r["contents"][0][key] == content)


def read_text(size: int) -> Call:
    return _read(WATCHED_URI, "text", "x" * size)


def read_blob(size: int) -> Call:
    return _read(WATCHED_URI, "blob", base64.b64encode(b"\xff" * size).decode())


def read_last_template(size: int) -> Call:
    return _read(f"bench://shelf{size - 1}/book", "text", "book")


def get_prompt(size: int) -> Call:
    text = prose(size)
    params = {"name": "echo", "arguments": {"text": text}}
    return Call("prompts/get", params, lambda r: r["messages"][0]["content"]["text"] == text)


def count(size: int) -> Call:
    return _tool("count", {"steps": size}, _returns(size), events=size)


def query(size: int) -> Call:
    rows = [{"id": number, "name": f"row {number}"} for number in range(size)]
    return _tool("query", {}, lambda result: result["structuredContent"] == {"rows": rows})


def echo_if_sure(size: int) -> Call:
    return echo(size, capabilities={"elicitation": {"form": {}}})


def echo_as_task(size: int) -> Call:
    return echo(size, capabilities={"extensions": {"io.modelcontextprotocol/tasks": {}}})


def touch(size: int) -> Call:
    return _tool("touch", {}, lambda result: _text(result) == "done")


_GRPC_FACTOR = 1.5  # HTTP/2 in Python costs too much for more


def _both(factor: float) -> list[Target]:
    return [Target(factor), Target(factor, TYPESCRIPT)]


def _core(*arguments: Any, on: Mapping[str, Sequence[Target]], **options: Any) -> Workload:
    defaults: Json = {"transports": list(on), "targets": on, "peers": PEERS}
    return Workload(*arguments, **defaults | options)


def _wide(
    name: str, title: str, feature: str, call: Callable[[int], Call], size: int, **options: Any
) -> Workload:
    """Twice the Python SDK at the size and at ten times it, on its nearest transport."""
    nearest = {"unix": "stdio", "ws": "http", "grpc": "http", "grpc+typed": "http"}
    peer = options.get("peers", [PYTHON])[:1]
    targets = {
        transport: [
            Target(_GRPC_FACTOR if "grpc" in transport else 2, p, nearest.get(transport, ""))
            for p in peer
        ]
        for transport in TRANSPORTS
    }
    defaults: Json = {"sizes": (size, size * 10), "transports": SERVED, "targets": targets}
    return Workload(name, title, feature, call, **defaults | options)


_HTTP, _BASIC = ["http"], ["http", "stdio"]

# fmt: off
CORE = [
    _core("add", "add(a, b), 32 in flight", "add", add, node_warm_up_factor=30, on={
        "http": _both(5),
        "stdio": [Target(20), Target(1, TYPESCRIPT)],
        "unix": [Target(0.85, OURS, "stdio")],
        "ws": [Target(2.3, PYTHON, "http")],
        "grpc": [Target(_GRPC_FACTOR, PYTHON, "http")],
    }),
    _core("jwt", "add(a, b) with a JWT", "add", add, variant="jwt", peers=[PYTHON],
          on={"http": [Target(0.8, OURS, workload="add")]}),
    _core("records", "{} nested records, 1 ms of I/O", "orders", store, [20],
          on={"http": _both(4)}),
    _core("def", "A def tool", "thread", add, peers=[PYTHON, FASTMCP], on={"http": [Target(3.5)]}),
    _core("echo", "Echo of {}, 4 in flight", "echo", echo, [MIB], in_flight=4,
          on={"http": _both(2.5)}),
    _core("list", "tools/list, {} tools", "add", list_tools, [13], on={"http": [Target(5)]}),
    _core("serial", "add(a, b), one at a time", "add", add, in_flight=1, on={"stdio": [Target(7)]}),
    _core("start", "Process start to first reply", "add", add, measure="start", metric="p50",
          on={"stdio": [Target(3.5), Target(1.4, TYPESCRIPT)]}),
    _core("footprint", "Resident memory after one reply", "add", add, measure="start",
          metric="memory", on={"stdio": _both(2)}),
    _core("client", "Client CPU for one call", "add", add, measure="client", metric="cpu",
          on={"http": [Target(4)]}),
    _core("in-memory", "Client and server, one at a time", "add", add, measure="client",
          on={"memory": [Target(4)]}),
    _core("listeners", "Memory for each of {} listeners", "listen", touch, [10_000],
          measure="listeners", metric="memory_each", peers=[TYPESCRIPT], at_most=24 * KIB,
          on={"http": []}),
    _core("fan-out", "One event to {} listeners", "listen", touch, [10_000],
          measure="listeners", metric="p50", peers=[TYPESCRIPT], at_most=0.5, on={"http": []}),
]

WIDE = [
    _wide("read-text", "resources/read, {} characters", "text", read_text, 10_000),
    _wide("read-blob", "resources/read, {} bytes", "blob", read_blob, 100_000, in_flight=4),
    _wide("templates", "The last of {} templates", "templates", read_last_template, 1000,
          in_flight=4, transports=_BASIC),
    _wide("prompt", "prompts/get, {} characters", "prompt", get_prompt, 1000),
    _wide("list", "tools/list, {} tools", "add", list_tools, 500, in_flight=2),
    _wide("start", "Start-up with {} tools", "add", add, 500, measure="start", metric="p50",
          transports=["stdio"]),
    _wide("progress", "{} progress events", "progress", count, 100, in_flight=4),
    _wide("table", "A result of {} records", "table", query, 10_000, in_flight=2),
    _wide("pydantic", "{} pydantic arguments", "pydantic", store, 20),
    _wide("schema", "{} records, hand-written schema", "schema", store, 20),
    _wide("tool-error", "A tool error of {} characters", "error", fail, 100),
    _wide("bad-arguments", "{} records, the last invalid", "orders", store_badly, 20),
    _wide("reconnect", "A connection a call, {} characters", "echo", echo, 1000,
          measure="reconnect", transports=_HTTP),
    _wide("new-heads", "add(a, b), no two heads alike", "add", add, 0, sizes=(0,),
          variant="numbered", transports=_HTTP),
    _wide("https", "TLS, {} characters", "echo", echo, 1000, variant="tls", transports=_HTTP),
    _wide("jwt", "A JWT, {} characters", "echo", echo, 1000, variant="jwt", transports=_HTTP),
    _wide("parked", "A question, {} characters", "question", echo_if_sure, 1000),
    _wide("task", "A task, {} characters", "task", echo_as_task, 1000, peers=[]),
    _wide("handshake", "Handshake era, {} characters", "echo", echo, 1000, variant="legacy",
          transports=_BASIC),
    _wide("bridge", "Bridge to stdio, {} characters", "echo", echo, 1000, variant="bridge",
          peers=[], transports=_HTTP),
    _wide("asgi", "An ASGI app, {} characters", "echo", echo, 1000, variant="asgi",
          transports=_HTTP),
    _wide("portal", "asyncio client CPU, {} characters", "echo", echo, 1000, measure="client",
          metric="cpu", variant="portal", transports=_HTTP),
    _wide("client", "Client CPU, {} characters", "echo", echo, 1000, measure="client",
          metric="cpu", transports=TRANSPORTS),
    _wide("command", "Command line, {} characters", "echo", echo, 1000, measure="command",
          metric="p50", peers=[FASTMCP], transports=_HTTP),
    _wide("connections", "Connections: {}", "echo", lambda _: echo(10), 200, sizes=(1, 200, 2000),
          in_flight=None, constant=True, transports=_HTTP),
    _wide("fan-out", "One event to {} listeners", "listen", touch, 1000, measure="listeners",
          metric="p50", transports=_HTTP),
    _wide("beside", "p99 beside calls of {}", "echo", echo, MIB, measure="beside",
          metric="p99", in_flight=1, transports=_HTTP),
]
# fmt: on

SUITES = {"core": CORE, "wide": WIDE}


@dataclass(frozen=True)
class Row:
    workload: Workload
    transport: str
    size: int

    @property
    def key(self) -> tuple[str, str, int]:
        return self.workload.name, self.transport, self.size

    @property
    def title(self) -> str:
        return self.workload.title.format(
            f"{self.size:,}" if self.size % MIB else f"{self.size // MIB} MiB"
        )

    def subjects(self) -> list[str]:
        """Who can run this row."""
        peers = self.workload.peers if self.transport in ("http", "stdio", "memory") else ()
        # The Python SDK's server refuses more than 1,024 listeners, and has no setting for it.
        too_many = self.workload.measure == "listeners" and self.size > 1024
        return [OURS, *(peer for peer in peers if not (too_many and peer == PYTHON))]

    def baselines(self) -> Iterator[tuple[Target, tuple[str, str, int]]]:
        """Each target, with the key of the row that it refers to."""
        for target in self.workload.targets.get(self.transport, ()):
            name = target.workload or self.workload.name
            yield target, (name, target.transport or self.transport, self.size)
