"""The server's side of the typed service. Each RPC becomes one request, or one for each page."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import trio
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
from .rpcs import MAX_INLINE_BYTES, RPCS, Rpc, disclaim_tasks, target_of
from .serving import ServerCall
from .shapes import Unmappable
from .wire import Failure, Status, framed

T = TypeVar("T")

# The protos have no request id, and the engine needs one.
_REQUEST_ID = 1


def typed_calls() -> dict[str, Callable[[ServerChannel, int, Head], ServerCall]]:
    """What makes the call for each path."""
    thread = trio.CapacityLimiter(1)
    return {rpc.path: partial(_TypedCall, rpc, thread) for rpc in RPCS}


class _TypedCall(ServerCall):
    _params: JsonObject

    def __init__(
        self, rpc: Rpc, thread: trio.CapacityLimiter, channel: ServerChannel, id: int, head: Head
    ) -> None:
        super().__init__(channel, id, head)
        self._rpc = rpc
        self._thread = thread
        self._converting: trio.CancelScope | None = None
        self._pages: list[JsonObject] = []
        self._listed_bytes = 0

    def serve(self, message: bytes) -> None:
        with self._reporting_errors():
            self._convert(len(message), partial(self._read, message), self._check_and_start)

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        if self.ends_early(frame, error) or frame is None:
            return
        if error:
            self.fail(Failure.of(error, Status.INTERNAL))
            return
        with self._reporting_errors():
            if not (self._rpc.listed and self._asks_for_next_page(frame)):
                size, send = self._listed_bytes or len(frame), partial(self.reply, last=True)
                self._convert(size, partial(self._write, frame), send)

    def on_closed(self, error_code: int | None) -> None:
        super().on_closed(error_code)
        if self._converting:
            self._converting.cancel()

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except RpcError as error:
            self.fail(Failure.of(error, Status.INTERNAL))
        except (Unmappable, RecursionError) as cause:
            reason = f"The typed gRPC service cannot carry this result: {cause}"
            refusal = RpcError(INTERNAL_ERROR, f"{reason}. Use a grpc:// address")
            self.fail(Failure.of(refusal, Status.INTERNAL))

    def _convert(self, size: int, convert: Callable[[], T], then: Callable[[T], None]) -> None:
        if size <= MAX_INLINE_BYTES:
            then(convert())
            return

        async def in_thread(scope: trio.CancelScope) -> None:
            with scope, self._reporting_errors():
                try:
                    converted = await trio.to_thread.run_sync(convert, limiter=self._thread)
                finally:
                    self.channel.hold(-size)
                if not self._over:
                    then(converted)

        self.channel.hold(size)
        self.channel.connection.mark_busy()
        self._converting = trio.CancelScope()
        self.channel.nursery.start_soon(in_thread, self._converting, name="mcp_trio conversion")

    def _check_and_start(self, request: Request) -> None:
        check_sent_headers(self.head.headers, request, self.engine.header_parameters(request))
        self.start(request)

    def _read(self, message: bytes) -> Request:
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
        if rpc.listed:
            self._params = params
        return Request.build(_REQUEST_ID, rpc.method, params)

    def _check_metadata(self, name: str, value: object) -> None:
        if (sent := self.head.headers.get(name, value)) != value:
            reason = f"Header mismatch: {name} is {quoted(sent)}; the message has {quoted(value)}"
            raise RpcError(HEADER_MISMATCH, reason)

    def _asks_for_next_page(self, frame: bytes) -> bool:
        limits, page = self.channel.limits, decode(frame)["result"]
        self._pages.append(page)
        self._listed_bytes += len(frame)
        if self._listed_bytes > (limit := limits.max_message_bytes):
            raise over_limit("The whole list is too large", "max_message_bytes", limit)
        if (cursor := page.pop("nextCursor", None)) is None:
            return False
        if len(self._pages) >= (limit := limits.max_list_pages):
            raise over_limit("The list is too long", "max_list_pages", limit)
        self.start(Request.build(_REQUEST_ID, self._rpc.method, self._params | {"cursor": cursor}))
        return True

    def _write(self, frame: bytes) -> bytes:
        listed = self._rpc.listed
        result = _merged(self._pages, listed) if listed else decode(frame)["result"]
        return framed(self._rpc.encode_result(result))


def _merged(pages: list[JsonObject], listed: str) -> JsonObject:
    """One page for all, which is as short-lived and as private as any of them."""
    return pages[-1] | {
        listed: [item for page in pages for item in page.get(listed, ())],
        "ttlMs": min(page.get("ttlMs", 0) for page in pages),
        "cacheScope": "public"
        if all(p.get("cacheScope") == "public" for p in pages)
        else "private",
    }
