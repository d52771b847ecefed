"""Serving the endpoints that listen: binding them, sharing ports, and closing them in order."""

import socket
from collections.abc import Sequence
from contextlib import ExitStack

import trio

from .._nursery import open_background, open_nursery
from .._server.engine import Engine
from .endpoints import NetworkEndpoint, Unix
from .listener import Acceptor, Speak, bind_tcp
from .site import Site


async def serve_sockets(
    endpoints: Sequence[NetworkEndpoint | Unix],
    engine: Engine,
    task_status: trio.TaskStatus[list[str]],
) -> None:
    """Accept until the engine drains, and then wait for the connections to end."""
    async with open_nursery() as connections:
        acceptor = Acceptor(engine, connections)
        with ExitStack() as stack:
            listeners, urls = await _bind(endpoints, engine, connections, stack)
            async with open_background() as accepting:
                for listener, speak in listeners:
                    accepting.start_soon(acceptor.accept_from, listener, speak)
                task_status.started(urls)
                await engine.wait_for_drain()
            for listener, speak in listeners:  # their clients believe that they are connected
                acceptor.accept_waiting(listener, speak)


async def _bind(
    endpoints: Sequence[NetworkEndpoint | Unix],
    engine: Engine,
    nursery: trio.Nursery,
    stack: ExitStack,
) -> tuple[list[tuple[socket.socket, Speak]], list[str]]:
    listeners: list[tuple[socket.socket, Speak]] = []
    urls = []
    sites: list[Site] = []
    for endpoint in endpoints:
        if isinstance(endpoint, Unix):
            from .unix import listen_unix

            listeners.append(stack.enter_context(listen_unix(endpoint)))
            urls.append(endpoint.url)
            continue
        site = next((site for site in sites if site.can_share_with(endpoint)), None)
        if site is None:
            bound = await bind_tcp(endpoint.host, endpoint.port, stack)
            site = Site(endpoint, bound[0].getsockname()[1], engine, nursery)
            sites.append(site)
            listeners += [(listener, site.speak) for listener in bound]
        urls.append(site.add(endpoint))
    return listeners, urls
