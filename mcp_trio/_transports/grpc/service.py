"""What a gRPC endpoint serves: the tunnel, the health check and, if asked, the typed service."""

import re
from collections.abc import Callable
from functools import partial

from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from ..._protocol.errors import RpcError, quoted
from ..._protocol.jsonrpc import BadMessage, Request
from ..._protocol.mirror import check_headers
from ..._server.engine import Engine
from ...types import RequestId
from ..endpoints import Grpc
from ..guard import Guard, Head, plain_response
from ..http2.server import ServerChannel
from ..legacy.detection import handshake_refusal
from .serving import ServerCall
from .wire import TUNNEL_PATH, Failure, Status, framed, unwrap, wrap

_HEALTH_PATH = "/grpc.health.v1.Health/Check"
_SERVING, _NOT_SERVING = 1, 2
_GRPC_TYPE = re.compile(r"application/grpc($|[+;])", re.IGNORECASE)


class GrpcService:
    def __init__(self, endpoint: Grpc, guard: Guard, engine: Engine) -> None:
        if endpoint.legacy:
            raise ValueError(f"{endpoint.url} cannot take legacy=True: no older host speaks gRPC")
        self._guard = guard
        self._engine = engine
        self._calls: dict[str, Callable[[ServerChannel, int, Head], ServerCall]] = {
            TUNNEL_PATH: _TunnelCall
        }
        if endpoint.typed:
            from .typed_service import typed_calls

            self._calls |= typed_calls()
        self._names = {"", *(path.split("/")[1] for path in self._calls)}
        self._calls[_HEALTH_PATH] = partial(_HealthCheck, self._health_of)

    def takes(self, head: Head) -> bool:
        """Whether a request is meant for gRPC, rightly or not."""
        return head.path in self._calls or _is_grpc(head)

    def is_health_check(self, head: Head) -> bool:
        return head.path == _HEALTH_PATH

    def _health_of(self, name: str) -> int:
        if name not in self._names:
            raise Failure(Status.NOT_FOUND, f"There is no service {quoted(name)}")
        return _NOT_SERVING if self._engine.draining else _SERVING

    def open(self, channel: ServerChannel, stream_id: int, head: Head) -> None:
        """Make the stream for a request that this service takes."""
        kind = self._calls.get(head.path)
        call = (kind or ServerCall)(channel, stream_id, head)
        if head.method != "POST":
            call.respond(plain_response(405, "A gRPC call is a POST", ("allow", "POST")))
        elif not _is_grpc(head):
            call.respond(plain_response(415, "Content-Type must be application/grpc"))
        elif kind is None:
            served = ", ".join(sorted(self._names - {""}))
            reason = f"There is no method {quoted(head.path)}. This server has {served}"
            call.fail(Failure(Status.UNIMPLEMENTED, reason))
        else:  # a balancer's probe has no token, and calls us by any name
            call.begin(None if self.is_health_check(head) else self._guard)


def _is_grpc(head: Head) -> bool:
    return bool(_GRPC_TYPE.match(head.headers.get("content-type", "")))


class _TunnelCall(ServerCall):
    _request_id: RequestId | None = None

    def serve(self, message: bytes) -> None:
        try:
            request = Request(unwrap(message))
            self._request_id = request.id
            if request.id is None:
                raise Failure(Status.OK, "")  # a notification means nothing here
            if refusal := handshake_refusal(request, "gRPC does not serve earlier revisions."):
                raise refusal
            parameters = self.engine.header_parameters(request)
            check_headers(self.head.headers, request, parameters)
        except RpcError as error:
            request_id = error.id if isinstance(error, BadMessage) else self._request_id
            raise Failure.of(error, Status.UNKNOWN, request_id) from None
        self.start(request)

    def notify(self, frame: bytes) -> None:
        self.reply(wrap(frame), last=False)

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        if not self.ends_early(frame, error, self._request_id) and frame:
            self.reply(wrap(frame), last=True)


class _HealthCheck(ServerCall):
    """Its two messages are laid out as the well-known wrappers of a string and an integer are."""

    def __init__(
        self, health_of: Callable[[str], int], channel: ServerChannel, id: int, head: Head
    ) -> None:
        super().__init__(channel, id, head)
        self._health_of = health_of

    def serve(self, message: bytes) -> None:
        try:
            name = StringValue.FromString(message).value
        except DecodeError:
            raise Failure(Status.INVALID_ARGUMENT, "The message is no HealthCheckRequest") from None
        response = Int32Value(value=self._health_of(name))
        self.reply(framed(response.SerializeToString()), last=True)
