"""What becomes of an exception: it stays inside its task, and a peer reads it only if meant to."""

import logging
import os

import trio

from .._protocol.errors import (
    INTERNAL_ERROR,
    Declined,
    RpcError,
    ToolError,
    quoted,
    sole_error,
)
from .._protocol.jsonrpc import Request

logger = logging.getLogger("mcp_trio.server")

_NOT_FAILURES = (trio.Cancelled, KeyboardInterrupt, GeneratorExit)


def failure_in(error: BaseException) -> BaseException:
    """The failure in a caught exception, out of any groups. Cancellation is raised again.

    `SystemExit` is a failure: a tool that runs `argparse` must not stop the server.
    """
    if isinstance(error, BaseExceptionGroup):
        failures = error.split(trio.Cancelled)[1]
        if failures is None or failures.subgroup(_NOT_FAILURES):
            raise error
        return sole_error(failures)
    if isinstance(error, _NOT_FAILURES):
        raise error
    return error


def is_deliberate(failure: BaseException) -> bool:
    return isinstance(failure, RpcError) and not failure.from_peer


def public_text(
    failure: BaseException, request: Request, shown: tuple[type[BaseException], ...] = ()
) -> str:
    """What the peer may know. An unexpected failure goes to the log, under a reference."""
    if isinstance(failure, (ToolError, Declined, *shown)):
        return str(failure) or type(failure).__name__
    subject = request.method if request.name is None else f"{request.method} {quoted(request.name)}"
    reference = os.urandom(4).hex()
    logger.error("%s failed (reference %s)", subject, reference, exc_info=failure)
    return f"{subject} failed unexpectedly. The server's log has the cause under {reference}."


def as_rpc_error(
    failure: BaseException, request: Request, shown: tuple[type[BaseException], ...] = ()
) -> RpcError:
    if isinstance(failure, RpcError) and is_deliberate(failure):
        # Whoever keeps it is one of its traceback's frames, and that cycle may hold a large reply.
        failure.__cause__ = failure.__context__ = None
        return failure.with_traceback(None)
    return RpcError(INTERNAL_ERROR, public_text(failure, request, shown))
