"""What `Annotated` can say about a value, whichever library's words it uses."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..._protocol.mirror import ANNOTATION
from ...types import JsonObject

_RULES = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length", "tz")
_NOTES = ("title", "description", "examples")


@dataclass(frozen=True, slots=True)
class Header:
    """Has clients repeat an argument in the HTTP header `Mcp-Param-<name>`, for gateways.

    Write `Annotated[str, Header("Region")]` on a parameter, or on a field of a parameter's type.
    The value must be a string, an integer or a boolean, and not inside a list or a union.
    """

    name: str

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> JsonObject:
        return {**handler(core_schema), ANNOTATION: self.name}


@dataclass(slots=True)
class Metadata:
    """The items of an `Annotated`, sorted by who must act on them."""

    notes: JsonObject = field(default_factory=dict)
    """Schema keywords that are only published."""
    rules: dict[str, Any] = field(default_factory=dict)
    """Arguments for `msgspec.Meta`."""
    validators: list[Any] = field(default_factory=list)
    """Items in pydantic's terms."""


def read_metadata(items: Iterable[object]) -> Metadata:
    found = Metadata()
    for item in items:
        if isinstance(item, str):
            found.notes["description"] = item
        elif isinstance(item, Header):
            found.notes[ANNOTATION] = item.name
        elif isinstance(item, msgspec.Meta):
            found.notes |= _given(item, _NOTES) | (item.extra_json_schema or {})
            found.rules |= _given(item, _RULES)
        elif (info := as_field_info(item)) is not None:
            found.notes |= _given(info, _NOTES)
            if isinstance(info.json_schema_extra, dict):
                found.notes |= info.json_schema_extra
            found.validators += info.metadata
            if info.discriminator:
                pydantic = sys.modules["pydantic"]
                found.validators.append(pydantic.Field(discriminator=info.discriminator))
        elif type(item).__module__ == "annotated_types" and (rules := _given(item, _RULES)):
            found.rules |= rules
        elif hasattr(item, "__get_pydantic_core_schema__") or (
            type(item).__module__.partition(".")[0] in ("pydantic", "annotated_types")
        ):
            found.validators.append(item)
    return found


def as_field_info(item: object) -> Any:
    """`item` if it came from `pydantic.Field`, otherwise `None`."""
    fields = sys.modules.get("pydantic.fields")
    return item if fields and isinstance(item, fields.FieldInfo) else None


def _given(item: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(item, name, None)) is not None}
