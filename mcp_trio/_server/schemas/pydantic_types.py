"""Shapes for what only pydantic understands. Imported once an author's type has shown a need."""

from typing import Any

import msgspec
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from ...types import JsonObject
from .problems import MAX_PROBLEMS, Mismatch, place
from .shape import Shape

# Lax validation would make 1 of `true`, and NaN of "nan".
_LOSSY_WHEN_LAX = frozenset({"int_type", "float_type", "bool_type"})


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
                if any(fault["type"] in _LOSSY_WHEN_LAX for fault in _faults(error)):
                    raise
                return adapter.validate_json(data)
        except pydantic.ValidationError as error:
            faults = _faults(error)[:MAX_PROBLEMS]
            raise Mismatch(*((place(fault["loc"]), fault["msg"]) for fault in faults)) from None

    return Shape(msgspec.Raw, schema, finish), definitions


def _faults(error: pydantic.ValidationError) -> list[Any]:
    return error.errors(include_url=False, include_context=False, include_input=False)
