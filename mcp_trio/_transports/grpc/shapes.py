"""The typed messages whose shape is not that of their JSON.

A shape rearranges one JSON object, which it may change in place, to match the fields of its message
(`to_proto`), or back (`to_json`). It leaves nested messages to their own shapes, and keeps members
that it does not know, so that `mapping` refuses them.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

from ..._protocol.errors import quoted
from ...types import JsonObject

# A proto3 bool cannot tell false from absent, and MCP takes these two for true when absent.
_TRUE_BY_DEFAULT = ("destructiveHint", "openWorldHint")
# Lists, in a tool's `_meta`, those of them that are really false.
_FALSE_HINTS = "mcp-trio/falseHints"


class Unmappable(Exception):
    """A value that the other side of the mapping cannot hold."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self._path: list[str] = []

    def within(self, key: str | None) -> Self:
        if key is not None:
            self._path.insert(0, key)
        return self

    def __str__(self) -> str:
        place = f"at {quoted('.'.join(self._path))}, " if self._path else ""
        return f"{place}{self.args[0]}"


class Shape(NamedTuple):
    to_proto: Callable[[JsonObject], JsonObject]
    to_json: Callable[[JsonObject], JsonObject]


def _take(value: JsonObject, *keys: str) -> JsonObject:
    return {key: value.pop(key) for key in keys if key in value}


def _only(value: JsonObject, *keys: str) -> str:
    present = [key for key in keys if key in value]
    if len(present) != 1:
        raise Unmappable(f"exactly one of {', '.join(keys)} must be set")
    return present[0]


def _chain(*shapes: Shape) -> Shape:
    def to_proto(value: JsonObject) -> JsonObject:
        for shape in shapes:
            value = shape.to_proto(value)
        return value

    def to_json(value: JsonObject) -> JsonObject:
        for shape in reversed(shapes):
            value = shape.to_json(value)
        return value

    return Shape(to_proto, to_json)


def _grouped(field: str, *keys: str) -> Shape:
    """Members that the message keeps in a submessage."""

    def to_proto(value: JsonObject) -> JsonObject:
        value[field] = _take(value, *keys)
        return value

    return Shape(to_proto, lambda value: value.pop(field, {}) | value)


def _spread(member: str, *keys: str) -> Shape:
    """An object whose members are fields of the message itself."""
    return Shape(*reversed(_grouped(member, *keys)))


def _tagged(fields: dict[str, str], member: str | None = None) -> Shape:
    """A union with a field for each `type`. It is the object itself, or else its `member`."""
    tags = {field: tag for tag, field in fields.items()}

    def to_proto(value: JsonObject) -> JsonObject:
        variant, rest = (value.pop(member), value) if member else (value, {})
        if type(variant) is list:
            if len(variant) != 1:
                raise Unmappable(f"the message holds one block, not {len(variant)}")
            [variant] = variant
        variant = dict(variant)
        if (tag := variant.pop("type", None)) not in fields:
            raise Unmappable(f"the message has no field for the type {quoted(tag)}")
        return rest | {fields[tag]: variant}

    def to_json(value: JsonObject) -> JsonObject:
        field = _only(value, *tags)
        variant = {"type": tags[field], **value.pop(field)}
        return value | {member: variant} if member else variant

    return Shape(to_proto, to_json)


# Tools and resources


def _tool_to_proto(tool: JsonObject) -> JsonObject:
    if (hints := tool.get("annotations")) is not None:
        tool["annotations"] = dict.fromkeys(_TRUE_BY_DEFAULT, True) | hints
        if false := [hint for hint in _TRUE_BY_DEFAULT if hints.get(hint) is False]:
            tool["_meta"] = tool.get("_meta", {}) | {_FALSE_HINTS: false}
    return tool


