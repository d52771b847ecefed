"""The `mcp-trio` command. Each verb is a module, which is imported only when it is used."""

from importlib import import_module

import click

from .._protocol.version import LIBRARY_VERSION

# Each verb's module, in which it is named `command`.
_VERBS = {
    "run": ".run",
    "list": ".listing",
    "call": ".call",
    "read": ".read",
    "prompt": ".prompt",
    "listen": ".listen",
    "bridge": ".bridge",
    "config": ".config",
}


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(_VERBS[cmd_name], __name__).command if cmd_name in _VERBS else None


@click.group("mcp-trio", cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(LIBRARY_VERSION, prog_name="mcp-trio")
def main() -> None:
    """Serve and use Model Context Protocol servers."""
