"""What to ask, how to follow it up, and whether the answer is right. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from mcp_trio._protocol.errors import quoted
from mcp_trio._protocol.mirror import HeaderParameter, mirror_headers

Json = dict[str, Any]

VERSION = "2026-07-28"
HANDSHAKE_VERSION = "2025-11-25"
CLIENT_INFO = {"name": "benchmark", "version": "1"}

_ID = "\0id"
_ENCODED_ID = msgspec.json.encode(_ID)


class Failure(Exception):
    """A measurement cannot be trusted or cannot go on. The text is for the user."""


def succeeded(result: Json) -> bool:
    return not result.get("isError")


@dataclass(frozen=True)
class Call:
    """One operation, which counts once however many pages, questions or polls it takes."""

    method: str
    params: Json
    is_right: Callable[[Json], bool] = succeeded
    events: int = 0
    """How many progress notifications must come before the result."""
    capabilities: Json = field(default_factory=dict)
    header_parameters: Sequence[HeaderParameter] = ()


class Request:
    """One round trip of a call, encoded once. Only its id changes."""

    def __init__(
        self, call: Call, legacy: bool, method: str = "", params: Json | None = None
    ) -> None:
        self.call = call
        self.listed: list[Json] = []
        self._legacy = legacy
        self._known: tuple[msgspec.Raw, Request | None] | None = None
        method = method or call.method
        params = call.params if params is None else params
        meta: Json = {"progressToken": _ID} if call.events else {}
        if not legacy:
            meta["io.modelcontextprotocol/protocolVersion"] = VERSION
            meta["io.modelcontextprotocol/clientInfo"] = CLIENT_INFO
            meta["io.modelcontextprotocol/clientCapabilities"] = call.capabilities
        params = {**params, "_meta": meta} if meta else params
        self.headers = {"mcp-protocol-version": HANDSHAKE_VERSION}
        if not legacy:
            self.headers = mirror_headers(method, params, call.header_parameters)
        message = {"jsonrpc": "2.0", "id": _ID, "method": method, "params": params}
        self._parts = msgspec.json.encode(message).split(_ENCODED_ID)

    def body(self, id: int) -> bytes:
        return (b"%d" % id).join(self._parts)

    def follow(self, raw: msgspec.Raw) -> Request | None:
        """Check a result, and give the request that must come next, if any.

        A result that equals the last one byte for byte needs no second look.
        """
        if self._known is None or self._known[0] != raw:
            self._known = raw, self._follow(msgspec.json.decode(raw))
        return self._known[1]

    def _follow(self, result: Json) -> Request | None:
        call = self.call
        if result.get("resultType") == "input_required" and "elicitation" in call.capabilities:
            answer = {"action": "accept", "content": {"sure": True}}
            retry = {
                "inputResponses": dict.fromkeys(result["inputRequests"], answer),
                "requestState": result["requestState"],
            }
            return Request(call, self._legacy, params=call.params | retry)
        if "taskId" in result:
            if result["resultType"] == "task" or result["status"] == "working":
                return Request(call, self._legacy, "tasks/get", {"taskId": result["taskId"]})
            result = result.get("result", result)
        if "tools" in result:
            result["tools"] = self.listed + result["tools"]
            if cursor := result.get("nextCursor"):
                page = Request(call, self._legacy, params={"cursor": cursor})
                page.listed = result["tools"]
                return page
        try:
            if result.get("resultType", "complete") == "complete" and call.is_right(result):
                return None
        except LookupError:
            pass
        if result.get("isError"):
            raise wrong_reply(msgspec.json.encode(result.get("content")), "The tool failed")
        raise wrong_reply(msgspec.json.encode(result))


def wrong_reply(reply: bytes, what: str = "Wrong reply") -> Failure:
    return Failure(f"{what}: {quoted(reply[:1000].decode(errors='replace'), 300)}")
