"""The client's methods."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any, TypeVar, Unpack, cast, final

import msgspec
import trio
from msgspec import Raw

from .. import types
from .._protocol import methods
from .._protocol.codec import DECODE_ERRORS, encode
from .._protocol.errors import HEADER_MISMATCH, InvalidResponse, RpcError, over_limit, quoted
from ..types import JsonObject
from .answering import Answerer
from .cache import PageCache
from .known_tools import KnownTools
from .listening import Events
from .rounds import CallOptions, Requester, decode_result
from .tasks import TaskHandle

T = TypeVar("T")
PageT = TypeVar("PageT", bound=types.PaginatedResult)

_PAGE_METHODS: dict[type[types.PaginatedResult], str] = {
    types.ListToolsResult: "tools/list",
    types.ListPromptsResult: "prompts/list",
    types.ListResourcesResult: "resources/list",
    types.ListResourceTemplatesResult: "resources/templates/list",
}
# A server that keeps only state, and asks nothing, is waiting for something: do not hammer it.
_STATE_ONLY_PAUSE_SECONDS = 0.05


@final
class Client:
    """A connection to one server, from `connect` or `start_client`. Any task may use it.

    Every request takes `timeout=`, `on_progress=`, `headers=`, `meta=` and `diagnostics=`.
    Cancelling one cancels its call on the server.
    """

    def __init__(self, requester: Requester, answerer: Answerer) -> None:
        self._requester = requester
        self._answerer = answerer
        self._cache = PageCache()
        self._tools = KnownTools(requester)
        self._release: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint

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
        pages = await self._all_pages(types.ListToolsResult, options)
        return [tool for page in pages for tool in page.tools]

    async def list_prompts(self, **options: Unpack[CallOptions]) -> list[types.Prompt]:
        """Every prompt, from all pages."""
        pages = await self._all_pages(types.ListPromptsResult, options)
        return [prompt for page in pages for prompt in page.prompts]

    async def list_resources(self, **options: Unpack[CallOptions]) -> list[types.Resource]:
        """Every resource, from all pages."""
        pages = await self._all_pages(types.ListResourcesResult, options)
        return [resource for page in pages for resource in page.resources]

    async def list_resource_templates(
        self, **options: Unpack[CallOptions]
    ) -> list[types.ResourceTemplate]:
        """Every resource template, from all pages."""
        pages = await self._all_pages(types.ListResourceTemplatesResult, options)
        return [template for page in pages for template in page.resource_templates]

    async def page(
        self, kind: type[PageT], cursor: str | None = None, **options: Unpack[CallOptions]
    ) -> PageT:
        """One page of the list whose result is `kind`, such as `types.ListToolsResult`."""
        method, pages = _PAGE_METHODS[kind], self._cache
        # Headers and metadata may change the answer, and diagnostics are about a real request.
        cacheable = not any(map(options.get, ("headers", "meta", "diagnostics")))
        epoch, credential = pages.epoch, self._credential()
        if cacheable and (kept := pages.get(method, cursor, credential)):
            await trio.lowlevel.checkpoint()
            page = decode_result(kept, kind)
        else:
            params = {} if cursor is None else {"cursor": cursor}
            json = await self._requester.round_trip(method, params, options)
            page = decode_result(json, kind)
            if cacheable and (epoch, credential) == (pages.epoch, self._credential()):
                pages.put(method, cursor, credential, json, page)
        if isinstance(page, types.ListToolsResult):
            page.tools = self._tools.learn(page.tools)
        return page

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> types.CallToolResult:
        """Call a tool, answering its questions and following its task, if it has them.

        A tool's own failure is a result with `is_error`, not an exception.
        """
        outcome = await self.start_tool(name, arguments, **options)
        return await outcome._result_or_cancel() if isinstance(outcome, TaskHandle) else outcome

    async def start_tool(
        self, name: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> types.CallToolResult | TaskHandle:
        """Like `call_tool`, but if the server makes a task of the call, return a handle to it."""
        params = {"name": name, "arguments": _plain(arguments)}
        result = await self._converse(methods.CALL_TOOL, params, types.CallToolResult, options)
        if isinstance(result, types.CreateTaskResult):
            check = partial(self._tools.check, name)
            return TaskHandle(result.task_id, self._requester, self._answerer, options, check)
        self._tools.check(name, result)
        return result

    def task(self, id: str, **options: Unpack[CallOptions]) -> TaskHandle:
        """A handle to a task that was started earlier, perhaps by another client."""
        return TaskHandle(id, self._requester, self._answerer, options)

    async def read_resource(
        self, uri: str, **options: Unpack[CallOptions]
    ) -> types.ReadResourceResult:
        """Read a resource, or raise `ResourceNotFound`."""
        return await self._converse(
            "resources/read", {"uri": uri}, types.ReadResourceResult, options
        )

    async def get_prompt(
        self, name: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> types.GetPromptResult:
        """Fill in a prompt. The protocol carries only strings, so other values go as JSON text."""
        texts = {
            key: value if isinstance(value, str) else encode(value).decode()
            for key, value in _plain(arguments).items()
        }
        params = {"name": name, "arguments": texts}
        return await self._converse("prompts/get", params, types.GetPromptResult, options)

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

        The block begins once the server has acknowledged, so no later change is missed.
        """
        wanted = types.SubscriptionFilter(
            tools or None,
            prompts or None,
            resource_list or None,
            _listed(resources),
            _listed(tasks),
        )
        events = Events(self._requester, wanted, options, self._on_event)
        await events._open()
        try:
            yield events
        finally:
            events._close()

    async def request(
        self, method: str, params: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> JsonObject:
        """One round trip, with the result as it came. Questions and tasks are left to you."""
        return decode_result(await self._round_trip(method, _plain(params), options), dict)

    async def _all_pages(self, kind: type[PageT], options: CallOptions) -> list[PageT]:
        limit = self._requester.limits.max_list_pages
        pages = [await self.page(kind, **options)]
        seen = set()
        while (cursor := pages[-1].next_cursor) is not None:
            if cursor in seen:
                raise InvalidResponse(f"The list never ends: its cursor {quoted(cursor)} repeats")
            if len(pages) >= limit:
                raise InvalidResponse(
                    over_limit("The list is too long", "max_list_pages", limit).message
                )
            seen.add(cursor)
            try:
                pages.append(await self.page(kind, cursor, **options))
            except RpcError:
                self._cache.forget(_PAGE_METHODS[kind])  # the cursor may be from a stale page
                raise
        return pages

    async def _converse(
        self, method: str, params: JsonObject, kind: type[T], options: CallOptions
    ) -> T:
        """Send a request, and send it again with answers for as long as the server asks."""
        result = _decode_outcome(await self._round_trip(method, params, options), kind)
        rounds = 0
        while isinstance(result, types.InputRequiredResult):
            rounds += 1
            try:
                retry = params | await self._answers_to(result, rounds)
            except BaseException:
                # An older server is still waiting, and has to be told.
                if abandon := getattr(self._requester.link, "abandon", None):
                    abandon(result.request_state)
                raise
            result = _decode_outcome(await self._round_trip(method, retry, options), kind)
        return cast(T, result)

    async def _answers_to(self, asking: types.InputRequiredResult, rounds: int) -> JsonObject:
        """What a retry adds to the request's parameters."""
        if rounds > (limit := self._requester.limits.max_input_rounds):
            refusal = over_limit("The server keeps asking", "max_input_rounds", limit)
            raise InvalidResponse(refusal.message)
        added: JsonObject = {}
        if asking.request_state is not None:
            added["requestState"] = asking.request_state
        if asking.input_requests:
            responses = await self._answerer.answer(asking.input_requests)
            added["inputResponses"] = msgspec.to_builtins(responses)
        else:
            await trio.sleep(_STATE_ONLY_PAUSE_SECONDS * min(rounds, 20))
        return added

    async def _round_trip(self, method: str, params: JsonObject, options: CallOptions) -> Raw:
        try:
            return await self._requester.round_trip(method, params, options)
        except RpcError as error:
            if error.code != HEADER_MISMATCH or method != methods.CALL_TOOL:
                raise
        # The tool has headers that we did not know of, and has not run.
        self._cache.forget("tools/list")
        await self.list_tools(timeout=options.get("timeout"), headers=options.get("headers"))
        return await self._requester.round_trip(method, params, options)

    def _credential(self) -> object:
        credentials = getattr(self._requester.link, "credentials", None)
        return credentials.generation if credentials else 0

    def _on_event(self, method: str) -> None:
        self._cache.on_event(method)
        if method == methods.TOOLS_CHANGED:
            self._tools.forget_schemas()


@cache
def _outcome_decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    union = kind | types.InputRequiredResult
    return msgspec.json.Decoder(
        union | types.CreateTaskResult if kind is types.CallToolResult else union
    )


def _decode_outcome(result: Raw, kind: Any) -> Any:
    try:
        return _outcome_decoder(kind).decode(result)
    except DECODE_ERRORS:
        return decode_result(result, kind)  # an earlier revision's results have no `resultType`


def _plain(mapping: Mapping[str, Any] | None) -> JsonObject:
    return mapping if type(mapping) is dict else dict(mapping or {})


def _listed(names: Iterable[str]) -> list[str] | None:
    return ([names] if isinstance(names, str) else list(names)) or None
