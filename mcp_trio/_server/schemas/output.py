"""What a tool returns, as a result that never contradicts the schema published for it."""

import functools
import inspect
import logging
import operator
import types
import typing
from typing import Annotated, Any

import msgspec

from ..._protocol.codec import decode
from ..._protocol.encoding import NotFinite, to_json
from ..._protocol.errors import INTERNAL_ERROR, RpcError, ToolError, place
from ..._protocol.json_schema import OwnSchema
from ...types import CallToolResult, ContentBlock, JsonObject, TextContent
from .publish import DEFINITIONS, json_type, publish
from .translate import Translator, union_members

logger = logging.getLogger("mcp_trio.server")

_BLOCKS = typing.get_args(ContentBlock)
_NEVER_CONTENT = frozenset({str, int, float, bool, dict})
_SHAPELESS = (Any, object, inspect.Signature.empty, typing.NoReturn, typing.Never, CallToolResult)


class ToolOutput:
    """A tool's output schema, if it has one, and the way from its return values to results."""

    def __init__(
        self,
        return_annotation: Any,
        *,
        name: str,
        output_schema: JsonObject | None = None,
        inline_refs: bool = True,
        ignore: tuple[type, ...] = (),
    ) -> None:
        self.schema = output_schema
        self._name = name
        self._decoder: msgspec.json.Decoder[Any] | None = None
        self._wraps = True
        self._sure_type: Any = None  # every value of exactly this type fits the schema
        members = [member for member in union_members(return_annotation) if member not in ignore]
        if output_schema is not None:
            self._validator = OwnSchema(output_schema, "output_schema")
            self._wraps = output_schema.get("type", "object") == "object"
        elif _is_data(members):
            translator = Translator(output=True)
            try:
                shape = translator.shape(typing.cast(Any, typing.Union)[*members])
            except (TypeError, NameError) as error:
                raise TypeError(f"the return type: {error}") from error
            is_text = shape.wire is str and "format" not in shape.schema  # under another name
            if not is_text and (root := _as_object(shape.schema, translator.definitions)):
                self.schema = publish(
                    root, translator.definitions, inline_refs=inline_refs, output=True
                )
                if not shape.finish:
                    self._decoder = msgspec.json.Decoder(shape.wire)
                    self._sure_type = shape.wire if shape.wire in (int, float, bool) else None

    def to_result(self, value: Any) -> CallToolResult:
        """Raises `ToolError` for NaN, and `RpcError` for a value that breaks the schema."""
        try:
            if type(value) not in _NEVER_CONTENT and (ready := _as_result(value)):
                return self._checked(ready)
            if self.schema is None:
                if isinstance(value, str):
                    return CallToolResult([TextContent(str.__str__(value))])  # not a subclass
                if value is None:
                    return CallToolResult([])
            data = to_json(value)
        except NotFinite as error:
            raise ToolError(str(error)) from None
        structured = b'{"result":%b}' % data if self._wraps and data[0] != 0x7B else data
        if (
            self.schema is not None
            and type(value) is not self._sure_type
            and not self._decodes(data)
        ):
            self._enforce(structured)
        text = decode(data) if isinstance(value, str) else data.decode()
        return CallToolResult([TextContent(text)], msgspec.Raw(structured))

    def _checked(self, result: CallToolResult) -> CallToolResult:
        data = to_json(result.structured_content)
        if self.schema is not None and not result.is_error:
            self._enforce(data)
        if result.structured_content is None:
            return result
        return msgspec.structs.replace(result, structured_content=msgspec.Raw(data))

    def _decodes(self, data: bytes) -> bool:
        """A quick proof that the data fits. If there is none, the schema itself decides."""
        if self._decoder is None:
            return False
        try:
            self._decoder.decode(data)
        except msgspec.ValidationError:
            return False
        return True

    @functools.cached_property
    def _validator(self) -> OwnSchema:
        return OwnSchema(self.schema or {}, "the return type's schema")

    def _enforce(self, structured: bytes) -> None:
        if fault := self._validator.first_fault(value := decode(structured)):
            path, text = fault
            found = json_type(functools.reduce(operator.getitem, path, value))
            message = "The result of %s breaks its output schema at $%s, a JSON %s: %s"
            logger.error(message, self._name, place(path), found, text)
            raise RpcError(INTERNAL_ERROR, "The tool's result does not match its output schema")


def _as_result(value: Any) -> CallToolResult | None:
    """The result, if the value is one already or is its content."""
    if isinstance(value, CallToolResult):
        return value
    if isinstance(value, _BLOCKS):
        return CallToolResult([value])
    if isinstance(value, list | tuple) and value and _is_content(value):
        return CallToolResult([TextContent(one) if isinstance(one, str) else one for one in value])
    return None


def _is_content(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether these are content blocks, perhaps with strings among them."""
    if not isinstance(items[0], (str, *_BLOCKS)):
        return False
    kinds = set(map(type, items)) - {str}
    return bool(kinds) and all(issubclass(kind, _BLOCKS) for kind in kinds)


def _is_data(members: list[Any]) -> bool:
    bare = [m.__origin__ if typing.get_origin(m) is Annotated else m for m in members]
    return not (
        all(member in (str, None, types.NoneType) for member in bare)
        or any(member in _SHAPELESS or _mentions_blocks(member) for member in bare)
    )


def _mentions_blocks(annotation: Any) -> bool:
    return annotation in _BLOCKS or any(map(_mentions_blocks, typing.get_args(annotation)))


def _as_object(schema: JsonObject, definitions: dict[str, JsonObject]) -> JsonObject | None:
    """The schema of the structured content, where all but an object goes under "result"."""
    objects: list[JsonObject] = []
    others: list[JsonObject] = []
    pending = [schema]
    while pending:
        member = pending.pop(0)
        resolved = definitions.get(member.get("$ref", "").removeprefix(DEFINITIONS), member)
        if alternatives := resolved.get("anyOf") or resolved.get("oneOf"):
            pending[:0] = alternatives
        elif "type" in resolved or "enum" in resolved:
            (objects if resolved.get("type") == "object" else others).append(member)
        else:
            return None  # it allows anything
    if others:
        result = schema if not objects else others[0] if len(others) == 1 else {"anyOf": others}
        objects.append({"type": "object", "properties": {"result": result}, "required": ["result"]})
    return objects[0] if len(objects) == 1 else {"type": "object", "anyOf": objects}
