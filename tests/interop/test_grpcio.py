"""grpcio as the client of both our services, and as the server of both our links."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from importlib.resources import files

import grpc
import pytest
import trio
from google.protobuf import descriptor_pb2, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from mcp_grpc_transport_proto import mcp_messages_pb2 as pb
from mcp_grpc_transport_proto import mcp_pb2_grpc

from mcp_trio import (
    ConnectionLost,
    Grpc,
    InvalidResponse,
    Principal,
    RequestTimeout,
    RpcError,
    connect,
)
from mcp_trio._nursery import open_background, open_nursery
from tests.grpc.served import App, text_of, tool_call
from tests.serving import eventually
from tests.tls.authority import CA, CA_PEM, client_tls, server_tls

LARGE = "x" * 3_000_000
TUNNEL = "mcp.zig.transport.v1.Mcp"
BOTH = pytest.mark.parametrize("scheme", ["grpc", "grpc+typed"])
OPTIONS = [("grpc.enable_http_proxy", 0)]

in_thread = trio.to_thread.run_sync


@pytest.fixture(scope="module")
def envelope(tmp_path_factory):
    """JsonRpcMessage, as protoc makes it from the .proto that the package ships."""
    compiled = tmp_path_factory.mktemp("proto") / "descriptors"
    folder = files("mcp_trio") / "_transports" / "grpc"
    protoc = [sys.executable, "-m", "grpc_tools.protoc"]
    subprocess.run([*protoc, f"-I{folder}", f"-o{compiled}", "tunnel.proto"], check=True)
    [file] = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    [service] = file.service
    [method] = service.method
    assert f"{file.package}.{service.name}/{method.name}" == f"{TUNNEL}/Call"
    assert (method.client_streaming, method.server_streaming) == (False, True)
    return message_factory.GetMessages([file])[method.input_type.removeprefix(".")]


# grpcio as the client


class Stubs:
    def __init__(self, channel, envelope):
        self.channel = channel
        self.typed = mcp_pb2_grpc.McpStub(channel)
        self._envelope = envelope
        self._call = channel.unary_stream(
            f"/{TUNNEL}/Call", envelope.SerializeToString, envelope.FromString
        )

    def start(self, scheme, name, arguments=None, *, timeout=20, metadata=(), **meta):
        """A call in progress, and a function that waits for its tool's text."""
        if scheme == "grpc+typed":
            request = pb.CallToolRequest(request={"name": name, "arguments": arguments})
            future = self.typed.CallTool.future(request, timeout, [("mcp_tool", name), *metadata])
            return future, lambda: future.result().content[0].text.text
        headers, frame = tool_call(name, arguments, **meta)
        metadata = list((headers | dict(metadata)).items())
        stream = self._call(self._envelope(jsonrpc=frame), timeout, metadata)
        return stream, lambda: json.loads([*stream][-1].jsonrpc)["result"]["content"][0]["text"]

    async def text_of(self, *arguments, **options):
        return await in_thread(self.start(*arguments, **options)[1])

    async def failure_of(self, *arguments, **options):
        with pytest.raises(grpc.RpcError) as caught:
            await self.text_of(*arguments, **options)
        return caught.value


@asynccontextmanager
async def stubs_for(app, envelope, *, secure=False, **options):
    tls = server_tls() if secure else None
    async with app.serving(Grpc(f"grpc{'s' * secure}+typed://127.0.0.1:0", tls=tls, **options)):
        target = f"127.0.0.1:{app.port}"
        if secure:
            channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(CA_PEM), OPTIONS)
        else:
            channel = grpc.insecure_channel(target, OPTIONS)
        with channel:
            yield Stubs(channel, envelope)


@BOTH
@pytest.mark.parametrize("secure", [False, True])
async def test_grpcio_echoes_three_megabytes(envelope, scheme, secure):
    async with stubs_for(App(), envelope, secure=secure) as stubs:
        for _ in range(3):
            assert await stubs.text_of(scheme, "echo", {"text": LARGE}) == LARGE


