"""HTTP/1.1 by hand, with h11 as the judge of what the server sends."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated
from urllib.parse import urlsplit

import h11
import trio

from mcp_trio import Context, Header, Http, Limits, Server
from mcp_trio.testing import request
from tests.serving import serving


@dataclass
class Place:
    zone: Annotated[int, Header("Zone")]


@asynccontextmanager
async def served(url="http://127.0.0.1:0/mcp", limits=None, **endpoint_options):
    """A server whose `events` tell what its handlers have seen."""
    server, events = Server("test", limits=Limits(**limits or {})), []
    server.add_resource("n://{name}", lambda name: name, name="note")
    server.add_tool(lambda: None, name="picky", requires=["sampling"])

    @server.tool
    async def echo(ctx: Context, text: str = "", seconds: float = 0) -> str:
        events.append("began")
        try:
            await ctx.progress(1)
            await trio.sleep(seconds)
        except trio.Cancelled:
            events.append("cancelled")
            raise
        return text

    @server.tool
    async def route(
        region: Annotated[str | None, Header("Region")] = None,
        urgent: Annotated[bool | None, Header("Urgent")] = None,
        place: Place | None = None,
    ) -> None:
        events.append("began")

    async with serving(server, Http(url, **endpoint_options)) as running:
        running.events, running.server = events, server
        yield running


def call(name="echo", progress=False, **arguments):
    meta = {"progressToken": 1} if progress else {}
    return request("tools/call", {"name": name, "arguments": arguments, "_meta": meta})


def post(message=None, *, line="POST /mcp HTTP/1.1", body=None, **headers):
    """The bytes of a request. A header's name has `_` for `-`, and `None` leaves it out."""
    message = call() if message is None else message
    body = json.dumps(message).encode() if body is None else body
    params = message.get("params", {})
    usual = {
        "host": "127.0.0.1",
        "content_type": "application/json",
        "accept": "application/json, text/event-stream",
        "content_length": len(body),
        "mcp_protocol_version": "2026-07-28",
        "mcp_method": message.get("method"),
        "mcp_name": params.get("name", params.get("uri")),
    }
    fields = [f"{k.replace('_', '-')}: {v}" for k, v in (usual | headers).items() if v is not None]
    return "\r\n".join([line, *fields, "", ""]).encode("latin-1") + body


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytearray = field(default_factory=bytearray)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        return [
            json.loads(line[6:]) for line in self.body.split(b"\n") if line.startswith(b"data: ")
        ]


class Wire:
    def __init__(self, stream):
        self.stream = stream
        self.send = stream.send_all
        self._unread = b""

    async def head(self, method="POST"):
        self._reader = h11.Connection(h11.CLIENT)
        self._reader.send(h11.Request(method=method, target="/", headers=[("host", "x")]))
        self._reader.send(h11.EndOfMessage())
        if self._unread:
            self._reader.receive_data(self._unread)
        event = await self._next_event()
        return Reply(event.status_code, {k.decode(): v.decode() for k, v in event.headers})

    async def read_until(self, reply, wanted=None):
        while wanted is None or wanted not in reply.body:
            if not isinstance(event := await self._next_event(), h11.Data):
                assert wanted is None
                break
            reply.body += event.data
        return reply

    async def reply(self, method="POST"):
        reply = await self.head(method)
        return reply if reply.status == 100 else await self.read_until(reply)

    async def exchange(self, data):
        await self.send(data)
        return await self.reply()

    async def is_closed(self):
        with trio.fail_after(20):
            return not self._unread and not await self.stream.receive_some()

    async def _next_event(self):
        with trio.fail_after(20):
            while (event := self._reader.next_event()) is h11.NEED_DATA:
                self._reader.receive_data(await self.stream.receive_some())
        self._unread = self._reader.trailing_data[0]
        return event


@asynccontextmanager
async def dial(running):
    async with await trio.open_tcp_stream("127.0.0.1", urlsplit(running.url).port) as stream:
        yield Wire(stream)


async def once(running, data):
    async with dial(running) as wire:
        return await wire.exchange(data)
