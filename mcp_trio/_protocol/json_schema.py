"""JSON Schema validation, with jsonschema-rs, which is imported only when a schema needs it.

A reference never leads outside its schema: nothing is fetched, and no file is read.
"""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from ..types import JsonObject
from .errors import quoted

MAX_DEPTH = 32
MAX_SUBSCHEMAS = 4096
MAX_PATTERN_LENGTH = 4096
MAX_BACKTRACKS = 10_000
MAX_NESTED_UNEVALUATED = 6  # each one can multiply the work by 2.6

_SCHEMA_MAPS = frozenset(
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
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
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
        if self._validator.is_valid(value):
            return None
        fault = next(self._validator.iter_errors(value))
        return fault.instance_path, fault.message


class PeerSchema:
    """A schema from a peer. `ValueError` says that it is invalid, too costly or not whole.

    It gives only a verdict, because explaining one can take exponential time.
    """

    def __init__(self, schema: JsonObject) -> None:
        _check_cost(schema)
        self._validator = _compile(schema, "the schema")

    def is_valid(self, value: Any) -> bool:
        try:
            return bool(self._validator.is_valid(value))
        except ValueError:  # it is nested too deeply to check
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


def _check_cost(root: JsonObject) -> None:
    """The validator remembers what each reference gave, so only these can make it slow."""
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
        for what, amount, limit in (
            ("subschemas", len(visited), MAX_SUBSCHEMAS),
            ("levels", depth, MAX_DEPTH),
            ("nested `unevaluated` keywords", unevaluated, MAX_NESTED_UNEVALUATED),
            ("characters in a pattern", len(str(node.get("pattern"))), MAX_PATTERN_LENGTH),
        ):
            if amount > limit:
                raise ValueError(f"the schema is over the limit of {limit} {what}")
        pending += [(child, depth + 1, unevaluated) for child in subschemas(node)]
        if isinstance(reference := node.get("$ref"), str):
            # What it points at may lie under a keyword that this walk does not know.
            pending.append((resolve_pointer(root, reference), 1, 0))
