"""Streamable HTTP as an ASGI application."""
