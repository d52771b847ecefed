"""Reading a backend's URL. Only the host and port are ever shown: the rest may be a password."""

from collections.abc import Callable
from urllib.parse import urlsplit

import coredis

_FORMS = (
    "A backend's URL is redis://[user:password@]host[:port][/db], the same with rediss:// for TLS, "
    "or unix:///path. Percent-encode any of / ? # @ in a password."
)


class Address:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip())
            is_tcp = parts.scheme in ("redis", "rediss") and parts.hostname
            if "@" in parts.path + parts.query + parts.fragment:
                raise ValueError
            if not (is_tcp or (parts.scheme == "unix" and parts.path)):
                raise ValueError
            if parts.scheme == "rediss":
                # By itself, coredis accepts a certificate for any name. The first value wins.
                url = parts._replace(query=f"{parts.query}&ssl_check_hostname=true").geturl()
            # The pool is only a parser: it would replace a lost connection without telling us.
            self._settings = coredis.ConnectionPool.from_url(url.strip(), decode_components=True)
        except (ValueError, KeyError):
            raise ValueError(_FORMS) from None
        self._shown = f"{parts.hostname} port {parts.port or 6379}" if is_tcp else parts.path
        self.database = self._settings.connection_kwargs.get("db") or 0

    def __str__(self) -> str:
        return f"Redis at {self._shown}"

    def new_connection(self) -> coredis.BaseConnection:
        kind: Callable[..., coredis.BaseConnection] = self._settings.connection_class
        return kind(self._settings.location, **self._settings.connection_kwargs)
