"""Listen streams on an older server, made from its subscriptions and what it sends unasked."""

import copy
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
import trio

from ..._client.link import Outgoing
from ..._protocol import methods
from ..._protocol.errors import TransportError
from ..._protocol.jsonrpc import Message
from ..._protocol.limits import Limits
from ...types import JsonObject, ServerCapabilities, SubscriptionFilter
from ..mailbox import Mailbox


class Listeners:
    def __init__(
        self,
        limits: Limits,
        unsubscribe: Callable[[str], Awaitable[None]],
        in_background: Callable[[Callable[[], Awaitable[None]]], None],
    ) -> None:
        self._limits = limits
        self._unsubscribe = unsubscribe
        self._in_background = in_background
        self._in_order = trio.Lock()  # or an old stream's end could undo a new one's subscription
        self._filters: dict[int, tuple[SubscriptionFilter, Mailbox]] = {}
        self._uses: Counter[str] = Counter()

    async def open(
        self,
        request: Outgoing,
        offered: ServerCapabilities,
        subscribe: Callable[[JsonObject], Awaitable[object]],
    ) -> Mailbox:
        wanted = msgspec.convert(request.params.get("notifications", {}), SubscriptionFilter)
        granted = _grant(wanted, offered)
        mailbox = Mailbox(self._limits, partial(self._close, request.id))
        acknowledgement = {"notifications": msgspec.to_builtins(granted)}
        mailbox.put(Message("2.0", method=methods.ACKNOWLEDGED, params=acknowledgement), 0)
        if granted == SubscriptionFilter():
            mailbox.put(Message("2.0", result=msgspec.Raw(b"{}")), 0)
            return mailbox
        self._filters[request.id] = (granted, mailbox)
        self._uses.update(granted.resource_subscriptions or ())
        try:
            for uri in granted.resource_subscriptions or ():
                async with self._in_order:
                    await subscribe({"uri": uri})
        except BaseException:
            mailbox.close()
            raise
        return mailbox

    def deliver(self, event: Message) -> None:
        uri = event.params.get("uri") if isinstance(event.params, dict) else None
        updated = event.method == methods.RESOURCE_UPDATED
        for granted, mailbox in list(self._filters.values()):
            watched = updated and uri in (granted.resource_subscriptions or ())
            if watched or event.method in methods.list_changes(granted):
                mailbox.put(Message("2.0", None, event.method, {"uri": uri} if updated else {}), 0)
                mailbox.shed_load()

    def fail(self, error: TransportError) -> None:
        self._uses.clear()
        while self._filters:
            self._filters.popitem()[1][1].fail(copy.copy(error))

    def _close(self, id: int) -> None:
        granted, _ = self._filters.pop(id)
        for uri in granted.resource_subscriptions or ():
            self._uses[uri] -= 1
            if not self._uses[uri]:
                del self._uses[uri]
                self._in_background(partial(self._unsubscribe_if_unused, uri))

    async def _unsubscribe_if_unused(self, uri: str) -> None:
        async with self._in_order:
            if uri not in self._uses:
                await self._unsubscribe(uri)


def _grant(wanted: SubscriptionFilter, offered: ServerCapabilities) -> SubscriptionFilter:
    def changes(asked: bool | None, capability: JsonObject | None) -> bool | None:
        return bool(asked and (capability or {}).get("listChanged")) or None

    subscribes = (offered.resources or {}).get("subscribe")
    return SubscriptionFilter(
        changes(wanted.tools_list_changed, offered.tools),
        changes(wanted.prompts_list_changed, offered.prompts),
        changes(wanted.resources_list_changed, offered.resources),
        (wanted.resource_subscriptions or None) if subscribes else None,
    )