async def test_grpcio_reads_notifications_before_the_response(envelope):
    async with stubs_for(App(), envelope) as stubs:
        stream, _ = stubs.start("grpc", "report", {"steps": 3000}, progressToken=1)
        messages = [json.loads(message.jsonrpc) for message in await in_thread(list, stream)]
    assert [message["params"]["progress"] for message in messages[:-1]] == list(range(1, 3001))
    assert (messages[-1]["id"], stream.code()) == (1, grpc.StatusCode.OK)


@BOTH
async def test_grpcio_cancels_the_handler_by_deadline_and_at_will(envelope, scheme):
    app = App()
    async with stubs_for(app, envelope) as stubs:
        call, _ = stubs.start(scheme, "wait")
        await eventually(lambda: app.started)
        call.cancel()
        await eventually(lambda: app.cancelled)
        failure = await stubs.failure_of(scheme, "wait", timeout=0.2)
        assert failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        await eventually(lambda: app.cancelled == app.started)


@BOTH
async def test_grpcio_reads_the_error_trailers(envelope, scheme):
    async with stubs_for(App(max_message_bytes=1000), envelope) as stubs:
        failure = await stubs.failure_of(scheme, "echo", {"text": LARGE})
    trailers = dict(failure.trailing_metadata())
    assert failure.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert trailers["mcp-error-code"] == "-32600"
    assert json.loads(trailers["mcp-error-bin"])["error"]["message"] == failure.details()


@BOTH
async def test_grpcio_is_challenged_for_a_token(envelope, scheme):
    async def verify(token):
        return Principal("ada")

    async with stubs_for(App(), envelope, auth=verify) as stubs:
        failure = await stubs.failure_of(scheme, "whoami")
        assert failure.code() == grpc.StatusCode.UNAUTHENTICATED
        assert dict(failure.trailing_metadata())["www-authenticate"].startswith("Bearer")
        token = [("authorization", "Bearer t")]
        assert await stubs.text_of(scheme, "echo", {"text": LARGE}, metadata=token) == LARGE


@BOTH
async def test_grpcio_gets_its_answer_from_a_server_that_is_shutting_down(envelope, scheme):
    app = App()
    async with stubs_for(app, envelope) as stubs:
        check = partial(health_pb2_grpc.HealthStub(stubs.channel).Check, timeout=20)
        states = health_pb2.HealthCheckResponse
        _, text = stubs.start(scheme, "wait")
        await eventually(lambda: app.started)
        asked = health_pb2.HealthCheckRequest(service=TUNNEL)
        assert (await in_thread(check, asked)).status == states.SERVING
        app.running.shutdown()
        assert (await in_thread(check, asked)).status == states.NOT_SERVING
        app.release.set()
        assert await in_thread(text) == "released"


async def test_grpcio_uses_all_eight_rpcs(envelope):
    app = App(page_size=2)

    @app.server.completion
    async def complete(value: str) -> list[str]:
        return [value + "!"]

    def use(stub):
        assert len(stub.ListTools(pb.ListToolsRequest()).tools) == 9
        assert stub.ListPrompts(pb.ListPromptsRequest()).prompts[0].arguments[0].required
        assert stub.ListResources(pb.ListResourcesRequest()).resources[0].uri == "notes://fixed"
        templates = stub.ListResourceTemplates(pb.ListResourceTemplatesRequest())
        assert templates.resource_templates[0].uri_template == "notes://by/{name}"
        read = stub.ReadResource(pb.ReadResourceRequest(uri="notes://fixed"))
        assert read.resource[0].blob == b"AAE="
        prompt = stub.GetPrompt(pb.GetPromptRequest(name="review", arguments={"code": "x"}))
        assert (prompt.messages[0].role, prompt.messages[0].text.text) == (pb.ROLE_USER, "Review x")
        asked = {"prompt_reference": {"name": "review"}, "argument": {"name": "code", "value": "a"}}
        assert stub.Complete(pb.CompletionRequest(**asked)).values == ["a!"]

        request = pb.CallToolRequest(request={"name": "ask"})
        request.common.metadata["io.modelcontextprotocol/clientCapabilities"] = {"elicitation": {}}
        common = stub.CallTool(request).common
        [(key, question)] = common.input_requests.items()
        assert common.result_type == pb.RESULT_TYPE_INPUT_REQUIRED
        assert question.elicit_request.requested_schema["sure"].HasField("boolean_schema")
        request.common.request_state = common.request_state
        answer = request.common.input_responses[key].elicit_result
        answer.type, answer.content["sure"] = answer.TYPE_ACCEPT, True
        assert stub.CallTool(request).structured_content["result"] is True

    async with stubs_for(app, envelope) as stubs:
        await in_thread(use, stubs.typed)


