"""Putting a server's questions to the person: prompts go to stderr, and answers come on stdin."""

import sys
from typing import Any

import trio

from .._protocol.errors import Declined, InvalidResponse
from .._protocol.json_schema import PeerSchema
from ..types import ElicitRequestParams, ElicitResult, JsonObject
from .arguments import read_by_schema
from .terminal import harmless_json, note, one_line

_DECLINE = "!decline"
_YES_NO = {"y": "true", "yes": "true", "n": "false", "no": "false"}
_BOUNDS = ("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems")


async def ask(question: ElicitRequestParams) -> ElicitResult:
    """Raises `Declined` if the person refuses, or if the input ends."""
    note(f"The server asks: {question.message}")
    if question.url:
        return await _visit(question.url)
    schema = question.requested_schema or {}
    try:
        PeerSchema(schema)
    except ValueError as error:
        raise InvalidResponse(f"The server's form cannot be shown: {error}") from None
    note(f"(To refuse, type {_DECLINE})")
    content: JsonObject = {}
    for name, field in schema.get("properties", {}).items():
        required = name in schema.get("required", ())
        field = field if isinstance(field, dict) else {}
        # A lone field is what the message asks for, and its name is only for the wire.
        label = field.get("title") or (name if len(schema["properties"]) > 1 else "")
        content |= await _fill(name, label, field, required)
    if not schema.get("properties") and not await _agrees("Accept?"):
        raise Declined
    return ElicitResult("accept", content)


async def _visit(url: str) -> ElicitResult:
    import webbrowser

    note(f"  {ascii(url)[1:-1]}")  # a look-alike letter in the host shows as an escape
    if not url.lower().startswith(("http://", "https://")):
        note("That is not a web address, so it will not be opened")
        raise Declined
    if not await _agrees("Open it in your browser?"):
        raise Declined
    await trio.to_thread.run_sync(webbrowser.open, url, abandon_on_cancel=True)
    await _read_line("Press Enter when you have finished")
    return ElicitResult("accept")


async def _fill(name: str, label: str, field: JsonObject, required: bool) -> JsonObject:
    """Ask until the answer fits. The result is empty if an optional field is skipped."""
    schema = {"properties": {name: field}}
    if description := field.get("description"):
        note(f"  {one_line(description)}")
    default = f" [{harmless_json(field['default'])}]" if "default" in field else ""
    hint = _hint(field) + ("" if required or default else ", optional")
    while True:
        text = await _read_line(f"{label} ({hint}){default}")
        if not text and (default or not required):
            return {name: field["default"]} if default else {}
        if field.get("type") == "boolean":
            text = _YES_NO.get(text.lower(), text)
        answer, problems = read_by_schema({name: text}, schema)
        if text and not problems and PeerSchema(schema).is_valid(answer):
            return answer
        note(f"  That does not fit: expected {one_line(hint)}")


def _hint(field: JsonObject) -> str:
    if field.get("type") == "boolean":
        return "y/n"
    kind = _choices(field) or str(field.get("format") or field.get("type", "text"))
    if isinstance(items := field.get("items"), dict):
        kind = f"any of {_choices(items)}, with commas"
    return ", ".join([kind, *(f"{bound} {field[bound]}" for bound in _BOUNDS if bound in field)])


def _choices(field: JsonObject) -> str:
    titled: list[Any] = field.get("oneOf") or field.get("anyOf") or []
    shown = [
        f"{each['const']} = {each['title']}" if "title" in each else each["const"]
        for each in titled
        if isinstance(each, dict) and "const" in each
    ]
    return " | ".join(map(str, shown or field.get("enum", ())))


async def _agrees(prompt: str) -> bool:
    return (await _read_line(f"{prompt} (y/N)")).lower() in ("y", "yes")


async def _read_line(prompt: str) -> str:
    print(f"{one_line(prompt)}: ", end="", file=sys.stderr, flush=True)
    line = await trio.to_thread.run_sync(_next_line, abandon_on_cancel=True)
    if not line or not sys.stdin.isatty():
        note("")
    if not line:
        raise Declined("cancel")
    if (text := line.decode("utf-8-sig", "replace").strip()) == _DECLINE:
        raise Declined
    return text


def _next_line() -> bytes:
    # Unbuffered, because a thread abandoned in `sys.stdin` holds a lock that the exit needs.
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        return stdin.readline()
