"""From annotations to shapes: one walk gives the schema, the wire type and the finishing step."""

import collections
import collections.abc as abc
import enum
import functools
import itertools
import pathlib
import re
import sys
import types
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from ..._protocol.encoding import to_plain
from ...types import JsonObject
from .docstrings import parse_docstring
from .metadata import Metadata, read_metadata
from .publish import DEFINITIONS, with_references
from .records import (
    Field,
    finish_record,
    finish_records,
    is_record,
    layout,
    record_fields,
    stand_in,
)
from .scalars import SCALARS, constrained, enum_shape, enumeration, literal, scalar
from .shape import Shape, construct, finish_items, finish_values, union

_ARRAYS: dict[Any, Any] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    frozenset: frozenset,
    tuple: tuple,
}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping, collections.OrderedDict)

_Bindings = dict[Any, Any]  # type variables to their types


def union_members(annotation: Any) -> tuple[Any, ...]:
    """The alternatives of a union, or else the one type."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


class Translator:
    """Makes the shapes of one schema, and collects the definitions that they refer to.

    With `output`, schemas say how values are written, and wire types serve only to check them.
    """

    def __init__(self, *, output: bool = False) -> None:
        self.definitions: dict[str, JsonObject] = {}
        self._output = output
        self._named: dict[Any, Shape] = {}

    def shape(self, annotation: Any, metadata: Sequence[object] = ()) -> Shape:
        """Raises `TypeError` if JSON cannot stand for the type."""
        if annotation is types.NoneType:
            annotation = None
        origin = typing.get_origin(annotation)
        if origin is Annotated:
            return self.shape(annotation.__origin__, (*annotation.__metadata__, *metadata))
        if metadata:
            return self._annotated(annotation, read_metadata(metadata))
        if origin is None and isinstance(annotation, abc.Hashable) and annotation in SCALARS:
            return scalar(annotation, output=self._output)
        return self._compound(annotation, origin or annotation, typing.get_args(annotation))

    def record(
        self,
        fields: Sequence[Field],
        struct: Any,
        build: Callable[..., Any],
        descriptions: dict[str, str],
        label: str,
    ) -> Shape:
        """The shape of an object with `fields`, decoded as `struct` and finished by `build`."""
        shapes, properties = [], {}
        for field in fields:
            try:
                shapes.append(shape := self.shape(field.annotation))
            except (TypeError, ValueError, NameError) as error:
                raise TypeError(f"{label} {field.name!r}: {error}") from error
            properties[field.key] = _property(field, shape.schema, descriptions.get(field.name))
        struct.__annotations__ = {
            slot: shape.wire for slot, shape in zip(struct.__struct_fields__, shapes, strict=True)
        }
        required = [field.key for field in fields if field.required]
        config = struct.__struct_config__
        if config.tag is not None:
            properties = {config.tag_field: enumeration([config.tag]), **properties}
            required.insert(0, config.tag_field)
        schema: JsonObject
        if config.array_like:
            schema = _fixed_array(list(properties.values()), len(required))
        else:
            schema = {"type": "object", "properties": properties}
            if required:
                schema["required"] = required
            if config.forbid_unknown_fields:
                schema["additionalProperties"] = False
        finishes = [shape.finish for shape in shapes]
        if self._output and not any(finishes):
            return Shape(struct, schema)
        return Shape(
            struct,
            schema,
            finish_record(build, fields, finishes),
            finish_records(build, fields, shapes),
        )

    def _compound(self, annotation: Any, kind: Any, arguments: tuple[Any, ...]) -> Shape:
        if kind in (typing.Union, types.UnionType):
            return self._union(annotation, [a for a in arguments if a is not msgspec.UnsetType])
        if kind is Literal:
            return literal(annotation)
        if kind is tuple and annotation not in (tuple, typing.Tuple) and arguments[-1:] != (...,):  # noqa: UP006
            items = [self.shape(argument) for argument in arguments]
            finishes = [item.finish for item in items]
            return Shape(
                types.GenericAlias(tuple, tuple(item.wire for item in items)),
                _fixed_array([item.schema for item in items], len(items)),
                finish_items(tuple, finishes) if any(finishes) else None,
            )
        if isinstance(kind, type):
            if kind in _ARRAYS:
                return self._array(_ARRAYS[kind], self.shape(arguments[0] if arguments else Any))
            if kind in _MAPPINGS:
                return self._mapping(*map(self.shape, arguments or (str, Any)))
            if _is_pydantic(kind):
                return self._pydantic(annotation)
            if issubclass(kind, enum.Enum):
                shape = enum_shape(kind)
                return shape._replace(schema=shape.schema | _description(kind))
            if is_record(kind):
                return self._named.get(annotation) or self._class(annotation, kind, arguments)
            if issubclass(kind, pathlib.PurePath):
                finish = None if self._output else functools.partial(construct, kind)
                return Shape(str, {"type": "string", "format": "path"}, finish)
        if kind is object or kind is typing.LiteralString:
            return self.shape(Any if kind is object else str)
        if isinstance(kind, TypeVar):
            return self.shape(kind.__bound__ or Any)
        if isinstance(kind, typing.NewType):
            return self.shape(kind.__supertype__)
        if kind is typing.Final:
            return self.shape(arguments[0])
        if type(kind).__name__ == "TypeAliasType":
            return self._named.get(annotation) or self._alias(annotation, kind, arguments)
        raise TypeError(f"{annotation!r} has no JSON form")

    def _annotated(self, annotation: Any, metadata: Metadata) -> Shape:
        members = union_members(annotation)
        if metadata.validators:
            # Plain bounds need no pydantic, which is slower and does not know every type.
            if not (plain := read_metadata(metadata.validators)).validators:
                try:
                    rules = plain.rules | metadata.rules
                    return self._annotated(annotation, Metadata(metadata.notes, rules))
                except (TypeError, ValueError):
                    pass
            if metadata.rules:
                metadata.validators.append(sys.modules["pydantic"].Field(**metadata.rules))
            shape = self._pydantic(Annotated[annotation, *metadata.validators])
        elif not metadata.rules:
            shape = self.shape(annotation)
        elif len(members) > 1:
            meta = [msgspec.Meta(**metadata.rules)]
            shape = union([self.shape(m, () if m is types.NoneType else meta) for m in members])
        else:
            shape = constrained(self.shape(annotation), metadata.rules)
        return shape._replace(schema=shape.schema | to_plain(metadata.notes))

    def _union(self, annotation: Any, members: list[Any]) -> Shape:
        if sum(map(_is_pydantic, members)) > 1:
            return self._pydantic(annotation)  # it picks the closest of several models
        shapes = [self.shape(member) for member in members]
        return union(shapes) if len(shapes) > 1 else shapes[0]

    def _array(self, kind: Any, item: Shape) -> Shape:
        schema: JsonObject = {"type": "array", "items": item.schema}
        if kind in (set, frozenset) and not self._output:
            schema["uniqueItems"] = True
        if self._output:
            kind = list
        if item.finish:
            return Shape(types.GenericAlias(list, item.wire), schema, item.array_finisher(kind))
        return Shape(kind[item.wire, ...] if kind is tuple else kind[item.wire], schema)

    def _mapping(self, key: Shape, value: Shape) -> Shape:
        if key.finish or key.schema.get("type") in ("array", "boolean", "null"):
            raise TypeError("the keys of a mapping must be strings, numbers, dates or enums")
        schema: JsonObject = {"type": "object"}
        if value.schema:
            schema["additionalProperties"] = value.schema
        if key.schema.get("type") == "string" and len(key.schema) > 1:
            schema["propertyNames"] = key.schema
        wire = types.GenericAlias(dict, (key.wire, value.wire))
        return Shape(wire, schema, value.finish and finish_values(value.finish))

    def _class(self, annotation: Any, cls: Any, arguments: tuple[Any, ...]) -> Shape:
        bindings = _bindings(cls, arguments)
        fields = [
            field._replace(annotation=_substitute(field.annotation, bindings))
            for field in record_fields(cls, output=self._output)
        ]
        options = layout(cls)
        closed = not self._output or options["array_like"]
        struct = stand_in(cls.__name__, fields, forbid_unknown_fields=closed, **options)
        name, reference = self._reserve(cls.__name__)
        # A field that refers back to the class is translated before the class is complete.
        finish_later = None if self._output else lambda value: shape.finish(value)  # type: ignore[misc]
        self._named[annotation] = Shape(struct, reference, finish_later)
        descriptions = parse_docstring(cls.__doc__)[1]
        shape: Shape = self.record(fields, struct, cls, descriptions, f"{cls.__name__}'s field")
        self.definitions[name] = shape.schema | _description(cls)
        self._named[annotation] = shape._replace(schema=reference)
        return self._named[annotation]

    def _alias(self, annotation: Any, alias: Any, arguments: tuple[Any, ...]) -> Shape:
        name, reference = self._reserve(alias.__name__)
        reader = functools.cache(lambda: shape.reader())
        self._named[annotation] = Shape(msgspec.Raw, reference, lambda raw: reader()(raw))
        bindings = dict(zip(alias.__type_params__, arguments, strict=False))
        shape: Shape = self.shape(_substitute(alias.__value__, bindings))
        self.definitions[name] = shape.schema
        self._named[annotation] = shape
        return shape

    def _pydantic(self, annotation: Any) -> Shape:
        if "pydantic" not in sys.modules:
            raise TypeError(f"only pydantic can enforce {annotation!r}, and it is not imported")
        from .pydantic_types import pydantic_shape

        shape, definitions = pydantic_shape(annotation, output=self._output)
        name = _definition_name(getattr(annotation, "__name__", ""))
        if (
            isinstance(annotation, type)
            and "properties" in shape.schema
            and name not in definitions
        ):
            definitions[name] = shape.schema
            shape = shape._replace(schema={"$ref": DEFINITIONS + name})
        same = all(self.definitions.get(name, new) == new for name, new in definitions.items())
        names = {name: name if same else self._reserve(name)[0] for name in definitions}
        for name, definition in definitions.items():
            self.definitions[names[name]] = with_references(definition, names)
        return shape._replace(schema=with_references(shape.schema, names))

    def _reserve(self, wanted: str) -> tuple[str, JsonObject]:
        """An unused name for a definition, and a reference to it."""
        wanted = _definition_name(wanted)
        names = (f"{wanted}{count if count > 1 else ''}" for count in itertools.count(1))
        name = next(name for name in names if name not in self.definitions)
        self.definitions[name] = {}
        return name, {"$ref": DEFINITIONS + name}


def _definition_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def _is_pydantic(kind: Any) -> bool:
    return hasattr(kind, "__get_pydantic_core_schema__") or hasattr(kind, "__pydantic_validator__")


def _bindings(cls: Any, arguments: tuple[Any, ...]) -> _Bindings:
    bindings = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
    for base in getattr(cls, "__orig_bases__", ()):
        if is_record(origin := typing.get_origin(base)):
            inherited = typing.get_args(_substitute(base, bindings))
            bindings = _bindings(origin, inherited) | bindings
    return bindings


def _substitute(annotation: Any, bindings: _Bindings) -> Any:
    if isinstance(annotation, TypeVar):
        return bindings.get(annotation, annotation)
    if bindings and typing.get_origin(annotation) and annotation.__parameters__:
        return annotation[*(bindings.get(each, each) for each in annotation.__parameters__)]
    return annotation


def _property(field: Field, schema: JsonObject, description: str | None) -> JsonObject:
    # A class's own description is about the type; the docstring's is about this use of it.
    if description and ("description" not in schema or isinstance(field.annotation, type)):
        schema = schema | {"description": description}
    if field.default is not msgspec.NODEFAULT:
        try:
            schema = schema | {"default": to_plain(field.default)}
        except (TypeError, ValueError):
            pass  # a sentinel, a factory or infinity
    return schema


def _fixed_array(items: list[JsonObject], required: int) -> JsonObject:
    schema = {"type": "array", "minItems": required, "maxItems": len(items)}
    if items:
        # `items` adds no rule here, but some hosts refuse an array without it.
        distinct = [item for i, item in enumerate(items) if item not in items[:i]]
        schema |= {"prefixItems": items, "items": distinct[0] if len(distinct) == 1 else {}}
    return schema


def _description(cls: type) -> JsonObject:
    text = parse_docstring(cls.__doc__)[0]
    generated = not text or text.startswith(f"{cls.__name__}(")
    return {} if generated else {"description": text}
