"""What it takes to write a transport, on both sides. `mcp_trio.testing.CHECKS` tests one.

With many requests on one connection, give the server's frames to a `MultiplexedPeer`, and build the
client's link with `open_multiplexed`. With an exchange for each request, use `Engine.start` and
write a `Link`.
"""

from ._client.link import Connector, Exchange, Interrupted, Link, LinkOptions, Outgoing
from ._protocol.jsonrpc import BadMessage, Message, Request, decode_message, encode_error
from ._protocol.lines import message_too_large
from ._server.engine import Engine
from ._server.seam import Handle, Peer, Reply
from ._transports.endpoints import Transport
from ._transports.multiplexed import MultiplexedPeer, Output
from ._transports.multiplexed_link import Channel, Deliver, open_multiplexed

__all__ = [
    "BadMessage",
    "Channel",
    "Connector",
    "Deliver",
    "Engine",
    "Exchange",
    "Handle",
    "Interrupted",
    "Link",
    "LinkOptions",
    "Message",
    "MultiplexedPeer",
    "Outgoing",
    "Output",
    "Peer",
    "Reply",
    "Request",
    "Transport",
    "decode_message",
    "encode_error",
    "message_too_large",
    "open_multiplexed",
]
