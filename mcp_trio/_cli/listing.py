"""`mcp-trio list`."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import click

from .. import types
from .._client.client import Client
from .._protocol.errors import METHOD_NOT_FOUND, RpcError
from .session import Session, uses_server
from .terminal import note


def _tool_arguments(tool: types.Tool) -> str:
    properties, required = tool.input_schema.get("properties"), tool.input_schema.get("required")
    if not isinstance(properties, dict):
        return ""
    return ", ".join(
        f"{name}{'' if isinstance(required, list) and name in required else '?'}: {_type(schema)}"
        for name, schema in properties.items()
    )


def _type(schema: Any, depth: int = 0) -> str:
    if not isinstance(schema, dict) or depth > 3:
        return "any"
    if isinstance(choices := schema.get("enum"), list) and len(choices) <= 8:
        return "|".join(map(str, choices))
    if isinstance(members := schema.get("anyOf") or schema.get("oneOf"), list):
        return "|".join(dict.fromkeys(_type(member, depth + 1) for member in members))
    kind = schema.get("format") or schema.get("type") or ("object" if "$ref" in schema else "any")
    if kind == "array":
        return f"[{_type(schema.get('items'), depth + 1)}]"
    return "|".join(map(str, kind)) if isinstance(kind, list) else str(kind)


def _prompt_arguments(prompt: types.Prompt) -> str:
    return ", ".join(each.name + ("" if each.required else "?") for each in prompt.arguments or ())


class _Kind(NamedTuple):
    key: str
    """In the protocol's JSON."""
    fetch: Callable[[Client], Awaitable[list[Any]]]
    heading: tuple[str, str]
    cells: Callable[[Any], tuple[str, str]]


_KINDS = {
    "tools": _Kind(
        "tools", Client.list_tools, ("Tool", "Arguments"), lambda t: (t.name, _tool_arguments(t))
    ),
    "resources": _Kind(
        "resources", Client.list_resources, ("Resource", "Name"), lambda r: (r.uri, r.name)
    ),
    "templates": _Kind(
        "resourceTemplates",
        Client.list_resource_templates,
        ("Template", "Name"),
        lambda t: (t.uri_template, t.name),
    ),
    "prompts": _Kind(
        "prompts",
        Client.list_prompts,
        ("Prompt", "Arguments"),
        lambda p: (p.name, _prompt_arguments(p)),
    ),
}


@click.command("list")
@uses_server
@click.argument("kinds", type=click.Choice(list(_KINDS)), nargs=-1)
async def command(session: Session, kinds: tuple[str, ...]) -> None:
    """List tools, resources, templates and prompts."""
    found = [(_KINDS[name], await _fetch(session.client, name)) for name in kinds or _KINDS]
    if session.output.as_json:
        session.output.json({kind.key: items for kind, items in found})
        return
    for kind, items in found:
        if rows := [(*kind.cells(item), _summary(item)) for item in items]:
            session.output.table((*kind.heading, "Description"), rows)
    if not any(items for _, items in found):
        note("The server lists nothing")


async def _fetch(client: Client, name: str) -> list[Any]:
    try:
        return await _KINDS[name].fetch(client)
    except RpcError as error:
        if error.code != METHOD_NOT_FOUND:
            raise
        return []


def _summary(item: types.Tool | types.Prompt | types.Resource | types.ResourceTemplate) -> str:
    return (item.description or item.title or "").strip().partition("\n\n")[0]
