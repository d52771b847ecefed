"""The shapes of types that contain no others, and the bounds that can be put on a shape."""

import datetime
import decimal
import enum
import functools
import typing
import uuid
from typing import Annotated, Any, Literal

import msgspec

from ..._protocol.encoding import to_plain
from ...types import JsonObject
from .problems import Mismatch
from .publish import json_type
from .shape import Shape, construct

_BASE64 = {"type": "string", "contentEncoding": "base64"}
SCALARS: dict[Any, JsonObject] = {
    Any: {},
    None: {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: {"type": "string"},
    bytes: _BASE64,
    bytearray: _BASE64,
    datetime.date: {"type": "string", "format": "date"},
    datetime.datetime: {"type": "string", "format": "date-time"},
    datetime.time: {"type": "string", "format": "time"},
    datetime.timedelta: {"type": "string", "format": "duration"},
    decimal.Decimal: {"type": "string", "format": "decimal"},
    uuid.UUID: {"type": "string", "format": "uuid"},
}
_RULE_KEYWORDS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
    "pattern": "pattern",
}
_LENGTH_UNITS = {"string": "Length", "array": "Items", "object": "Properties"}


def scalar(kind: Any, *, output: bool) -> Shape:
    if kind is decimal.Decimal:
        # msgspec would also take a number, which a result's schema does not allow.
        return Shape(str, SCALARS[kind]) if output else Shape(kind, SCALARS[kind], _finite)
    if output and kind in (datetime.datetime, datetime.time, datetime.timedelta):
        # Some clients assert formats, and these allow no naive time or fraction of a duration.
        return Shape(kind, SCALARS[str])
    return Shape(kind, SCALARS[kind])


def _finite(number: decimal.Decimal) -> decimal.Decimal:
    if not number.is_finite():
        raise Mismatch(("", "expected a finite number"))
    return number


def literal(annotation: Any) -> Shape:
    values = typing.get_args(annotation)
    members = {getattr(value, "value", value): value for value in values}
    wire = typing.cast(Any, Literal)[*members]
    msgspec.json.Decoder(wire)  # refuses what is not a valid literal
    has_enums = any(isinstance(value, enum.Enum) for value in values)
    return Shape(wire, enumeration(list(members)), members.get if has_enums else None)


def enum_shape(kind: type[enum.Enum]) -> Shape:
    if issubclass(kind, enum.Flag):
        return Shape(kind, SCALARS[int])
    values = [member.value for member in kind]
    if set(map(type, values)) in ({str}, {int}):
        return Shape(kind, enumeration(values))
    return Shape(Any, enumeration(values), functools.partial(construct, kind))


def enumeration(values: list[Any]) -> JsonObject:
    kinds = list(dict.fromkeys(map(json_type, values := to_plain(values))))
    return {"type": kinds[0] if len(kinds) == 1 else kinds, "enum": values}


def constrained(shape: Shape, rules: dict[str, Any]) -> Shape:
    meta = msgspec.Meta(**rules)
    # Only the outer type matters here, and what it contains may be incomplete.
    outer = shape.wire.__origin__ if hasattr(shape.wire, "__origin__") else shape.wire
    msgspec.json.Decoder(Annotated[outer, meta])
    schema = dict(shape.schema)
    for rule, value in rules.items():
        if rule in _RULE_KEYWORDS:
            schema[_RULE_KEYWORDS[rule]] = value
        elif rule != "tz":
            length = 4 * -(-value // 3) if "contentEncoding" in schema else value
            schema[rule[:3] + _LENGTH_UNITS[schema["type"]]] = length
    return Shape(Annotated[shape.wire, meta], schema, shape.finish)
