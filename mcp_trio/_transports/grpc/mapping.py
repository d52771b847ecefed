"""MCP's JSON to the typed service's protobuf messages, and back.

The descriptors drive it: a field holds the JSON member with its camelCase name. The tables here and
in `shapes` list the exceptions. Whatever a message cannot hold exactly raises `Unmappable`.
"""

import base64
import math
import struct
from functools import cache
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from ..._protocol.errors import quoted
from ...types import JsonObject
from .shapes import SHAPES, Unmappable

# A double holds every integer up to this one.
_MAX_EXACT_INTEGER = 2**53
# Protobuf's parsers refuse messages that are nested deeper. A JSON object takes three levels.
_MAX_DEPTH = 100

_JSON_NAMES = {
    "metadata": "_meta",
    "ttl": "ttlMs",
    "stop_sequence": "stopSequences",
    "total_matches": "total",
    "default_value": "default",
    "default_item": "default",
    "default_items": "default",
    "ElicitResult.type": "action",
    "EmbeddedResource.contents": "resource",
    "ReadResourceResponse.resource": "contents",
}
_IGNORED_FIELDS = frozenset({"resume_data", "instructions", "notify_on_root_list_update"})

# Each enum's values in JSON, by number.
_ENUMS: dict[str, tuple[str | None, ...]] = {
    "CacheScope": (None, "public", "private"),
    "Format": (None, "email", "uri", "date", "date-time"),
    "IncludeContext": ("none", "thisServer", "allServers"),
    "ResultType": (None, "complete", "input_required"),
    "Role": (None, "user", "assistant"),
    "Theme": (None, "light", "dark"),
    "Type": (None, "accept", "decline", "cancel"),
}

# Protobuf leaves out what is empty or false. These members are stated in JSON all the same.
_STATED: dict[str, JsonObject] = {
    "AudioContent": {"data": "", "mimeType": ""},
    "CallToolResponse": {"content": []},
    "CompletionRequest.Argument": {"value": ""},
    "CompletionResponse": {"values": [], "hasMore": False},
    "ElicitRequest": {"message": ""},
    "GetPromptResponse": {"messages": []},
    "ImageContent": {"data": "", "mimeType": ""},
    "ListPromptsResponse": {"prompts": []},
    "ListResourceTemplatesResponse": {"resourceTemplates": []},
    "ListResourcesResponse": {"resources": []},
    "ListRootsResult": {"roots": []},
    "ListToolsResponse": {"tools": []},
    "Prompt.Argument": {"required": False},
    "ReadResourceResponse": {"contents": []},
    "Resource": {"name": ""},
    "ResourceTemplate": {"name": ""},
    "SamplingCreateMessageRequest": {"messages": [], "maxTokens": 0},
    "SamplingCreateMessageResult": {"model": ""},
    "TextContent": {"text": ""},
    "Tool": {"inputSchema": {"type": "object"}},
}


class _Field:
    """What the walk needs from a field's descriptor, which is slow to ask."""

    def __init__(self, field: Any, owner: str) -> None:
        self.name: str = field.name
        self.key: str = (
            _JSON_NAMES.get(f"{owner}.{field.name}")
            or _JSON_NAMES.get(field.name)
            or field.json_name
        )
        self.is_map = bool(field.message_type and field.message_type.GetOptions().map_entry)
        self.is_list: bool = field.is_repeated and not self.is_map
        item = field.message_type.fields_by_name["value"] if self.is_map else field
        self.type: int = item.type
        self.is_message = item.type == FieldDescriptor.TYPE_MESSAGE
        self.enum = _ENUMS[item.enum_type.name] if item.enum_type else None


@cache
def _layout(descriptor: Any) -> tuple[str, dict[str, _Field], dict[int, _Field]]:
    """A message's name within its package, and its fields by JSON name and by number."""
    name = descriptor.full_name.removeprefix(descriptor.file.package + ".")
    fields = {f.number: _Field(f, name) for f in descriptor.fields if f.name not in _IGNORED_FIELDS}
    return name, {field.key: field for field in fields.values()}, fields


def fill(message: Any, value: Any, depth: int = 0) -> None:
    """Write a JSON value into an empty message."""
    name, fields, _ = _layout(message.DESCRIPTOR)
    message.SetInParent()
    if name == "Duration":
        message.FromMilliseconds(value)
        return
    if type(value) is not dict:
        raise Unmappable(f"{quoted(value, 40)} is not an object")
    if name == "Struct":
        _fill_struct(message, value, depth)
        return
    key = None
    try:
        if shape := SHAPES.get(name):
            value = shape.to_proto(dict(value))
        for key, member in value.items():
            if member is not None:
                if key not in fields:
                    raise Unmappable(f"the message {name} has no such field")
                _fill_field(message, fields[key], member, depth + 1)
    except Unmappable as error:
        raise error.within(key) from None
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise Unmappable(f"it does not fit the message {name}: {quoted(error)}").within(
            key
        ) from None


def _fill_field(message: Any, field: _Field, value: Any, depth: int) -> None:
    if field.is_map:
        entries = getattr(message, field.name)
        for key, item in value.items():
            if field.is_message:
                fill(entries[key], item, depth + 1)
            else:
                entries[key] = item
    elif field.is_list:
        if type(value) is not list:
            raise Unmappable(f"{quoted(value, 40)} is not an array")
        items = getattr(message, field.name)
        for item in value:
            if field.is_message:
                fill(items.add(), item, depth)
            else:
                items.append(_to_scalar(field, item))
    elif field.is_message:
        fill(getattr(message, field.name), value, depth)
    else:
        setattr(message, field.name, _to_scalar(field, value))


