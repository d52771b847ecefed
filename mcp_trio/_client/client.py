"""The client's methods."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Unpack, final

import msgspec
import trio

from .. import types
from .._protocol import methods
from .._protocol.codec import encode
from .._protocol.encoding import to_plain
from ..types import JsonObject
from .conversing import Converser
from .listening import Events, ListenStream
from .listing import Lists, PageT
from .rounds import CallOptions, Requester, decode_result
from .tasks import TaskHandle, follow


@final
class Client:
    """A connection to one server, from `connect` or `start_client`. Any task may use it.

    Every request takes `timeout=`, `on_progress=`, `headers=`, `meta=` and `diagnostics=`.
    Cancelling one cancels its call on the server, which may have done some or all of its work.
    """

    def __init__(
        self,
        requester: Requester,
        release: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint,
    ) -> None:
        self._requester = requester
        self._release = release
        self._lists = Lists(requester)
        self._converser = Converser(requester, self._lists)

    async def aclose(self) -> None:
        """Fail the open calls, and close. If this is cancelled, the closing still goes on."""
        self._requester.close()
        await self._release()

    async def discover(self, **options: Unpack[CallOptions]) -> types.DiscoverResult:
        """The server's versions, capabilities and instructions."""
        result = await self._requester.round_trip(methods.DISCOVER, {}, options)
        return decode_result(result, types.DiscoverResult)

    async def list_tools(self, **options: Unpack[CallOptions]) -> list[types.Tool]:
        """Every tool, from all pages."""
        pages = await self._lists.all_pages(types.ListToolsResult, options)
        return [tool for page in pages for tool in page.tools]

    async def list_prompts(self, **options: Unpack[CallOptions]) -> list[types.Prompt]:
        """Every prompt, from all pages."""
        pages = await self._lists.all_pages(types.ListPromptsResult, options)
        return [prompt for page in pages for prompt in page.prompts]

    async def list_resources(self, **options: Unpack[CallOptions]) -> list[types.Resource]:
        """Every resource, from all pages."""
        pages = await self._lists.all_pages(types.ListResourcesResult, options)
        return [resource for page in pages for resource in page.resources]

    async def list_resource_templates(
        self, **options: Unpack[CallOptions]
    ) -> list[types.ResourceTemplate]:
        """Every resource template, from all pages."""
        pages = await self._lists.all_pages(types.ListResourceTemplatesResult, options)
        return [template for page in pages for template in page.resource_templates]

    async def page(
        self, kind: type[PageT], cursor: str | None = None, **options: Unpack[CallOptions]
    ) -> PageT:
        """One page of the list whose result is `kind`, such as `types.ListToolsResult`."""
        return await self._lists.page(kind, cursor, options)

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> types.CallToolResult:
        """Call a tool, answering its questions and following its task, if it has them.

        A tool's own failure is a result with `is_error`, not an exception. Cancelling this cancels
        the task too. A call that was cancelled at a question stays parked until it expires.
        """
        params, kind = {"name": name, "arguments": _as_dict(arguments)}, types.CallToolResult
        result = await self._converser.converse(methods.CALL_TOOL, params, kind, options)
        if isinstance(result, types.CreateTaskResult):
            result = await follow(self.task(result.task_id, **options))
        await self._lists.check_result(name, options, result)
        return result

    async def start_tool(
        self, name: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> types.CallToolResult | TaskHandle:
        """Like `call_tool`, but if the server makes a task of the call, return a handle to it."""
        params, kind = {"name": name, "arguments": _as_dict(arguments)}, types.CallToolResult
        result = await self._converser.converse(methods.CALL_TOOL, params, kind, options)
        check = partial(self._lists.check_result, name, options)
        if isinstance(result, types.CreateTaskResult):
            return TaskHandle(result.task_id, self._requester, options, check)
        await check(result)
        return result

    def task(self, id: str, **options: Unpack[CallOptions]) -> TaskHandle:
        """A handle to a task that was started earlier, perhaps by another client."""
        return TaskHandle(id, self._requester, options)

    async def read_resource(
        self, uri: str, **options: Unpack[CallOptions]
    ) -> types.ReadResourceResult:
        """Read a resource, or raise `ResourceNotFound`."""
        kind = types.ReadResourceResult
        return await self._converser.converse("resources/read", {"uri": uri}, kind, options)

    async def get_prompt(
        self, name: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> types.GetPromptResult:
        """Fill in a prompt. The protocol carries only strings, so other values go as JSON text."""
        texts = {
            key: value if isinstance(value, str) else encode(value).decode()
            for key, value in to_plain(_as_dict(arguments), "arguments").items()
        }
        params = {"name": name, "arguments": texts}
        return await self._converser.converse("prompts/get", params, types.GetPromptResult, options)

    async def complete(
        self,
        ref: types.PromptReference | types.ResourceTemplateReference | str,
        argument: str,
        value: str = "",
        *,
        arguments: Mapping[str, str] | None = None,
        **options: Unpack[CallOptions],
    ) -> types.Completion:
        """Suggestions for an argument that begins with `value`, given the other `arguments`.

        A string names a resource template if it has a `:` or a `{`, and otherwise a prompt.
        """
        if isinstance(ref, str):
            is_uri = ":" in ref or "{" in ref
            ref = types.ResourceTemplateReference(ref) if is_uri else types.PromptReference(ref)
        params = {"ref": msgspec.to_builtins(ref), "argument": {"name": argument, "value": value}}
        if arguments:
            params["context"] = {"arguments": dict(arguments)}
        result = await self._requester.round_trip("completion/complete", params, options)
        return decode_result(result, types.CompleteResult).completion

    @asynccontextmanager
    async def listen(
        self,
        *,
        tools: bool = False,
        prompts: bool = False,
        resource_list: bool = False,
        resources: Iterable[str] = (),
        tasks: Iterable[str] = (),
        **options: Unpack[CallOptions],
    ) -> AsyncIterator[Events]:
        """Hear of changes to lists, to the `resources` at some URIs, and to `tasks` by id.

        The block begins once the server has acknowledged, so no later change is missed. Leaving
        it, in any way, closes the stream.
        """
        lists = (tools or None, prompts or None, resource_list or None)
        wanted = types.SubscriptionFilter(*lists, _listed(resources), _listed(tasks))
        stream = ListenStream(self._requester, self._lists, wanted, options)
        await stream.open()
        try:
            yield Events(stream)
        finally:
            stream.close()

    async def request(
        self, method: str, params: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> JsonObject:
        """One round trip, with the result as it came. Questions and tasks are left to you."""
        result = await self._converser.round_trip(method, _as_dict(params), options)
        return decode_result(result, dict)


def _as_dict(mapping: Mapping[str, Any] | None) -> JsonObject:
    return mapping if type(mapping) is dict else dict(mapping or {})


def _listed(names: Iterable[str]) -> list[str] | None:
    return ([names] if isinstance(names, str) else list(names)) or None
