"""`mcp-trio prompt`."""

import click

from .arguments import split_pairs
from .output import as_text
from .session import Session, uses_server


@click.command("prompt")
@uses_server
@click.argument("name")
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
async def command(session: Session, name: str, pairs: tuple[str, ...]) -> None:
    """Fill in a prompt, and print its messages."""
    texts, exact = split_pairs(pairs)
    result = await session.client.get_prompt(
        name, texts | exact, on_progress=session.progress.update
    )
    session.progress.hide()
    if session.output.as_json:
        session.output.json(result)
    else:
        for message in result.messages:
            session.output.text(f"{message.role}: {as_text(message.content)}")
