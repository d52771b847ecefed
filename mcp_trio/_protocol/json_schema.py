"""JSON Schema validation, with jsonschema-rs, which is imported only when a schema needs it.

A reference never leads outside its schema: nothing is fetched, and no file is read.
"""

import logging
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from ..types import JsonObject
from .codec import encode
from .errors import quoted

logger = logging.getLogger("mcp_trio.client")

MAX_DEPTH = 32
MAX_SUBSCHEMAS = 4096
MAX_PATTERN_LENGTH = 4096
MAX_PATTERNS = 256  # one can take tens of milliseconds to compile
MAX_BACKTRACKS = 10_000
MAX_NESTED_UNEVALUATED = 6  # each one can multiply the work by 2.6
MAX_WORK = 2**28  # a value's bytes, times the passes over them: about a second

_BACKTRACKING = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")

# Keywords whose members are not each tried on the whole value.
_NOT_IN_TURN = frozenset({"properties", "required", "$defs", "default", "examples"})
SCHEMA_MAPS = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
)
_APPLICATORS = frozenset(
    {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "propertyNames", "contains"}
    | {"items", "prefixItems", "additionalItems", "unevaluatedItems"}
    | {"additionalProperties", "unevaluatedProperties"}
)


def map_subschemas(schema: JsonObject, change: Callable[[JsonObject], Any]) -> JsonObject:
    """A copy of `schema` in which each schema directly inside it has been through `change`."""

    def changed(child: Any) -> Any:
        return change(child) if isinstance(child, dict) else child

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in SCHEMA_MAPS and isinstance(value, dict):
            copy[keyword] = {name: changed(child) for name, child in value.items()}
        elif keyword in _APPLICATORS:
            copy[keyword] = list(map(changed, value)) if isinstance(value, list) else changed(value)
    return copy


def subschemas(schema: JsonObject) -> list[JsonObject]:
    found: list[JsonObject] = []
    map_subschemas(schema, found.append)
    return found


def resolve_pointer(root: JsonObject, reference: str) -> Any:
    """What a reference such as `#/$defs/Name` points at, or `None`."""
    start, *steps = unquote(reference).split("/")
    node: Any = root if start == "#" else None
    for step in steps:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        key = step.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node


class OwnSchema:
    """A schema that the server's author wrote. `ValueError` says why it is invalid."""

    def __init__(self, schema: JsonObject, label: str) -> None:
        self._validator = _compile(schema, label)

    def first_fault(self, value: Any) -> tuple[list[str | int], str] | None:
        """Where `value` breaks the schema and how, in words that do not repeat it."""
        import jsonschema_rs

        try:
            self._validator.validate(value)  # `iter_errors` would find every fault first
        except jsonschema_rs.ValidationError as fault:
            return fault.instance_path, fault.message
        return None


class PeerSchema:
    """A schema from a peer. `ValueError` says that it is invalid, too costly or not whole.

    It gives only a verdict, because explaining one can take exponential time. A check cannot be
    interrupted, so a value that could take more than `MAX_WORK` passes unchecked: its sender
    gains nothing by that, since it need not have given a schema at all.
    """

    def __init__(self, schema: JsonObject) -> None:
        self._passes = sum(map(_passes, _entry_points(schema)))
        self._validator = _compile(schema, "the schema")

    def is_valid(self, value: Any) -> bool:
        try:
            if (size := len(encode(value))) * self._passes > MAX_WORK:
                logger.warning("A result of %d bytes is too costly to check by its schema", size)
                return True
            return bool(self._validator.is_valid(value))
        except (ValueError, RecursionError):  # it is nested too deeply to check
            return False


def _compile(schema: JsonObject, label: str) -> Any:
    import jsonschema_rs

    # The linear engine has no lookahead, which the patterns of common generators need.
    patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=MAX_BACKTRACKS)
    try:
        return jsonschema_rs.validator_for(
            schema, offline=True, pattern_options=patterns, mask="the value"
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        where = "/".join(map(str, getattr(error, "instance_path", ())))
        reason = quoted(str(error).partition("\n")[0])
        raise ValueError(f"{label} is invalid at {quoted('#/' + where)}: {reason}") from None


def _entry_points(root: JsonObject) -> list[Any]:
    """The root, and all that a reference can point at. `ValueError` names a broken limit."""
    entries: dict[int, Any] = {id(root): root}
    patterns: set[str] = set()
    pending: list[tuple[Any, int, int]] = [(root, 1, 0)]
    visited: dict[int, int] = {}
    while pending:
        node, depth, unevaluated = pending.pop()
        if not isinstance(node, dict):
            continue
        unevaluated += "unevaluatedProperties" in node or "unevaluatedItems" in node
        if visited.get(id(node), -1) >= unevaluated:
            continue
        visited[id(node)] = unevaluated
        patterns.update(own := _patterns(node))
        for what, amount, limit in (
            ("subschemas", len(visited), MAX_SUBSCHEMAS),
            ("levels", depth, MAX_DEPTH),
            ("nested `unevaluated` keywords", unevaluated, MAX_NESTED_UNEVALUATED),
            ("characters in a pattern", max(map(len, own), default=0), MAX_PATTERN_LENGTH),
            ("patterns", len(patterns), MAX_PATTERNS),
        ):
            if amount > limit:
                raise ValueError(f"the schema is over the limit of {limit} {what}")
        pending += [(child, depth + 1, unevaluated) for child in subschemas(node)]
        entries |= {id(each): each for each in subschemas({"$defs": node.get("$defs")})}
        if isinstance(reference := node.get("$ref"), str):
            # What it points at may lie under a keyword that this walk does not know.
            pending.append((target := resolve_pointer(root, reference), 1, 0))
            entries[id(target)] = target
    return list(entries.values())


def _passes(node: Any) -> int:
    """About how often checking may go over one part of a value.

    References are not followed: the validator remembers what each one gave.
    """
    if not isinstance(node, dict):
        return 1
    rules = {keyword: rule for keyword, rule in node.items() if keyword not in _NOT_IN_TURN}
    if isinstance(choices := rules.get("enum"), list) and set(map(type, choices)) == {str}:
        del rules["enum"]  # strings alone are looked up
    return (
        1
        + max(map(_passes, subschemas({"properties": node.get("properties")})), default=0)
        + sum(map(_passes, subschemas(rules)))
        + sum(len(rule) for rule in rules.values() if isinstance(rule, list | dict))
        + sum(MAX_BACKTRACKS for pattern in _patterns(node) if _BACKTRACKING.search(pattern))
    )


def _patterns(node: JsonObject) -> list[str]:
    keyed = node.get("patternProperties")
    found = [node.get("pattern"), *(keyed if isinstance(keyed, dict) else ())]
    return [pattern for pattern in found if isinstance(pattern, str)]
