"""What a request declares about its client, and what a handler needs it to."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct, field

from ..types import ClientCapabilities, Implementation, JsonObject, LoggingLevel
from . import meta
from .errors import INVALID_PARAMS, MISSING_CAPABILITY, RpcError, unsupported_version
from .jsonrpc import Request
from .version import PROTOCOL_VERSION

TASKS: JsonObject = {"extensions": {meta.TASKS_EXTENSION: {}}}


class RequestMeta(Struct):
    """The members of a request's `_meta` that the protocol defines."""

    version: str = field(name=meta.VERSION)
    capabilities: ClientCapabilities = field(name=meta.CLIENT_CAPABILITIES)
    client: Implementation | None = field(default=None, name=meta.CLIENT_INFO)
    log_level: LoggingLevel | None = field(default=None, name=meta.LOG_LEVEL)
    progress_token: int | str | None = field(default=None, name=meta.PROGRESS_TOKEN)


def read_meta(request: Request) -> RequestMeta:
    if request.meta is None:
        needed = f"{meta.VERSION} and {meta.CLIENT_CAPABILITIES}"
        raise RpcError(INVALID_PARAMS, f"Invalid params: _meta must be an object with {needed}")
    try:
        declared = msgspec.convert(request.meta, RequestMeta)
    except msgspec.ValidationError as error:
        raise RpcError(INVALID_PARAMS, f"Invalid params: _meta: {error}") from None
    if declared.version != PROTOCOL_VERSION:
        raise unsupported_version(declared.version)
    return declared


def capability_tree(names: Iterable[str] | Mapping[str, Any]) -> JsonObject:
    """Nest names such as "sampling.tools", or an extension's, as the protocol does."""
    if isinstance(names, Mapping):
        return dict(names)
    tree: JsonObject = {}
    for name in [names] if isinstance(names, str) else names:
        path = ["extensions", name] if "/" in name else name.split(".")
        if path[0] not in ClientCapabilities.__struct_fields__:
            raise ValueError(f"{name!r} is not a client capability or an extension's name")
        branch = tree
        for key in path:
            branch = branch.setdefault(key, {})
    return tree


def missing_capabilities(required: JsonObject, declared: ClientCapabilities) -> JsonObject:
    offered = msgspec.structs.asdict(declared)
    if declared.elicitation == {}:  # forms were once the only mode, so this means forms
        offered["elicitation"] = {"form": {}}
    return _subtract(required, offered)


def require_capabilities(required: JsonObject, declared: ClientCapabilities) -> None:
    if missing := missing_capabilities(required, declared):
        message = f"The client must declare these capabilities: {', '.join(_names(missing))}"
        raise RpcError(MISSING_CAPABILITY, message, {"requiredCapabilities": missing})


def _subtract(required: JsonObject, offered: JsonObject) -> JsonObject:
    missing = {}
    for name, parts in required.items():
        if not isinstance(offered.get(name), dict):
            missing[name] = parts
        elif rest := _subtract(parts, offered[name]):
            missing[name] = rest
    return missing


def _names(tree: JsonObject) -> list[str]:
    return [
        f"{name}.{rest}" if rest else name
        for name, parts in tree.items()
        for rest in _names(parts) or [""]
    ]
