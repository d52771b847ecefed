"""From an address to its adapter, which is imported only now.

This is the one module of the transports that the server and the client may import.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, TypeAlias, Union, cast

import trio

from .._server.engine import Engine
from .endpoints import (
    Endpoint,
    Grpc,
    Http,
    NetworkEndpoint,
    Stdio,
    Transport,
    Unix,
    WebSocket,
    endpoint_class,
    parse_endpoint,
)

if TYPE_CHECKING:
    import anyio.abc

    from .._client.link import Connector, Link, LinkOptions
    from .._server.server import Server

ByteStream: TypeAlias = Union[trio.abc.Stream, "anyio.abc.ByteStream"]
Servable: TypeAlias = str | Endpoint | Transport | ByteStream
Target: TypeAlias = Union[str, "Server", "Connector", ByteStream]

_LINK_MODULES: dict[type[Endpoint], str] = {
    Http: ".http.link",
    WebSocket: ".websocket.link",
    Grpc: ".grpc.link",
    Unix: ".unix",
}


def prepare_endpoints(
    given: Sequence[Servable],
) -> Callable[[trio.Nursery, Engine], Awaitable[list[str]]]:
    """Check the endpoints, and return a function that starts them and gives their URLs."""
    endpoints = [parse_endpoint(one) if isinstance(one, str) else one for one in given or [Stdio()]]
    sockets = [one for one in endpoints if isinstance(one, NetworkEndpoint | Unix)]
    transports = [_transport(one) for one in endpoints]
    return partial(_start_endpoints, sockets, transports)


def _transport(endpoint: Servable) -> Transport | None:
    """The endpoint's own adapter. Sockets have none: they share one, and a connection limit."""
    if isinstance(endpoint, NetworkEndpoint | Unix):
        return None
    if isinstance(endpoint, Transport):
        return endpoint
    if isinstance(endpoint, Stdio):
        from .stdio import StdioTransport

        return StdioTransport(endpoint)
    from .byte_stream import StreamTransport

    return StreamTransport(endpoint)


async def _start_endpoints(
    sockets: Sequence[NetworkEndpoint | Unix],
    transports: Sequence[Transport | None],
    nursery: trio.Nursery,
    engine: Engine,
) -> list[str]:
    socket_urls: list[str] = []
    if sockets:
        from .sockets import serve_sockets

        socket_urls = await nursery.start(serve_sockets, sockets, engine)
    return [
        await nursery.start(transport.serve, engine) if transport else socket_urls.pop(0)
        for transport in transports
    ]


def open_link(target: Target, options: "LinkOptions") -> AbstractAsyncContextManager["Link"]:
    from .._client.link import Connector
    from .._server.server import Server

    if isinstance(target, str):
        target = target.strip()
        module = _LINK_MODULES.get(endpoint_class(target))
        if module is None:
            raise ValueError("To use a server on stdio, connect to the Command that starts it")
    elif isinstance(target, Server):
        module = ".memory"
    elif isinstance(target, Connector):
        return target.open_link(options)
    else:
        module = ".byte_stream"
    adapter = import_module(module, __package__)
    return cast("AbstractAsyncContextManager[Link]", adapter.open_link(target, options))
