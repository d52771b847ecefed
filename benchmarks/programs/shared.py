"""The handlers and the client loop that every Python library is given, so that the work is equal.

A job is a JSON object. With `serve` it names an address, and `feature` and `size` say what to
register there. With `connect` it names a server, or "memory", and the program is a client.
"""

import json
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

Job = dict[str, Any]
Function = Callable[..., Any]

ISSUER, AUDIENCE = "https://issuer.example", "https://benchmark.example/mcp"
WATCHED_URI = "bench://watched"
MAX_MESSAGE_BYTES = 16 << 20  # mcp_trio's default; the peers' is lower
IDLE_SECONDS = 600  # a connection waits while the other subjects take their turns


def read_job() -> Job:
    job: Job = json.loads(sys.argv[1])
    return job


@dataclass
class Customer:
    name: str
    tags: list[str]


@dataclass
class Order:
    id: int
    price: float
    customer: Customer


@dataclass
class Row:
    id: int
    name: str


@dataclass
class Table:
    rows: list[Row]


ORDERS_SCHEMA = {
    "type": "object",
    "required": ["orders"],
    "properties": {
        "orders": {
            "type": "array",
            "items": {
                "type": "object",
                "required": ["id", "price", "customer"],
                "properties": {
                    "id": {"type": "integer"},
                    "price": {"type": "number", "minimum": 0},
                    "customer": {
                        "type": "object",
                        "required": ["name", "tags"],
                        "properties": {
                            "name": {"type": "string"},
                            "tags": {"type": "array", "items": {"type": "string"}},
                        },
                    },
                },
            },
        }
    },
}


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def add_in_thread(a: int, b: int) -> int:
    return a + b


async def echo(text: str) -> str:
    return text


def tools(job: Job, sleep: Callable[[float], Awaitable[None]]) -> Iterator[tuple[str, Function]]:
    """The job's tools, for those features that need nothing of a library's own."""
    match job["feature"]:
        case "add":
            yield "add", add
            yield from ((f"add_{number}", add) for number in range(1, job["size"]))
        case "thread":
            yield "add", add_in_thread
        case "echo":
            yield "echo", echo
        case "orders":

            async def store(orders: list[Order]) -> int:
                await sleep(0.001)
                return sum(order.id for order in orders)

            yield "store", store
        case "pydantic":
            from pydantic import BaseModel

            class CustomerModel(BaseModel):
                name: str
                tags: list[str]

            class OrderModel(BaseModel):
                id: int
                price: float
                customer: CustomerModel

            async def store_models(orders: list[OrderModel]) -> int:
                return sum(order.id for order in orders)

            yield "store", store_models
        case "table":
            table = Table([Row(number, f"row {number}") for number in range(job["size"])])

            async def query() -> Table:
                return table

            yield "query", query


def register_others(job: Job, server: Any) -> None:
    """Resources and prompts, whose decorators every library spells alike."""
    size = job["size"]
    match job["feature"]:
        case "text" | "blob" as kind:
            content: str | bytes = "x" * size if kind == "text" else b"\xff" * size

            @server.resource(WATCHED_URI)  # type: ignore[untyped-decorator]
            async def document() -> str | bytes:
                return content

        case "templates":

            async def item(name: str) -> str:
                return name

            for number in range(size):
                server.resource(f"bench://shelf{number}/{{name}}", name=f"shelf{number}")(item)
        case "prompt":
            server.prompt(name="echo")(echo)


def serve_asgi(app: Any, job: Job) -> None:
    from urllib.parse import urlsplit

    import uvicorn

    url = urlsplit(job["serve"])
    uvicorn.run(
        app,
        host=url.hostname or "",
        port=url.port or 0,
        loop="uvloop",
        http="httptools",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=IDLE_SECONDS,
        ssl_certfile=job.get("certificate"),
    )


async def time_calls(job: Job, call_tool: Callable[..., Awaitable[Any]]) -> None:
    """For each line of input, call for that many seconds and print what it took."""
    name, arguments, expected = job["tool"], job["arguments"], job["expected"]
    for line in sys.stdin:
        latencies = []
        cpu = time.process_time()
        start = now = time.perf_counter()
        deadline = start + float(line)
        while now <= deadline:
            before = now
            result = await call_tool(name, arguments)
            if result.is_error or (expected and result.content[0].text != expected):
                sys.exit(f"Wrong reply: {result!r:.300}")
            now = time.perf_counter()
            latencies.append(now - before)
        print(json.dumps([now - start, time.process_time() - cpu, latencies]), flush=True)
