"""Model Context Protocol servers and clients on Trio."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import types
from ._protocol.errors import (
    ConnectionLost,
    Declined,
    InvalidResponse,
    McpError,
    RequestTimeout,
    ResourceNotFound,
    RpcError,
    ToolError,
    TransportError,
)
from ._protocol.limits import Limits
from ._protocol.principal import Principal
from ._protocol.version import LIBRARY_VERSION as __version__  # noqa: F401
from ._server.catalog import CacheHint
from ._server.context import ClientInfo, Context
from ._server.middleware import CallNext, Request
from ._server.questions import Elicit, InputRequired, Roots, Sample
from ._server.rate_limits import RateLimit
from ._server.running import Running, Statistics
from ._server.schemas import Header
from ._server.server import Server
from ._transports.endpoints import Grpc, Http, Stdio, Unix, WebSocket

if TYPE_CHECKING:
    from ._client.client import Client
    from ._client.connecting import connect, start_client
    from ._client.link import Diagnostics
    from ._client.listening import Events
    from ._client.tasks import TaskHandle
    from ._transports.command import Command
    from ._transports.proxy import Proxy
    from ._transports.tls import ClientTls, ServerTls

# A stdio server needs none of these, and starts sooner without them.
_ON_DEMAND = {
    "Client": "._client.client",
    "ClientTls": "._transports.tls",
    "Command": "._transports.command",
    "Diagnostics": "._client.link",
    "Events": "._client.listening",
    "Proxy": "._transports.proxy",
    "ServerTls": "._transports.tls",
    "TaskHandle": "._client.tasks",
    "connect": "._client.connecting",
    "start_client": "._client.connecting",
}

__all__ = [
    "CacheHint",
    "CallNext",
    "Client",
    "ClientInfo",
    "ClientTls",
    "Command",
    "ConnectionLost",
    "Context",
    "Declined",
    "Diagnostics",
    "Elicit",
    "Events",
    "Grpc",
    "Header",
    "Http",
    "InputRequired",
    "InvalidResponse",
    "Limits",
    "McpError",
    "Principal",
    "Proxy",
    "RateLimit",
    "Request",
    "RequestTimeout",
    "ResourceNotFound",
    "Roots",
    "RpcError",
    "Running",
    "Sample",
    "Server",
    "ServerTls",
    "Statistics",
    "Stdio",
    "TaskHandle",
    "ToolError",
    "TransportError",
    "Unix",
    "WebSocket",
    "connect",
    "start_client",
    "types",
]

if not TYPE_CHECKING:  # a checker would take this to mean that every name exists

    def __getattr__(name: str) -> Any:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_ON_DEMAND[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_DEMAND})
