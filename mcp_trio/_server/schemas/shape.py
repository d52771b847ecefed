"""A type as the decoder sees it, and the ways in which such shapes combine.

msgspec decodes JSON straight into `Shape.wire`. Where that is not yet the value that the author
asked for, `Shape.finish` makes it so, or raises `Mismatch`.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple, Union

import msgspec

from ...types import JsonObject
from .problems import Mismatch

Finish = Callable[[Any], Any]


class Shape(NamedTuple):
    wire: Any
    schema: JsonObject
    finish: Finish | None = None
    finish_list: Finish | None = None
    """Finishes a list of such values, faster than `finish` does one after another."""

    def array_finisher(self, kind: Finish) -> Finish | None:
        """What makes a list, a set or a tuple of such values, if they need finishing."""
        if kind is list and self.finish_list:
            return self.finish_list
        return self.finish and finish_items(kind, repeat(self.finish))

    def reader(self) -> Callable[[bytes | msgspec.Raw], Any]:
        """A function from JSON to the finished value, which raises `Mismatch`."""
        decode, finish = msgspec.json.Decoder(self.wire).decode, self.finish

        def read(data: bytes | msgspec.Raw) -> Any:
            try:
                value = decode(data)
            except msgspec.ValidationError as error:
                raise Mismatch.from_error(error) from None
            return finish(value) if finish else value

        return read


def finish_items(build: Finish, finishes: Iterable[Finish | None]) -> Finish:
    """Finish each item of an array with the next of `finishes`, which may be endless."""

    def finish(items: Sequence[Any]) -> Any:
        done: list[Any] = []
        try:
            for item, finish_item in zip(items, finishes, strict=False):
                done.append(finish_item(item) if finish_item else item)
        except Mismatch as error:
            raise error.inside(len(done)) from None
        return construct(build, done)

    return finish


def finish_values(finish_value: Finish) -> Finish:
    def finish(values: dict[Any, Any]) -> dict[Any, Any]:
        for key, value in values.items():
            try:
                values[key] = finish_value(value)
            except Mismatch as error:
                raise error.inside(str(key)) from None
        return values

    return finish


def construct(build: Finish, value: Any) -> Any:
    try:
        return build(value)
    except (TypeError, ValueError) as error:
        raise Mismatch.from_error(error) from None


def union(members: Sequence[Shape]) -> Shape:
    schema = {"anyOf": [member.schema for member in members]}
    wire: Any = Union[tuple(member.wire for member in members)]  # noqa: UP007
    present = [member for member in members if member.wire is not None]
    if len(present) == 1 and present[0].wire is not msgspec.Raw:
        finish = present[0].finish
        return Shape(wire, schema, finish and (lambda v: None if v is None else finish(v)))
    finishes = {member.wire: member.finish for member in members if member.finish}
    if all(isinstance(kind, msgspec.StructMeta) for kind in finishes) and _is_decodable(members):
        by_type = lambda v: finishes[type(v)](v) if type(v) in finishes else v  # noqa: E731
        return Shape(wire, schema, by_type if finishes else None)
    return Shape(msgspec.Raw, schema, _first_fit(members))


def _is_decodable(members: Sequence[Shape]) -> bool:
    """Whether msgspec can tell the members apart by their JSON types and tags."""
    outlines = tuple(_outline(member.wire) for member in members)
    try:
        msgspec.json.Decoder(Union[outlines])  # noqa: UP007
    except TypeError:
        return False
    return len(set(outlines)) == len(outlines)


def struct_layout(struct: Any) -> dict[str, Any]:
    """The options of a `msgspec.Struct` that say how it looks as JSON."""
    config = struct.__struct_config__
    return {key: getattr(config, key) for key in ("tag", "tag_field", "array_like")}


def _outline(wire: Any) -> Any:
    """`wire` without what it contains, which may be a struct that is still being defined."""
    if isinstance(wire, msgspec.StructMeta):
        return msgspec.defstruct(wire.__name__, [], **struct_layout(wire))
    origin = getattr(wire, "__origin__", None)
    if hasattr(wire, "__metadata__"):
        return _outline(origin)
    return origin if isinstance(origin, type) else wire


def _first_fit(members: Sequence[Shape]) -> Finish:
    """Try members in order. Nested unions never backtrack, so the cost is not exponential."""
    decoders: list[Callable[[msgspec.Raw], Any]] = []

    def finish(raw: msgspec.Raw) -> Any:
        if not decoders:
            decoders[:] = [msgspec.json.Decoder(member.wire).decode for member in members]
        failures = []
        for decode, member in zip(decoders, members, strict=True):
            try:
                value = decode(raw)
                if member.wire is msgspec.Raw and member.finish:
                    return member.finish(value)
            except msgspec.ValidationError as error:
                failures.append(Mismatch.from_error(error))
            except Mismatch as error:
                failures.append(error)
            else:
                return member.finish(value) if member.finish else value
        raise failures[0]

    return finish
