"""The object that users register their functions with."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar, Unpack, final, overload

import trio

from .._protocol.limits import Limits
from .._protocol.methods import RESOURCE_UPDATED, RESOURCES_CHANGED
from .._transports import table
from ..types import Icon, Implementation, JsonObject
from . import extending
from .backend import Backend
from .catalog import CacheHint
from .core import Core
from .handler import HandlerOptions
from .keys import Keys
from .lifetime import Lifetime, bind_lifespan
from .listen import resource_topic
from .middleware import Middleware
from .process import run_process
from .prompts import PromptEntry
from .rate_limits import RateLimit, RateLimiter
from .resources import ResourceEntry, ResourceOptions
from .running import Running, serve
from .subscriptions import Change
from .tools import ToolEntry, ToolOptions

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound=Middleware)


@final
class Server:
    """An MCP server: functions, and the means to serve them on any transport.

    Args:
        instructions: Tells a model how to use the server.
        lifespan: An async context manager's factory, given the server if it takes an argument.
            What it yields is `ctx.state`.
        state_keys: Secrets that seal request state. The first seals and all open. Replicas need
            the same ones; by default each process makes its own.
        backend: A `redis://` URL, through which several workers act as one server.
        stateless: Keep nothing between requests: no change events, tasks or parked calls.
        cache: The cache hint for lists and discovery.
        rate_limit: Tool calls for each caller. A tool's own `rate_limit=` replaces it.
        total_rate_limit: Tool calls for all callers together.
        log_rate_limit: Log messages for each caller.
        show_errors: Exception types whose text the client may read, as it may a `ToolError`'s.
        access_log: Log each request to the `mcp_trio.access` logger.
    """

    def __init__(
        self,
        name: str,
        version: str = "0.0.0",
        *,
        title: str | None = None,
        description: str | None = None,
        website_url: str | None = None,
        icons: list[Icon] | None = None,
        instructions: str | None = None,
        limits: Limits | None = None,
        lifespan: Callable[..., Any] | None = None,
        state_keys: Sequence[str | bytes] | str | bytes | None = None,
        backend: str | None = None,
        stateless: bool = False,
        cache: CacheHint | None = None,
        rate_limit: RateLimit | None = None,
        total_rate_limit: RateLimit | None = None,
        log_rate_limit: RateLimit | None = None,
        show_errors: Iterable[type[Exception]] = (),
        access_log: bool = False,
    ) -> None:
        self.name = name
        self._core = Core(
            Implementation(
                name, version, website_url, title=title, description=description, icons=icons
            ),
            instructions=instructions,
            limits=limits or Limits(),
            keys=Keys(state_keys),
            backend=Backend.at(backend),
            rate_limiter=RateLimiter(rate_limit, total_rate_limit, log_rate_limit),
            cache=cache or CacheHint(),
            stateless=stateless,
            access_log=access_log,
            shown_errors=tuple(show_errors),
            lifespan=bind_lifespan(lifespan, self) if lifespan else None,
        )

    def __repr__(self) -> str:
        return f"<Server {self.name!r}>"

    @overload
    def tool(self, function: F, /, **options: Unpack[ToolOptions]) -> F: ...
    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> Callable[[F], F]: ...
    def tool(self, function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Register the decorated function as a tool, and return it unchanged."""
        return _decorate(function, partial(self.add_tool, **options))

    def add_tool(self, function: Callable[..., Any], /, **options: Unpack[ToolOptions]) -> None:
        """Register a tool. If the server is running, listeners hear of it."""
        self._core.tools.add(ToolEntry.of(self._core, function, options))

    def remove_tool(self, name: str) -> None:
        """Withdraw a tool. Calls that have begun go on."""
        self._core.tools.remove(name)

    @overload
    def prompt(self, function: F, /, **options: Unpack[HandlerOptions]) -> F: ...
    @overload
    def prompt(self, /, **options: Unpack[HandlerOptions]) -> Callable[[F], F]: ...
    def prompt(self, function: Any = None, /, **options: Unpack[HandlerOptions]) -> Any:
        """Register the decorated function as a prompt, and return it unchanged."""
        return _decorate(function, partial(self.add_prompt, **options))

    def add_prompt(
        self, function: Callable[..., Any], /, **options: Unpack[HandlerOptions]
    ) -> None:
        """Register a prompt. If the server is running, listeners hear of it."""
        self._core.prompts.add(PromptEntry.of(self._core, function, options))

    def remove_prompt(self, name: str) -> None:
        """Withdraw a prompt."""
        self._core.prompts.remove(name)

    def resource(self, uri: str, /, **options: Unpack[ResourceOptions]) -> Callable[[F], F]:
        """Register the decorated function as the reader of a URI or an RFC 6570 template."""
        if not isinstance(uri, str):
            raise TypeError('A resource needs its URI, as in @server.resource("notes://{name}")')
        decorator: Callable[[F], F] = _decorate(None, partial(self.add_resource, uri, **options))
        return decorator

    def add_resource(
        self, uri: str, function: Callable[..., Any], /, **options: Unpack[ResourceOptions]
    ) -> None:
        """Register a resource or a template. If the server is running, listeners hear of it."""
        self._core.resources.add(ResourceEntry.of(self._core, uri, function, options))

    def remove_resource(self, uri: str) -> None:
        """Withdraw a resource or a template."""
        self._core.resources.remove(uri)

    @overload
    def completion(self, function: F, /) -> F: ...
    @overload
    def completion(
        self, /, *, prompt: str | None = ..., resource: str | None = ..., argument: str | None = ...
    ) -> Callable[[F], F]: ...
    def completion(
        self,
        function: Any = None,
        /,
        *,
        prompt: str | None = None,
        resource: str | None = None,
        argument: str | None = None,
    ) -> Any:
        """Register a function that suggests values, for one prompt, template or argument, or all.

        It takes any of `value`, `argument`, `arguments`, `ref` and a `Context`. It gives strings.
        """
        add = partial(
            self._core.completers.add, prompt=prompt, resource=resource, argument=argument
        )
        return _decorate(function, add)

    def middleware(self, function: M, /) -> M:
        """Wrap every call in `async def function(request, call_next)`. The first is outermost."""
        self._core.middleware.append(function)
        return function

    def add_method(
        self, name: str, function: Callable[..., Any], /, **options: Unpack[HandlerOptions]
    ) -> None:
        """Serve an extension's method. Its params are the function's arguments."""
        extending.add_method(self._core, name, function, options)

    def add_extension(self, name: str, settings: JsonObject | None = None) -> None:
        """Advertise an extension, such as `io.modelcontextprotocol/ui`."""
        if "/" not in name:
            raise ValueError(f"An extension's name needs a prefix, as in com.example/{name}")
        self._core.extensions[name] = settings or {}

    def include(self, other: Server, *, prefix: str = "") -> None:
        """Serve all that `other` has, now or later, with `prefix` before its names.

        Its lifespan and middleware come with it. A clash raises `ValueError`, and adds nothing.
        """
        extending.include(self._core, other._core, prefix)

    def notify_resource_updated(self, uri: str) -> None:
        """Tell listeners that a resource has changed. This never blocks, in any thread."""
        self._core.broadcast(Change(resource_topic(uri), RESOURCE_UPDATED, {"uri": uri}))

    def notify_resource_list_changed(self) -> None:
        """Tell listeners that a template's `lister=` now gives other resources."""
        self._core.broadcast(Change(RESOURCES_CHANGED, RESOURCES_CHANGED, {}))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Any]:
        """Hold the lifespan open, and give its state. `serve` and `connect` inside share it.

        On leaving, calls that remain are cancelled, and then the lifespan's teardown runs.
        """
        async with Lifetime.hold(self._core, share=True) as lifetime:
            yield lifetime.states.get(self._core)

    async def serve(
        self,
        *endpoints: table.Servable,
        task_status: trio.TaskStatus[Running] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Serve the endpoints (by default stdio) until shutdown. `nursery.start` gives `Running`.

        Cancelling this closes every connection and cancels every call at once. The lifespan's
        teardown still runs.
        """
        await serve(self._core, table.prepare_endpoints(endpoints), task_status)

    def run(self, *endpoints: table.Servable) -> None:
        """Serve as the main job of the process. SIGINT or SIGTERM shuts down gracefully."""
        run_process(partial(self.serve, *endpoints))


def _decorate(function: Any, register: Callable[[Any], None]) -> Any:
    """Serve both `@decorator` and `@decorator(...)`."""

    def decorator(decorated: F) -> F:
        if not callable(decorated):
            raise TypeError(f"Expected a function, not {decorated!r}: options go by keyword")
        register(decorated)
        return decorated

    return decorator if function is None else decorator(function)
