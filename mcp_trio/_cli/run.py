"""`mcp-trio run`."""

import os
from typing import Any

import click

from .._server.backend import Backend
from .._server.keys import Keys
from .apps import App
from .serving import ServingOptions, serving_options
from .terminal import Failure, Misuse, is_from_library, log_to_stderr, note


@click.command("run")
@click.argument("app", metavar="APP.py[:NAME]")
@serving_options
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Serve from N processes.")
@click.option(
    "--backend",
    metavar="URL",
    envvar="MCP_TRIO_BACKEND",
    show_envvar=True,
    help="The Redis through which workers and replicas act as one server.",
)
@click.option("--reload", is_flag=True, help="Restart when a Python file in its folder changes.")
def command(
    app: str, workers: int | None, backend: str | None, reload: bool, **options: Any
) -> None:
    """Serve a Python file, on stdio or on the addresses given."""
    found, serving = App.require(app), ServingOptions(**options)
    endpoints = serving.endpoints()
    if reload and workers:
        raise Misuse("--reload restarts one process, so it cannot go with --workers")
    if not serving.listen and os.isatty(0):
        note(f"serving on stdio, for a host to use. To try it yourself: mcp-trio list {app}")
    if reload:
        from .reload import run_reloading

        run_reloading(found.path, serving.addresses)
        return
    if "stdio" in serving.addresses:
        from .._transports.stdio import claim_standard_streams

        claim_standard_streams()  # the file may print while it is imported
    folder = os.getcwd()  # the file may change it
    server = found.load()
    log_to_stderr(serving.log_level)
    try:
        if backend is not None:
            server._core.backend = Backend.at(backend)
        if (keys := os.environ.get("MCP_TRIO_STATE_KEYS")) is not None:
            server._core.keys = Keys(keys.replace(",", " ").split())
        if workers:
            from .workers import run_workers

            run_workers(server, endpoints, workers, folder)
        else:
            server.run(*endpoints)
    except (OSError, ValueError, ImportError) as error:
        if not is_from_library(error):
            raise
        raise Failure(str(error)) from None
