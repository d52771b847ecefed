"""Everything that one server knows and holds, and the table that routes its requests."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

import trio
from msgspec import Raw, structs

from .. import types
from .._protocol import meta, methods
from .._protocol.budget import SMALL_MESSAGE_BYTES, Budget
from .._protocol.codec import encode
from .._protocol.errors import METHOD_NOT_FOUND, RpcError, over_limit, quoted
from .._protocol.limits import Limits
from .._protocol.version import PROTOCOL_VERSION
from . import prompts, resources, tools
from .backend import Backend
from .call import Answer, Call, Encoded
from .catalog import CacheHint, Catalog
from .completion import Completers, complete
from .keys import Keys
from .listen import listen
from .middleware import Method, Middleware, through_layers
from .parked import PARKED_PREFIX, ParkedCalls
from .rate_limits import RateLimiter
from .subscriptions import Change, Subscriptions
from .tasks import Tasks

if TYPE_CHECKING:
    from .lifetime import Lifetime


class Core:
    """The inside of a `Server`. It lasts as long as the server object, across runs."""

    def __init__(
        self,
        info: types.Implementation,
        *,
        instructions: str | None,
        limits: Limits,
        keys: Keys,
        backend: Backend,
        rate_limiter: RateLimiter,
        cache: CacheHint,
        stateless: bool,
        access_log: bool,
        shown_errors: tuple[type[BaseException], ...],
        lifespan: Callable[[], AbstractAsyncContextManager[Any]] | None,
    ) -> None:
        self.info = info
        self.instructions = instructions
        self.limits = limits
        self.keys = keys
        self.backend = backend
        self.rate_limiter = rate_limiter
        self.cache = cache
        self.stateless = stateless
        self.access_log = access_log
        self.shown_errors = shown_errors
        self.lifespan = lifespan
        self._signature = {meta.SERVER_INFO: Raw(encode(info))}

        self.tools = Catalog[tools.ToolEntry](
            self, "tool", types.ListToolsResult, methods.TOOLS_CHANGED
        )
        self.prompts = Catalog[prompts.PromptEntry](
            self, "prompt", types.ListPromptsResult, methods.PROMPTS_CHANGED
        )
        self.resources = resources.Resources(self)
        self.completers = Completers(self)
        self.middleware: list[Middleware] = []
        self.extensions: dict[str, types.JsonObject] = {}
        self.added_methods: dict[str, Method] = {}
        self.included: list[Core] = []
        self.includers: list[Core] = []
        self.forward: Method | None = None
        """Set in a bridge, where another server answers every request, retries included."""

        self.lifetime: Lifetime | None = None
        self.runs = 0
        """How many lifetimes are open, private ones included."""
        self._loop: trio.lowlevel.TrioToken | None = None
        self.budget = Budget(limits.max_buffered_bytes)
        self.threads = trio.CapacityLimiter(limits.max_threads)
        self.waiting_threads = 0
        self.running_calls = 0
        self.subscriptions = Subscriptions(self._scopes_to_hear)
        self.parked = ParkedCalls(self)
        self.tasks = Tasks(self)

    def parts(self) -> Iterator[Core]:
        """This server, and every one that it includes."""
        yield self
        for other in self.included:
            yield from other.parts()

    @property
    def has_lifespan(self) -> bool:
        """Whether it sets anything up, which all who use it at the same time must share."""
        return self.backend.shared or any(part.lifespan for part in self.parts())

    def bind_to_this_loop(self) -> None:
        """A server may run in one event loop after another, but not in two at once."""
        if (loop := trio.lowlevel.current_trio_token()) is self._loop:
            return
        if self.runs:
            advice = "reach it through one of its endpoints"
            raise RuntimeError(f"{self.info.name} is running in another event loop: {advice}")
        self._loop = loop
        # A thread that outlived the last loop could not give its place back.
        self.threads = trio.CapacityLimiter(self.limits.max_threads)

    def dispatch(self, call: Call) -> Coroutine[Any, Any, Answer | None]:
        """Answer a call. `None` means that another call has taken over its round."""
        if self.forward:
            return self.forward(call)
        state = call.round.request.request_state
        if type(state) is str and state.startswith(PARKED_PREFIX):
            return self.parked.resume(call, state)  # the parked call is still inside middleware
        return through_layers(call, (self,), self._route) if self.middleware else self._route(call)

    def publish(self, change: Change) -> None:
        self.subscriptions.publish(change)
        self.backend.publish(change)

    def broadcast(self, change: Change) -> None:
        """Publish a change here, and in every server that includes this one."""
        self.publish(change)
        for includer in self.includers:
            includer.broadcast(change)

    def signed(self, answer: Answer) -> Any:
        """A result as it goes out, with the server's name in its `_meta`."""
        if isinstance(answer, types.Result):
            signature = {**self._signature, **answer.meta} if answer.meta else self._signature
            return structs.replace(answer, meta=signature)
        if isinstance(answer, Encoded):
            return answer.json
        signature = {**self._signature, **answer.get("_meta", {})}
        return {"resultType": "complete", **answer, "_meta": signature}

    def check_size(self, frame: bytes) -> None:
        """Raise `RpcError` if a message is more than the server may send or hold."""
        if (size := len(frame)) > (limit := self.limits.max_message_bytes):
            raise over_limit("The reply is too large", "max_message_bytes", limit)
        if size > SMALL_MESSAGE_BYTES and not self.budget.has_room(size):
            raise self.budget.refusal()

    def capabilities(self) -> types.ServerCapabilities:
        changes = {} if self.stateless else {"listChanged": True}
        updates = {} if self.stateless else {"subscribe": True}
        extensions = {
            name: value for part in self.parts() for name, value in part.extensions.items()
        }
        if not self.stateless and any(tool.may_become_task for tool in self.tools):
            extensions[meta.TASKS_EXTENSION] = {}
        return types.ServerCapabilities(
            tools=changes if self.tools.offered else None,
            prompts=changes if self.prompts.offered else None,
            resources=changes | updates if self.resources.offered else None,
            completions={} if _completes(self) else None,
            logging={},
            extensions=extensions or None,
        )

    def _scopes_to_hear(self, change: Change) -> frozenset[str]:
        """A resource may have gained its scopes after a listener named it."""
        is_update = change.method == methods.RESOURCE_UPDATED
        found = self.resources.find(change.params["uri"]) if is_update else None
        return found[0].handler.scopes if found else frozenset()

    def _route(self, call: Call) -> Coroutine[Any, Any, Answer | None]:
        name = call.round.request.method
        if name in BUILT_IN_METHODS:
            method, is_offered = BUILT_IN_METHODS[name]
            if is_offered(self):
                return method(call)
        elif name in self.added_methods:
            return self.added_methods[name](call)
        data = {"supportedVersions": [PROTOCOL_VERSION]}
        raise RpcError(METHOD_NOT_FOUND, f"Method not found: {quoted(name)}", data)


