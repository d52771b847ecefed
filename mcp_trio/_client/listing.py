"""A server's lists: their pages, from the cache or from the server, and what they teach."""

from contextlib import suppress
from typing import TypeVar

import trio

from .. import types
from .._protocol import methods
from .._protocol.errors import InvalidResponse, McpError, RpcError, over_limit, quoted
from .cache import PageCache
from .known_tools import KnownTools
from .rounds import CallOptions, Requester, decode_result

PageT = TypeVar("PageT", bound=types.PaginatedResult)

_PAGE_METHODS: dict[type[types.PaginatedResult], str] = {
    types.ListToolsResult: "tools/list",
    types.ListPromptsResult: "prompts/list",
    types.ListResourcesResult: "resources/list",
    types.ListResourceTemplatesResult: "resources/templates/list",
}
# A tool that has run must not have its result held up, or hidden, by a list that cannot be had.
_LEARNING_SECONDS = 2


class Lists:
    def __init__(self, requester: Requester) -> None:
        self._requester = requester
        self._learning = trio.Lock()
        self.cache = PageCache()
        self.tools = KnownTools(requester)

    async def page(self, kind: type[PageT], cursor: str | None, options: CallOptions) -> PageT:
        method, cache, requester = _PAGE_METHODS[kind], self.cache, self._requester
        # Headers and metadata may change the answer, and diagnostics are about a real request.
        cacheable = not any(map(options.get, ("headers", "meta", "diagnostics")))
        epoch, credential = cache.epoch, requester.credential
        if cacheable and (kept := cache.get(method, cursor, credential)):
            await trio.lowlevel.checkpoint()
            page = decode_result(kept, kind)
        else:
            params = {} if cursor is None else {"cursor": cursor}
            json = await requester.round_trip(method, params, options)
            page = decode_result(json, kind)
            if cacheable and (epoch, credential) == (cache.epoch, requester.credential):
                cache.put(method, cursor, credential, json, page)
        if isinstance(page, types.ListToolsResult):
            page.tools = self.tools.learn(page.tools)
        return page

    async def all_pages(self, kind: type[PageT], options: CallOptions) -> list[PageT]:
        limit = self._requester.limits.max_list_pages
        pages = [await self.page(kind, None, options)]
        seen = set()
        while (cursor := pages[-1].next_cursor) is not None:
            if cursor in seen:
                raise InvalidResponse(f"The list never ends: its cursor {quoted(cursor)} repeats")
            if len(pages) >= limit:
                refusal = over_limit("The list is too long", "max_list_pages", limit)
                raise InvalidResponse(refusal.message)
            seen.add(cursor)
            try:
                pages.append(await self.page(kind, cursor, options))
            except RpcError:
                self.cache.forget(_PAGE_METHODS[kind])  # the cursor may be from a stale page
                raise
        return pages

    async def relearn_tools(self, call: CallOptions) -> None:
        """List the tools afresh, as a call with these options would find them."""
        self.cache.forget("tools/list")
        options: CallOptions = {"timeout": call.get("timeout"), "headers": call.get("headers")}
        await self.all_pages(types.ListToolsResult, options)

    async def check_result(
        self, name: str, call: CallOptions, result: types.CallToolResult
    ) -> None:
        """Raise `InvalidResponse` if a result breaks the output schema that its tool has now."""
        if await self.tools.accepts(name, result):
            return
        with trio.move_on_after(_LEARNING_SECONDS), suppress(McpError):
            async with self._learning:
                if not await self.tools.accepts(name, result):
                    await self.relearn_tools(call)
        await self.tools.check(name, result)

    def on_event(self, method: str) -> None:
        self.cache.on_event(method)
        if method == methods.TOOLS_CHANGED:
            self.tools.forget_schemas()
