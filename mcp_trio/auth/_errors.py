"""The error of everything that talks to an authorization server."""

from .._protocol.errors import TransportError


class AuthError(TransportError):
    """No token could be had, so the request has not run.

    `error` is the OAuth error code, such as "invalid_client", if the authorization server gave one.
    """

    def __init__(
        self, message: str, error: str | None = None, *, http_status: int | None = None
    ) -> None:
        super().__init__(message, http_status=http_status)
        self.error = error
