"""The eight RPCs of the typed service, with messages from the `grpc-typed` extra."""

from dataclasses import dataclass
from typing import Any

from ..._protocol import meta
from ..._protocol.limits import KIB
from ...types import JsonObject
from .census import parse
from .mapping import fill, read, refuse_rounded_integers

try:
    from mcp_grpc_transport_proto import mcp_messages_pb2  # type: ignore[import-untyped]
except ImportError as error:
    raise ImportError(
        "The typed gRPC service needs the extra grpc-typed: pip install 'mcp-trio[grpc-typed]'"
    ) from error

# Converting takes up to 2 µs a byte, so a larger message is converted in a thread while other calls
# go on. Each server and client uses one thread at a time: more would only take the GIL from them.
MAX_INLINE_BYTES = 32 * KIB


@dataclass(frozen=True, slots=True)
class Rpc:
    """One RPC. Its conversions raise `Unmappable`, and those from bytes `DecodeError` too."""

    path: str
    method: str
    request_type: Any
    response_type: Any
    routing_header: str | None
    """The metadata that repeats the request's target, for gateways."""
    listed: str | None
    """For a list, the member of the result that holds the items."""

    def encode_params(self, params: JsonObject) -> bytes:
        return _encode(self.request_type(), params)

    def decode_params(self, message: bytes) -> JsonObject:
        params: JsonObject = read(parse(self.request_type, message))
        refuse_rounded_integers(params)
        return params

    def encode_result(self, result: JsonObject) -> bytes:
        return _encode(self.response_type(), result)

    def decode_result(self, message: bytes) -> JsonObject:
        result: JsonObject = read(parse(self.response_type, message))
        if result.setdefault("resultType", "complete") == "input_required":
            return {key: member for key, member in result.items() if member != []}
        return result


def _encode(message: Any, value: JsonObject) -> bytes:
    fill(message, value)
    data: bytes = message.SerializeToString()
    return data


def target_of(params: JsonObject) -> object:
    """What a request's routing header must say."""
    named = params.get("ref", params)
    return named.get("uri", named.get("name"))


def disclaim_tasks(params: JsonObject) -> None:
    """No message can hold a task, so a tool that could become one must run within its call."""
    match params:
        case {"_meta": {meta.CLIENT_CAPABILITIES: {"extensions": dict(extensions)}}}:
            extensions.pop(meta.TASKS_EXTENSION, None)


def _rpc(
    name: str, method: str, *, routing: str | None = None, listed: str | None = None, stem: str = ""
) -> Rpc:
    request_type = getattr(mcp_messages_pb2, f"{stem or name}Request")
    response_type = getattr(mcp_messages_pb2, f"{stem or name}Response")
    path = f"/model_context_protocol.Mcp/{name}"
    return Rpc(path, method, request_type, response_type, routing, listed)


RPCS = (
    _rpc("ListTools", "tools/list", listed="tools"),
    _rpc("ListPrompts", "prompts/list", listed="prompts"),
    _rpc("ListResources", "resources/list", listed="resources"),
    _rpc("ListResourceTemplates", "resources/templates/list", listed="resourceTemplates"),
    _rpc("CallTool", "tools/call", routing="mcp_tool"),
    _rpc("GetPrompt", "prompts/get", routing="mcp_prompt"),
    _rpc("ReadResource", "resources/read", routing="mcp_resource"),
    _rpc("Complete", "completion/complete", routing="mcp_resource", stem="Completion"),
)
