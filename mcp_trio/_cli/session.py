"""What the verbs that use a server share: connecting, showing results, and failing in one line."""

import functools
import logging
import os
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import click
import trio

from .._client.client import Client
from .._client.connecting import ConnectOptions, connect
from .._protocol.errors import McpError, RequestTimeout, RpcError, sole_error
from .._transports.process import STDERR_HEADING
from .._transports.table import Target
from ..types import ElicitRequestParams, ElicitResult, LogMessage
from .output import Output
from .progress import ProgressBar
from .questions import ask
from .targets import TargetOptions, target_options
from .terminal import Failure, Misuse, harmless_json, is_from_library, log_to_stderr, note, one_line

_INTERRUPTED = 130


@dataclass(frozen=True)
class Session:
    client: Client
    output: Output
    progress: ProgressBar


def uses_server(verb: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Give a verb TARGET and the common options, and call it with a `Session`."""

    @target_options
    @click.option("--json", "as_json", is_flag=True, help="Print the protocol's own JSON.")
    @functools.wraps(verb)
    def run(as_json: bool, **values: Any) -> None:
        given = TargetOptions.take_from(values)
        with open(os.dup(1), "w", encoding="utf-8") as results:
            os.dup2(2, 1)  # a server in this process may print, or start programs that do
            sys.stdout = sys.stderr
            target, options = given.resolve()
            log_to_stderr("warning")
            for area in "mcp_trio.http", "mcp_trio.proxy":  # the failure says it all
                logging.getLogger(area).setLevel(logging.ERROR)
            output = Output(results, as_json=as_json)
            try:
                trio.run(
                    _connect_and_run, target, options, output, functools.partial(verb, **values)
                )
            except BaseException as error:
                raise _explained(sole_error(error), output) from None

    return run


async def _connect_and_run(
    target: Target,
    options: ConnectOptions,
    output: Output,
    verb: Callable[[Session], Awaitable[None]],
) -> None:
    progress = ProgressBar()

    async def on_elicit(question: ElicitRequestParams) -> ElicitResult:
        progress.hide()
        return await ask(question)

    options = options | {"on_elicit": on_elicit, "on_log": _show_log, "log_level": "info"}
    async with connect(target, **options) as client:
        try:
            await verb(Session(client, output, progress))
        finally:
            progress.hide()


def _explained(error: BaseException, output: Output) -> BaseException:
    if isinstance(error, KeyboardInterrupt):
        return click.exceptions.Exit(_INTERRUPTED)
    if isinstance(error, RpcError) and output.as_json:
        data = {} if error.data is None else {"data": error.data}
        output.json({"error": {"code": error.code, "message": error.message, **data}})
    if isinstance(error, RequestTimeout):
        return Failure(f"{error}. To wait longer, use --timeout")
    if isinstance(error, McpError):
        return Failure(str(error).partition(STDERR_HEADING)[0])  # that has been shown
    if isinstance(error, ValueError | ImportError) and is_from_library(error):
        return Misuse(str(error))  # a bad address, header or proxy, or a missing extra
    return error


def _show_log(message: LogMessage) -> None:
    text = message.data if isinstance(message.data, str) else harmless_json(message.data)
    note(one_line(f"{message.level}: {text}"))
