"""JSON-RPC envelopes. A frame is the bytes of one whole message."""

import re
from functools import cache
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType, field

from ..types import JsonObject, RequestId
from .codec import BYTE_ORDER_MARK, DECODE_ERRORS, decode, encode
from .errors import INVALID_PARAMS, INVALID_REQUEST, PARSE_ERROR, RpcError
from .methods import CANCELLED

T = TypeVar("T")

# The parameter that says what a request is about. HTTP mirrors it as `Mcp-Name`.
TARGET_PARAMETER = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
}


class _CommonParams(Struct):
    """What the usual request needs, untyped so that a wrong type can get its own error."""

    meta: Any = field(default=None, name="_meta")
    name: Any = None
    uri: Any = None
    taskId: Any = None
    cursor: Any = None
    arguments: Raw = Raw()
    requestState: Any = None
    inputResponses: Any = None
    requestId: Any = None


class _RequestEnvelope(Struct):
    jsonrpc: Literal["2.0"]
    method: str
    id: RequestId | float | UnsetType = UNSET
    params: _CommonParams | None = None


class _Remains(Struct):
    """What can still be read of an object that is no request."""

    id: Any = None
    method: Raw = Raw()
    result: Raw = Raw()
    error: Raw = Raw()


_NO_PARAMS = _CommonParams()
_decode_request = msgspec.json.Decoder(_RequestEnvelope).decode


class BadMessage(RpcError):
    """Bytes that are no JSON-RPC request. `id` is the one to answer, if it could be read."""

    def __init__(self, code: int, message: str, id: RequestId | None = None) -> None:
        super().__init__(code, message)
        self.id = id


class UnexpectedResponse(BadMessage):
    """A response, where only requests and notifications belong."""


class Request:
    """A client's request, or its notification if `id` is `None`.

    `name` is the tool, prompt, resource URI or task that it is about, and `meta` its `_meta`; each
    is `None` if it is absent or of the wrong type. `arguments` is still JSON, and empty if absent.
    `request_state` and `input_responses` are what a retry brings, unchecked.
    """

    __slots__ = (
        "_common",
        "arguments",
        "frame",
        "id",
        "input_responses",
        "meta",
        "method",
        "name",
        "request_state",
    )

    def __init__(self, frame: bytes) -> None:
        """Decode a frame, or raise `BadMessage`."""
        try:
            if not frame.isascii():
                frame = frame.removeprefix(BYTE_ORDER_MARK)
                frame.decode()  # msgspec does not check the strings that it skips
            envelope = _decode_request(frame)
        except DECODE_ERRORS as error:
            raise _diagnose(frame, error) from None
        common = self._common = envelope.params or _NO_PARAMS
        target = TARGET_PARAMETER.get(envelope.method)
        name = getattr(common, target) if target else None
        self.frame = frame
        id = _whole(envelope.id) if isinstance(envelope.id, float) else envelope.id
        self.id: RequestId | None = None if id is UNSET else id
        self.method = envelope.method
        self.name: str | None = name if type(name) is str else None
        self.meta: JsonObject | None = common.meta if type(common.meta) is dict else None
        self.arguments = common.arguments
        self.request_state: object = common.requestState
        self.input_responses: object = common.inputResponses

    @classmethod
    def build(cls, id: RequestId, method: str, params: Any) -> "Request":
        """A request that did not arrive as JSON-RPC bytes."""
        return cls(encode_request(id, method, params))

    @property
    def cursor(self) -> object:
        """The page that is asked for, as it was sent."""
        return self._common.cursor

    @property
    def cancelled_id(self) -> RequestId | None:
        """The request to cancel, if this is a well-formed `notifications/cancelled`."""
        id = self._common.requestId
        return id if self.method == CANCELLED and type(id) in (int, str) else None

    @property
    def params(self) -> JsonObject:
        """A fresh copy of all the parameters."""
        return self.params_as(dict)

    def params_as(self, kind: type[T]) -> T:
        """Decode the parameters as `kind`, or raise an `RpcError` that says what is wrong."""
        frame = b'{"params":{}}' if self._common is _NO_PARAMS else self.frame
        try:
            params: T = _params_decoder(kind).decode(frame).params  # type: ignore[arg-type]
        except DECODE_ERRORS as error:
            raise RpcError(INVALID_PARAMS, f"Invalid params: {error}") from None
        return params

    def __repr__(self) -> str:
        return f"<Request {self.id!r} {self.method!r}>"


