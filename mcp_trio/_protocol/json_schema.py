"""JSON Schema validation, with jsonschema-rs, which is imported only when a schema needs it.

A reference never leads outside its schema: nothing is fetched, and no file is read.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from ..types import JsonObject
from .codec import encode
from .errors import quoted

MAX_DEPTH = 32
MAX_SUBSCHEMAS = 4096
MAX_PATTERN_LENGTH = 4096
MAX_PATTERNS = 256  # one can take tens of milliseconds to compile
MAX_BACKTRACKS = 10_000
MAX_NESTED_UNEVALUATED = 6  # each one can multiply the work by 2.6

# Within these, compiling and checking each take a tenth of a second or two at worst.
_QUICK_WORK = 2**25  # a value's bytes, times the passes over them
_UNBOUNDED = _QUICK_WORK + 1
_QUICK_BYTES = 2**16  # of a schema, and of each compiled pattern
_QUICK_PATTERN_CHARACTERS = 2048
_NEVER_QUICK = re.compile(
    rb'"unevaluated|"\$(id|dynamicRef|recursiveRef)"|"id":"'  # what `_passes` cannot follow
    rb'|\(\?[-a-zA-Z]|\\[pP]|"regex"'  # flags and Unicode classes, which are slow to compile
)
_SLOW_KEYWORDS = {"multipleOf": 1000, "uniqueItems": 16}  # in passes

_BACKTRACKING = re.compile(r"\(\?<?[=!]|\\[1-9bBk]|[)}]\{")  # a repeated group can cost as much
_REPEATS = re.compile(r"([0-9]{1,9}),?\}")

# Keywords whose members are not each tried on the whole value.
_NOT_IN_TURN = frozenset({"properties", "required", "$defs", "definitions", "default", "examples"})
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

    It gives only a verdict, because explaining one can take exponential time.
    """

    def __init__(self, schema: JsonObject) -> None:
        _survey(schema)
        self._validator = _compile(schema, "the schema")

    def is_valid(self, value: Any) -> bool:
        try:
            return bool(self._validator.is_valid(value))
        except (ValueError, RecursionError):  # it is nested too deeply to check
            return False


class QuickSchema:
    """A peer's schema, for an event loop: it does only the work that is sure to be quick."""

    def __init__(self, schema: JsonObject) -> None:
        self.json = encode(schema)
        self._max_bytes = -1
        if len(self.json) <= _QUICK_BYTES and not _NEVER_QUICK.search(self.json):
            with suppress(ValueError, RecursionError):
                characters = sum(map(len, _survey(schema)))
                max_bytes = _QUICK_WORK // _passes(schema, schema, {})
                if max_bytes and characters <= _QUICK_PATTERN_CHARACTERS:
                    self._validator = _compile(schema, "the schema", _QUICK_BYTES)
                    self._max_bytes = max_bytes

    def is_valid(self, value: Any, size: int) -> bool | None:
        """`None` if there is no quick verdict on a value that has `size` bytes as JSON."""
        return bool(self._validator.is_valid(value)) if size <= self._max_bytes else None


def _compile(schema: JsonObject, label: str, pattern_bytes: int | None = None) -> Any:
    import jsonschema_rs

    # The linear engine has no lookahead, which the patterns of common generators need.
    patterns = jsonschema_rs.FancyRegexOptions(
        backtrack_limit=MAX_BACKTRACKS, size_limit=pattern_bytes
    )
    try:
        return jsonschema_rs.validator_for(
            schema, offline=True, pattern_options=patterns, mask="the value"
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        where = "/".join(map(str, getattr(error, "instance_path", ())))
        reason = quoted(str(error).partition("\n")[0])
        raise ValueError(f"{label} is invalid at {quoted('#/' + where)}: {reason}") from None


def _survey(root: JsonObject) -> set[str]:
    """A schema's patterns. `ValueError` names a limit that it breaks."""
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
        if isinstance(reference := node.get("$ref"), str):
            # What it points at may lie under a keyword that this walk does not know.
            pending.append((resolve_pointer(root, reference), 1, 0))
    return patterns


def _passes(node: Any, root: JsonObject, known: dict[int, int]) -> int:
    """About how often checking may go over one part of a value. Recursion has no such bound."""
    if not isinstance(node, dict):
        return 1 if isinstance(node, bool) else _UNBOUNDED
    if id(node) in known:
        return known[id(node)]
    known[id(node)] = _UNBOUNDED
    rules = {keyword: rule for keyword, rule in node.items() if keyword not in _NOT_IN_TURN}
    if isinstance(choices := rules.get("enum"), list) and set(map(type, choices)) == {str}:
        del rules["enum"]  # strings alone are looked up
    inner, members = subschemas(rules), subschemas({"properties": node.get("properties")})
    if isinstance(reference := node.get("$ref"), str):
        inner.append(resolve_pointer(root, reference))
    known[id(node)] = (
        1
        + max((_passes(member, root, known) for member in members), default=0)
        + sum(_passes(each, root, known) for each in inner)
        + sum(len(rule) for rule in rules.values() if isinstance(rule, list | dict))
        + sum(passes for keyword, passes in _SLOW_KEYWORDS.items() if keyword in node)
        + sum(map(_pattern_passes, _patterns(node)))
    )
    return known[id(node)]


def _pattern_passes(pattern: str) -> int:
    if _BACKTRACKING.search(pattern):
        return MAX_BACKTRACKS
    return len(pattern) + 2 * sum(map(int, _REPEATS.findall(pattern)))


def _patterns(node: JsonObject) -> list[str]:
    keyed = node.get("patternProperties")
    found = [node.get("pattern"), *(keyed if isinstance(keyed, dict) else ())]
    return [pattern for pattern in found if isinstance(pattern, str)]
