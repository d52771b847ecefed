"""Streamable HTTP, and the HTTP layers that other transports stand on."""
