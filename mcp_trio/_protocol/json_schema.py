"""JSON Schema validation, with jsonschema-rs, which is imported only when a schema needs it.

A reference never leads outside its schema: nothing is fetched, and no file is read.
"""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from ..types import JsonObject
from .errors import quoted

MAX_DEPTH = 32
MAX_SUBSCHEMAS = 4096
MAX_PATTERN_LENGTH = 4096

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


def subschemas(schema: JsonObject) -> Iterator[JsonObject]:
    found: list[JsonObject] = []
    map_subschemas(schema, found.append)
    return iter(found)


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
        import jsonschema_rs

        patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=10_000)
        self._validator = _compile(schema, label, pattern_options=patterns, mask="the value")

    def first_fault(self, value: Any) -> tuple[list[str | int], str] | None:
        """Where `value` breaks the schema and how, in words that do not repeat it."""
        if self._validator.is_valid(value):
            return None
        try:
            self._validator.validate(value)
        except ValueError as error:
            return getattr(error, "instance_path", []), getattr(error, "message", str(error))
        return None


class PeerSchema:
    """A schema from a peer. `ValueError` says that it is invalid, too large or not whole."""

    def __init__(self, schema: JsonObject) -> None:
        import jsonschema_rs

        self._validator = _compile(
            schema, "the schema", pattern_options=jsonschema_rs.RegexOptions()
        )

    def is_valid(self, value: Any) -> bool:
        return bool(self._validator.is_valid(value))


def _compile(schema: JsonObject, label: str, **options: Any) -> Any:
    import jsonschema_rs

    try:
        return jsonschema_rs.validator_for(schema, offline=True, **options)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        reason = quoted(str(error).partition("\n")[0])
        raise ValueError(f"{label} is not a valid JSON Schema: {reason}") from None