async def _discover(call: Call) -> types.DiscoverResult:
    core = call.core
    return types.DiscoverResult(
        [PROTOCOL_VERSION], core.capabilities(), core.instructions, **core.cache.fields()
    )


async def _serve_task(call: Call) -> Answer | None:
    return await call.core.tasks.serve(call)


def _completes(core: Core) -> bool:
    return any(part.completers.handlers for part in core.parts())


# Each method, and whether a server offers it. One that is not offered is not found.
BUILT_IN_METHODS: dict[str, tuple[Method, Callable[[Core], bool]]] = {
    methods.DISCOVER: (_discover, lambda core: True),
    methods.LISTEN: (listen, lambda core: True),
    methods.CALL_TOOL: (tools.call_tool, lambda core: core.tools.offered),
    "tools/list": (tools.list_tools, lambda core: core.tools.offered),
    "prompts/get": (prompts.get_prompt, lambda core: core.prompts.offered),
    "prompts/list": (prompts.list_prompts, lambda core: core.prompts.offered),
    "resources/read": (resources.read_resource, lambda core: core.resources.offered),
    "resources/list": (resources.list_resources, lambda core: core.resources.offered),
    "resources/templates/list": (resources.list_templates, lambda core: core.resources.offered),
    "completion/complete": (complete, _completes),
    "tasks/get": (_serve_task, lambda core: not core.stateless),
    "tasks/update": (_serve_task, lambda core: not core.stateless),
    "tasks/cancel": (_serve_task, lambda core: not core.stateless),
}
