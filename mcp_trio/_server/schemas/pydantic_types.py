"""Shapes for what only pydantic understands. Imported once an author's type has shown a need."""

from typing import Any

import msgspec
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from ..._protocol.errors import place
from ...types import JsonObject
from .problems import MAX_PROBLEMS, Mismatch
from .shape import Shape

# Lax validation would make 1 of `true`, and NaN of "nan".
_LOSSY_WHEN_LAX = frozenset({"int_type", "float_type", "bool_type"})


class _Fault(msgspec.Struct, gc=False):
    type: str
    loc: tuple[str | int, ...]
    msg: str


class _Untitled(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def pydantic_shape(annotation: Any, *, output: bool) -> tuple[Shape, dict[str, JsonObject]]:
    """The shape of `annotation`, and the definitions that its schema refers to."""
    try:
        adapter = pydantic.TypeAdapter(annotation)
        schema = adapter.json_schema(
            mode="serialization" if output else "validation", schema_generator=_Untitled
        )
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise TypeError(error.message) from error
    definitions = schema.pop("$defs", {})
    for titled in (schema, *definitions.values()):
        titled.pop("title", None)

    def finish(raw: msgspec.Raw) -> Any:
        data = bytes(raw)
        try:
            try:
                return adapter.validate_json(data, strict=True)
            except pydantic.ValidationError as error:
                # Behind a "before" validator, strict mode refuses even a date written as text.
                if any(fault.type in _LOSSY_WHEN_LAX for fault in _faults(error)):
                    raise
                return adapter.validate_json(data)
        except pydantic.ValidationError as error:
            faults = _faults(error)[:MAX_PROBLEMS]
            raise Mismatch(*((place(fault.loc), fault.msg) for fault in faults)) from None

    return Shape(msgspec.Raw, schema, finish), definitions


def _faults(error: pydantic.ValidationError) -> list[_Fault]:
    """pydantic reports every fault in a value, and as JSON that costs the least."""
    report = error.json(include_url=False, include_context=False, include_input=False)
    return msgspec.json.decode(report, type=list[_Fault])
