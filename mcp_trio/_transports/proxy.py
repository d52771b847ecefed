"""Choosing an HTTP proxy, and asking it for a tunnel.

A proxy's URL may hold a password, so no message or log line shows more than its host and port.
"""

import base64
import ipaddress
import logging
import re
from collections.abc import Mapping
from typing import final
from urllib.parse import unquote_to_bytes, urlsplit

import h11

from .._protocol.errors import ConnectionLost
from .._protocol.limits import Limits
from .http.connection import Connection
from .http.url import Origin, authority, is_loopback, is_within, parse_address
from .streams import SocketStream

logger = logging.getLogger("mcp_trio.proxy")

_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]{1,5})")


@final
class Proxy:
    """An HTTP proxy, which carries each connection in a CONNECT tunnel.

    Args:
        url: `http://host:port`, or `http://user:password@host:port` with percent-encoding.
        no_proxy: The hosts to connect to directly, written as in the variable of that name.
        loopback: Whether connections to loopback hosts go through the proxy too.
    """

    def __init__(self, url: str, *, no_proxy: str = "", loopback: bool = False) -> None:
        url = url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, port = parts.hostname, parts.port
        except ValueError:
            host = None  # its message would quote the URL
        # An unescaped / ? or # in a password would make the user's name look like the host.
        if not host or parts.scheme != "http" or "@" in parts.path + parts.query + parts.fragment:
            raise ValueError(
                "A proxy's URL must be http://[user:password@]host[:port], with reserved "
                "characters percent-encoded; SOCKS and TLS to the proxy are not supported"
            )
        self.host = host
        self.port = port or 80
        self._no_proxy = no_proxy
        self._loopback = loopback
        self._headers: list[tuple[str, str]] = []
        if parts.username is not None:
            secret = base64.b64encode(unquote_to_bytes(f"{parts.username}:{parts.password or ''}"))
            self._headers.append(("proxy-authorization", f"Basic {secret.decode()}"))

    def __repr__(self) -> str:
        return f"<Proxy {authority(self.host, self.port)}>"

    def carries(self, host: str, port: int) -> bool:
        """Whether a connection to this host goes through the proxy."""
        if is_loopback(host) and not self._loopback:
            return False
        return not bypasses(self._no_proxy, host, port)


def choose_proxy(setting: Proxy | Mapping[str, str] | None, origin: Origin) -> Proxy | None:
    """The proxy for one connection. `ValueError` names a variable that is not valid."""
    secure, host, port = origin
    if setting is None or isinstance(setting, Proxy):
        return setting if setting and setting.carries(host, port) else None
    no_proxy = setting.get("no_proxy") or setting.get("NO_PROXY") or ""
    if is_loopback(host) or bypasses(no_proxy, host, port):
        return None
    if secure:
        names = ["https_proxy", "HTTPS_PROXY"]
    else:  # under CGI, a request's Proxy header becomes HTTP_PROXY
        names = [] if setting.get("REQUEST_METHOD") else ["http_proxy", "HTTP_PROXY"]
    for name in (*names, "all_proxy", "ALL_PROXY"):
        if url := setting.get(name, "").strip():
            try:
                return Proxy(url)
            except ValueError as error:
                logger.warning("The variable %s does not name a usable proxy", name)
                raise ValueError(f"The variable {name} is not valid. {error}") from None
    return None


def bypasses(no_proxy: str, host: str, port: int) -> bool:
    """Whether a `no_proxy` list names this host."""
    address = parse_address(host)
    for entry in no_proxy.replace(",", " ").split():
        if with_port := _WITH_PORT.fullmatch(entry):
            if int(with_port[2]) != port:
                continue
            entry = with_port[1]
        if entry == "*":
            return True
        if address:
            entry = re.sub(r"[][]", "", entry)
            try:
                if address in ipaddress.ip_network(parse_address(entry) or entry, strict=False):
                    return True
            except ValueError:
                continue  # a name
        elif is_within(host, entry.removeprefix("*.").strip(".").lower()):
            return True
    return False


async def open_tunnel(stream: SocketStream, proxy: Proxy, target: str, limits: Limits) -> None:
    """Turn a connection to the proxy into one to `target`, a host with its port."""
    name = f"The proxy {authority(proxy.host, proxy.port)}"
    connection = Connection(stream, name, limits)
    head = h11.Request(method="CONNECT", target=target, headers=[("host", target), *proxy._headers])
    status = (await connection.exchange(head, b"")).status_code
    if status == 407:
        fault = "a wrong user or password" if proxy._headers else "no user and password"
        problem = f"{name} refused a tunnel to {target} with status 407: its URL has {fault}"
    elif not 200 <= status < 300:
        problem = f"{name} refused a tunnel to {target} with status {status}"
    elif connection.unread:
        problem = f"{name} sent data of its own in the tunnel to {target}"
    else:
        return
    logger.warning("%s", problem)
    raise ConnectionLost(problem)
