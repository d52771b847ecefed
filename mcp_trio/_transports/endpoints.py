"""Where to serve, and with which options. These only describe: they load no transport."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Protocol, final, runtime_checkable
from urllib.parse import unquote, urlsplit

import trio

from .._protocol.errors import quoted
from .._server.engine import Engine

SECURE_SCHEMES = frozenset({"https", "wss", "grpcs", "grpcs+typed"})


@runtime_checkable
class Transport(Protocol):
    """The server's side of a transport. Give one to `Server.serve` like any address."""

    async def serve(self, engine: Engine, task_status: trio.TaskStatus[str]) -> None:
        """Call `task_status.started(url)` when ready. Return once drained and idle.

        Cancelling this must close every connection at once.
        """


@final
@dataclass(frozen=True, kw_only=True)
class Stdio:
    """Standard input and output. `legacy` also serves hosts that open with `initialize`."""

    legacy: bool = True


@final
@dataclass(frozen=True)
class Unix:
    """A Unix socket, `unix:///path/to.sock`, whose file gets the permissions `mode`."""

    url: str
    _: KW_ONLY
    mode: int = 0o600
    legacy: bool = True

    @property
    def path(self) -> str:
        """The socket's file."""
        return unquote(self.url.removeprefix("unix:").removeprefix("//"))

    def __post_init__(self) -> None:
        if not self.url.startswith("unix:") or not self.path:
            raise ValueError(f"{quoted(self.url)} is not of the form unix:///path/to.sock")


@dataclass(frozen=True)
class NetworkEndpoint:
    """An address on TCP. Port 0 picks a free one."""

    SCHEMES: ClassVar[tuple[str, ...]]

    url: str
    _: KW_ONLY
    tls: Any = None
    """A `ServerTls` or an `ssl.SSLContext`. A scheme with TLS needs one."""
    auth: Any = None
    """A verifier from `mcp_trio.auth`, or an async function from a token to a `Principal`."""
    allowed_hosts: Sequence[str] = ()
    """The `Host` values to accept, in place of loopback names and the bound address."""
    allowed_origins: Sequence[str] = ()
    """The web origins that may call, in place of loopback ones. They get CORS headers."""
    trusted_proxies: Sequence[str] = ()
    """Addresses or ranges whose `X-Forwarded-For` says who the caller is."""
    legacy: bool = False
    """Also serve hosts that open with `initialize`."""

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if parts.scheme not in self.SCHEMES or not parts.hostname or "@" in parts.netloc:
            form = " or ".join(f"{scheme}://host:port" for scheme in self.SCHEMES)
            raise ValueError(f"{quoted(self.url)} is not of the form {form}")
        _ = parts.port  # reading it checks it
        if self.secure and self.tls is None:
            raise ValueError(f"{self.url} needs a certificate: pass tls=, or --tls-cert")
        if self.tls is not None and not self.secure:
            raise ValueError(f"{self.url} has a scheme without TLS, so tls= would be ignored")
        if self.tls is not None:
            from ssl import SSLContext

            from .tls import ServerTls

            if not isinstance(self.tls, ServerTls | SSLContext):
                kind = type(self.tls).__name__
                raise TypeError(f"tls= takes a ServerTls or an ssl.SSLContext, not {kind}")
        for name in ("allowed_hosts", "allowed_origins", "trusted_proxies"):
            value = getattr(self, name) or ()
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))

    @property
    def scheme(self) -> str:
        """The scheme of `url`, in lower case."""
        return urlsplit(self.url).scheme

    @property
    def secure(self) -> bool:
        """Whether the scheme uses TLS."""
        return self.scheme in SECURE_SCHEMES

    @property
    def host(self) -> str:
        """The name or address to bind, with no brackets."""
        return urlsplit(self.url).hostname or ""

    @property
    def port(self) -> int:
        """The port to bind. By default 80, or with TLS 443."""
        port = urlsplit(self.url).port
        return (443 if self.secure else 80) if port is None else port

    @property
    def path(self) -> str:
        """The path that is served."""
        return urlsplit(self.url).path or "/mcp"

    def bound_url(self, port: int) -> str:
        """The URL once it is listening on `port`."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{port}{self.path}"


@final
@dataclass(frozen=True)
class Http(NetworkEndpoint):
    """Streamable HTTP, over HTTP/1.1 and HTTP/2. The path is `/mcp` if the URL has none."""

    SCHEMES = ("http", "https")

    _: KW_ONLY
    health_path: str | None = "/healthz"
    """Answers GET with 200, and with 503 once shutdown has begun."""


@final
@dataclass(frozen=True)
class WebSocket(NetworkEndpoint):
    """WebSocket, with the subprotocol `mcp`. The path is `/mcp` if the URL has none."""

    SCHEMES = ("ws", "wss")


@final
@dataclass(frozen=True)
class Grpc(NetworkEndpoint):
    """The gRPC tunnel and, with a `+typed` scheme, Google's typed service as well."""

    SCHEMES = ("grpc", "grpcs", "grpc+typed", "grpcs+typed")

    @property
    def typed(self) -> bool:
        """Whether the typed service is served too."""
        return self.scheme.endswith("+typed")

    @property
    def path(self) -> str:
        """Empty: a gRPC address has no path."""
        return ""


Endpoint = Stdio | Unix | Http | WebSocket | Grpc

_NETWORK_KINDS: tuple[type[Http | WebSocket | Grpc], ...] = (Http, WebSocket, Grpc)


def endpoint_class(address: str) -> type[Endpoint]:
    """The kind of endpoint that an address names. `ValueError` lists the forms that there are."""
    scheme = address.partition(":")[0].lower()
    if address == "stdio":
        return Stdio
    if scheme == "unix":
        return Unix
    for kind in _NETWORK_KINDS:
        if scheme in kind.SCHEMES:
            return kind
    raise ValueError(
        f"{quoted(address)} is not an address. Use stdio, unix:///path, or a URL whose scheme is "
        "http, https, ws, wss, grpc, grpcs, grpc+typed or grpcs+typed."
    )


def parse_endpoint(address: str) -> Endpoint:
    kind = endpoint_class(address)
    return Stdio() if issubclass(kind, Stdio) else kind(address)
