"""`mcp-trio bridge`."""

import math
import sys
from typing import Any

import click

from .._protocol.errors import McpError
from .._transports.bridge import bridge_to
from .._transports.command import Command
from .._transports.stdio import claim_standard_streams
from .serving import SECRET_VARIABLES, ServingOptions, serving_options
from .targets import TargetOptions, target_options
from .terminal import Failure, log_to_stderr


# The clients have timeouts of their own, and cancelling passes through.
@click.command("bridge", context_settings={"default_map": {"timeout": math.inf}})
@target_options
@serving_options
def command(**values: Any) -> None:
    """Serve TARGET on other transports: on stdio unless --listen is given."""
    given = TargetOptions.take_from(values)
    serving = ServingOptions(**values)
    endpoints = serving.endpoints()
    if "stdio" in serving.addresses:
        claim_standard_streams()  # a Python file may print while it is imported
    target, options = given.resolve(browser=True)
    if isinstance(target, Command):
        target.max_restarts = sys.maxsize
        target.env = {k: v for k, v in target.env.items() if k not in SECRET_VARIABLES}
    log_to_stderr(serving.log_level)
    try:
        bridge_to(target, options, shared=serving.addresses != ("stdio",)).run(*endpoints)
    except (OSError, ValueError, ImportError, McpError) as error:
        raise Failure(str(error)) from None
