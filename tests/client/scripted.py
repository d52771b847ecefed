"""Servers that do exactly what a test says, however wrong that is."""

import json
import os
import socket
from contextlib import contextmanager
from functools import partial

import h11
import trio

from mcp_trio._transports.streams import STREAM_ERRORS, SocketStream

EVENTS_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
DONE = {"content": [{"type": "text", "text": "done"}]}


class Received:
    """One HTTP request, and the means to answer it."""

    def __init__(self, stream, head, body):
        self.stream = stream
        self.http_method = head.method.decode()
        self.target = head.target.decode()
        self.headers = {name.decode(): value.decode() for name, value in head.headers}
        self.message = json.loads(body) if body else {}
        self.method = self.message.get("method")
        self.params = self.message.get("params")
        self.abandoned = trio.Event()

    def response(self, result=DONE):
        result = {"resultType": "complete", **result}
        return {"jsonrpc": "2.0", "id": self.message["id"], "result": result}

    def progress(self, value, **more):
        params = {"progressToken": self.params["_meta"]["progressToken"], "progress": value, **more}
        return {"jsonrpc": "2.0", "method": "notifications/progress", "params": params}

    async def send(self, data):
        await self.stream.send_all(data)

    async def http(self, status, body=b"", headers=()):
        fields = [*dict(headers).items(), ("content-length", len(body))]
        head = "".join(f"{name}: {value}\r\n" for name, value in fields)
        await self.send(f"HTTP/1.1 {status} X\r\n{head}\r\n".encode("latin-1") + body)

    async def json(self, message, status=200):
        await self.http(status, json.dumps(message).encode(), {"content-type": "application/json"})

    async def answer(self, result=DONE):
        await self.json(self.response(result))

    async def refuse(self, code, data=None, status=400):
        error = {"code": code, "message": "refused", "data": data}
        await self.json({"jsonrpc": "2.0", "id": self.message["id"], "error": error}, status)

    async def chunk(self, data):
        await self.send(b"%x\r\n%s\r\n" % (len(data), data))

    async def events(self, *messages):
        await self.chunk(b"".join(b"data: %s\n\n" % json.dumps(m).encode() for m in messages))

    async def stall(self):
        """Say nothing more until the client goes away."""
        try:
            while await self.stream.receive_some():
                pass
        except STREAM_ERRORS:
            pass
        self.abandoned.set()


class ScriptedServer:
    """Runs `script(request)` for each request."""

    def __init__(self, script):
        self.script = script
        self.requests = []
        self.streams = []

    def asked(self, method):
        return [request for request in self.requests if request.method == method]

    async def start(self, nursery):
        self.port = await nursery.start(serve_tcp, self.converse)
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        return self

    async def converse(self, stream):
        self.streams.append(stream)
        while request := await read_request(stream):
            self.requests.append(request)
            await self.script(request)


async def read_request(stream):
    machine, head, body = h11.Connection(h11.SERVER), None, b""
    while True:
        match machine.next_event():
            case h11.NEED_DATA:
                if not (data := await stream.receive_some()):
                    return None
                machine.receive_data(data)
            case h11.Request() as head:
                pass
            case h11.Data(data=data):
                body += data
            case h11.EndOfMessage():
                return Received(stream, head, body)


async def serve_tcp(converse, *, task_status):
    """Run `converse(stream)` for each connection to a loopback port, which this reports."""

    async def run(accepted):
        stream = SocketStream(socket.socket(fileno=accepted.socket.detach()))
        try:
            await converse(stream)
        except STREAM_ERRORS:
            pass
        finally:
            stream.close()

    async with trio.open_nursery() as nursery:
        (listener,) = await nursery.start(partial(trio.serve_tcp, run, 0, host="127.0.0.1"))
        task_status.started(listener.socket.getsockname()[1])


async def answer(request):
    await request.answer()


def tool(name="work", properties=None, **more):
    return {"name": name, "inputSchema": {"type": "object", "properties": properties or {}}, **more}


def tools_page(*tools, ttl=0, scope="private"):
    return {"tools": list(tools), "ttlMs": ttl, "cacheScope": scope}


def calls_only(script, *tools):
    """A script that lists these tools, and hands everything else to `script`."""

    async def run(request):
        if request.method == "tools/list":
            await request.answer(tools_page(*tools))
        else:
            await script(request)

    return run


def open_descriptors():
    return len(os.listdir("/dev/fd"))


@contextmanager
def leaves_no_task():
    """Structured concurrency rules out all tasks but those of the system."""

    def system_tasks():
        nurseries = trio.lowlevel.current_root_task().child_nurseries
        return {task for nursery in nurseries for task in nursery.child_tasks}

    before = system_tasks()
    yield
    assert system_tasks() <= before


class Names(trio.abc.HostnameResolver):
    """Resolves the names that it is given, and nothing else."""

    def __init__(self, table):
        self.table = {"127.0.0.1": ["127.0.0.1"], **table}
        self.asked = []
        trio.socket.set_custom_hostname_resolver(self)

    async def getaddrinfo(self, host, port, family=0, type=0, proto=0, flags=0):
        name = host.decode() if host else "127.0.0.1"
        self.asked.append(name)
        if name not in self.table:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        kind = (socket.AF_INET, socket.SOCK_STREAM, 0, "")
        return [(*kind, (address, port)) for address in self.table[name]]

    async def getnameinfo(self, sockaddr, flags):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
