"""URLs and hosts, in the parts that an HTTP client needs."""

import ipaddress
import re
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from ..._protocol.errors import quoted

_HOST = re.compile(r"[a-z0-9._-]+|[0-9a-f:.]+(%[\w.-]+)?", re.ASCII)


def authority(host: str, port: int | None) -> str:
    bracketed = f"[{host}]" if ":" in host else host
    return bracketed if port is None else f"{bracketed}:{port}"


def parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """The address that `host` spells, if it does. IPv4 mapped into IPv6 comes out as IPv4."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_within(host: str, domain: str) -> bool:
    return f".{host.lower().removesuffix('.')}".endswith(f".{domain}")


def is_loopback(host: str) -> bool:
    """Whether a host is this machine by its very spelling. No name is resolved."""
    if address := parse_address(host):
        return address.is_loopback
    return is_within(host, "localhost")


class Origin(NamedTuple):
    secure: bool
    host: str
    """In lower-case ASCII, with no brackets."""
    port: int

    @property
    def host_header(self) -> str:
        is_default = self.port == (443 if self.secure else 80)
        return authority(self.host, None if is_default else self.port)


class Url(NamedTuple):
    origin: Origin
    target: str
    """The path and query, percent-encoded."""

    @classmethod
    def parse(cls, text: str) -> "Url":
        """Take an http or https URL apart. `ValueError` says what is wrong with it."""
        parts = urlsplit(text.strip())
        if "@" in parts.netloc:
            raise ValueError("A URL must not hold a user or a password: pass auth= or headers=")
        host = (parts.hostname or "").encode("idna").decode()
        if parts.scheme not in ("http", "https") or not _HOST.fullmatch(host):
            raise ValueError(f"{quoted(text)} is not an http:// or https:// URL with a host")
        secure = parts.scheme == "https"
        port = (443 if secure else 80) if parts.port is None else parts.port
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        return cls(Origin(secure, host, port), quote(target, safe="%/?:@!$&'()*+,;=[]"))

    def __str__(self) -> str:
        scheme = "https" if self.origin.secure else "http"
        return f"{scheme}://{self.origin.host_header}{self.target}"

    @property
    def label(self) -> str:
        """The URL for a message or a log line: without its query, which may hold a secret."""
        return str(self).partition("?")[0]
