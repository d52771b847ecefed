"""The server's side of the typed service. Each RPC becomes one request, or one for each page."""

from functools import partial

from google.protobuf.message import DecodeError

from ..._protocol import meta
from ..._protocol.codec import decode
from ..._protocol.errors import (
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    PARSE_ERROR,
    RpcError,
    over_limit,
    quoted,
)
from ..._protocol.jsonrpc import Request
from ..._protocol.mirror import check_sent_headers
from ..._protocol.version import PROTOCOL_VERSION
from ...types import JsonObject
from ..guard import Head
from ..http2.server import ServerChannel
from .rpcs import RPCS, Rpc, disclaim_tasks, target_of
from .serving import ServerCall
from .shapes import Unmappable
from .wire import Failure, Status, framed

# The protos have no request id, and the engine needs one.
_REQUEST_ID = 1


class _TypedCall(ServerCall):
    _params: JsonObject

    def __init__(self, rpc: Rpc, channel: ServerChannel, id: int, head: Head) -> None:
        super().__init__(channel, id, head)
        self._rpc = rpc
        self._pages: list[JsonObject] = []
        self._listed_bytes = 0

    def serve(self, message: bytes) -> None:
        try:
            params = self._read(message)
            request = Request.build(_REQUEST_ID, self._rpc.method, params)
            check_sent_headers(self.head.headers, request, self.engine.header_parameters(request))
        except RpcError as error:
            raise Failure.of(error, Status.INTERNAL) from None
        if self._rpc.listed:
            self._params = params
        self.start(request)

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        if self.ends_early(frame, error) or frame is None:
            return
        try:
            error = error or self._answer(frame)
        except (Unmappable, RecursionError) as cause:
            reason = f"The typed gRPC service cannot carry this result: {cause}"
            error = RpcError(INTERNAL_ERROR, f"{reason}. Use a grpc:// address")
        if error:
            self.fail(Failure.of(error, Status.INTERNAL))

    def _read(self, message: bytes) -> JsonObject:
        rpc, headers = self._rpc, self.head.headers
        try:
            params = rpc.decode_params(message)
        except DecodeError as error:
            raise RpcError(PARSE_ERROR, f"Parse error: {error}") from None
        except Unmappable as error:
            raise RpcError(INVALID_PARAMS, f"Invalid params: {error}") from None
        declared = params.setdefault("_meta", {})
        declared.setdefault(meta.VERSION, headers.get("mcp-protocol-version", PROTOCOL_VERSION))
        self._check_metadata("mcp-protocol-version", declared[meta.VERSION])
        if rpc.routing_header:
            self._check_metadata(rpc.routing_header, target_of(params))
        declared.setdefault(meta.CLIENT_CAPABILITIES, {})
        disclaim_tasks(params)
        return params

    def _check_metadata(self, name: str, value: object) -> None:
        if (sent := self.head.headers.get(name, value)) != value:
            reason = f"Header mismatch: {name} is {quoted(sent)}; the message has {quoted(value)}"
            raise RpcError(HEADER_MISMATCH, reason)

    def _answer(self, frame: bytes) -> RpcError | None:
        """Send the result, or ask for a list's next page. Return the error, if that fails."""
        rpc, limits, result = self._rpc, self.channel.limits, decode(frame)["result"]
        if rpc.listed:
            self._pages.append(result)
            self._listed_bytes += len(frame)
            if self._listed_bytes > (limit := limits.max_message_bytes):
                return over_limit("The whole list is too large", "max_message_bytes", limit)
            if (cursor := result.pop("nextCursor", None)) is not None:
                if len(self._pages) >= (limit := limits.max_list_pages):
                    return over_limit("The list is too long", "max_list_pages", limit)
                self.start(
                    Request.build(_REQUEST_ID, rpc.method, self._params | {"cursor": cursor})
                )
                return None
            result = _merged(self._pages, rpc.listed)
        self.reply(framed(rpc.encode_result(result)), last=True)
        return None


def _merged(pages: list[JsonObject], listed: str) -> JsonObject:
    """One page for all, which is as short-lived and as private as any of them."""
    return pages[-1] | {
        listed: [item for page in pages for item in page.get(listed, ())],
        "ttlMs": min(page.get("ttlMs", 0) for page in pages),
        "cacheScope": "public"
        if all(p.get("cacheScope") == "public" for p in pages)
        else "private",
    }


CALLS = {rpc.path: partial(_TypedCall, rpc) for rpc in RPCS}
