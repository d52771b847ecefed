"""Telling a request of the handshake era from one of today's."""

import logging
from collections.abc import Mapping

from ..._protocol import meta
from ..._protocol.errors import RpcError, unsupported_version
from ..._protocol.jsonrpc import Request
from ..._protocol.version import PROTOCOL_VERSION

logger = logging.getLogger("mcp_trio.server")

_ADVICE = "To serve clients that open with initialize, give the endpoint legacy=True (--legacy)."


def is_handshake_era(request: Request | None, headers: Mapping[str, str] | None = None) -> bool:
    """Any sign of today's revision counts, so that nothing skips its checks by posing as older."""
    sent = request.meta if request else None
    if sent and (meta.VERSION in sent or meta.CLIENT_CAPABILITIES in sent):
        return False
    return not headers or headers.get("mcp-protocol-version", "") < PROTOCOL_VERSION


def handshake_refusal(request: Request, advice: str = _ADVICE) -> RpcError | None:
    """The error for an `initialize` that comes to an endpoint which does not serve that era."""
    if request.method != "initialize" or not is_handshake_era(request):
        return None
    requested = request.params.get("protocolVersion")
    logger.warning("Refused a client of an earlier revision. %s", advice)
    return unsupported_version(requested if isinstance(requested, str) else "unknown", advice)