def _tool_to_json(tool: JsonObject) -> JsonObject:
    false = tool.get("_meta", {}).pop(_FALSE_HINTS, None)
    if type(false) is list:
        stated = {hint: False for hint in _TRUE_BY_DEFAULT if hint in false}
        tool["annotations"] = stated | tool.get("annotations", {})
        if not tool["_meta"]:
            del tool["_meta"]
    return tool


def _contents_to_json(contents: JsonObject) -> JsonObject:
    if "blob" not in contents:
        contents.setdefault("text", "")
    _only(contents, "text", "blob")
    return contents


# Input rounds

_QUESTIONS = {
    "elicitation/create": "elicitRequest",
    "sampling/createMessage": "samplingCreateMessage",
    "roots/list": "listRootsRequest",
}
_METHODS = {field: method for method, field in _QUESTIONS.items()}
# An answer has no tag, so a member that only its kind has tells which it is.
_ANSWERS = {
    "action": "elicitResult",
    "model": "samplingCreateMessageResult",
    "roots": "rootListResult",
}


def _question_to_proto(question: JsonObject) -> JsonObject:
    return {_QUESTIONS[question.pop("method")]: question.pop("params", None) or {}, **question}


def _question_to_json(question: JsonObject) -> JsonObject:
    field = _only(question, *_METHODS)
    return {"method": _METHODS[field], "params": question[field]}


def _name_url_questions(common: JsonObject) -> JsonObject:
    """A URL question has an id in the protos alone, which is the key that it is asked under."""
    for key, question in common.get("inputRequests", {}).items():
        if "url" in (params := question.get("params") or {}):
            params["id"] = key
    return common


def _elicit_to_proto(params: JsonObject) -> JsonObject:
    if params.pop("mode", None) == "url":
        params["urlMode"] = _take(params, "id", "url")
        return params
    form = dict(params["requestedSchema"])
    params["requestedSchema"] = form.pop("properties", {})
    params["requiredFields"] = form.pop("required", None)
    _take(form, "type", "$schema")
    return params | form


def _elicit_to_json(params: JsonObject) -> JsonObject:
    if (page := params.get("urlMode")) is not None:
        return {"mode": "url", "message": params["message"], "url": page.get("url", "")}
    form = {"type": "object", "properties": params.get("requestedSchema", {})}
    if "requiredFields" in params:
        form["required"] = params["requiredFields"]
    return {"mode": "form", "message": params["message"], "requestedSchema": form}


# The fields of a form

_SCHEMA_FIELDS = {
    "string": "stringSchema",
    "boolean": "booleanSchema",
    "number": "numberSchema",
    "integer": "numberSchema",
    "array": "enumSchema",
}
# The fields that hold the bounds and the default of each kind of number.
_NUMBER_FIELDS = {
    "integer": ("integerRange", "defaultInteger"),
    "number": ("doubleRange", "defaultNumber"),
}


def _schema_to_proto(schema: JsonObject) -> JsonObject:
    field = "enumSchema" if {"enum", "oneOf"} & schema.keys() else _SCHEMA_FIELDS[schema["type"]]
    return {field: schema}


def _typed(name: str) -> Shape:
    """A schema whose message implies its `type`."""
    return Shape(lambda schema: schema | {"type": None}, lambda schema: {"type": name, **schema})


def _number_to_proto(schema: JsonObject) -> JsonObject:
    bounds, default = _NUMBER_FIELDS[schema.pop("type")]
    schema[bounds] = _take(schema, "minimum", "maximum")
    schema[default] = schema.pop("default", None)
    return schema


def _number_to_json(schema: JsonObject) -> JsonObject:
    kind = "integer" if "integerRange" in schema else "number"
    bounds = _take(schema, "doubleRange", "integerRange").get(_NUMBER_FIELDS[kind][0], {})
    for default in _take(schema, "defaultNumber", "defaultInteger").values():
        schema["default"] = default
    return {"type": kind, **schema, **bounds}


