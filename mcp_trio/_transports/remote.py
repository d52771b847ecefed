"""What the HTTP, WebSocket and gRPC links make of their address and options."""

import re

from .._client.link import LinkOptions
from .credentials import credentials_for, origin_and_path
from .dialer import Dialer
from .http.headers import checked_headers
from .http.url import Url


class Remote:
    """One server on the network. A bad setting is refused here, and not at the first request."""

    def __init__(self, address: str, options: LinkOptions) -> None:
        scheme = origin_and_path(address)[0].partition(":")[0]
        self.url = Url.parse(re.sub("^[^:]*", scheme, address))
        """The address as HTTP spells it."""
        self.headers = checked_headers(options.headers)
        self.credentials = credentials_for(address, options)
        self.dialer = Dialer(options)
        secure, host, port = self.url.origin
        self.dialer.proxy_for(host, port, secure=secure)
