"""`mcp-trio listen`."""

import click

from .._protocol.methods import EVENT_TYPES, list_changes
from ..types import ResourceUpdated, SubscriptionFilter
from .session import Session, uses_server
from .terminal import Failure, note, one_line

_METHODS = {kind: method for method, kind in EVENT_TYPES.items()}


@click.command("listen")
@uses_server
@click.argument("uris", metavar="[URI]...", nargs=-1)
async def command(session: Session, uris: tuple[str, ...]) -> None:
    """Print changes as they happen.

    These are changes to the resources at the URIs or, with none, to the server's lists.
    """
    lists = not uris
    async with session.client.listen(
        tools=lists, prompts=lists, resource_list=lists, resources=uris
    ) as events:
        if not (granted := _described(events.granted)):
            raise Failure("The server does not report such changes")
        note(one_line(f"listening for changes to {', '.join(granted)}"))
        async for event in events:
            method = _METHODS[type(event)]
            if session.output.as_json:
                session.output.json({"method": method, "params": event})
            else:
                uri = event.uri if isinstance(event, ResourceUpdated) else ""
                session.output.text(one_line(f"{method.removeprefix('notifications/')} {uri}"))


def _described(granted: SubscriptionFilter) -> list[str]:
    lists = [method.split("/")[1] for method in list_changes(granted)]
    return lists + (granted.resource_subscriptions or [])
