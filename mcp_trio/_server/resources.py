"""Resources and templates: registering them, finding the one for a URI, listing and reading."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec

from .. import types
from .._protocol.encoding import to_json
from .._protocol.errors import INVALID_PARAMS, ResourceNotFound, RpcError, quoted
from .._protocol.methods import RESOURCES_CHANGED
from .._protocol.uri_template import TemplateIndex, UriTemplate, normalize_uri
from .call import Answer, Call
from .catalog import CacheHint, Catalog, Entry
from .failures import failure_in
from .handler import Handler, HandlerOptions, check_options
from .middleware import through_layers
from .questions import InputRequired
from .retries import seal_questions
from .schemas import InvalidArguments

if TYPE_CHECKING:
    from .core import Core

Variables = dict[str, str | list[str]]


class ResourceOptions(HandlerOptions, total=False):
    mime_type: str
    size: int
    annotations: types.Annotations
    cache: CacheHint
    lister: Callable[..., Any]


@dataclass(slots=True)
class ResourceEntry(Entry):
    keyed_by_uri: ClassVar[bool] = True

    template: UriTemplate
    cache: CacheHint
    lister: Handler | None
    """Lists the resources that a template has just now."""

    @classmethod
    def of(
        cls, core: Core, uri: str, function: Callable[..., Any], options: ResourceOptions
    ) -> Self:
        check_options(options, ResourceOptions)
        if ":" not in uri and not uri.startswith("{"):
            raise ValueError(f"{uri!r} is not a URI: give it a scheme, as in notes://{uri}")
        template, handler = UriTemplate(uri), Handler(core, function, options)
        _check_parameters(template, handler)
        fields = handler.described()
        fields.update(mime_type=options.get("mime_type"), annotations=options.get("annotations"))
        key, descriptor = (
            (uri, types.ResourceTemplate(uri, **fields))
            if template.variables
            else (normalize_uri(uri), types.Resource(uri, size=options.get("size"), **fields))
        )
        lister = None
        if "lister" in options:
            if not template.variables:
                raise ValueError(f"lister= is for templates, and {uri!r} is a fixed URI")
            lister = Handler(core, options["lister"], {}, may_ask=False)
        cache = options.get("cache", CacheHint())
        return cls(key, descriptor, handler, (), template, cache, lister)

    async def answer(self, uri: str, variables: Variables, call: Call) -> types.Result:
        self.handler.authorize(call.round)
        try:
            arguments = await self.handler.signature.read_text(variables)
        except InvalidArguments as error:
            message = f"Invalid resource URI {quoted(uri)}: {error}"
            raise RpcError(INVALID_PARAMS, message, {"uri": uri}) from None
        try:
            value = await self.handler.run(call, arguments)
        except Exception as error:
            failure = failure_in(error)
            if isinstance(failure, ResourceNotFound) and failure.uri is None:
                raise ResourceNotFound(uri) from None
            raise
        if isinstance(value, InputRequired):
            return seal_questions(call, value)
        if isinstance(value, types.ReadResourceResult):
            private = {"cache_scope": "private"} if self.handler.scopes else {}
            return msgspec.structs.replace(value, **private)
        hint = self.cache.fields(guarded=bool(self.handler.scopes))
        return types.ReadResourceResult(self._contents(uri, value), **hint)

    def _contents(self, uri: str, value: object) -> list[types.ResourceContents]:
        items: list[Any] = value if isinstance(value, list) and value else [value]
        if all(isinstance(item, types.ResourceContents) for item in items):
            return items
        if value is None:
            raise ResourceNotFound(uri)
        if isinstance(value, str):
            contents = types.ResourceContents(uri, value, mime_type="text/plain")
        elif isinstance(value, bytes | bytearray | memoryview):
            contents = types.ResourceContents(uri, None, bytes(value), "application/octet-stream")
        else:
            text = to_json(value).decode()
            contents = types.ResourceContents(uri, text, mime_type="application/json")
        contents.mime_type = self.descriptor.mime_type or contents.mime_type
        return [contents]


class Templates(Catalog[ResourceEntry]):
    def __init__(self, core: Core) -> None:
        page_type = types.ListResourceTemplatesResult
        super().__init__(core, "resource template", page_type, RESOURCES_CHANGED)
        self.index = TemplateIndex[ResourceEntry]()
        self.with_lister: dict[str, ResourceEntry] = {}

    def add(self, entry: ResourceEntry) -> None:
        with self._changing:
            self.check_free(entry)
            self.index.add(entry.template, entry)
            if entry.lister:
                self.with_lister[entry.key] = entry
            super().add(entry)

    def remove(self, key: str) -> None:
        with self._changing:
            super().remove(key)
            self.index.remove(key)
            self.with_lister.pop(key, None)


class Resources:
    def __init__(self, core: Core) -> None:
        page_type = types.ListResourcesResult
        self.fixed = Catalog[ResourceEntry](core, "resource", page_type, RESOURCES_CHANGED)
        self.templates = Templates(core)

    @property
    def offered(self) -> bool:
        return self.fixed.offered or self.templates.offered

    def add(self, entry: ResourceEntry) -> None:
        (self.templates if entry.template.variables else self.fixed).add(entry)

    def remove(self, uri: str) -> None:
        if self.templates.get(uri):
            self.templates.remove(uri)
        else:
            self.fixed.remove(normalize_uri(uri))

    def find(self, uri: str) -> tuple[ResourceEntry, Variables] | None:
        if entry := self.fixed.get(normalize_uri(uri)):
            return entry, {}
        return self.templates.index.match(uri)


async def read_resource(call: Call) -> Answer | None:
    uri = call.round.request.name
    if uri is None:
        raise RpcError(INVALID_PARAMS, "Invalid params: uri must be a string")
    found = call.core.resources.find(uri)
    if found is None:
        raise ResourceNotFound(uri)
    entry, variables = found
    return await through_layers(call, entry.layers, partial(entry.answer, uri, variables))


async def list_resources(call: Call) -> Answer:
    resources = call.core.resources
    if not resources.templates.with_lister:
        return resources.fixed.page(call)
    found: list[types.Resource] = []
    for entry in list(resources.templates.with_lister.values()):
        if entry.lister and entry.handler.permits(call.round.peer.principal):
            for item in await entry.lister.run(call, {}):
                if isinstance(item, str):
                    item = types.Resource(item, item, entry.descriptor.mime_type)
                found.append(msgspec.convert(item, types.Resource))
    return resources.fixed.page_with(call, found)


async def list_templates(call: Call) -> Answer:
    return call.core.resources.templates.page(call)


def _check_parameters(template: UriTemplate, handler: Handler) -> None:
    parameters = {parameter.name: parameter for parameter in handler.signature.parameters}
    for variable in template.variables:
        if variable not in parameters:
            raise ValueError(f"{template.text} has the variable {variable}, but no such parameter")
    for name, parameter in parameters.items():
        if parameter.required and (name not in template.variables or name in template.optional):
            raise ValueError(f"The parameter {name} needs a default: {template.text} may lack it")
