"""Every connection that a client makes over TCP: the name, the proxy, the socket and TLS."""

import socket
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import trio

from .._client.link import LinkOptions
from .._nursery import open_nursery
from .._protocol.errors import ConnectionLost
from .http.url import Origin, authority
from .proxy import Proxy, choose_proxy, open_tunnel
from .streams import SocketStream

if TYPE_CHECKING:
    from .tls.stream import TlsStream

Vet = Callable[[str], object]
"""Given an IP address, raises if it must not be connected to."""

_Destination = tuple[socket.AddressFamily, Any]

# How long one address has to itself before the next is tried beside it (RFC 8305).
_HEAD_START_SECONDS = 0.25
# A listen stream has no timeout, so the kernel must notice a peer that has vanished: in 2 minutes.
# macOS calls the first of these TCP_KEEPALIVE.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}


class Dialer:
    """Connects as `options.proxy` and `options.tls` say. It holds nothing that needs closing.

    With `vet`, a host is resolved once, and all its addresses must pass before any is used.
    A proxy resolves names itself: `vet` then sees what the name means here, if it means anything.
    """

    def __init__(self, options: LinkOptions, *, vet: Vet | None = None) -> None:
        proxy = Proxy(options.proxy) if isinstance(options.proxy, str) else options.proxy
        if not isinstance(proxy, Proxy | Mapping | None):
            raise TypeError("proxy= takes a URL, a Proxy, or an environment such as os.environ")
        if options.tls is not None:
            from .tls import check_client_tls

            check_client_tls(options.tls)
        self.limits = options.limits
        self._proxy = proxy
        self._tls = options.tls
        self._vet = vet

    def proxy_for(self, origin: Origin) -> Proxy | None:
        """The proxy that `dial` would use. `ValueError` names a variable that is not valid."""
        return choose_proxy(self._proxy, origin)

    async def dial(
        self, origin: Origin, alpn: Sequence[str] = ("http/1.1",)
    ) -> "SocketStream | TlsStream":
        """Connect to an origin. The caller's cancel scope bounds the wait.

        Failure is a `ConnectionLost` that names the cause, or whatever `vet` raised.
        """
        secure, host, port = origin
        proxy = self.proxy_for(origin)
        target = authority(host, port)
        try:
            if proxy:
                await self._vet_if_known(host, port)
                destinations = await _resolve(proxy.host, proxy.port)
            else:
                destinations = await self._resolve_and_vet(host, port)
            stream = await _connect_to_any(destinations)
        except (OSError, UnicodeError) as error:
            what = f"the proxy {authority(proxy.host, proxy.port)}" if proxy else target
            cause = getattr(error, "strerror", None) or error
            raise ConnectionLost(f"Cannot connect to {what}: {cause}") from error
        try:
            if proxy:
                await open_tunnel(stream, proxy, target, self.limits)
            return await self._secure(stream, host, alpn) if secure else stream
        except trio.BrokenResourceError as error:
            stream.close()
            raise ConnectionLost(f"The TLS handshake with {target} failed: {error}") from error
        except BaseException:
            stream.close()
            raise

    async def _resolve_and_vet(self, host: str, port: int) -> list[_Destination]:
        destinations = await _resolve(host, port)
        if self._vet:
            for _family, address in destinations:
                self._vet(address[0])
        return destinations

    async def _vet_if_known(self, host: str, port: int) -> None:
        if self._vet:
            try:
                await self._resolve_and_vet(host, port)
            except socket.gaierror:
                pass  # on many networks only the proxy can resolve outside names

    async def _secure(self, stream: SocketStream, host: str, alpn: Sequence[str]) -> "TlsStream":
        from .tls import ClientTls, connect_tls

        self._tls = self._tls or ClientTls()
        return await connect_tls(stream, self._tls, host, alpn)


async def _resolve(host: str, port: int) -> list[_Destination]:
    found = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    destinations: list[_Destination] = [(family, address) for family, *_, address in found]
    if not destinations:
        raise socket.gaierror(socket.EAI_NONAME, "The name has no address")
    # If the preferred family is broken, the second attempt should not be of that family too.
    if other := next((each for each in destinations if each[0] != destinations[0][0]), None):
        destinations.remove(other)
        destinations.insert(1, other)
    return destinations


def _enable_keepalive(unconnected: trio.socket.SocketType) -> None:
    unconnected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            unconnected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def _connect_to_any(destinations: list[_Destination]) -> SocketStream:
    """Not `trio.open_tcp_stream`, which would resolve the name again after it was vetted."""
    connected: list[SocketStream] = []
    errors: list[OSError] = []

    async def attempt(destination: _Destination, failed: trio.Event) -> None:
        family, address = destination
        try:
            with trio.socket.socket(family, socket.SOCK_STREAM) as attempted:
                _enable_keepalive(attempted)
                await attempted.connect(address)
                connected.append(SocketStream(socket.socket(fileno=attempted.detach())))
            nursery.cancel_scope.cancel()
        except OSError as error:
            errors.append(error)
            failed.set()

    try:
        async with open_nursery() as nursery:
            for destination in destinations:
                failed = trio.Event()
                nursery.start_soon(attempt, destination, failed)
                with trio.move_on_after(_HEAD_START_SECONDS):
                    await failed.wait()
        if not connected:
            raise errors[-1]
        return connected.pop(0)
    finally:
        for spare in connected:
            spare.close()
