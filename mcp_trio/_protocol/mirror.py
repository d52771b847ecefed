"""The `Mcp-*` headers, which repeat parts of a request for gateways to route by.

A gateway trusts them without reading the body, so the server must refuse any that disagree with it.
Header names are lower case here, and values are decoded as Latin-1.
"""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from ..types import JsonObject
from . import meta
from .codec import DECODE_ERRORS, decode, encode
from .errors import HEADER_MISMATCH, RpcError, quoted, unsupported_version
from .json_schema import SCHEMA_MAPS
from .jsonrpc import TARGET_PARAMETER, Request
from .version import PROTOCOL_VERSION

ANNOTATION = "x-mcp-header"
MAX_SAFE_INTEGER = 2**53 - 1

_TOKEN = re.compile(r"[!#$%&'*+\-.^_`|~0-9A-Za-z]+")
_NUMBER = re.compile(r"-?[0-9]{1,30}(\.[0-9]{1,30})?")
_WRAPPED = re.compile(r"=\?base64\?(.*)\?=")
# A header value that stands for itself.
_is_literal = re.compile(rf"(?!{_WRAPPED.pattern}\Z)[\t -~]*").fullmatch
# Keywords whose values are data, and hold no schema.
_DATA_KEYWORDS = frozenset({"const", "default", "enum", "examples"})


class HeaderParameter(NamedTuple):
    """A tool's argument that travels in a header too."""

    header: str
    path: tuple[str, ...]

    def value_in(self, arguments: Any) -> Any:
        for key in self.path:
            arguments = arguments.get(key) if isinstance(arguments, dict) else None
        return arguments

    def is_hidden_in(self, arguments: Any) -> bool:
        """Whether JSON text stands for an object on the way: a handler would see inside it."""
        ancestors = (HeaderParameter("", self.path[:end]) for end in range(len(self.path)))
        return any(isinstance(ancestor.value_in(arguments), str) for ancestor in ancestors)


def header_parameters(schema: JsonObject) -> list[HeaderParameter]:
    """The annotated arguments of an input schema. `ValueError` says why one is invalid."""
    found: dict[str, HeaderParameter] = {}
    for path, annotated in _annotated_schemas(schema):
        name, kind = annotated[ANNOTATION], annotated.get("type")
        label = f"{ANNOTATION} {quoted(name)}"
        if not isinstance(name, str) or not _TOKEN.fullmatch(name):
            raise ValueError(f"{label} is not a valid header name")
        if not path:
            raise ValueError(f"{label} is not on a property that `properties` alone leads to")
        kinds = [k for k in kind if k != "null"] if isinstance(kind, list) else [kind]
        if not kinds or any(k not in ("string", "integer", "boolean") for k in kinds):
            raise ValueError(f"{label} must be on a string, an integer or a boolean")
        header = f"mcp-param-{name.lower()}"
        if header in found:
            raise ValueError(f"{label} is used twice")
        found[header] = HeaderParameter(header, path)
    return list(found.values())


def _annotated_schemas(root: JsonObject) -> Iterator[tuple[tuple[str, ...] | None, JsonObject]]:
    """Each annotated subschema, with its path if a chain of `properties` reaches it."""
    pending: list[tuple[tuple[str, ...] | None, Any]] = [((), root)]
    while pending:
        path, node = pending.pop()
        if isinstance(node, list):
            pending += [(None, item) for item in node]
        elif isinstance(node, dict):
            if ANNOTATION in node:
                yield path, node
            for keyword, value in node.items():
                if keyword == "properties" and path is not None and isinstance(value, dict):
                    pending += [((*path, key), child) for key, child in value.items()]
                elif keyword in SCHEMA_MAPS and isinstance(value, dict):
                    pending.append((None, list(value.values())))
                elif keyword not in _DATA_KEYWORDS:
                    pending.append((None, value))


def mirror_headers(
    method: str, params: JsonObject, parameters: Sequence[HeaderParameter] = ()
) -> dict[str, str]:
    """The headers that go with a request. An unsafe integer raises `ValueError`."""
    headers = {"mcp-protocol-version": params["_meta"][meta.VERSION], "mcp-method": method}
    if isinstance(name := params.get(TARGET_PARAMETER.get(method, "")), str):
        headers["mcp-name"] = _wrap(name)
    # A header repeats what the server will read, not the enum or dataclass that the caller gave.
    arguments = decode(encode(params.get("arguments"))) if parameters else None
    for parameter in parameters:
        value = parameter.value_in(arguments)
        if _is_unsafe(value):
            raise ValueError(_unsafe_integer(parameter))
        if isinstance(value, bool):
            headers[parameter.header] = "true" if value else "false"
        elif isinstance(value, str | int | float):
            headers[parameter.header] = _wrap(str(value))
    return headers


