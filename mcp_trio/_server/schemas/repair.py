"""The slow path, for arguments that did not decode: mend what loses nothing, explain the rest.

It works from the JSON Schema alone, so it treats every kind of type alike. It visits each value
once, and never tries one alternative of a union after another.
"""

from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from typing import Any, Literal

import msgspec

from ..._protocol.errors import place, problem, quoted
from ..._protocol.json_schema import resolve_pointer
from ...types import JsonObject
from .problems import MAX_PROBLEMS, listed
from .publish import json_type

Leniency = Literal["strict", "json", "text"]

_SHORT_ARRAY = 16
_MAX_WHOLE_DIGITS = 309  # of the largest float
_NEVER_NULL_FORMATS = ("date", "date-time", "time", "duration", "decimal", "uuid")
_SPELLINGS = {"True": True, "False": False, "TRUE": True, "FALSE": False, "None": None}
_BLANKS = {"strict": (None,), "json": (None, "null", "None"), "text": (None, "null", "None", "")}
_UNFIT: Any = object()

# Decimals keep each number exactly as it was written.
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


class _Hopeless(Exception):
    """There are more problems than a message would show."""


class _Options:
    """The alternatives that one schema allows, with references and unions flattened."""

    def __init__(self, members: list[JsonObject]) -> None:
        self.members = members
        self.by_type: dict[str, list[JsonObject]] = {}
        for member in members:
            for kind in _types(member):
                self.by_type.setdefault(kind, []).append(member)
        self._picky = any(member.keys() & {"enum", "const", "format"} for member in members)

    def fitting(self, value: Any) -> list[JsonObject]:
        members = self.by_type.get(json_type(value), [])
        if not self._picky:
            return members
        return [member for member in members if _allows(member, value)]


