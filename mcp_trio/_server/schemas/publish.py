"""The last pass over a generated schema, which puts it in the form that most hosts can read."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from ..._protocol.json_schema import map_subschemas, subschemas
from ..._protocol.mirror import ANNOTATION
from ...types import JsonObject

DEFINITIONS = "#/$defs/"

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_NULL = {"type": "null"}


def json_type(value: object) -> str:
    return _JSON_TYPES[type(value)]


def with_references(schema: JsonObject, names: dict[str, str]) -> JsonObject:
    """A copy of `schema` whose references go to the definitions' new names."""
    schema = map_subschemas(schema, lambda child: with_references(child, names))
    if (name := _target(schema)) in names:
        schema["$ref"] = DEFINITIONS + names[name]
    return schema


def publish(
    root: JsonObject, definitions: dict[str, JsonObject], *, inline_refs: bool, output: bool = False
) -> JsonObject:
    """A complete schema that shares no part with another. Its root is never a reference."""
    kept: dict[str, JsonObject] = {}

    def reaches(name: str, test: Callable[[JsonObject], bool]) -> bool:
        seen, pending = {name}, [definitions[name]]
        while pending:
            if test(node := pending.pop()):
                return True
            pending += subschemas(node)
            if (target := _target(node)) in definitions and target not in seen:
                seen.add(target)
                pending.append(definitions[target])
        return False

    def is_inlined(name: str) -> bool:
        # A client finds a header's annotation only by following `properties`.
        wanted = inline_refs or reaches(name, lambda node: ANNOTATION in node)
        return wanted and not reaches(name, lambda node: _target(node) == name)

    def expand(node: JsonObject) -> JsonObject:
        node = definitions[_target(node)] | _without(node, "$ref")
        return visit(node)

    def visit(node: JsonObject) -> JsonObject:
        if (name := _target(node)) in definitions:
            if is_inlined(name):
                return expand(node)
            if name not in kept:
                kept[name] = {}
                kept[name] = visit(definitions[name])
        return _simplified(map_subschemas(node, visit), output)

    schema = expand(root) if _target(root) in definitions else visit(root)
    return schema | {"$defs": kept} if kept else schema


def _simplified(node: JsonObject, output: bool) -> JsonObject:
    node.pop("discriminator", None)  # OpenAPI's keyword, which points into the definitions
    # An argument that defaults to null is left out to say null, so it needs no union.
    omittable = not output and node.get("default", ...) is None
    if omittable:
        del node["default"]
    if _NULL not in node.get("anyOf", ()):
        return node
    others: list[JsonObject] = [member for member in node["anyOf"] if member != _NULL]
    rest = _without(node, "anyOf")
    if omittable:
        return (others[0] if len(others) == 1 else {"anyOf": others}) | rest
    if len(others) == 1 and ANNOTATION in (merged := others[0] | rest) and "type" in merged:
        if "enum" in merged:
            merged["enum"] = [*merged["enum"], None]
        return merged | {"type": [merged["type"], "null"]}
    return node


def _target(node: JsonObject) -> str:
    reference: str = node.get("$ref", "")
    return reference.removeprefix(DEFINITIONS)


def _without(node: JsonObject, keyword: str) -> dict[str, Any]:
    return {key: value for key, value in node.items() if key != keyword}
