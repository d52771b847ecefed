"""A server's tools, prompts, resources or templates, and the pages that list them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, final

from msgspec import Raw, structs

from .._protocol.codec import encode
from .._protocol.errors import INVALID_PARAMS, RpcError, quoted
from .._protocol.principal import Principal
from ..types import CacheScope, PaginatedResult
from .call import Call, Encoded
from .handler import Handler
from .subscriptions import Change

if TYPE_CHECKING:
    from .core import Core

_CURSOR_PREFIX = "after-"
# Callers choose their cursors and scopes, so the pages kept for them are bounded.
_MAX_CACHED_PAGES = 256


@final
@dataclass(frozen=True, slots=True)
class CacheHint:
    """For how many seconds a result stays fresh, and whether callers may share it."""

    ttl: float = 0
    scope: CacheScope = "private"

    def __post_init__(self) -> None:
        if not 0 <= self.ttl < 2**43 or self.scope not in ("public", "private"):
            raise ValueError("A cache hint needs a ttl of 0 or more, and a public or private scope")

    def fields(self, *, guarded: bool = False) -> dict[str, Any]:
        """The hint as a result carries it. What scopes guard is never public."""
        return {"ttl_ms": int(self.ttl * 1000), "cache_scope": "private" if guarded else self.scope}


@dataclass(slots=True)
class Entry:
    keyed_by_uri: ClassVar[bool] = False

    key: str
    descriptor: Any
    """What a list shows."""
    handler: Handler
    layers: tuple[Core, ...]
    """The included servers that it came through, outermost first."""

    def included(self, through: Core, prefix: str) -> Self:
        """This entry as it appears in a server that includes its own."""
        descriptor = structs.replace(self.descriptor, name=prefix + self.descriptor.name)
        key = self.key if self.keyed_by_uri else descriptor.name
        return replace(self, key=key, descriptor=descriptor, layers=(through, *self.layers))


EntryT = TypeVar("EntryT", bound=Entry)


class _Listing(Generic[EntryT]):
    """The entries at one moment, by position, and the pages that have been made of them."""

    def __init__(self, entries: list[tuple[int, EntryT]]) -> None:
        self.entries = entries
        self.scopes = frozenset[str]().union(*(entry.handler.scopes for _, entry in entries))
        self.pages: dict[tuple[int, frozenset[str]], Encoded] = {}

    def visible(self, principal: Principal | None) -> Iterator[tuple[int, Any]]:
        for position, entry in self.entries:
            if entry.handler.permits(principal):
                yield position, entry.descriptor


class Catalog(Generic[EntryT]):
    """Entries in the order they were added. Changes reach listeners and including servers.

    A `def` handler may add or remove from its thread, so readers work on snapshots.
    """

    def __init__(
        self, core: Core, noun: str, page_type: Callable[..., PaginatedResult], changed: str
    ) -> None:
        self._core = core
        self._noun = noun
        self._page_type = page_type
        self._changed = Change(changed, changed, {})
        self._entries: dict[str, EntryT] = {}
        # A cursor is the last position seen, so removing an entry makes no page skip another.
        self._positions: dict[str, int] = {}
        self._last_position = 0
        self._listing: _Listing[EntryT] | None = None
        self._changing = threading.RLock()
        self._includers: list[tuple[Catalog[EntryT], str]] = []
        self.offered = False
        """Whether it has ever had an entry."""

    def __iter__(self) -> Iterator[EntryT]:
        return iter(list(self._entries.values()))

    def get(self, key: str | None) -> EntryT | None:
        return self._entries.get(key) if key is not None else None

    def require(self, key: str | None) -> EntryT:
        if key is None:
            raise RpcError(INVALID_PARAMS, f"Invalid params: the {self._noun}'s name is missing")
        if entry := self._entries.get(key):
            return entry
        raise RpcError(INVALID_PARAMS, f"Unknown {self._noun}: {quoted(key)}")

    def check_free(self, entry: EntryT) -> None:
        if entry.key in self._entries:
            raise ValueError(f"{self._core.info.name} already has a {self._noun} {entry.key!r}")
        for includer, prefix in self._includers:
            includer.check_free(entry.included(self._core, prefix))

    def add(self, entry: EntryT) -> None:
        with self._changing:
            self.check_free(entry)
            self._last_position += 1
            self._positions[entry.key] = self._last_position
            self._entries[entry.key] = entry
            self._listing, self.offered = None, True
        self._core.publish(self._changed)
        for includer, prefix in self._includers:
            includer.add(entry.included(self._core, prefix))

    def remove(self, key: str) -> None:
        with self._changing:
            if key not in self._entries:
                raise KeyError(f"{self._core.info.name} has no {self._noun} {key!r}")
            entry = self._entries.pop(key)
            del self._positions[key]
            self._listing = None
        self._core.publish(self._changed)
        for includer, prefix in self._includers:
            included = includer.get(entry.included(self._core, prefix).key)
            if included and included.handler is entry.handler:  # or else it has been replaced
                includer.remove(included.key)

    def check_includable(self, other: Catalog[EntryT], prefix: str) -> None:
        for entry in other:
            self.check_free(entry.included(other._core, prefix))

    def include(self, other: Catalog[EntryT], prefix: str) -> None:
        for entry in other:
            self.add(entry.included(other._core, prefix))
        other._includers.append((self, prefix))

    def page(self, call: Call) -> Encoded:
        """One page of the entries that the caller may see, encoded once until they change."""
        listing, principal = self._listing or self._list_afresh(), call.round.peer.principal
        pages, scopes = listing.pages, listing.scopes
        after = self._read_cursor(call, self._last_position)
        key = (after, scopes & principal.scopes if principal else frozenset())
        if key not in pages:
            if len(pages) >= _MAX_CACHED_PAGES:
                pages.clear()
            page = self._page(listing.visible(principal), after, guarded=bool(scopes))
            pages[key] = Encoded(type(page), Raw(encode(self._core.signed(page))))
        return pages[key]

    def page_with(self, call: Call, more: Sequence[Any]) -> PaginatedResult:
        """One page of the entries followed by `more`, which were found for this caller alone."""
        found = enumerate(more, self._last_position + 1)
        listing = self._listing or self._list_afresh()
        visible = itertools.chain(listing.visible(call.round.peer.principal), found)
        return self._page(visible, self._read_cursor(call, 2**63), guarded=True)

    def _list_afresh(self) -> _Listing[EntryT]:
        with self._changing:
            entries = [(self._positions[key], entry) for key, entry in self._entries.items()]
            self._listing = _Listing(entries)
            return self._listing

    def _page(
        self, visible: Iterator[tuple[int, Any]], after: int, *, guarded: bool
    ) -> PaginatedResult:
        size = self._core.limits.page_size
        items = list(itertools.islice((item for item in visible if item[0] > after), size + 1))
        return self._page_type(
            [descriptor for _, descriptor in items[:size]],
            next_cursor=f"{_CURSOR_PREFIX}{items[size - 1][0]}" if len(items) > size else None,
            **self._core.cache.fields(guarded=guarded),
        )

    def _read_cursor(self, call: Call, last: int) -> int:
        cursor = call.round.request.cursor
        if cursor is None:
            return 0
        if isinstance(cursor, str) and cursor.startswith(_CURSOR_PREFIX) and len(cursor) < 30:
            digits = cursor.removeprefix(_CURSOR_PREFIX)
            if digits.isdecimal() and int(digits) <= last:
                return int(digits)
        raise RpcError(INVALID_PARAMS, f"Invalid cursor: {quoted(cursor)}")
