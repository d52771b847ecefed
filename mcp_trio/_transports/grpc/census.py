"""A bound on the fields in a typed message, checked before protobuf parses it.

Two bytes on the wire can be a whole message, which Python then has to convert. So the size of a
message does not bound its cost.
"""

from functools import cache
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

MAX_FIELDS = 262_144

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_TEXT_TYPES = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)


def parse(message_type: Any, data: bytes) -> Any:
    """The message in a peer's bytes. Raises `DecodeError`."""
    if len(data) > MAX_FIELDS:
        try:
            _count_fields(message_type.DESCRIPTOR, data)
        except LookupError:
            raise DecodeError("the message is malformed") from None
    return message_type.FromString(data)


def _count_fields(root: Any, data: bytes) -> None:
    pending, count = [(root, 0, len(data))], 0
    while pending:
        descriptor, position, end = pending.pop()
        nested, packed = _layout(descriptor)
        while position < end:
            tag, position = _varint(data, position)
            number, wire_type = tag >> 3, tag & 7
            if wire_type == _LENGTH_DELIMITED:
                length, start = _varint(data, position)
                position = start + length
                if number in nested:
                    pending.append((nested[number], start, position))
                elif number in packed:
                    count += length
            elif wire_type == _VARINT:
                position = _varint(data, position)[1]
            else:
                position += _FIXED_BYTES[wire_type]
            if (count := count + 1) > MAX_FIELDS:
                raise DecodeError(
                    f"it has more than {MAX_FIELDS} fields, the typed service's limit. "
                    "Use a grpc:// address"
                )


@cache
def _layout(descriptor: Any) -> tuple[dict[int, Any], set[int]]:
    """By number, the fields that hold a message, and those that can hold many numbers at once."""
    nested = {field.number: field.message_type for field in descriptor.fields if field.message_type}
    return nested, {field.number for field in descriptor.fields if field.type not in _TEXT_TYPES}


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """A number, and the position after it."""
    if (first := data[start]) < 0x80:
        return first, start + 1
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise IndexError("the number has no end")