# grpcio as the server


class Servicer(mcp_pb2_grpc.McpServicer):
    """The same few tools on both services."""

    def __init__(self, envelope):
        self._envelope = envelope
        self.release = threading.Event()
        self.calls = []
        self.ended = []

    def tunnel(self, message, context):
        request = json.loads(message.jsonrpc)
        params = request["params"]
        if token := params["_meta"].get("progressToken"):
            progress = {"progressToken": token, "progress": 1}
            yield self._wrap(method="notifications/progress", params=progress)
        text = self._run(params["name"], params["arguments"], context)
        yield self._wrap(id=request["id"], result={"content": [{"type": "text", "text": text}]})

    def CallTool(self, request, context):
        text = self._run(request.request.name, request.request.arguments, context)
        return pb.CallToolResponse(content=[{"text": {"text": text}}])

    def ListTools(self, request, context):
        return pb.ListToolsResponse(tools=[{"name": "echo", "input_schema": {"type": "object"}}])

    def _run(self, name, arguments, context):
        context.add_callback(lambda: self.ended.append(name))
        self.calls.append((dict(context.invocation_metadata()), context.time_remaining()))
        if name == "wait":
            self.release.wait(20)
        elif name == "abort":
            if "error" in arguments:
                context.set_trailing_metadata([("mcp-error-bin", arguments["error"].encode())])
            context.abort(grpc.StatusCode[arguments["status"]], "No: 100% é")
        return arguments["text"] if "text" in arguments else "done"  # noqa: SIM401

    def _wrap(self, **members):
        return self._envelope(jsonrpc=json.dumps({"jsonrpc": "2.0", **members}).encode())


@contextmanager
def grpcio_server(envelope, scheme, *, tunnel=True, options=()):
    servicer = Servicer(envelope)
    with ThreadPoolExecutor(8) as threads:
        servicer.server = server = grpc.server(threads, options=options)
        mcp_pb2_grpc.add_McpServicer_to_server(servicer, server)
        if tunnel:
            call = grpc.unary_stream_rpc_method_handler(
                servicer.tunnel, envelope.FromString, envelope.SerializeToString
            )
            handler = grpc.method_handlers_generic_handler(TUNNEL, {"Call": call})
            server.add_generic_rpc_handlers([handler])
        if scheme.startswith("grpcs"):
            issued = CA.issue_cert("127.0.0.1")
            pair = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
            port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        servicer.url = f"{scheme}://127.0.0.1:{port}"
        server.start()
        try:
            yield servicer
        finally:
            servicer.release.set()
            server.stop(0).wait()


@pytest.mark.parametrize("scheme", ["grpc", "grpcs", "grpc+typed", "grpcs+typed"])
async def test_our_client_echoes_three_megabytes_with_its_metadata(envelope, scheme):
    with grpcio_server(envelope, scheme) as peer:
        async with connect(peer.url, tls=client_tls(), auth="token") as client:
            for _ in range(3):
                assert await text_of(client, "echo", {"text": LARGE}, timeout=30) == LARGE
    metadata, time_left = peer.calls[0]
    assert metadata["mcp_tool" if "typed" in scheme else "mcp-name"] == "echo"
    assert metadata["authorization"] == "Bearer token"
    assert 10 < time_left < 31