def _to_scalar(field: _Field, value: Any) -> Any:
    if field.enum:
        if value not in field.enum:
            raise Unmappable(f"{quoted(value)} is none of {', '.join(filter(None, field.enum))}")
        return field.enum.index(value)
    match field.type:
        case FieldDescriptor.TYPE_BYTES:
            return value.encode("ascii")  # the base64 text, as other implementations expect
        case FieldDescriptor.TYPE_DOUBLE:
            return _exact_double(value)
        case FieldDescriptor.TYPE_FLOAT if value not in (_single(value), _shortest(value)):
            raise Unmappable(f"a 32-bit float would round {value}")
    return int(value) if type(value) is float and value.is_integer() else value


def _fill_struct(message: Any, value: JsonObject, depth: int) -> None:
    message.SetInParent()
    fields = message.fields
    for key, member in value.items():
        try:
            _fill_value(fields[key], member, depth + 2)
        except Unmappable as error:
            raise error.within(key) from None


def _fill_value(message: Any, value: Any, depth: int) -> None:
    if depth >= _MAX_DEPTH:
        raise Unmappable(f"it is nested deeper than protobuf's limit of {_MAX_DEPTH} messages")
    kind = type(value)
    if kind is str:
        message.string_value = value
    elif kind is dict:
        _fill_struct(message.struct_value, value, depth + 1)
    elif kind is list:
        message.list_value.SetInParent()
        add = message.list_value.values.add
        for item in value:
            _fill_value(add(), item, depth + 2)
    elif kind is bool:
        message.bool_value = value
    elif value is None:
        message.null_value = 0
    else:
        message.number_value = _exact_double(value)


def read(message: Any) -> Any:
    """The JSON value that a message stands for. Maps have no order, so keys come out sorted."""
    name, _, fields = _layout(message.DESCRIPTOR)
    if name == "Struct":
        return _read_struct(message)
    if name == "Duration":
        return message.ToMilliseconds()
    value = dict(_STATED.get(name, ()))
    for descriptor, member in message.ListFields():
        if field := fields.get(descriptor.number):
            try:
                if field.is_map:
                    value[field.key] = {k: _read_item(field, member[k]) for k in sorted(member)}
                elif field.is_list:
                    value[field.key] = [_read_item(field, item) for item in member]
                else:
                    value[field.key] = _read_item(field, member)
            except Unmappable as error:
                raise error.within(field.key) from None
    shape = SHAPES.get(name)
    return shape.to_json(value) if shape else value


def _read_item(field: _Field, value: Any) -> Any:
    if field.is_message:
        return read(value)
    if field.enum:
        if not 0 <= value < len(field.enum) or field.enum[value] is None:
            raise Unmappable(f"{value} is not a value of its enum")
        return field.enum[value]
    match field.type:
        case FieldDescriptor.TYPE_BYTES:
            try:
                base64.b64decode(value, validate=True)
            except ValueError:
                raise Unmappable("it must hold base64 text, not the bytes themselves") from None
            return value.decode()
        case FieldDescriptor.TYPE_DOUBLE:
            return _number(value)
        case FieldDescriptor.TYPE_FLOAT:
            return _shortest(_number(value))
    return value


def _read_struct(message: Any) -> JsonObject:
    fields = message.fields
    return {key: _read_value(fields[key]) for key in sorted(fields)}


def _read_value(message: Any) -> Any:
    match message.WhichOneof("kind"):
        case "string_value":
            return message.string_value
        case "number_value":
            return _number(message.number_value)
        case "struct_value":
            return _read_struct(message.struct_value)
        case "list_value":
            return [_read_value(item) for item in message.list_value.values]
        case "bool_value":
            return message.bool_value
        case "null_value":
            return None
    raise Unmappable("a Value has no kind")


def refuse_rounded_integers(value: Any) -> None:
    """A double in the range of 64-bit ids is likely one that its sender has rounded."""
    kind = type(value)
    if kind is dict or kind is list:
        for item in value.values() if kind is dict else value:
            refuse_rounded_integers(item)
    elif kind is float and _MAX_EXACT_INTEGER < abs(value) <= 2**64:
        raise Unmappable(f"{value:.0f} is past 2^53, so it may be an integer that has been rounded")


def _exact_double(value: float) -> float:
    if type(value) is int and abs(value) > _MAX_EXACT_INTEGER:
        raise Unmappable(f"the integer {quoted(value)} is past 2^53, where a double would round it")
    return value


def _number(value: float) -> float:
    if not math.isfinite(value):
        raise Unmappable(f"JSON has no {value}")
    return int(value) if value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER else value


def _single(value: float) -> float:
    rounded: float = struct.unpack("<f", struct.pack("<f", value))[0]
    return rounded


def _shortest(value: float) -> float:
    """The shortest decimal with the same 32-bit float: 0.3 for 0.30000001192092896."""
    single = _single(value)
    decimals = (float(f"{single:.{digits}g}") for digits in range(6, 10))
    return next(decimal for decimal in decimals if _single(decimal) == single)
