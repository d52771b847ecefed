"""Types with named fields, and the structs that stand in for them while JSON is decoded.

A stand-in refuses unknown keys, which msgspec cannot do for a dataclass or a `TypedDict`, and lets
a field have a type that msgspec does not know.
"""

import dataclasses
import typing
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import NODEFAULT, UNSET
from msgspec.structs import asdict, astuple

from .metadata import as_field_info
from .problems import Mismatch
from .shape import Finish, Shape, struct_layout


class Field(NamedTuple):
    name: str
    key: str
    annotation: Any
    required: bool
    default: Any = NODEFAULT
    """The default to publish."""
    fill: Callable[[], Any] | None = None
    """Makes the default, if the function or class would not supply it."""


def make_field(name: str, annotation: Any, default: Any = NODEFAULT) -> Field:
    """A field, with what any `pydantic.Field` in its annotation or default says."""
    if as_field_info(default) is not None:
        annotation, default = Annotated[annotation, default], NODEFAULT
    key, fill = name, None
    for item in getattr(annotation, "__metadata__", ()):
        if (info := as_field_info(item)) is not None:
            key = info.alias or key
            if default is NODEFAULT and not info.is_required():
                fill = info.default_factory or info.get_default
                default = NODEFAULT if info.default_factory else info.default
    return Field(name, key, annotation, default is NODEFAULT and not fill, default, fill)


def is_record(cls: Any) -> bool:
    return isinstance(cls, type) and (
        issubclass(cls, msgspec.Struct)
        or dataclasses.is_dataclass(cls)
        or _is_typed_dict(cls)
        or _is_named_tuple(cls)
    )


def record_fields(cls: Any, *, output: bool) -> list[Field]:
    hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    if _is_typed_dict(cls):
        return [_typed_dict_field(cls, name, hint) for name, hint in hints.items()]
    if _is_named_tuple(cls):
        return [
            make_field(name, hints.get(name, Any), cls._field_defaults.get(name, NODEFAULT))
            for name in cls._fields
        ]
    if issubclass(cls, msgspec.Struct):
        names, defaults = cls.__struct_fields__, cls.__struct_defaults__
        defaults = (NODEFAULT,) * (len(names) - len(defaults)) + defaults
        return [
            Field(name, key, hints[name], default is NODEFAULT, default)
            for name, key, default in zip(
                names, cls.__struct_encode_fields__, defaults, strict=True
            )
        ]
    fields = []
    for field in dataclasses.fields(cls):
        if field.init or output:
            default = NODEFAULT if field.default is dataclasses.MISSING else field.default
            made = make_field(field.name, hints[field.name], default)
            if field.default_factory is not dataclasses.MISSING or not field.init:
                made = made._replace(required=False)
            fields.append(made._replace(key=made.name) if output else made)
    if not output:
        fields += [
            make_field(name, hint.type, getattr(cls, name, NODEFAULT))
            for name, hint in hints.items()
            if isinstance(hint, dataclasses.InitVar)
        ]
    return fields


def layout(cls: Any) -> dict[str, Any]:
    """The options with which a stand-in looks like `cls` as JSON."""
    if issubclass(cls, msgspec.Struct):
        return struct_layout(cls)
    return {"array_like": _is_named_tuple(cls)}


def stand_in(name: str, fields: Sequence[Field], **options: Any) -> Any:
    """A struct for `fields`, whose `__annotations__` the caller sets once it knows them."""
    slots = dict(zip(_slot_names(fields), fields, strict=True))
    return msgspec.defstruct(
        name,
        [(slot, Any) if field.required else (slot, Any, UNSET) for slot, field in slots.items()],
        rename={slot: field.key for slot, field in slots.items()},
        kw_only=True,
        gc=False,  # JSON has no cycles, and collecting would revisit every record of a long list
        **options,
    )


def _slot_names(fields: Sequence[Field]) -> list[str]:
    """The fields' own names, unless a `TypedDict` has a key that a struct cannot have."""
    names = [field.name for field in fields]
    if all(name.isidentifier() and not name.startswith("__") for name in names):
        return names
    return [f"field{index}" for index in range(len(names))]


def finish_record(
    build: Callable[..., Any], fields: Sequence[Field], finishes: Sequence[Finish | None]
) -> Finish:
    """Turn a stand-in into what `build` makes of its fields. Absent ones are left out."""
    names = [field.name for field in fields]
    renamed = names != _slot_names(fields)
    special = [
        (field.name, field.key, field.fill, finish)
        for field, finish in zip(fields, finishes, strict=True)
        if finish or not field.required
    ]
    if _is_typed_dict(build):
        build = dict
    if build is dict and not special and not renamed:
        return asdict

    def finish_fields(struct: Any) -> Any:
        values = dict(zip(names, astuple(struct), strict=True)) if renamed else asdict(struct)
        for name, key, fill, finish in special:
            if (value := values[name]) is UNSET:
                if fill:
                    values[name] = fill()
                else:
                    del values[name]
            elif finish:
                try:
                    values[name] = finish(value)
                except Mismatch as error:
                    raise error.inside(key) from None
        if build is dict:
            return values
        try:
            return build(**values)
        except (TypeError, ValueError) as error:
            raise Mismatch.from_error(error) from None

    return finish_fields


def finish_records(
    build: Callable[..., Any], fields: Sequence[Field], shapes: Sequence[Shape]
) -> Finish | None:
    """Build a list of the usual records from its columns, with no loop in Python."""
    names = [field.name for field in fields]
    if not names or _parameters(build) != names or not all(field.required for field in fields):
        return None
    columns = list(map(_column, _slot_names(fields), fields, shapes))

    def finish_list(structs: list[Any]) -> list[Any]:
        values = [column(structs) for column in columns]
        done: list[Any] = []
        try:
            done += map(build, *values)
        except (TypeError, ValueError) as error:
            raise Mismatch.from_error(error).inside(len(done)) from None
        if len(done) < len(structs):  # `map` takes that for its own end
            raise RuntimeError(f"{build.__qualname__} raised StopIteration")
        return done

    return finish_list


def _column(slot: str, field: Field, shape: Shape) -> Finish:
    values, finish_list = partial(map, attrgetter(slot)), shape.array_finisher(list)
    if finish_list is None:
        return values

    def finish_column(structs: list[Any]) -> Any:
        try:
            return finish_list(list(values(structs)))
        except Mismatch as error:
            raise error.inside(field.key, depth=1) from None  # below the item's index

    return finish_column


def _parameters(build: Callable[..., Any]) -> list[str]:
    """The parameters of a dataclass's constructor that can be given by position."""
    code = getattr(getattr(build, "__init__", None), "__code__", None)
    return list(code.co_varnames[1 : code.co_argcount]) if code else []


def _typed_dict_field(cls: Any, name: str, hint: Any) -> Field:
    # `__required_keys__` is wrong about qualifiers in postponed annotations.
    required, metadata = name in cls.__required_keys__, []
    while True:
        origin = typing.get_origin(hint)
        qualifier = getattr(origin, "_name", None)
        if origin is Annotated:
            metadata += hint.__metadata__
        elif qualifier in ("Required", "NotRequired"):
            required = qualifier == "Required"
        elif qualifier != "ReadOnly":
            return Field(name, name, Annotated[hint, *metadata] if metadata else hint, required)
        hint = hint.__args__[0]


def _is_typed_dict(cls: Any) -> bool:
    return hasattr(cls, "__required_keys__")  # also true of those from typing_extensions


def _is_named_tuple(cls: Any) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_field_defaults")