async def test_our_client_gets_notifications(envelope):
    seen = []
    with grpcio_server(envelope, "grpc") as peer:
        async with connect(peer.url) as client:
            assert await text_of(client, "echo", on_progress=seen.append) == "done"
    assert [progress.progress for progress in seen] == [1]


@BOTH
async def test_our_client_cancels_by_deadline_and_at_will(envelope, scheme):
    with grpcio_server(envelope, scheme) as peer:
        async with connect(peer.url) as client:
            async with open_background() as nursery:
                nursery.start_soon(client.call_tool, "wait")
                await eventually(lambda: peer.calls)
            await eventually(lambda: peer.ended)
            with pytest.raises(RequestTimeout):
                await client.call_tool("wait", timeout=0.2)
            assert await text_of(client, "echo") == "done"


@BOTH
async def test_our_open_call_finishes_on_a_server_that_drains_with_goaway(envelope, scheme):
    async def wait():
        assert await text_of(client, "wait", {"text": LARGE}) == LARGE

    with grpcio_server(envelope, scheme) as peer:
        async with connect(peer.url) as client, open_nursery() as nursery:
            nursery.start_soon(wait)
            await eventually(lambda: peer.calls)
            peer.server.stop(20)
            # Only a client that has seen the GOAWAY tries for a new connection.
            with trio.fail_after(10):
                while True:
                    try:
                        await client.call_tool("echo")
                    except ConnectionLost as error:
                        if "Cannot connect" in str(error):
                            break
            peer.release.set()


@BOTH
async def test_our_calls_outlive_the_connections_that_a_server_keeps_retiring(envelope, scheme):
    async def call_repeatedly():
        with trio.move_on_after(0.5):
            while True:
                assert await text_of(client, "echo") == "done"

    with grpcio_server(envelope, scheme, options=[("grpc.max_connection_age_ms", 50)]) as peer:
        async with connect(peer.url) as client, open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(call_repeatedly)
    assert peer.calls


@pytest.mark.parametrize(
    ("scheme", "status", "kind", "text"),
    [
        ("grpc", "UNAVAILABLE", ConnectionLost, "UNAVAILABLE"),
        ("grpc", "INTERNAL", InvalidResponse, "INTERNAL.*No: 100% é"),
        ("grpc", "UNAUTHENTICATED", InvalidResponse, "auth="),
        ("grpc+typed", "DEADLINE_EXCEEDED", RequestTimeout, "DEADLINE_EXCEEDED"),
        ("grpc+typed", "INVALID_ARGUMENT", RpcError, r"No: 100% é \(-32602\)"),
        ("grpc+typed", "INTERNAL", RpcError, "-32603"),
    ],
)
async def test_our_client_translates_a_bare_status(envelope, scheme, status, kind, text):
    with grpcio_server(envelope, scheme) as peer:
        async with connect(peer.url) as client:
            with pytest.raises(kind, match=text) as caught:
                await client.call_tool("abort", {"status": status})
    assert caught.value.http_status == (401 if status == "UNAUTHENTICATED" else 200)


@BOTH
async def test_our_client_reads_the_error_trailer(envelope, scheme):
    error = json.dumps({"jsonrpc": "2.0", "error": {"code": 5, "message": "mm", "data": [1]}})
    with grpcio_server(envelope, scheme) as peer:
        async with connect(peer.url) as client:
            with pytest.raises(RpcError) as caught:
                await client.call_tool("abort", {"status": "UNKNOWN", "error": error})
    assert caught.value.args == (5, "mm", [1])


async def test_a_typed_server_with_no_tunnel_serves_what_has_an_rpc(envelope):
    with grpcio_server(envelope, "grpc+typed", tunnel=False) as peer:
        async with connect(peer.url) as client:
            assert [tool.name for tool in await client.list_tools()] == ["echo"]
            with pytest.raises(RpcError, match=r"server/discover.*tunnel \(-32601\)"):
                await client.discover()
        async with connect(peer.url.replace("+typed", "")) as client:
            with pytest.raises(InvalidResponse, match=r"grpc\+typed://"):
                await client.list_tools()