def _choice_to_proto(schema: JsonObject) -> JsonObject:
    many = schema.pop("type", None) == "array"
    if many:
        schema |= schema.pop("items")
        schema.pop("type", None)
    if (titled := schema.pop("anyOf" if many else "oneOf", None)) is not None:
        schema["enumList"] = [option["const"] for option in titled]
        schema["enumNames"] = [option["title"] for option in titled]
    else:
        schema["enumList"] = schema.pop("enum")
    selection = _take(schema, "default", "minItems", "maxItems")
    return schema | {"multiSelect" if many else "singleSelect": selection}


def _choice_to_json(schema: JsonObject) -> JsonObject:
    many = "multiSelect" in schema
    values, titles = schema.pop("enumList", []), schema.pop("enumNames", None)
    if titles is None:
        options = {"type": "string", "enum": values}
    elif len(titles) == len(values):
        titled = [{"const": v, "title": t} for v, t in zip(values, titles, strict=True)]
        options = {"anyOf": titled} if many else {"type": "string", "oneOf": titled}
    else:
        raise Unmappable("enum_names and enum_list differ in length")
    for selection in _take(schema, "singleSelect", "multiSelect").values():
        schema |= selection
    return schema | ({"type": "array", "items": options} if many else options)


def _unchanged(value: JsonObject) -> JsonObject:
    return value


_MEDIA = {"text": "text", "image": "image", "audio": "audio"}
_BLOCKS = _MEDIA | {"resource": "embeddedResource", "resource_link": "resourceLink"}
_REFERENCES = {"ref/resource": "resourceReference", "ref/prompt": "promptReference"}
_REQUEST = _grouped("common", "_meta", "inputResponses", "requestState")
_RESPONSE = _grouped("common", "_meta", "inputRequests", "requestState", "resultType")
_PLAIN_RPCS = (
    "GetPrompt",
    "ListPrompts",
    "ListResourceTemplates",
    "ListResources",
    "ListTools",
    "ReadResource",
)

SHAPES: dict[str, Shape] = {
    **{f"{rpc}Request": _REQUEST for rpc in _PLAIN_RPCS},
    **{f"{rpc}Response": _RESPONSE for rpc in _PLAIN_RPCS},
    "CallToolRequest": _chain(_REQUEST, _grouped("request", "name", "arguments")),
    "CallToolResponse": _RESPONSE,
    "CompletionRequest": _chain(_REQUEST, _tagged(_REFERENCES, "ref")),
    "CompletionResponse": _chain(_RESPONSE, _spread("completion", "values", "total", "hasMore")),
    "ResponseFields": Shape(_name_url_questions, lambda value: {"resultType": "complete"} | value),
    "Tool": Shape(_tool_to_proto, _tool_to_json),
    "ResourceContents": Shape(_unchanged, _contents_to_json),
    "CallToolResponse.Content": _tagged(_BLOCKS),
    "PromptMessage": _tagged(_BLOCKS, "content"),
    "SamplingMessage": _tagged(_MEDIA, "content"),
    "SamplingCreateMessageResult": _grouped("message", "role", "content"),
    "InputRequest": Shape(_question_to_proto, _question_to_json),
    "InputResponse": Shape(
        lambda answer: {_ANSWERS[_only(answer, *_ANSWERS)]: answer},
        lambda answer: answer[_only(answer, *_ANSWERS.values())],
    ),
    "ElicitRequest": Shape(_elicit_to_proto, _elicit_to_json),
    "PrimitiveSchemaDefinition": Shape(
        _schema_to_proto,
        lambda schema: schema[_only(schema, *dict.fromkeys(_SCHEMA_FIELDS.values()))],
    ),
    "PrimitiveSchemaDefinition.StringSchema": _typed("string"),
    "PrimitiveSchemaDefinition.BooleanSchema": _typed("boolean"),
    "PrimitiveSchemaDefinition.NumberSchema": Shape(_number_to_proto, _number_to_json),
    "PrimitiveSchemaDefinition.EnumSchema": Shape(_choice_to_proto, _choice_to_json),
}
