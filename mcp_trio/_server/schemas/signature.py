"""A handler's parameters: published as a schema, and filled from a request's arguments."""

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec
import trio

from ..._protocol.codec import encode
from ..._protocol.json_schema import OwnSchema
from ...types import JsonObject, PromptArgument
from .binder import Reader, bind, enforcing
from .docstrings import parse_docstring
from .problems import Mismatch
from .publish import publish
from .records import Field, make_field, stand_in
from .repair import Leniency
from .shape import Shape, finish_values
from .translate import Translator, union_members

_EMPTY = inspect.Parameter.empty
_SCALAR_TYPES = ("string", "integer", "number", "boolean")
# Each item in arguments may take a step in Python, and more than this could take seconds.
_MAX_BYTES_ON_THE_LOOP = 256 * 1024
# One thread at a time, since each one that computes takes turns at the GIL with the event loop.
_reading_thread = trio.lowlevel.RunVar[trio.CapacityLimiter]("reading_thread")


class Signature:
    """What a function takes and says of itself. `TypeError` names a parameter that cannot work.

    With `strict`, a number, a list or null that arrives as text is refused instead of read.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        context_type: type,
        input_schema: JsonObject | None = None,
        strict: bool = False,
        inline_refs: bool = True,
    ) -> None:
        layers = _layers(function)
        self.is_async = any(map(inspect.iscoroutinefunction, layers))
        self.description, descriptions = parse_docstring(_docstring(layers))
        self.context_parameter: str | None = None
        self._leniency: Leniency = "strict" if strict else "json"
        self._function = layers[-1]
        self._context_type = context_type
        if inspect.isgeneratorfunction(layers[0]) or inspect.isasyncgenfunction(layers[0]):
            raise TypeError("a handler must return its result, and this one is a generator")

        signature = inspect.signature(function)
        self._returns = signature.return_annotation
        preset = {name for each in layers for name in getattr(each, "keywords", ())}
        fields, rest = self._fields(
            [p for p in signature.parameters.values() if p.name not in preset]
        )
        translator = Translator()
        closed = rest is None and input_schema is None
        struct = stand_in("Arguments", fields, forbid_unknown_fields=closed)
        shape = translator.record(fields, struct, dict, descriptions, "parameter")
        self._read = shape.reader()
        if rest is not None:
            extra = translator.shape(rest)
            shape.schema["additionalProperties"] = extra.schema or True
            reserved = {self.context_parameter, *preset, *(field.name for field in fields)}
            self._read = _with_rest(self._read, extra, {field.key for field in fields}, reserved)
        if input_schema is None:
            input_schema = publish(shape.schema, translator.definitions, inline_refs=inline_refs)
        else:
            self._read = enforcing(OwnSchema(input_schema, "input_schema"), self._read)
            if input_schema.get("type") != "object":
                raise ValueError('input_schema must have "type": "object"')
        self.input_schema: JsonObject = input_schema
        self._takes_only_scalars = closed and all(
            each.get("type") in _SCALAR_TYPES for each in input_schema["properties"].values()
        )

    @property
    def return_annotation(self) -> Any:
        """The resolved return type, or `Any` if there is none."""
        return self._resolve(self._returns, "the return type")

    @property
    def parameters(self) -> list[PromptArgument]:
        required = self.input_schema.get("required", ())
        return [
            PromptArgument(name, each.get("title"), each.get("description"), name in required)
            for name, each in self.input_schema.get("properties", {}).items()
        ]

    async def read(
        self, arguments: msgspec.Raw | bytes, leniency: Leniency | None = None
    ) -> dict[str, Any]:
        """Keyword arguments from a JSON object. Raises `InvalidArguments`.

        Only large arguments make this a checkpoint.
        """
        data, leniency = arguments or b"{}", leniency or self._leniency
        if self._takes_only_scalars or len(data) <= _MAX_BYTES_ON_THE_LOOP:
            bound: dict[str, Any] = bind(self._read, data, self.input_schema, leniency)
        else:
            _reading_thread.set(limiter := _reading_thread.get(trio.CapacityLimiter(1)))
            work = functools.partial(bind, self._read, data, self.input_schema, leniency)
            bound = await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=limiter)
        return bound

    async def read_text(self, values: Mapping[str, str | list[str]]) -> dict[str, Any]:
        """Keyword arguments from a prompt's arguments or a URI's variables."""
        return await self.read(encode(values), "text")

    def _fields(self, parameters: list[inspect.Parameter]) -> tuple[list[Field], Any]:
        """The named arguments, and the type of `**kwargs` if there is one."""
        fields, rest = [], None
        for parameter in parameters:
            label = f"parameter {parameter.name!r}"
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise TypeError(f"{label} cannot be given by name")
            if parameter.name == "ctx" and parameter.annotation is _EMPTY:
                raise TypeError(f"{label} would be an argument: annotate it as Context")
            annotation = self._resolve(parameter.annotation, label)
            if parameter.kind is parameter.VAR_KEYWORD:
                rest = annotation
            elif not self._is_context(annotation):
                default = msgspec.NODEFAULT if parameter.default is _EMPTY else parameter.default
                if default is None:
                    annotation = _or_none(annotation)
                fields.append(make_field(parameter.name, annotation, default))
            elif self.context_parameter is None:
                self.context_parameter = parameter.name
            else:
                raise TypeError(f"{label} is a second context, after {self.context_parameter!r}")
        return fields, rest

    def _is_context(self, annotation: Any) -> bool:
        if typing.get_origin(annotation) is Annotated:
            annotation = annotation.__origin__
        return any(
            (typing.get_origin(member) or member) is self._context_type
            for member in union_members(annotation)
        )

    def _resolve(self, annotation: Any, label: str) -> Any:
        if annotation is _EMPTY:
            return Any
        if type(annotation) is type:
            return annotation
        holder = types.SimpleNamespace(__annotations__={"it": annotation})
        module = getattr(self._function, "__globals__", None) or vars(
            sys.modules[self._function.__module__]
        )
        try:
            # The context's class is often imported for the type checker alone.
            scope = (
                {}
                if (name := self._context_type.__name__) in module
                else {name: self._context_type}
            )
            return typing.get_type_hints(holder, module, scope, include_extras=True)["it"]
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            advice = "a postponed annotation can use only names at the top of its module"
            raise TypeError(
                f"{label}: cannot resolve {annotation!r}: {error} ({advice})"
            ) from error


def _layers(function: Any) -> list[Any]:
    """`function`, then whatever each partial, decorator or callable object leads to."""
    layers = [function]
    while True:
        if isinstance(function, functools.partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif not inspect.isroutine(function) and not isinstance(function, type):
            function = function.__call__
        else:
            return layers
        layers.append(function)


def _docstring(layers: list[Any]) -> str | None:
    own = (each.__doc__ for each in layers if each.__doc__ is not functools.partial.__doc__)
    return next(filter(None, own), None)


def _or_none(annotation: Any) -> Any:
    """The type of a parameter that defaults to `None`, whether or not it says so."""
    if typing.get_origin(annotation) is Annotated:
        return Annotated[_or_none(annotation.__origin__), *annotation.__metadata__]
    return annotation if annotation is Any else typing.Optional[annotation]  # noqa: UP045


def _with_rest(read: Reader, value: Shape, keys: set[str], reserved: set[str | None]) -> Reader:
    """A reader that also collects the arguments for `**kwargs`."""
    read_all = Shape(dict[str, msgspec.Raw], {}).reader()
    finish_rest = finish_values(value.reader())

    def read_with_rest(data: bytes | msgspec.Raw) -> Any:
        rest = {key: raw for key, raw in read_all(data).items() if key not in keys}
        if taken := rest.keys() & reserved:
            raise Mismatch((min(taken), "this name cannot be used for an argument"))
        return read(data) | finish_rest(rest)

    return read_with_rest
