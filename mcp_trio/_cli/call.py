"""`mcp-trio call`."""

import difflib

import click

from .._protocol.errors import INVALID_PARAMS, RpcError, quoted
from .arguments import read_by_schema, split_pairs
from .output import as_text
from .session import Session, uses_server
from .terminal import Failure


@click.command("call")
@uses_server
@click.argument("tool")
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
async def command(session: Session, tool: str, pairs: tuple[str, ...]) -> None:
    """Call a tool. Each VALUE is read by the tool's schema; KEY:=JSON is sent as written.

    TARGET is a URL, a Python file or a quoted command line.
    """
    client, output = session.client, session.output
    texts, exact = split_pairs(pairs)
    schemas = {each.name: each.input_schema for each in await client.list_tools()}
    arguments = read_by_schema(texts, schemas.get(tool, {}))[0] | exact
    try:
        result = await client.call_tool(tool, arguments, on_progress=session.progress.update)
    except RpcError as error:
        if tool not in schemas and error.code == INVALID_PARAMS and not output.as_json:
            close = difflib.get_close_matches(tool, schemas, 1)
            advice = f"Did you mean {quoted(close[0])}?" if close else "See mcp-trio list"
            raise Failure(f"There is no tool {quoted(tool)}. {advice}") from None
        raise
    session.progress.hide()
    text = "\n".join(map(as_text, result.content))
    if output.as_json:
        output.json(result)
    if result.is_error:
        raise Failure(text or "The tool failed, and did not say why")
    if not output.as_json:
        if result.content:
            output.text(text)
        elif result.structured_content is not None:
            output.json(result.structured_content)
