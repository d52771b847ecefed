"""A bare HTTP/2 client on a memory stream, for tests that choose their frames and their clock."""

from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import trio
import trio.testing
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from mcp_trio import Grpc, Http
from mcp_trio._nursery import open_background
from mcp_trio._transports.connection import Connection
from mcp_trio._transports.grpc import wire
from mcp_trio._transports.site import Site
from tests.grpc.served import tool_call


@dataclass
class Reply:
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    ended: bool = False
    reset: int | None = None


class RawClient:
    def __init__(self, stream):
        self.stream = stream
        self.h2 = H2Connection(
            H2Configuration(header_encoding="latin-1", validate_outbound_headers=False)
        )
        self.h2.initiate_connection()
        self.replies = defaultdict(Reply)
        self.goaway = None
        self.closed = False
        self.pings = 0
        self.gives_window = True
        self.deaf = False
        self._sending = trio.Lock()

    def open(self, path, headers, body=b"", *, end=True, method="POST"):
        """Queue a request, and return its stream's id."""
        id = self.h2.get_next_available_stream_id()
        pseudo = {":method": method, ":scheme": "http", ":path": path, ":authority": "localhost"}
        self.h2.send_headers(id, list((pseudo | headers).items()), end_stream=end and not body)
        if body:
            self.h2.send_data(id, body, end_stream=end)
        return id

    def post(self, name, arguments=None, *, headers=(), end=True, **meta):
        mirrored, frame = tool_call(name, arguments, **meta)
        headers = {"content-type": "application/json", **mirrored, **dict(headers)}
        return self.open("/mcp", headers, frame, end=end)

    def call(self, name, arguments=None, *, headers=(), body=None, end=True, **meta):
        mirrored, frame = tool_call(name, arguments, **meta)
        headers = {"content-type": "application/grpc", **mirrored, **dict(headers)}
        body = wire.wrap(frame) if body is None else body
        return self.open(wire.TUNNEL_PATH, headers, body, end=end)

    async def settle(self, raw=b""):
        """Send what is queued and then `raw`, and wait until the server has nothing left to do."""
        await self._send(raw)
        await trio.testing.wait_all_tasks_blocked()

    async def answer(self, id):
        await self.settle()
        return self.replies[id]

    async def read(self):
        async for data in self.stream:
            for event in () if self.deaf else self.h2.receive_data(data):
                self._note(event)
            if not self.goaway:
                await self._send()
        self.closed = True

    async def _send(self, raw=b""):
        async with self._sending:
            with suppress(trio.BrokenResourceError):
                await self.stream.send_all(self.h2.data_to_send() + raw)

    def _note(self, event):
        match event:
            case events.ResponseReceived() | events.TrailersReceived():
                self.replies[event.stream_id].headers.update(event.headers)
            case events.DataReceived():
                self.replies[event.stream_id].body += event.data
                if self.gives_window:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case events.StreamEnded():
                self.replies[event.stream_id].ended = True
            case events.StreamReset():
                self.replies[event.stream_id].reset = event.error_code
            case events.PingReceived():
                self.pings += 1
            case events.ConnectionTerminated():
                self.goaway = event


class OneConnection:
    """A transport that serves HTTP and gRPC on one stream, as a port would."""

    def __init__(self, stream, options):
        self._stream = stream
        self._options = options

    async def serve(self, engine, task_status):
        endpoints = [
            Http("http://localhost:1/mcp", **self._options),
            Grpc("grpc+typed://localhost:1", **self._options),
        ]
        async with trio.open_nursery() as nursery:
            site = Site(endpoints[0], 1, engine)
            urls = [site.add(endpoint) for endpoint in endpoints]
            task_status.started(urls[0])
            await Connection(self._stream, engine, nursery).run(site.speak)
            await engine.wait_for_drain()


@asynccontextmanager
async def connected(app, **endpoint_options):
    ours, theirs = trio.testing.memory_stream_pair()
    async with app.serving(OneConnection(theirs, endpoint_options)), open_background() as nursery:
        client = RawClient(ours)
        await client.settle()
        nursery.start_soon(client.read)
        await client.settle()
        yield client
