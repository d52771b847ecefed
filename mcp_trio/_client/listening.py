"""A listen stream, as the client reads it."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Self, final

import msgspec
import trio

from .. import types
from .._protocol import meta, methods
from .._protocol.errors import ConnectionLost, InvalidResponse, RpcError
from .._protocol.jsonrpc import Message
from .link import Exchange, Interrupted, Outgoing
from .rounds import CallOptions, Requester, offers_our_version, result_of

logger = logging.getLogger("mcp_trio.client")


class _Acknowledgement(msgspec.Struct):
    notifications: types.SubscriptionFilter


@final
class Events:
    """Iterate over this for the events. `granted` is what the server agreed to send.

    The loop ends when the server ends the stream on purpose, and raises if the stream breaks.
    Cancelling a wait for an event loses none.
    """

    granted: types.SubscriptionFilter
    _request: Outgoing

    def __init__(
        self,
        requester: Requester,
        wanted: types.SubscriptionFilter,
        options: CallOptions,
        on_event: Callable[[str], None],
    ) -> None:
        self._requester = requester
        self._params = {"notifications": msgspec.to_builtins(wanted)}
        self._options = options
        self._on_event = on_event
        self._exchange: Exchange | None = None
        self._missed: deque[Message] = deque()
        self._ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> types.Event:
        await trio.lowlevel.checkpoint()
        while not self._ended:
            message = self._missed.popleft() if self._missed else await self._receive()
            if message is None:
                continue
            if message.method in (None, methods.CANCELLED):
                self._close()
                result_of(message, self._request)
            elif kind := methods.EVENT_TYPES.get(message.method):
                self._on_event(message.method)
                try:
                    event: types.Event = msgspec.convert(message.params or {}, kind)
                except msgspec.ValidationError as error:
                    logger.warning("Skipped an invalid %s: %a", message.method, str(error))
                else:
                    return _without_stamp(event)
        raise StopAsyncIteration

    async def _open(self) -> None:
        try:
            await self._try_to_open()
        except RpcError as error:
            if not offers_our_version(error):
                raise
            await self._try_to_open()

    async def _try_to_open(self) -> None:
        requester = self._requester
        timeout = self._options.get("timeout") or requester.limits.listen_ack_timeout
        timer = trio.CancelScope(deadline=trio.current_time() + timeout)
        request = self._request = requester.prepare(
            methods.LISTEN, self._params, self._options, timer
        )
        exchange = None
        requester.waits.add(timer)
        try:
            with timer:
                exchange = await requester.link.send(request)
                self.granted = _granted_by(await exchange.receive(), request)
                self._exchange, exchange = exchange, None
                return
        finally:
            requester.waits.discard(timer)
            if exchange:
                exchange.close()
        raise requester.why_cut_off(request, f"The listen was not acknowledged in {timeout:g} s")

    async def _receive(self) -> Message | None:
        """The next message, or `None` if the stream had to be opened again."""
        if self._exchange is None:
            await self._open()
            self._missed += all_changed(self.granted)
            return None
        wait, waits = trio.CancelScope(), self._requester.waits
        waits.add(wait)
        try:
            if not self._requester.closed:
                with wait:
                    return await self._exchange.receive()
        except Interrupted:
            self._let_go()
            return None
        finally:
            waits.discard(wait)
        raise ConnectionLost("The client is closed")

    def _let_go(self) -> None:
        if self._exchange:
            self._exchange.close()
            self._exchange = None

    def _close(self) -> None:
        self._ended = True
        self._let_go()


def _granted_by(first: Message, request: Outgoing) -> types.SubscriptionFilter:
    if first.method is None:
        result_of(first, request)
    try:
        if first.method == methods.ACKNOWLEDGED:
            return msgspec.convert(first.params, _Acknowledgement).notifications
    except msgspec.ValidationError:
        pass
    raise InvalidResponse("The listen stream did not begin with a valid acknowledgement")


def all_changed(granted: types.SubscriptionFilter) -> list[Message]:
    """Anything may have changed while a stream was down."""
    lists = [Message("2.0", method=method) for method in methods.list_changes(granted)]
    return lists + [
        Message("2.0", method=methods.RESOURCE_UPDATED, params={"uri": uri})
        for uri in granted.resource_subscriptions or ()
    ]


def _without_stamp(event: types.Event) -> types.Event:
    """Drop the subscription's id, which only routing needed, so that equal events compare equal."""
    if event.meta:
        event.meta.pop(meta.SUBSCRIPTION_ID, None)
    event.meta = event.meta or None
    return event
