"""Servers: registration, the engine and its lifecycle. Nothing here knows a transport."""
