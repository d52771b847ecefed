"""Loading a server of the user's own. Arguments are read as `mcp-trio call` reads them."""

import shlex
import ssl
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec
import trio

import mcp_trio
from mcp_trio._cli.apps import App
from mcp_trio._cli.arguments import read_by_schema, split_pairs
from mcp_trio._protocol.mirror import header_parameters
from mcp_trio._transports.endpoints import endpoint_class

from .load.calls import Call, Failure, Json, wrong_reply
from .load.connections import Address
from .load.generator import Generator, Pattern
from .measures import Sampler, drive, summarize
from .results import Sample
from .subjects import COMMAND_LINES, Cores, Process
from .workloads import OURS


@dataclass(frozen=True)
class OwnServer:
    target: str
    tool: str
    arguments: Sequence[str]
    headers: dict[str, str]
    ca: Path | None
    legacy: bool
    in_flight: int
    cores: Cores

    @property
    def transport(self) -> str:
        scheme, is_url, _ = self.target.partition("://")
        return scheme.lower() if is_url and " " not in scheme else "stdio"

    def set_up(self, stack: ExitStack) -> Sampler:
        try:
            if self.transport.endswith("+typed"):
                return self._sample_with_client
            process, address = self._start(stack) if self.transport == "stdio" else self._locate()
            call = self._call(_input_schemas(address))
        except ValueError as error:
            raise Failure(str(error)) from None
        return drive(stack, address, call, Pattern(self.in_flight), process)

    def _start(self, stack: ExitStack) -> tuple[Process | None, Address]:
        is_app = App.find(self.target)
        command = [COMMAND_LINES[OURS], "run", self.target] if is_app else shlex.split(self.target)
        with self.cores.of_subject():
            process = Process(stack, command, cwd=None)
        stack.callback(process.ask_to_exit)
        return process, Address("stdio", pipes=process.pipes, legacy=self.legacy)

    def _locate(self) -> tuple[None, Address]:
        endpoint_class(self.target)  # refuses a scheme that there is no transport for
        tls = None
        if self.transport in ("https", "wss", "grpcs"):
            tls = ssl.create_default_context(cafile=self.ca)
            tls.set_alpn_protocols(["h2" if self.transport == "grpcs" else "http/1.1"])
        return None, Address(self.target, self.headers, tls, legacy=self.legacy)

    def _call(self, schemas: dict[str, Json]) -> Call:
        if (schema := schemas.get(self.tool)) is None:
            raise Failure(f"There is no tool {self.tool!r}. The server has {list(schemas)!r:.300}")
        texts, exact = split_pairs(self.arguments)
        params = {"name": self.tool, "arguments": read_by_schema(texts, schema)[0] | exact}
        return Call("tools/call", params, header_parameters=header_parameters(schema))

    def _sample_with_client(self, seconds: float) -> Sample:
        """The typed gRPC service has no JSON to frame, so mcp_trio's client is the load."""
        try:
            return trio.run(self._use_client, seconds)
        except* (Failure, mcp_trio.McpError, ValueError) as errors:
            raise Failure(str(errors.exceptions[0])) from None

    async def _use_client(self, seconds: float) -> Sample:
        latencies: list[float] = []

        async def keep_calling() -> None:
            while (before := time.perf_counter()) < start + seconds or not latencies:
                result = await client.call_tool(self.tool, call.params["arguments"])
                if result.is_error:
                    raise wrong_reply(msgspec.json.encode(result.content), "The tool failed")
                latencies.append(time.perf_counter() - before)

        tls = mcp_trio.ClientTls(ca=self.ca) if self.ca else None
        async with mcp_trio.connect(self.target, headers=self.headers, tls=tls) as client:
            call = self._call({tool.name: tool.input_schema for tool in await client.list_tools()})
            start, cpu = time.perf_counter(), time.process_time()
            async with trio.open_nursery() as nursery:
                for _ in range(self.in_flight):
                    nursery.start_soon(keep_calling)
            elapsed, cpu = time.perf_counter() - start, time.process_time() - cpu
        return summarize(latencies, elapsed) | {"generator_busy": cpu / elapsed}


def _input_schemas(address: Address) -> dict[str, Json]:
    schemas: dict[str, Json] = {}

    def keep(result: Json) -> bool:
        schemas.update({tool["name"]: tool["inputSchema"] for tool in result["tools"]})
        return True

    with Generator(address) as generator:
        generator.run(generator.prepare(Call("tools/list", {}, keep)), 0)
    return schemas
