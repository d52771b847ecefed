"""What the HTTP, WebSocket and gRPC links make of their address and options."""

from .._client.link import LinkOptions
from .credentials import credentials_for
from .dialer import Dialer
from .endpoints import SECURE_SCHEMES
from .http.headers import checked_headers
from .http.url import Url


class Remote:
    """One server on the network. A bad setting is refused here, and not at the first request."""

    def __init__(self, address: str, options: LinkOptions) -> None:
        scheme, _, rest = address.partition(":")
        self.url = Url.parse(
            f"https:{rest}" if scheme.lower() in SECURE_SCHEMES else f"http:{rest}"
        )
        """The address as HTTP spells it."""
        self.headers = checked_headers(options.headers)
        self.credentials = credentials_for(address, options)
        self.dialer = Dialer(options)
        self.dialer.proxy_for(self.url.origin)