def check_headers(
    headers: Mapping[str, str], request: Request, parameters: Sequence[HeaderParameter]
) -> None:
    """Raise an `RpcError` unless the headers say what the request says."""
    version = headers.get("mcp-protocol-version")
    declared = request.meta.get(meta.VERSION) if request.meta else None
    if not isinstance(declared, str):
        return  # the engine refuses such a request, and names what it lacks
    if version != declared:
        raise _mismatch("MCP-Protocol-Version", version, declared)
    if version != PROTOCOL_VERSION:
        raise unsupported_version(version)
    method, name = headers.get("mcp-method"), headers.get("mcp-name")
    if method != request.method or not _is_literal(method):
        raise _mismatch("Mcp-Method", method, request.method)
    if request.name is not None and not _agrees(name, request.name):
        raise _mismatch("Mcp-Name", name, request.name)
    if parameters:
        _check_parameters(headers, request, parameters)


def check_sent_headers(
    headers: Mapping[str, str], request: Request, parameters: Sequence[HeaderParameter]
) -> None:
    """For an earlier revision, which needs no mirrored headers: those it sends must be true."""
    for header, value in ("mcp-method", request.method), ("mcp-name", request.name):
        if header in headers and not _agrees(headers[header], value):
            raise _mismatch(header.title(), headers[header], value)
    if sent := [parameter for parameter in parameters if parameter.header in headers]:
        _check_parameters(headers, request, sent)


def _check_parameters(
    headers: Mapping[str, str], request: Request, parameters: Sequence[HeaderParameter]
) -> None:
    try:
        arguments = decode(request.arguments or b"{}")
    except DECODE_ERRORS as error:
        raise RpcError(HEADER_MISMATCH, f"Header mismatch: unreadable arguments: {error}") from None
    for parameter in parameters:
        sent, value = headers.get(parameter.header), parameter.value_in(arguments)
        if _is_unsafe(value):
            raise RpcError(HEADER_MISMATCH, f"Header mismatch: {_unsafe_integer(parameter)}")
        if parameter.is_hidden_in(arguments):
            cause = f"the value for {parameter.header.title()} must be in an object, not in text"
            raise RpcError(HEADER_MISMATCH, f"Header mismatch: {cause}")
        if not _agrees(sent, value):
            raise _mismatch(parameter.header.title(), sent, value)


def _agrees(sent: str | None, value: object) -> bool:
    if sent is None or value is None:
        return sent is value
    text = sent if _is_literal(sent) else _unwrap(sent)
    if text is None or isinstance(value, str):
        return text == value
    if isinstance(value, bool):
        return text == ("true" if value else "false")
    if isinstance(value, int | float):
        return bool(_NUMBER.fullmatch(text)) and Decimal(text) == Decimal(str(value))
    return False


def _wrap(text: str) -> str:
    if _is_literal(text) and text == text.strip():
        return text
    as_in_body: str = decode(encode(text))  # a lone surrogate is replaced there
    return f"=?base64?{base64.b64encode(as_in_body.encode()).decode()}?="


def _unwrap(sent: str) -> str | None:
    """The text in a wrapped header value, or `None` if it is malformed."""
    wrapped = _WRAPPED.fullmatch(sent)
    try:
        return base64.b64decode(wrapped[1], validate=True).decode() if wrapped else None
    except ValueError:
        return None


def _is_unsafe(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) > MAX_SAFE_INTEGER


def _unsafe_integer(parameter: HeaderParameter) -> str:
    return f"{quoted('.'.join(parameter.path))} travels in a header, so it must be within ±(2^53-1)"


def _mismatch(header: str, sent: str | None, value: object) -> RpcError:
    found = "is missing" if sent is None else f"is {quoted(sent)}"
    expected = "no value" if value is None else quoted(value)
    return RpcError(HEADER_MISMATCH, f"Header mismatch: {header} {found}; the body has {expected}")
