"""Any supported value as JSON. NaN and infinity are refused: msgspec would write them as null."""

import math
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec

from .codec import decode, encode
from .errors import place, problem

# How MessagePack starts a float whose exponent is all ones.
_PACKED_NON_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")


class NotFinite(ValueError):
    """A value holds NaN or an infinity. The text says where."""


def to_json(value: Any, name: str = "result") -> bytes:
    """Raises `ValueError` for NaN or an infinity, and `TypeError` for what has no JSON form."""
    data = b"null"  # until it is known, since the encoder itself may stumble on a NaN
    try:
        data = encode(value)
    except TypeError:
        if isinstance(value, Iterator):
            value = list(value)
        data = encode(msgspec.to_builtins(value, enc_hook=_simplify))
    finally:
        if b"null" in data:
            check_finite(value, name)
    return data


def to_plain(value: Any, name: str = "result") -> Any:
    return decode(to_json(value, name))


def check_finite(value: Any, name: str) -> None:
    """Raise `NotFinite`, calling the value `name`, if it holds NaN or an infinity."""
    if _may_be_non_finite(value):
        _refuse_non_finite(msgspec.to_builtins(value, enc_hook=_expose_floats), [name])


def _simplify(value: Any) -> Any:
    if hasattr(value, "__pydantic_serializer__"):
        dump = value.__pydantic_serializer__.to_python
        return dump(value, mode="json", by_alias=True, warnings=False)
    if isinstance(value, msgspec.Raw):
        return decode(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__module__.startswith("pydantic"):
        return sys.modules["pydantic"].TypeAdapter(type(value)).dump_python(value, mode="json")
    if isinstance(value, Collection):
        return list(value)
    raise TypeError(f"{type(value).__qualname__} has no JSON form")


def _expose_floats(value: Any) -> Any:
    """As `_simplify`, except that pydantic's JSON mode would hide NaN in an untyped field."""
    if hasattr(value, "__pydantic_serializer__"):
        return value.__pydantic_serializer__.to_python(value, by_alias=True, warnings=False)
    try:
        return _simplify(value)
    except TypeError:
        return None


def _may_be_non_finite(value: Any) -> bool:
    """A test at C speed, which spares most values that hold a null the walk in Python."""
    try:
        packed = msgspec.msgpack.encode(value, enc_hook=_expose_floats)
    except (OverflowError, TypeError, ValueError):
        return True
    return bool(_PACKED_NON_FINITE.search(packed))


def _refuse_non_finite(value: Any, path: list[str | int]) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        name = "NaN" if math.isnan(value) else "infinite"
        raise NotFinite(problem(place(path), f"the value is {name}, which JSON cannot hold"))
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            path.append(key)
            _refuse_non_finite(item, path)
            path.pop()
