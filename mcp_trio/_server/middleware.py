"""Functions that wrap every call, on every transport."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, final

import msgspec

from .._protocol import jsonrpc
from .._protocol.capabilities import read_meta
from .._protocol.codec import encode
from ..types import JsonObject, RequestId
from .call import Answer, Call, Encoded
from .context import Context

if TYPE_CHECKING:
    from .core import Core

Method: TypeAlias = Callable[[Call], Coroutine[Any, Any, Answer | None]]


@final
class Request:
    """A request as middleware sees it.

    `name` is the tool, prompt, resource URI or task that it is about. `ctx` is a `Context`.
    """

    __slots__ = ("_call", "_message", "ctx", "id", "method", "name")

    def __init__(self, call: Call, message: jsonrpc.Request) -> None:
        assert message.id is not None
        self._call = call
        self._message = message
        self.id: RequestId = message.id
        self.method = message.method
        self.name = message.name
        self.ctx = Context[Any](call)

    @property
    def params(self) -> JsonObject:
        """A fresh copy of the parameters, `_meta` included."""
        return self._message.params

    def with_params(self, params: JsonObject) -> Request:
        """The same request with other parameters, to pass to `call_next`."""
        return Request(self._call, jsonrpc.Request.build(self.id, self.method, params))


CallNext: TypeAlias = Callable[[Request], Awaitable[Any]]
Middleware: TypeAlias = Callable[[Request, CallNext], Awaitable[Any]]


def through_layers(
    call: Call, layers: Sequence[Core], method: Method
) -> Coroutine[Any, Any, Answer | None]:
    """Run a method inside the middleware of each server in `layers`, outermost first."""
    chain = [middleware for core in layers for middleware in core.middleware] if layers else None
    return _run_chain(call, chain, method) if chain else method(call)


async def _run_chain(call: Call, chain: list[Middleware], method: Method) -> Answer:
    call_next: CallNext = partial(_run_method, call, method)
    for middleware in reversed(chain):
        call_next = partial(_run_middleware, middleware, call_next)
    answer: Answer = await call_next(Request(call, call.round.request))
    return answer


async def _run_middleware(middleware: Middleware, call_next: CallNext, request: Request) -> Any:
    answer = await middleware(request, call_next)
    if answer is None:
        raise TypeError(f"{middleware!r} returned None: return what call_next gives")
    return answer


async def _run_method(call: Call, method: Method, request: Request) -> Any:
    round = call.round
    if request._message is not round.request:
        round.request, round.meta = request._message, read_meta(request._message)
    answer = await method(call)
    # Results share cached and pre-encoded parts, so middleware gets a plain copy to change.
    if isinstance(answer, Encoded):
        return msgspec.json.decode(answer.json, type=answer.kind)
    return msgspec.json.decode(encode(answer), type=type(answer))
