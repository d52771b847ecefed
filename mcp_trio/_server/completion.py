"""`completion/complete`: suggestions for an argument of a prompt or a template."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from .._protocol.errors import INVALID_PARAMS, RpcError, quoted
from ..types import CompleteResult, Completion, PromptReference, ResourceTemplateReference
from .call import Answer, Call
from .catalog import Entry
from .handler import Handler
from .middleware import through_layers

if TYPE_CHECKING:
    from .core import Core

_MAX_VALUES = 100  # set by the protocol
_PARAMETERS = ("value", "argument", "arguments", "ref")


class _Argument(Struct):
    name: str
    value: str


class _Resolved(Struct):
    arguments: dict[str, str] = {}


class _Params(Struct):
    ref: PromptReference | ResourceTemplateReference
    argument: _Argument
    context: _Resolved | None = None


class Completers:
    """Handlers by prompt, template and argument. `None` in a key matches anything."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.handlers: dict[tuple[str | None, str | None, str | None], Handler] = {}

    def add(
        self,
        function: Callable[..., Any],
        prompt: str | None,
        resource: str | None,
        argument: str | None,
    ) -> None:
        if prompt and resource:
            raise TypeError("A completion is for a prompt or for a resource, not both")
        if (key := (prompt, resource, argument)) in self.handlers:
            raise ValueError("There is already a completion for these arguments")
        handler = Handler(self._core, function, {}, may_ask=False)
        for parameter in handler.signature.parameters:
            if parameter.name not in _PARAMETERS:
                known = ", ".join(_PARAMETERS)
                raise TypeError(f"A completion can take {known}, but not {parameter.name}")
        self.handlers[key] = handler

    def find(self, prompt: str | None, resource: str | None, argument: str) -> Handler | None:
        keys = [
            (*target, name)
            for target in [(prompt, resource), (None, None)]
            for name in (argument, None)
        ]
        return next((self.handlers[key] for key in keys if key in self.handlers), None)


async def complete(call: Call) -> Answer | None:
    core, params = call.core, call.round.request.params_as(_Params)
    entry: Entry | None
    if isinstance(params.ref, PromptReference):
        entry = core.prompts.require(params.ref.name)
    else:
        found = core.resources.find(params.ref.uri)
        entry = core.resources.templates.get(params.ref.uri) or (found[0] if found else None)
        if entry is None:
            raise RpcError(INVALID_PARAMS, f"Unknown resource: {quoted(params.ref.uri)}")
    entry.handler.check_scopes(call.round.peer)
    return await through_layers(call, entry.layers, partial(_suggest, entry, params))


async def _suggest(entry: Entry, params: _Params, call: Call) -> CompleteResult:
    # An included server knows its prompt without the prefix.
    prompt, template = None, None
    if entry.keyed_by_uri:
        template = entry.key
    else:
        prompt = entry.handler.described()["name"]
    handler = entry.handler.home.completers.find(prompt, template, params.argument.name)
    if handler is None:
        return CompleteResult(Completion([]))
    offered = {
        "value": params.argument.value,
        "argument": params.argument.name,
        "arguments": params.context.arguments if params.context else {},
        "ref": PromptReference(prompt) if prompt else params.ref,
    }
    wanted = {parameter.name: offered[parameter.name] for parameter in handler.signature.parameters}
    found = await handler.run(call, wanted)
    if not isinstance(found, Completion):
        values = [str(value) for value in found or ()]
        found = Completion(values, len(values), has_more=False)
    has_more = found.has_more or len(found.values) > _MAX_VALUES
    return CompleteResult(Completion(found.values[:_MAX_VALUES], found.total, has_more))
