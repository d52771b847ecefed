"""One function of the user's: who may call it, and how it is run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any, TypedDict

import trio

from .._protocol.capabilities import capability_tree, require_capabilities
from .._protocol.errors import ToolError, insufficient_scope
from .._protocol.principal import Principal
from ..types import Icon, JsonObject
from .call import Call, Round
from .context import Context
from .rate_limits import RateLimit
from .retries import open_state, typed_responses
from .schemas import Signature
from .seam import Peer

if TYPE_CHECKING:
    from .core import Core


class HandlerOptions(TypedDict, total=False):
    """What tools, prompts and resources all take."""

    name: str
    title: str
    description: str
    icons: list[Icon]
    meta: JsonObject
    scopes: Iterable[str]
    requires: Iterable[str] | Mapping[str, Any]
    timeout: float
    thread: bool


def check_options(options: Mapping[str, Any], allowed: type) -> None:
    """Keyword options are typed for checkers, but nothing else would notice a misspelt one."""
    if unknown := options.keys() - allowed.__annotations__.keys():
        known = ", ".join(allowed.__annotations__)
        raise TypeError(f"Unknown option {min(unknown)!r}. The options are: {known}")


class Handler:
    def __init__(
        self,
        home: Core,
        function: Callable[..., Any],
        options: HandlerOptions,
        *,
        may_ask: bool = True,
        rate_limit: RateLimit | None = None,
        **signature_options: Any,
    ) -> None:
        self.home = home
        """The server that it was registered with, which another may have included."""
        self.function = function
        self.signature = Signature(function, context_type=Context, **signature_options)
        self.may_ask = may_ask
        self.rate_limit = rate_limit
        self.shown_errors = home.shown_errors
        self.requires = capability_tree(options.get("requires", ()))
        self.in_thread = not self.signature.is_async and options.get("thread", True)
        scopes = options.get("scopes", ())
        self.scopes = frozenset(scopes.split() if isinstance(scopes, str) else scopes)
        self.timeout = options.get("timeout")
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be positive, not {self.timeout!r}")
        self._options = options

    def described(self) -> dict[str, Any]:
        """The fields that every kind of listed item has."""
        options = self._options
        name = options.get("name", getattr(self.function, "__name__", None))
        if name is None:
            raise TypeError(f"{self.function!r} has no name of its own: pass name=")
        return {
            "name": name,
            "title": options.get("title"),
            "description": options.get("description", self.signature.description),
            "icons": options.get("icons"),
            "meta": options.get("meta"),
        }

    def permits(self, principal: Principal | None) -> bool:
        return not self.scopes or (principal is not None and self.scopes <= principal.scopes)

    def check_scopes(self, peer: Peer) -> None:
        if not self.permits(peer.principal):
            raise insufficient_scope(self.scopes)

    def authorize(self, round: Round) -> None:
        if self.scopes:
            self.check_scopes(round.peer)
        if self.requires:
            require_capabilities(self.requires, round.meta.capabilities)

    def run(self, call: Call, arguments: dict[str, Any]) -> Awaitable[Any]:
        call.handler = self
        request, parameter = call.round.request, self.signature.context_parameter
        if self.may_ask and not (request.request_state is request.input_responses is None):
            context = Context[Any](call, open_state(call), typed_responses(request), home=self.home)
            if parameter:
                arguments[parameter] = context
        elif parameter:
            arguments[parameter] = Context(call, home=self.home)
        if self.timeout is None:
            return self._invoke(call, arguments)
        return self._invoke_within(self.timeout, call, arguments)

    async def _invoke_within(self, timeout: float, call: Call, arguments: dict[str, Any]) -> Any:
        with trio.move_on_after(timeout) as call.timer:
            return await self._invoke(call, arguments)
        request = call.round.request
        raise ToolError(f"{request.name or request.method} timed out after {timeout:g} s")

    def _invoke(self, call: Call, arguments: dict[str, Any]) -> Awaitable[Any]:
        if self.signature.is_async:
            awaitable: Awaitable[Any] = self.function(**arguments)
            return awaitable
        return self._invoke_def(call, partial(_run_def, self.function, arguments))

    async def _invoke_def(self, call: Call, work: Callable[[], Any]) -> Any:
        if self.in_thread:
            (value,) = await _to_thread()(work, abandon_on_cancel=True, limiter=call.core.threads)
        else:
            (value,) = work()
        # A lambda, or a decorator that hides what it wraps, may only have called an `async def`.
        return await value if isinstance(value, CoroutineType) else value


def _run_def(function: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Any]:
    """The value is boxed, since Trio refuses a coroutine from a thread."""
    value = function(**arguments)
    return (list(value) if isinstance(value, Iterator) else value,)  # lazy work stays in the thread


@cache
def _to_thread() -> Callable[..., Awaitable[Any]]:
    """anyio's, so that its `from_thread` works in a handler as well as Trio's."""
    from anyio.to_thread import run_sync

    return run_sync
