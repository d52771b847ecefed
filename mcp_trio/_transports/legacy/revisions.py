"""How the earlier revisions differ from today's."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from ..._protocol import meta
from ..._protocol.codec import decode
from ..._protocol.errors import INVALID_PARAMS, OLD_RESOURCE_NOT_FOUND, RpcError
from ...types import JsonObject

# Newest first. 2024-11-05 had another HTTP transport, so it is served on shared connections only.
VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
HTTP_VERSIONS = VERSIONS[:-1]
WITH_BATCHES = "2025-03-26"

# The requests that a server may answer with questions.
CONVERSATIONS = frozenset({"tools/call", "prompts/get", "resources/read"})

_MIRRORED = ("mcp-protocol-version", "mcp-method", "mcp-name", "mcp-param-")
_NEW_MEMBERS = ("resultType", "ttlMs", "cacheScope")
_CONTENT_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}


def older_result(method: str, result: dict[str, Raw], version: str) -> JsonObject:
    """A result as an earlier revision has it. What needs no change is not decoded."""
    older: JsonObject = {name: raw for name, raw in result.items() if name not in _NEW_MEMBERS}
    stamps = decode(older.pop("_meta", b"{}"))
    stamps.pop(meta.SERVER_INFO, None)
    if stamps:
        older["_meta"] = stamps
    if method == "tools/list":
        older["tools"] = [_older_tool(tool) for tool in decode(result["tools"])]
    elif method == "tools/call":
        if memoryview(result.get("structuredContent", b"{"))[0] != ord("{"):
            del older["structuredContent"]
        if version < max(_CONTENT_SINCE.values()):
            older["content"] = [_older_block(block, version) for block in decode(result["content"])]
    elif method == "prompts/get":
        older["messages"] = [
            {**message, "content": _older_block(message["content"], version)}
            for message in decode(result["messages"])
        ]
    return older


def older_error(error: RpcError) -> RpcError:
    if error.code == INVALID_PARAMS and isinstance(error.data, dict) and "uri" in error.data:
        return RpcError(OLD_RESOURCE_NOT_FOUND, error.message, error.data)
    return error


def without_tasks(capabilities: Any) -> JsonObject:
    """The earlier revisions' tasks were another protocol, so neither side is told of any."""
    kept = {**capabilities} if isinstance(capabilities, dict) else {}
    kept.pop("tasks", None)
    extensions = kept.pop("extensions", None)
    if isinstance(extensions, dict) and extensions.keys() - {meta.TASKS_EXTENSION}:
        kept["extensions"] = {k: v for k, v in extensions.items() if k != meta.TASKS_EXTENSION}
    return kept


def without_mirrored(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if not name.startswith(_MIRRORED)}


def _older_tool(tool: JsonObject) -> JsonObject:
    if tool.get("outputSchema", {}).get("type") != "object":
        tool.pop("outputSchema", None)
    return tool


def _older_block(block: JsonObject, version: str) -> JsonObject:
    """A kind of block that a client does not know would make it refuse the whole result."""
    if version >= _CONTENT_SINCE.get(block["type"], ""):
        return block
    return {"type": "text", "text": block.get("uri") or f"[{block.get('mimeType')} omitted]"}
