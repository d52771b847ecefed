"""The opening handshake. Our own HTTP code carries it on both sides, with its limits and checks.

trio-websocket insists on a handshake of its own, so it is shown a stand-in for the one that passed.
"""

import math
import re
from collections.abc import Mapping

from wsproto.utilities import generate_accept_token, generate_nonce

from ..._protocol.errors import InvalidResponse
from ..._protocol.limits import Limits

SUBPROTOCOL = "mcp"
# A message over a limit closes the connection, with all its calls. So each side states its own.
LIMIT_HEADER = "max-message-bytes"
# The `data` of the error that is sent in place of a response over the client's limit.
OVER_CLIENT_LIMIT = {"limit": "max_message_bytes", "of": "client"}

_KEY = re.compile(rb"(?i)sec-websocket-key: (\S+)")
_COMMON_LINES = (
    b"Upgrade: websocket\r\nConnection: upgrade\r\nSec-WebSocket-Protocol: %b\r\n"
    % SUBPROTOCOL.encode()
)


def offer(limits: Limits) -> dict[str, str]:
    """The headers that ask for an upgrade."""
    return {
        "upgrade": "websocket",
        "connection": "Upgrade",
        "sec-websocket-version": "13",
        "sec-websocket-key": generate_nonce().decode(),
        "sec-websocket-protocol": SUBPROTOCOL,
        LIMIT_HEADER: str(limits.max_message_bytes),
    }


def check_acceptance(offered: Mapping[str, str], headers: Mapping[str, str]) -> None:
    """Raise unless the headers of a 101 reply agree to the offer."""
    proof = generate_accept_token(offered["sec-websocket-key"].encode()).decode()
    if (
        headers.get("sec-websocket-accept") != proof
        or headers.get("upgrade", "").lower() != "websocket"
        or "upgrade" not in listed(headers.get("connection", "").lower())
        or headers.get("sec-websocket-extensions")
    ):
        raise InvalidResponse("The reply to the WebSocket upgrade is not valid", http_status=101)
    if headers.get("sec-websocket-protocol") != SUBPROTOCOL:
        text = f"The server does not speak the WebSocket subprotocol {SUBPROTOCOL}"
        raise InvalidResponse(text, http_status=101)


def stated_limit(headers: Mapping[str, str]) -> float:
    """The largest message that the peer takes, if it has said."""
    text = headers.get(LIMIT_HEADER, "")
    return int(text) if text.isdecimal() and len(text) < 20 else math.inf


def listed(value: str) -> list[str]:
    return [item.strip() for item in value.split(",")]


def stand_in_request(key: str) -> bytes:
    lines = b"Host: localhost\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: %b" % key.encode()
    return b"GET / HTTP/1.1\r\n%b%b\r\n\r\n" % (_COMMON_LINES, lines)


def stand_in_reply(request: bytes) -> bytes:
    proof = generate_accept_token(_KEY.findall(request)[0])
    return b"HTTP/1.1 101 OK\r\n%bSec-WebSocket-Accept: %b\r\n\r\n" % (_COMMON_LINES, proof)
