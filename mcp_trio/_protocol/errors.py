"""Every error that the library raises, split by whose fault it is.

McpError
├── RpcError              the server answered with a JSON-RPC error
│   └── ResourceNotFound
├── RequestTimeout        no answer came in time
├── TransportError        no answer can come
│   ├── ConnectionLost
│   └── InvalidResponse
├── ToolError             a tool failed, and the model may read why
└── Declined              the user would not answer a question
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from .version import PROTOCOL_VERSION

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
INSUFFICIENT_SCOPE = -31403
RATE_LIMITED = -31429
OLD_RESOURCE_NOT_FOUND = -32002  # in earlier revisions

_MAX_PROBLEM_LENGTH = 500

# The request itself was at fault: HTTP 400, and gRPC's INVALID_ARGUMENT.
BAD_REQUEST_CODES = frozenset(
    {
        PARSE_ERROR,
        INVALID_REQUEST,
        INVALID_PARAMS,
        HEADER_MISMATCH,
        MISSING_CAPABILITY,
        UNSUPPORTED_VERSION,
    }
)


class McpError(Exception):
    """The base of the library's errors. `http_status` is that of the last HTTP reply, if any."""

    http_status: int | None = None

    def __init__(self, *args: object, http_status: int | None = None) -> None:
        super().__init__(*args)
        self.http_status = http_status


class RpcError(McpError):
    """A JSON-RPC error.

    One that a handler raises goes to the client as it is. One that a client received has
    `from_peer` set, and a handler that lets it escape has it masked like any other exception.
    """

    from_peer = False

    def __init__(
        self, code: int, message: str, data: Any = None, *, http_status: int | None = None
    ) -> None:
        super().__init__(code, message, data, http_status=http_status)
        self.code = code
        self.message = message
        self.data = data

    def __str__(self) -> str:
        return f"{self.message} ({self.code})"


class ResourceNotFound(RpcError):
    """There is no resource at `uri`. In a resource's handler, `uri` defaults to the one read."""

    def __init__(self, uri: str | None = None) -> None:
        super().__init__(INVALID_PARAMS, f"Resource not found: {quoted(uri)}", {"uri": uri})
        self.args = (uri,)
        self.uri = uri


class RequestTimeout(McpError):
    """No answer came in time. The call has been cancelled on the server."""


class TransportError(McpError):
    """The request could not be carried to the server, or its answer back."""


class ConnectionLost(TransportError):
    """The connection or process ended, or never started. The request may have run."""


class InvalidResponse(TransportError):
    """The server's reply breaks the protocol, or is over a limit."""


class ToolError(McpError):
    """Raise this in a tool to fail with a message that the model may read."""


class Declined(McpError):
    """The user refused a question (`action` is "decline") or dismissed it ("cancel")."""

    def __init__(self, action: Literal["decline", "cancel"] = "decline") -> None:
        super().__init__(action)
        self.action = action

    def __str__(self) -> str:
        return f"The user {'declined' if self.action == 'decline' else 'dismissed'} the question"


def quoted(value: object, limit: int = 200) -> str:
    """Show a peer's value in a message or a log line: short, and with no control characters."""
    text = repr(value[: limit + 1] if isinstance(value, str | bytes) else value)
    return text if len(text) <= limit else text[:limit] + "..."


def place(path: Sequence[str | int]) -> str:
    """A path into a value as Python would spell it, such as `.items[0].name`."""
    return "".join(
        f".{key[:60]}" if isinstance(key, str) and key.isidentifier() else f"[{quoted(key, 60)}]"
        for key in path
    )


def problem(where: str, text: str) -> str:
    """What is wrong at a `place`, in words short enough to show to a model."""
    if len(where) > 200:
        where = f"{where[:100]} ... {where[-100:]}"
    line = f"`{where.removeprefix('.')}`: {text}" if where else text
    return line if len(line) <= _MAX_PROBLEM_LENGTH else line[:_MAX_PROBLEM_LENGTH] + "..."


def over_limit(what: str, name: str, value: float, code: int = INTERNAL_ERROR) -> RpcError:
    """A refusal that names the field of `Limits` which caused it."""
    return RpcError(code, f"{what}: the limit {name} is {value}", {"limit": name})


def too_many_open_requests(limit: int) -> RpcError:
    return over_limit("Too many open requests", "max_in_flight", limit)


def insufficient_scope(needed: Iterable[str]) -> RpcError:
    scopes = sorted(needed)
    message = f"Insufficient scope: this needs {' '.join(scopes)}"
    return RpcError(INSUFFICIENT_SCOPE, message, {"scopes": scopes})


def shutting_down() -> RpcError:
    return RpcError(INTERNAL_ERROR, "The server is shutting down")


def unsupported_version(requested: str, advice: str = "") -> RpcError:
    message = f"Unsupported protocol version {quoted(requested)}: use {PROTOCOL_VERSION}"
    data = {"supported": [PROTOCOL_VERSION], "requested": requested}
    return RpcError(UNSUPPORTED_VERSION, f"{message}. {advice}" if advice else message, data)


def sole_error(group: BaseException) -> BaseException:
    """The exception that nested groups wrap, if they wrap only one; otherwise the group."""
    while isinstance(group, BaseExceptionGroup) and len(group.exceptions) == 1:
        group = group.exceptions[0]
    return group
