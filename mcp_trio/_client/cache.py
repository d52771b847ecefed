"""Pages of lists, kept for as long as the server says that they stay fresh."""

from collections.abc import Iterable
from typing import NamedTuple

import trio
from msgspec import Raw

from .._protocol import methods
from .._protocol.limits import MIB
from ..types import PaginatedResult

_MAX_PAGES = 256
_MAX_BYTES = 32 * MIB
_MAX_TTL_SECONDS = 3600
_STALE_AFTER: dict[str, tuple[str, ...]] = {
    methods.TOOLS_CHANGED: ("tools/list",),
    methods.PROMPTS_CHANGED: ("prompts/list",),
    methods.RESOURCES_CHANGED: ("resources/list", "resources/templates/list"),
}


class _Page(NamedTuple):
    json: Raw
    fresh_until: float
    credential: object
    """The one that fetched it, if it is private."""


class PageCache:
    """It keeps JSON, so a caller who changes what it was given changes nobody else's."""

    def __init__(self) -> None:
        self._pages: dict[tuple[str, str | None], _Page] = {}
        self._suspended: dict[object, set[str]] = {}
        self.epoch = 0
        """Goes up with each change, so that a page fetched across one is not kept."""

    def get(self, method: str, cursor: str | None, credential: object) -> Raw | None:
        if any(method in lists for lists in self._suspended.values()):
            return None
        page = self._pages.get((method, cursor))
        if page and trio.current_time() < page.fresh_until:
            return page.json if page.credential in (None, credential) else None
        return None

    def put(
        self, method: str, cursor: str | None, credential: object, json: Raw, page: PaginatedResult
    ) -> None:
        pages = self._pages
        pages.pop((method, cursor), None)
        if page.ttl_ms <= 0:
            return
        fresh_until = trio.current_time() + min(page.ttl_ms, _MAX_TTL_SECONDS * 1000) / 1000
        owner = None if page.cache_scope == "public" else credential
        pages[method, cursor] = _Page(json, fresh_until, owner)
        while len(pages) > _MAX_PAGES or sum(len(p.json) for p in pages.values()) > _MAX_BYTES:
            del pages[next(iter(pages))]

    def forget(self, *list_methods: str) -> None:
        self.epoch += 1
        self._pages = {key: page for key, page in self._pages.items() if key[0] not in list_methods}

    def on_event(self, method: str) -> None:
        if method in _STALE_AFTER:
            self.forget(*_STALE_AFTER[method])

    def suspend(self, stream: object, events: Iterable[str]) -> None:
        """Use no page that these events make stale: they may be waiting, unread, in a stream."""
        self._suspended[stream] = {method for event in events for method in _STALE_AFTER[event]}

    def resume(self, stream: object) -> None:
        self._suspended.pop(stream, None)
