"""The client's side of the typed service. A method that has no RPC goes through the tunnel."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import trio
from google.protobuf.message import DecodeError
from msgspec import Raw

from ..._client.link import Exchange, LinkOptions, Outgoing
from ..._protocol.codec import decode, encode
from ..._protocol.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    InvalidResponse,
    RpcError,
    quoted,
)
from ..._protocol.jsonrpc import ErrorObject, Message
from ..._protocol.mirror import mirror_headers
from .call import Call
from .link import TunnelExchange, TunnelLink, status_error
from .rpcs import MAX_INLINE_BYTES, RPCS, Rpc, disclaim_tasks, target_of
from .shapes import Unmappable
from .wire import TUNNEL_PATH, Status, framed, read_error, read_status, wrap

T = TypeVar("T")

_RPCS = {rpc.method: rpc for rpc in RPCS}

# For a server that gives a status but no JSON-RPC code. The others are -32603.
_CODES = {
    Status.INVALID_ARGUMENT: INVALID_PARAMS,
    Status.NOT_FOUND: INVALID_REQUEST,
    Status.UNIMPLEMENTED: METHOD_NOT_FOUND,
}
_TRANSPORT_STATUSES = frozenset(
    {
        Status.OK,
        Status.CANCELLED,
        Status.DEADLINE_EXCEEDED,
        Status.PERMISSION_DENIED,
        Status.UNAUTHENTICATED,
        Status.UNAVAILABLE,
    }
)


class TypedLink(TunnelLink):
    mirrors_headers = False

    def __init__(self, url: str, options: LinkOptions, nursery: trio.Nursery) -> None:
        super().__init__(url, options, nursery)
        self._thread = trio.CapacityLimiter(1)

    async def convert(self, size: int, convert: Callable[[], T]) -> T:
        if size <= MAX_INLINE_BYTES:
            return convert()
        return await trio.to_thread.run_sync(convert, limiter=self._thread)

    async def send(self, request: Outgoing) -> Exchange:
        rpc = _RPCS.get(request.method)
        if rpc is None:
            return await self._send_through_tunnel(request)
        params = decode(request.frame)["params"]  # `request.params` may hold structs
        disclaim_tasks(params)
        try:
            message = await self.convert(len(request.frame), partial(rpc.encode_params, params))
        except Unmappable as error:
            reason = f"The typed gRPC service cannot carry this request: {error}"
            raise RpcError(INVALID_PARAMS, f"{reason}. Use a grpc:// address") from None
        metadata = dict(request.headers)
        target = target_of(params)
        if rpc.routing_header and isinstance(target, str) and _is_plain(target):
            metadata[rpc.routing_header] = target
        call = await self._call(request, rpc.path, metadata, framed(message))
        return _TypedExchange(self, call, rpc, request.id)

    async def _send_through_tunnel(self, request: Outgoing) -> Exchange:
        metadata = {**request.headers, **mirror_headers(request.method, request.params)}
        call = await self._call(request, TUNNEL_PATH, metadata, wrap(request.frame))
        if read_status(call.metadata)[0] is Status.UNIMPLEMENTED and not read_error(call.metadata):
            raise RpcError(
                METHOD_NOT_FOUND,
                f"The typed gRPC service has no RPC for {quoted(request.method)}, "
                "and this server does not offer the tunnel",
                http_status=call.http_status,
            )
        return TunnelExchange(call, request.id)


class _TypedExchange:
    def __init__(self, link: TypedLink, call: Call, rpc: Rpc, request_id: int) -> None:
        self._link = link
        self._call = call
        self._rpc = rpc
        self._id = request_id
        self._response: bytes | None = None

    async def receive(self) -> Message:
        call = self._call
        while (message := await call.next_message()) is not None:
            if self._response is not None:
                raise InvalidResponse("A unary call got two messages", http_status=call.http_status)
            self._response = message
        status, detail = read_status(call.metadata)
        if status is Status.OK and self._response is not None:
            read = partial(self._rpc.decode_result, self._response)
            try:
                result = await self._link.convert(len(self._response), read)
            except (DecodeError, Unmappable) as error:
                reason = f"The reply is no valid {self._rpc.response_type.__name__}: {error}"
                raise InvalidResponse(reason, http_status=call.http_status) from None
            return Message("2.0", self._id, result=Raw(encode(result)))
        failure = read_error(call.metadata)
        if failure is None:
            if status in _TRANSPORT_STATUSES:
                raise status_error(call)
            failure = ErrorObject(_CODES.get(status, INTERNAL_ERROR), detail or status.name)
        return Message("2.0", self._id, error=failure)

    def close(self) -> None:
        self._call.cancel()


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable() and text == text.strip()
