"""`mcp-trio run`."""

from typing import Any

import click

from .apps import App
from .serving import Serving, serving_options
from .terminal import Failure, is_from_library, log_to_stderr


@click.command("run")
@click.argument("app", metavar="APP.py[:NAME]")
@serving_options
@click.option("--reload", is_flag=True, help="Restart when a Python file in its folder changes.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    help="The least severe of the library's messages to show.",
)
def command(app: str, log_level: str, reload: bool, **options: Any) -> None:
    """Serve a Python file, on stdio or on the addresses given."""
    found, serving = App.require(app), Serving(**options)
    endpoints = serving.endpoints()
    if reload:
        from .reload import run_reloading

        run_reloading(found.path, serving.addresses)
        return
    if "stdio" in serving.addresses:
        from .._transports.stdio import claim_standard_streams

        claim_standard_streams()  # the file may print while it is imported
    server = found.load()
    log_to_stderr(log_level)
    try:
        server.run(*endpoints)
    except (OSError, ValueError, ImportError) as error:
        if not is_from_library(error):
            raise
        raise Failure(str(error)) from None