class Repair:
    """One attempt at mending `data`, which leaves `problems` at some `places`.

    "strict" only reads 1.0 as 1, and null as absent. "json" also reads JSON sent as text. "text" is
    for values that can only be text: an empty one is absent, and commas separate items.

    If `focus` is a place inside a long array, that array's other items are skipped.
    """

    def __init__(
        self, data: bytes | msgspec.Raw, schema: JsonObject, leniency: Leniency, focus: str = ""
    ) -> None:
        self.problems: list[str] = []
        self.places: list[str] = []
        self.skipped_items = False
        self._focus = focus
        self._root = schema
        self._leniency = leniency
        self._path: list[str | int] = []
        self._options: dict[int, _Options] = {}
        self._value = _decode(data)
        try:
            self._value = self._mend(self._value, schema)
        except _Hopeless:
            pass

    def encode(self) -> bytes:
        return _encode(self._value)

    def _mend(self, value: Any, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return value
        options = self._options_of(schema)
        if not (members := options.fitting(value)):
            converted = self._convert(value, options)
            if converted is _UNFIT:
                expected = " or ".join(dict.fromkeys(map(_expectation, options.members)))
                self._report(f"expected {expected}, got {_shown(value)}")
                return value
            members = options.fitting(value := converted)
        if isinstance(value, dict):
            member = max(members, key=partial(_likeness, value)) if members[1:] else members[0]
            self._mend_keys(value, member)
            properties, other = member.get("properties", {}), member.get("additionalProperties")
            if "patternProperties" in member:
                other = None
            for key, item in value.items():
                self._path.append(key)
                value[key] = self._mend(item, properties.get(key, other))
                self._path.pop()
        elif isinstance(value, list):
            first, rest = members[0].get("prefixItems", ()), members[0].get("items")
            for index in self._indexes_to_visit(len(value)):
                self._path.append(index)
                value[index] = self._mend(
                    value[index], first[index] if index < len(first) else rest
                )
                self._path.pop()
        return value

    def _indexes_to_visit(self, length: int) -> Sequence[int]:
        if length > _SHORT_ARRAY and self._focus.startswith(start := f"{place(self._path)}["):
            index = self._focus.removeprefix(start).partition("]")[0]
            if index.isdecimal() and int(index) < length:
                self.skipped_items = True
                return [int(index)]
        return range(length)

    def _mend_keys(self, value: JsonObject, schema: JsonObject) -> None:
        properties, required = schema.get("properties", {}), schema.get("required", ())
        closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
        if closed and (unknown := [key for key in value if key not in properties]):
            valid = f"the valid names are {listed(properties)}" if properties else "none is taken"
            noun = "field" if self._path else "argument"
            self._report(f"unknown {noun} {listed(unknown[:3])}: {valid}")
        for key, child in properties.items():
            if not isinstance(child, dict):
                continue
            if key not in value:
                if key in required:
                    expected = " or ".join(map(_expectation, self._options_of(child).members))
                    self._report(f"required, but missing (expected {expected})", key)
            elif key not in required and self._means_absent(value[key], self._options_of(child)):
                del value[key]

    def _means_absent(self, value: Any, options: _Options) -> bool:
        blank = value in _BLANKS[self._leniency]
        return blank and not options.fitting(value) and self._convert(value, options) is _UNFIT

    def _convert(self, value: Any, options: _Options) -> Any:
        if isinstance(value, str) and self._leniency != "strict":
            text, value = value, _parsed(value)
            may_split = self._leniency == "text" and "array" in options.by_type and text
            if may_split and (value is _UNFIT or not options.fitting(value)):
                value = [item.strip() for item in text.split(",")]
        if isinstance(value, Decimal) and not options.fitting(value):
            whole = value.adjusted() < _MAX_WHOLE_DIGITS and value == value.to_integral_value()
            value = int(value) if whole else _UNFIT
        return value if value is not _UNFIT and options.fitting(value) else _UNFIT

    def _options_of(self, schema: JsonObject) -> _Options:
        if (options := self._options.get(id(schema))) is None:
            options = self._options[id(schema)] = _Options(self._flattened(schema, set()))
        return options

    def _flattened(self, schema: Any, followed: set[str]) -> list[JsonObject]:
        if not isinstance(schema, dict):
            return [{}] if schema else []
        if "type" in schema:
            return [schema]
        if reference := schema.get("$ref"):
            if reference in followed:
                return []
            followed.add(reference)
            target = resolve_pointer(self._root, reference)
            return self._flattened(True if target is None else target, followed)
        if members := schema.get("anyOf") or schema.get("oneOf"):
            return [each for member in members for each in self._flattened(member, followed)]
        return [schema]

    def _report(self, text: str, *keys: str) -> None:
        self.places.append(place([*self._path, *keys]))
        self.problems.append(problem(self.places[-1], text))
        if len(self.problems) == MAX_PROBLEMS:
            raise _Hopeless


def _parsed(text: str) -> Any:
    try:
        value = _SPELLINGS[text] if text in _SPELLINGS else _decode(text)
    except (msgspec.DecodeError, ArithmeticError, RecursionError):
        return _UNFIT
    return _UNFIT if isinstance(value, str) else value


def _types(schema: JsonObject) -> list[str]:
    kinds = schema.get("type", ["null", "boolean", "number", "string", "array", "object"])
    kinds = [kinds] if isinstance(kinds, str) else kinds
    return [*kinds, "integer"] if "number" in kinds else kinds


def _choices(schema: JsonObject) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _allows(schema: JsonObject, value: Any) -> bool:
    if (choices := _choices(schema)) is not None:
        return (float(value) if isinstance(value, Decimal) else value) in choices
    return value not in ("null", "") or schema.get("format") not in _NEVER_NULL_FORMATS


def _likeness(value: JsonObject, schema: JsonObject) -> tuple[bool, int]:
    """How well an object suits one member of a union: by its tags, then by its keys."""
    known = {k: child for k, child in schema.get("properties", {}).items() if k in value}
    tags_agree = all(_allows(c, value[k]) for k, c in known.items() if isinstance(c, dict))
    return tags_agree, len(known) - sum(key not in value for key in schema.get("required", ()))


def _expectation(schema: JsonObject) -> str:
    if (choices := _choices(schema)) is not None:
        return f"one of {listed(choices)}"
    kinds = schema.get("type", "any value")
    expected = kinds if isinstance(kinds, str) else " or ".join(kinds)
    return f"{expected} ({schema['format']})" if "format" in schema else expected


def _shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return f"an {json_type(value)}"
    return quoted(value, 60) if isinstance(value, str) else _encode(value)[:60].decode()
