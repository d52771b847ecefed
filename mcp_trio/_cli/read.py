"""`mcp-trio read`."""

import click

from .output import contents_as_text
from .session import Session, uses_server


@click.command("read")
@uses_server
@click.argument("uri")
async def command(session: Session, uri: str) -> None:
    """Read a resource. A file or a pipe gets its exact bytes."""
    result = await session.client.read_resource(uri, on_progress=session.progress.update)
    session.progress.hide()
    output = session.output
    if output.as_json:
        output.json(result)
        return
    for contents in result.contents:
        if output.is_terminal:
            output.text(contents_as_text(contents))
        else:
            output.exactly(contents.blob or (contents.text or "").encode())
