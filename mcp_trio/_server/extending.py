"""Adding to a server what is not a tool, prompt or resource: new methods, and other servers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._protocol.codec import encode
from .._protocol.encoding import to_plain
from .._protocol.errors import INVALID_PARAMS, RpcError
from .call import Answer, Call
from .catalog import Catalog
from .core import BUILT_IN_METHODS, Core
from .handler import Handler, HandlerOptions, check_options
from .middleware import Method, through_layers
from .questions import InputRequired
from .schemas import InvalidArguments


def add_method(
    core: Core, name: str, function: Callable[..., Any], options: HandlerOptions
) -> None:
    check_options(options, HandlerOptions)
    if name in ("", "initialize") or name.startswith("notifications/"):
        raise ValueError(f"{name!r} cannot name a method: no request of that name is passed on")
    _check_method_free(core, name)
    _register(core, name, partial(_run_method, Handler(core, function, options, may_ask=False)))


def include(core: Core, other: Core, prefix: str) -> None:
    """Include all of `other`, or, if anything clashes, none of it."""
    if core in other.parts():
        raise ValueError(f"{core.info.name} cannot include itself")
    if _is_serving(core) and any(part.lifespan for part in other.parts()):
        raise RuntimeError(f"{other.info.name} has a lifespan: include it before serving")
    if prefix[-1:].isalnum():
        prefix += "_"
    pairs = list(zip(_catalogs(core), _catalogs(other), strict=True))
    for ours, theirs in pairs:
        ours.check_includable(theirs, prefix)
    for name in other.added_methods:
        _check_method_free(core, name)
    for ours, theirs in pairs:
        ours.include(theirs, prefix)
    for name, method in other.added_methods.items():
        _register(core, name, partial(_run_included, other, method))
    core.included.append(other)
    other.includers.append(core)


def _is_serving(core: Core) -> bool:
    return core.runs > 0 or any(map(_is_serving, core.includers))


def _catalogs(core: Core) -> list[Catalog[Any]]:
    return [core.tools, core.prompts, core.resources.fixed, core.resources.templates]


def _check_method_free(core: Core, name: str) -> None:
    if name in BUILT_IN_METHODS or name in core.added_methods:
        raise ValueError(f"{core.info.name} already has a method {name!r}")
    for includer in core.includers:
        _check_method_free(includer, name)


def _register(core: Core, name: str, method: Method) -> None:
    core.added_methods[name] = method
    for includer in core.includers:
        _register(includer, name, partial(_run_included, core, method))


async def _run_included(home: Core, method: Method, call: Call) -> Answer | None:
    return await through_layers(call, (home,), method)


async def _run_method(handler: Handler, call: Call) -> Answer:
    handler.authorize(call.round)
    params = call.round.request.params
    params.pop("_meta", None)
    try:
        arguments = await handler.signature.read(encode(params))
    except InvalidArguments as error:
        raise RpcError(INVALID_PARAMS, str(error)) from None
    value = await handler.run(call, arguments)
    if isinstance(value, InputRequired):
        raise TypeError("Only a tool, a prompt or a resource can return InputRequired")
    result = {} if value is None else to_plain(value)
    if not isinstance(result, dict):
        raise TypeError(f"A method's result must be an object, not {type(value).__name__}")
    return result
