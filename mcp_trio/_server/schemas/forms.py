"""Types as elicitation forms, whose schemas allow only flat objects of simple fields."""

import math
from typing import Any

from ..._protocol.codec import decode, encode
from ..._protocol.json_schema import OwnSchema
from ...types import JsonObject
from .binder import Reader, bind, enforcing
from .problems import InvalidArguments
from .publish import publish
from .records import make_field, stand_in
from .translate import Translator

_COMMON = ("type", "title", "description", "default")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "format", "enum", "oneOf"),
    "number": ("minimum", "maximum"),
    "integer": ("minimum", "maximum"),
    "boolean": (),
    "array": ("minItems", "maxItems", "items"),
}
_FORMATS = ("email", "uri", "date", "date-time")
# An answer is read on the event loop, and each item of a list may take a step in Python.
_MAX_LIST_LENGTH = 65_536


class Form:
    """The `schema` to ask with. A rule that a form cannot show is still enforced by `read`."""

    def __init__(self, kind: Any) -> None:
        self._read: Reader
        if isinstance(kind, dict):
            self._read = enforcing(OwnSchema(kind, "the form's schema"), decode)
            if kind.get("type") != "object" or "properties" not in kind:
                raise TypeError('a form\'s schema needs "type": "object" and "properties"')
            for name, field in kind["properties"].items():
                _restricted(name, field)
            self.schema: JsonObject = kind
            return
        translator = Translator()
        shape = translator.shape(kind)
        schema = publish(shape.schema, translator.definitions, inline_refs=True)
        if "properties" in schema:
            self._read = shape.reader()
        else:
            fields = [make_field("value", kind)]
            shape = translator.record(fields, stand_in("Answer", fields), _sole, {}, "field")
            schema = publish(shape.schema, translator.definitions, inline_refs=True)
            self._read = shape.reader()
        properties = {name: _restricted(name, each) for name, each in schema["properties"].items()}
        self.schema = {"type": "object", "properties": properties}
        if "required" in schema:
            self.schema["required"] = schema["required"]

    def read(self, content: JsonObject | None) -> Any:
        """The answer as a value of the form's type. Raises `InvalidArguments`."""
        content = content or {}
        for name, field in self.schema["properties"].items():
            value = content.get(name) if field.get("type") == "array" else None
            if isinstance(value, list | str) and len(value) > _MAX_LIST_LENGTH:
                raise InvalidArguments(f"`{name}`: its length is over {_MAX_LIST_LENGTH}")
        return bind(self._read, encode(content), self.schema, "text")


def _sole(value: Any) -> Any:
    return value


def _restricted(name: str, field: Any) -> JsonObject:
    """`field` with only the keywords that a form may have."""
    field = dict(field) if isinstance(field, dict) else {}
    present = [member for member in field.get("anyOf", ()) if member != {"type": "null"}]
    if len(present) == 1:
        field = present[0] | field
    if "const" in field:
        field["enum"] = [field["const"]]
    kind = field.get("type")
    items = field.get("items", {})
    if not isinstance(kind, str) or kind not in _KEYWORDS:
        raise TypeError(f"form field {name!r} must be a string, a number, a boolean or an enum")
    if kind != "string" and "enum" in field:
        raise TypeError(f"form field {name!r} offers choices, so they must be strings")
    if kind == "array" and "anyOf" not in items:
        if items.get("type") != "string" or "enum" not in items:
            raise TypeError(f"form field {name!r} is a list, so its items must be string choices")
        field["items"] = {"type": "string", "enum": items["enum"]}
    if field.get("format") not in _FORMATS:
        field.pop("format", None)
    if (low := field.get("exclusiveMinimum")) is not None:
        field["minimum"] = math.floor(low) + 1 if kind == "integer" else low
    if (high := field.get("exclusiveMaximum")) is not None:
        field["maximum"] = math.ceil(high) - 1 if kind == "integer" else high
    return {key: field[key] for key in (*_COMMON, *_KEYWORDS[kind]) if key in field}