def _whole(id: float) -> int:
    """Some libraries write every number with a fraction, and JSON Schema counts 1.0 as whole."""
    if id.is_integer() and abs(id) < 2**53:
        return int(id)
    raise BadMessage(INVALID_REQUEST, "Invalid request: the id must be an integer or a string")


@cache
def _params_decoder(kind: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(msgspec.defstruct("Envelope", [("params", kind)]))


def _diagnose(frame: bytes, error: Exception) -> BadMessage:
    if not isinstance(error, msgspec.ValidationError):
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        return BadMessage(PARSE_ERROR, f"Parse error: {cause}")
    try:
        msgspec.json.decode(frame, type=Raw)  # validation stops before later syntax errors
        remains = msgspec.json.decode(frame, type=_Remains)
    except msgspec.ValidationError:
        return BadMessage(INVALID_REQUEST, f"Invalid request: {error}")
    except DECODE_ERRORS as syntax_error:
        return _diagnose(frame, syntax_error)
    if not remains.method and (remains.result or remains.error):
        return UnexpectedResponse(INVALID_REQUEST, "Invalid request: this is a response")
    request_id = remains.id if type(remains.id) in (int, str) else None
    return BadMessage(INVALID_REQUEST, f"Invalid request: {error}", request_id)


class ErrorObject(Struct, omit_defaults=True):
    code: int
    message: str
    data: Any = None


class Message(Struct, omit_defaults=True):
    """Whatever a server sends: a response if `method` is `None`, else usually a notification."""

    jsonrpc: Literal["2.0"]
    id: RequestId | None = None
    method: str | None = None
    params: Any = None
    result: Raw = Raw()
    error: ErrorObject | None = None


decode_message = msgspec.json.Decoder(Message).decode


def read_message(frame: bytes) -> Message:
    """Decode what a server sent, which may be no message at all. Raises one of `DECODE_ERRORS`."""
    message = decode_message(frame.removeprefix(BYTE_ORDER_MARK))
    if message.method is None and not message.result and not message.error:
        raise msgspec.DecodeError("it has no method, result or error")
    return message


def encode_request(id: RequestId, method: str, params: Any) -> bytes:
    return encode(Message("2.0", id, method, params))


def encode_notification(method: str, params: Any = None) -> bytes:
    return encode(Message("2.0", None, method, params))


def encode_result(id: RequestId, result: Any) -> bytes:
    return encode(Message("2.0", id, None, None, result))


def encode_error(id: RequestId | None, error: RpcError) -> bytes:
    """The frame of an error response. It has no id if the request's could not be read."""
    return encode(Message("2.0", id, error=ErrorObject(error.code, error.message, error.data)))


# Enough of a message's two ends to hold its id.
EDGE_BYTES = 512
_STRING = rb'"(?:[^"\\]|\\.)*+"'
_ID = rb'"id"\s*:\s*(-?\d{1,30}|' + _STRING + rb")\s*"
_SHORT_MEMBER = rb'"(?:jsonrpc|method)"\s*:\s*' + _STRING + rb"\s*"
_ID_AT_START = re.compile(rb"\s*\{\s*(?:" + _SHORT_MEMBER + rb",\s*)*" + _ID + rb",")
_ID_AT_END = re.compile(rb",\s*" + _ID + rb"(?:,\s*" + _SHORT_MEMBER + rb")*\}\s*\Z")


def peek_id(start: bytes, end: bytes) -> RequestId | None:
    """The id of a message that was too large to keep, from its first and last bytes."""
    start, end = start[:EDGE_BYTES], end[-EDGE_BYTES:]
    found = _ID_AT_START.match(start.removeprefix(BYTE_ORDER_MARK)) or _ID_AT_END.search(end)
    try:
        return decode(found[1]) if found else None
    except DECODE_ERRORS:
        return None
