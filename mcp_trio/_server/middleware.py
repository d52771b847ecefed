"""Functions that wrap every call, on every transport."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, final

import msgspec

from .._protocol import jsonrpc
from .._protocol.capabilities import read_meta
from .._protocol.codec import encode
from .._protocol.errors import ToolError
from .._protocol.methods import CALL_TOOL
from ..types import CallToolResult, JsonObject, RequestId, Result, TextContent
from .call import Answer, Call, Encoded, Round
from .context import Context
from .failures import public_text

if TYPE_CHECKING:
    from .core import Core

Method: TypeAlias = Callable[[Call], Coroutine[Any, Any, Answer | None]]


@final
class Request:
    """A request as middleware sees it.

    `name` is the tool, prompt, resource URI or task that it is about. It and `ctx.state` are as
    the middleware's own server knows them, even if another has included that under a prefix.
    """

    __slots__ = ("_call", "_home", "_message", "ctx", "id", "method", "name")

    def __init__(self, call: Call, message: jsonrpc.Request, home: Core) -> None:
        assert message.id is not None
        self._call = call
        self._message = message
        self._home = home
        self.id: RequestId = message.id
        self.method = message.method
        self.name = message.name if home is call.core else _name_at(home, call.core, message)
        self.ctx = Context[Any](call, home=home)

    @property
    def params(self) -> JsonObject:
        """A fresh copy of the parameters as they were sent, `_meta` included."""
        return self._message.params

    def with_params(self, params: JsonObject) -> Request:
        """The same request with other parameters, to pass to `call_next`."""
        return Request(self._call, jsonrpc.Request.build(self.id, self.method, params), self._home)


CallNext: TypeAlias = Callable[[Request], Awaitable[Any]]
Middleware: TypeAlias = Callable[[Request, CallNext], Awaitable[Any]]


def through_layers(
    call: Call, layers: Sequence[Core], method: Method
) -> Coroutine[Any, Any, Answer | None]:
    """Run a method inside the middleware of each server in `layers`, outermost first."""
    chain = [(core, each) for core in layers for each in core.middleware] if layers else None
    return _run_chain(call, chain, method) if chain else method(call)


async def _run_chain(call: Call, chain: list[tuple[Core, Middleware]], method: Method) -> Answer:
    call_next: CallNext = partial(_run_method, call, call.round, method)
    for home, middleware in reversed(chain):
        call_next = partial(_run_middleware, home, middleware, call_next)
    answer: Answer = await call_next(Request(call, call.round.request, chain[0][0]))
    return answer


async def _run_middleware(
    home: Core, middleware: Middleware, call_next: CallNext, request: Request
) -> Any:
    if request._home is not home:
        request = Request(request._call, request._message, home)
    try:
        answer = await middleware(request, call_next)
    except ToolError as error:
        if request.method != CALL_TOOL:
            raise
        return CallToolResult([TextContent(public_text(error, request._message))], is_error=True)
    if not isinstance(answer, Result | dict):
        kind = type(answer).__name__
        raise TypeError(f"{middleware!r} returned {kind}: return what call_next gives, or a result")
    return answer


async def _run_method(call: Call, first: Round, method: Method, request: Request) -> Any:
    round, message = call.round, request._message
    # If it has been run once and asked a question, it is a retry that awaits the answer.
    if round is not first:
        assert round.request.id is not None
        params = {**message.params, "_meta": round.request.meta}
        message = jsonrpc.Request.build(round.request.id, message.method, params)
    if message is not round.request:
        round.request, round.meta = message, read_meta(message)
    answer = await method(call)
    # Results share cached and pre-encoded parts, so middleware gets a plain copy to change.
    if isinstance(answer, Encoded):
        return msgspec.json.decode(answer.json, type=answer.kind)
    return msgspec.json.decode(encode(answer), type=type(answer))


def _name_at(home: Core, root: Core, message: jsonrpc.Request) -> str | None:
    """The name without the prefixes that it gained on the way from `home` to `root`."""
    name = message.name
    if name is None or message.method not in (CALL_TOOL, "prompts/get"):
        return name
    ours, theirs = (
        core.tools if message.method == CALL_TOOL else core.prompts for core in (home, root)
    )
    if called := theirs.get(name):
        for start in range(len(name)):
            if (entry := ours.get(name[start:])) and entry.handler is called.handler:
                return entry.key
    return name
