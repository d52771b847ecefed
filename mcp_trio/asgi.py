"""Streamable HTTP as an ASGI application, for web applications on Trio or asyncio."""

from ._asgi.app import AsgiApp

__all__ = ["AsgiApp"]
