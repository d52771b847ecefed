"""gRPC on top of HTTP/2: message framing, statuses, timeouts, and JSON-RPC errors in trailers."""

import base64
import enum
import math
import re
import struct
from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote

from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import BytesValue

from ..._protocol.budget import Accumulator, Budget
from ..._protocol.codec import DECODE_ERRORS
from ..._protocol.errors import (
    BAD_REQUEST_CODES,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    RpcError,
    over_limit,
    quoted,
)
from ..._protocol.jsonrpc import ErrorObject, decode_message, encode_error
from ..._protocol.limits import KIB
from ...types import RequestId

CONTENT_TYPE = b"application/grpc+proto"
TUNNEL_PATH = "/mcp.zig.transport.v1.Mcp/Call"

# gRPC libraries refuse trailers of more than 8 KiB, and with them the status.
_MAX_STATUS_MESSAGE_BYTES = 1 * KIB
_MAX_ERROR_TRAILER_BYTES = 4 * KIB

_PREFIX = struct.Struct(">BI")  # whether the message is compressed, and its length
_TIMEOUT = re.compile(r"([0-9]{1,8})([HMSmun])")
_SECONDS = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "S": 1, "M": 60, "H": 3600}
_MAX_TIMEOUT_VALUE = 99_999_999
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


class Status(enum.IntEnum):
    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Failure(Exception):
    """A call's ending other than OK, with the JSON-RPC error behind it if there is one."""

    def __init__(
        self,
        status: Status,
        message: str,
        error: RpcError | None = None,
        request_id: RequestId | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.error = error
        self.request_id = request_id

    @classmethod
    def of(
        cls, error: RpcError, otherwise: Status, request_id: RequestId | None = None
    ) -> "Failure":
        """`otherwise` is the status for a code that has none of its own."""
        status = Status.INVALID_ARGUMENT if error.code in BAD_REQUEST_CODES else otherwise
        if error.code == METHOD_NOT_FOUND:
            status = Status.UNIMPLEMENTED
        return cls(status, error.message, error, request_id)

    def trailers(self) -> list[tuple[bytes, bytes]]:
        text = self.message.encode(errors="replace")[:_MAX_STATUS_MESSAGE_BYTES]
        escaped = quote(text.decode(errors="ignore").strip(), _UNESCAPED).encode()
        trailers = [(b"grpc-status", b"%d" % self.status)]
        if escaped:
            trailers.append((b"grpc-message", escaped))
        if self.error:
            trailers.append((b"mcp-error-code", b"%d" % self.error.code))
            response = base64.b64encode(encode_error(self.request_id, self.error))
            if len(response) <= _MAX_ERROR_TRAILER_BYTES:
                trailers.append((b"mcp-error-bin", response))
        return trailers


def read_status(trailers: Mapping[str, str]) -> tuple[Status, str]:
    """The status and its message. One that is missing or unknown is UNKNOWN."""
    try:
        status = Status(int(trailers["grpc-status"]))
    except (KeyError, ValueError):
        status = Status.UNKNOWN
    return status, unquote(trailers.get("grpc-message", ""))


def read_error(trailers: Mapping[str, str]) -> ErrorObject | None:
    """The JSON-RPC error in a call's trailers, if they have one."""
    try:
        # Most gRPC libraries leave the padding off, and too much of it does no harm.
        if error := decode_message(base64.b64decode(trailers["mcp-error-bin"] + "==")).error:
            return error
    except (KeyError, ValueError, *DECODE_ERRORS):
        pass
    try:
        return ErrorObject(int(trailers["mcp-error-code"]), read_status(trailers)[1])
    except (KeyError, ValueError):
        return None


def parse_timeout(text: str) -> float:
    """The seconds in a `grpc-timeout`. Raises `Failure`."""
    if not (found := _TIMEOUT.fullmatch(text)):
        reason = f"grpc-timeout is {quoted(text)}, not 1 to 8 digits and one of H M S m u n"
        raise Failure(Status.INVALID_ARGUMENT, reason)
    return int(found[1]) * _SECONDS[found[2]]


def format_timeout(seconds: float) -> bytes:
    """Rounded up, so that the server does not give up before the client does."""
    for unit in "mSMH":
        if (value := seconds / _SECONDS[unit]) <= _MAX_TIMEOUT_VALUE:
            return f"{max(1, math.ceil(value))}{unit}".encode()
    return b"%dH" % _MAX_TIMEOUT_VALUE


def framed(message: bytes) -> bytes:
    return _PREFIX.pack(False, len(message)) + message


# The tunnel's JsonRpcMessage is laid out just as BytesValue is, so it needs no generated code.


def wrap(frame: bytes) -> bytes:
    """A JSON-RPC message as a framed message of the tunnel."""
    field, rest = bytearray(b"\n"), len(frame)  # written here, since protobuf copies it thrice
    while rest >= 0x80:
        field.append(rest & 0x7F | 0x80)
        rest >>= 7
    field.append(rest)
    return b"".join((_PREFIX.pack(False, len(field) + len(frame)), field, frame))


def unwrap(message: bytes) -> bytes:
    """The JSON-RPC message in a message of the tunnel. Raises `Failure`."""
    try:
        return BytesValue.FromString(message).value
    except DecodeError:
        raise Failure(Status.INVALID_ARGUMENT, "The message is no JsonRpcMessage") from None


class MessageReader:
    """Finds the messages in a stream's data. A length is checked before its bytes are kept."""

    __slots__ = ("_body", "_budget", "_limit", "_prefix", "missing")

    def __init__(self, max_message_bytes: int, budget: Budget) -> None:
        self._limit = max_message_bytes
        self._budget = budget
        self._body = Accumulator(budget)
        self._prefix = b""
        self.missing = 0
        """How many bytes the current message still lacks."""

    @property
    def mid_message(self) -> bool:
        return bool(self._prefix or self.missing)

    def feed(self, data: bytes) -> Iterator[bytes]:
        """The messages that this data completes. Raises `Failure`."""
        if self._prefix:
            data, self._prefix = self._prefix + data, b""
        position = 0
        while position < len(data):
            if not self.missing:
                if len(data) - position < _PREFIX.size:
                    self._prefix = data[position:]
                    return
                self.missing = self._checked(*_PREFIX.unpack_from(data, position))
                position += _PREFIX.size
            piece = data[position : position + self.missing]
            position += len(piece)
            self.missing -= len(piece)
            if not (self.missing or self._body.size):
                yield piece
            elif not self._body.add(piece):
                raise _exhausted(self._budget.refusal())
            elif not self.missing:
                yield self._body.take()

    def clear(self) -> None:
        """Drop a message that will not be finished, and repay its budget."""
        self._body.clear()

    def _checked(self, compressed: int, length: int) -> int:
        if compressed:
            raise Failure(Status.UNIMPLEMENTED, "Compressed messages are not supported")
        # The limit is for the JSON, as on other transports: the tunnel's tag and length are free.
        if length > self._limit + 1 + math.ceil(self._limit.bit_length() / 7):
            what = f"The message has {length} bytes"
            raise _exhausted(over_limit(what, "max_message_bytes", self._limit, INVALID_REQUEST))
        return length


def _exhausted(error: RpcError) -> Failure:
    return Failure(Status.RESOURCE_EXHAUSTED, error.message, error)
