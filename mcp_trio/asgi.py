"""Streamable HTTP as an ASGI application, for web applications that run on Trio."""

from ._transports.http.asgi import AsgiApp

__all__ = ["AsgiApp"]
