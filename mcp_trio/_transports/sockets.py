"""Serving the endpoints that listen: binding them, sharing ports, and closing them in order."""

import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import trio

from .._nursery import open_background, open_nursery
from .._server.engine import Engine
from .endpoints import NetworkEndpoint, Unix
from .listener import Acceptor, Speak, bind_tcp
from .poller import open_poller
from .site import Site


class Bound(NamedTuple):
    """An endpoint that is listening. It has no sockets if it shares an earlier one's port."""

    url: str
    sockets: Sequence[socket.socket]
    speak: Speak


async def serve_sockets(
    endpoints: Sequence[NetworkEndpoint | Unix],
    engine: Engine,
    inherited: Sequence[Sequence[socket.socket]] = (),
    *,
    task_status: trio.TaskStatus[list[str]],
) -> None:
    """Accept until the engine drains, and then wait for the connections to end.

    A worker has `inherited` each endpoint's sockets from the supervisor that bound them.
    """
    async with open_poller(engine.batch) as poller, open_nursery() as connections:
        acceptor = Acceptor(engine, connections, poller, takes_turns=bool(inherited))
        with ExitStack() as stack:
            bound = await bind(endpoints, engine, stack, inherited)
            listeners = [(listener, one.speak) for one in bound for listener in one.sockets]
            async with open_background() as accepting:
                for listener, speak in listeners:
                    accepting.start_soon(acceptor.accept_from, listener, speak)
                task_status.started([one.url for one in bound])
                await engine.wait_for_drain()
            for listener, speak in listeners:  # their clients believe that they are connected
                acceptor.accept_waiting(listener, speak)
    await engine.backend.finish_relayed()  # these are busy requests too, and get the same grace


async def bind(
    endpoints: Sequence[NetworkEndpoint | Unix],
    engine: Engine,
    stack: ExitStack,
    inherited: Sequence[Sequence[socket.socket]] = (),
) -> list[Bound]:
    """Listen, without accepting yet. The stack closes the sockets."""
    bound = []
    sites: list[Site] = []
    for index, endpoint in enumerate(endpoints):
        sockets = [stack.enter_context(one) for one in inherited[index]] if inherited else []
        if isinstance(endpoint, Unix):
            from .unix import listen_unix, unix_speaker

            sockets = sockets or [stack.enter_context(listen_unix(endpoint))]
            bound.append(Bound(endpoint.url, sockets, unix_speaker(endpoint)))
            continue
        site = next((site for site in sites if site.can_share_with(endpoint)), None)
        if site is None:
            sockets = sockets or await bind_tcp(endpoint.host, endpoint.port, stack)
            site = Site(endpoint, sockets[0].getsockname()[1], engine)
            sites.append(site)
        bound.append(Bound(site.add(endpoint), sockets, site.speak))
    return bound
