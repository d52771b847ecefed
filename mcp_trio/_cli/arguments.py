"""`key=value` words, read by the schema that they are meant for."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._protocol.codec import DECODE_ERRORS, decode, encode
from .._protocol.errors import quoted
from .._protocol.json_schema import PeerSchema
from .._server.schemas import Repair
from ..types import JsonObject
from .terminal import Misuse

_TYPE_KEYWORDS = frozenset({"type", "enum", "const", "$ref", "anyOf", "oneOf"})


def split_pairs(words: Sequence[str]) -> tuple[dict[str, str | list[str]], JsonObject]:
    """The text of each `key=value`, as a list if it repeats; and the value of each `key:=JSON`."""
    texts: dict[str, list[str]] = {}
    exact: JsonObject = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key.rstrip(":"):
            raise Misuse(f"{quoted(word)} is not of the form key=value")
        if key.endswith(":"):
            try:
                exact[key[:-1]] = decode(text)
            except (*DECODE_ERRORS, UnicodeEncodeError) as error:
                raise Misuse(f"{key}= must be followed by JSON: {error}") from None
        else:
            texts.setdefault(key, []).append(text)
    return {key: found if len(found) > 1 else found[0] for key, found in texts.items()}, exact


def read_by_schema(
    texts: Mapping[str, str | list[str]], schema: JsonObject
) -> tuple[JsonObject, list[str]]:
    """The values that the texts stand for, and what is plainly wrong with them."""
    try:
        PeerSchema(schema)
    except ValueError:
        schema = {}
    properties = schema.get("properties", {})
    values = {
        key: text
        if _is_typed(properties.get(key, schema.get("additionalProperties")))
        else _guessed(text)
        for key, text in texts.items()
    }
    repair = Repair(encode(values), schema, "text", "")
    return decode(repair.encode()), repair.problems


def _is_typed(schema: object) -> bool:
    return isinstance(schema, dict) and not _TYPE_KEYWORDS.isdisjoint(schema)


def _guessed(text: str | list[str]) -> Any:
    if isinstance(text, list):
        return list(map(_guessed, text))
    try:
        return decode(text)
    except (*DECODE_ERRORS, UnicodeEncodeError):
        return text
