"""The client and the server for asyncio and blocking programs, with Trio in a thread."""

from ._portal.aio import call_asyncio, connect, serve
from ._portal.blocking import (
    BlockingClient,
    BlockingEvents,
    BlockingServing,
    BlockingTask,
    connect_blocking,
    serve_blocking,
)
from ._portal.serving import Serving

__all__ = [
    "BlockingClient",
    "BlockingEvents",
    "BlockingServing",
    "BlockingTask",
    "Serving",
    "call_asyncio",
    "connect",
    "connect_blocking",
    "serve",
    "serve_blocking",
]
