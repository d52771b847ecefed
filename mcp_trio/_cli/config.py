"""`mcp-trio config`."""

import json
import sys
from contextlib import redirect_stdout

import click

from .apps import App
from .terminal import note

# Each host's file, and the key under which that lists servers.
_HOSTS = {
    "vscode": (".vscode/mcp.json", "servers"),
    "cursor": (".cursor/mcp.json", "mcpServers"),
    "claude": ("claude_desktop_config.json, or .mcp.json for Claude Code", "mcpServers"),
}


@click.command("config")
@click.argument("app", metavar="APP.py[:NAME]")
@click.option("--host", type=click.Choice(list(_HOSTS), case_sensitive=False), required=True)
def command(app: str, host: str) -> None:
    """Print the JSON with which a host starts the server."""
    found, (file, key) = App.require(app), _HOSTS[host]
    with redirect_stdout(sys.stderr):
        server = found.load()
    # A host has its own PATH and working directory, so rely on neither.
    entry = {"command": sys.executable, "args": ["-P", "-m", "mcp_trio", "run", str(found)]}
    typed = {"type": "stdio"} if host == "vscode" else {}
    click.echo(json.dumps({key: {server.name: typed | entry}}, indent=2))
    note(f"Add this to {file}")
