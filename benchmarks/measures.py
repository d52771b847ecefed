"""The ways to take a sample. Each sets up on an exit stack, and gives a function of a duration."""

import json
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from .load.calls import Call, Failure, wrong_reply
from .load.connections import Address
from .load.generator import Generator, Pattern
from .programs.shared import WATCHED_URI
from .results import Sample
from .subjects import COMMAND_LINES, Cores, Process, program, serve
from .workloads import OURS, Measure, Row, echo, prose

Sampler = Callable[[float], Sample]

_LISTEN = Call("subscriptions/listen", {"notifications": {"resourceSubscriptions": [WATCHED_URI]}})
# Without a pause, the calls that slip in between two large ones would hide those that wait.
_BESIDE_PAUSE_SECONDS = 0.005


@dataclass
class Cell:
    """One subject on one row."""

    subject: str
    row: Row
    cores: Cores
    stack: ExitStack

    def serve(self, stack: ExitStack | None = None) -> tuple[Process, Address]:
        with self.cores.of_subject():
            return serve(stack or self.stack, self.subject, self.row)

    def call(self) -> Call:
        return self.row.workload.call(self.row.size)


def summarize(latencies: Sequence[float], elapsed: float) -> Sample:
    ordered = sorted(latencies)
    p99 = ordered[len(ordered) * 99 // 100]
    return {"rate": len(ordered) / elapsed, "p50": statistics.median(ordered), "p99": p99}


def drive(
    stack: ExitStack, address: Address, call: Call, pattern: Pattern, server: Process | None
) -> Sampler:
    """Sample any server. Its CPU and memory are known only if it is our child."""
    generator = stack.enter_context(Generator(address, pattern))
    request = generator.prepare(call)

    def sample(seconds: float) -> Sample:
        if not address.pipes:
            generator.disconnect()  # the server may have tired of waiting for its turn
        generator.run(request, 0)
        cpu = server.cpu_seconds() if server else 0
        own_cpu, start = time.process_time(), time.perf_counter()
        latencies = generator.run(request, seconds)
        elapsed, own_cpu = time.perf_counter() - start, time.process_time() - own_cpu
        found = summarize(latencies, elapsed) | {"generator_busy": own_cpu / elapsed}
        if server:
            found["cpu"] = (server.cpu_seconds() - cpu) / len(latencies)
            found["memory"] = server.resident_bytes()
        return found

    return sample


def _load(cell: Cell) -> Sampler:
    server, address = cell.serve()
    workload = cell.row.workload
    pattern = Pattern(workload.in_flight or cell.row.size, workload.measure == "reconnect")
    return drive(cell.stack, address, cell.call(), pattern, server)


def _keep_calling(address: Address, size: int, started: Callable[[], None]) -> None:
    with Generator(address) as generator:
        request = generator.prepare(echo(size))
        generator.run(request, 0)
        started()
        generator.run(request, float("inf"))


def _beside(cell: Cell) -> Sampler:
    """Small calls, while another process sends large ones without a break."""
    _, address = cell.serve()
    small = drive(cell.stack, address, echo(10), Pattern(pause=_BESIDE_PAUSE_SECONDS), None)

    def sample(seconds: float) -> Sample:
        started = multiprocessing.Event()
        large = multiprocessing.Process(
            target=_keep_calling, args=(address, cell.row.size, started.set)
        )
        large.start()
        try:
            while large.is_alive() and not started.wait(0.1):
                pass
            found = small(seconds)
            if not large.is_alive():
                raise Failure("The large calls failed")
            return {"p50": found["p50"], "p99": found["p99"]}
        finally:
            large.kill()
            large.join()

    return sample


def _start(cell: Cell) -> Sampler:
    def sample(seconds: float) -> Sample:
        with ExitStack() as stack:
            start = time.perf_counter()
            server, address = cell.serve(stack)
            generator = stack.enter_context(Generator(address))
            generator.run(generator.prepare(cell.call()), 0)
            return {"p50": time.perf_counter() - start, "memory": server.resident_bytes()}

    return sample


def _command(cell: Cell) -> Sampler:
    _, address = serve(cell.stack, OURS, cell.row)
    text = "x" * cell.row.size
    command = [COMMAND_LINES[cell.subject], "call", address.url, "echo", f"text={text}", "--json"]

    def sample(seconds: float) -> Sample:
        with ExitStack() as stack:
            start = time.perf_counter()
            with cell.cores.of_subject():
                process = Process(stack, command)
            output = process.stdout.read()
            if process.child.wait() or text.encode() not in output.replace(b"\n", b""):
                raise wrong_reply(output)
            return {"p50": time.perf_counter() - start}

    return sample


def _ask_client(client: Process) -> Sampler:
    """Sample a program that runs `time_calls`."""

    def sample(seconds: float) -> Sample:
        client.stdin.write(b"%f\n" % seconds)
        client.stdin.flush()
        if not (line := client.stdout.readline()):
            raise Failure("The client failed")
        elapsed, cpu, latencies = json.loads(line)
        used = {"cpu": cpu / len(latencies), "memory": client.resident_bytes()}
        return summarize(latencies, elapsed) | used

    sample(0)  # the first call connects, and loads whatever the library loads on demand
    return sample


def _client(cell: Cell) -> Sampler:
    """Every client calls the same server, mcp_trio's, except in memory."""
    row = cell.row
    target: object = "memory"
    if row.transport == "stdio":
        target = program(OURS, row, serve="stdio")
    elif row.transport != "memory":
        target = serve(cell.stack, OURS, row)[1].url
    params = cell.call().params
    job = {"tool": params["name"], "arguments": params["arguments"], "connect": target}
    expected = prose(row.size) if params["name"] == "echo" else "5"
    with cell.cores.of_subject():
        client = Process(cell.stack, program(cell.subject, row, expected=expected, **job))
    return _ask_client(client)


def _listeners(cell: Cell) -> Sampler:
    server, address = cell.serve()
    count = cell.row.size
    publisher = cell.stack.enter_context(Generator(address))
    touch = publisher.prepare(cell.call())
    publisher.run(touch, 0)
    before = server.resident_bytes()
    listeners = cell.stack.enter_context(Generator(address, Pattern(count)))
    listeners.connect()
    listeners.start(listeners.prepare(_LISTEN))
    listeners.wait_until(lambda: listeners.notifications == count)
    memory = server.resident_bytes()

    def sample(seconds: float) -> Sample:
        listeners.notifications = 0
        publisher.disconnect()
        publisher.connect()
        start = time.perf_counter()
        publisher.start(touch)
        listeners.wait_until(lambda: listeners.notifications == count)
        elapsed = time.perf_counter() - start
        publisher.finish()
        return {"p50": elapsed, "memory": memory, "memory_each": (memory - before) / count}

    return sample


MEASURES: dict[Measure, Callable[[Cell], Sampler]] = {
    "load": _load,
    "reconnect": _load,
    "beside": _beside,
    "start": _start,
    "command": _command,
    "client": _client,
    "listeners": _listeners,
}
