"""A listen stream, as the client reads it."""

import logging
from collections import deque
from typing import Self, final

import msgspec
import trio

from .. import types
from .._backoff import Backoff
from .._protocol import meta, methods
from .._protocol.errors import InvalidResponse, RequestTimeout, RpcError
from .._protocol.jsonrpc import Message
from .link import Exchange, Interrupted, Outgoing
from .listing import Lists
from .notifications import read_notification
from .rounds import CallOptions, Requester, decode_result, offers_our_version, result_of

logger = logging.getLogger("mcp_trio.client")


class _Acknowledgement(msgspec.Struct):
    notifications: types.SubscriptionFilter


class ListenStream:
    """It is read only by the caller's task, and opened again if the link can reconnect."""

    granted: types.SubscriptionFilter
    _request: Outgoing

    def __init__(
        self,
        requester: Requester,
        lists: Lists,
        wanted: types.SubscriptionFilter,
        options: CallOptions,
    ) -> None:
        self._requester = requester
        self._lists = lists
        self._params = {"notifications": msgspec.to_builtins(wanted)}
        self._options = options
        self._exchange: Exchange | None = None
        self._missed: deque[Message] = deque()
        self._ended = False
        self._reading = trio.CancelScope()
        self._backoff = Backoff()

    async def open(self) -> None:
        try:
            await self._try_to_open()
        except RpcError as error:
            if not offers_our_version(error):
                raise
            await self._try_to_open()
        self._backoff.mark()
        self._suspend_cache()

    def close(self) -> None:
        self._ended = True
        self._reading.cancel()
        self._close_exchange()
        self._lists.cache.resume(self)
        for method in methods.list_changes(self.granted):  # it may have held them, unread
            self._lists.cache.on_event(method)

    async def next_event(self) -> types.Event | None:
        """`None` means that the stream has ended."""
        await trio.lowlevel.checkpoint()
        while not self._ended:
            message = self._missed.popleft() if self._missed else await self._receive()
            if message is None:
                continue
            if message.method in (None, methods.CANCELLED):
                self._take_ending(message)
            elif kind := methods.EVENT_TYPES.get(message.method):
                self._lists.on_event(message.method)
                if event := read_notification(message, kind):
                    return _without_subscription_id(event)
        return None

    async def _try_to_open(self) -> None:
        requester = self._requester
        timeout = self._options.get("timeout") or requester.limits.listen_ack_timeout
        timer = trio.CancelScope(deadline=trio.current_time() + timeout)
        request = requester.prepare(methods.LISTEN, self._params, self._options, timer)
        with requester.while_open(timer):
            exchange = await requester.link.send(request)
            try:
                self.granted = _granted_by(await exchange.receive(), request)
            except BaseException:
                exchange.close()
                raise
            self._request, self._exchange = request, exchange
            return
        status = request.diagnostics.http_status
        raise RequestTimeout(
            f"The listen was not acknowledged in {timeout:g} s", http_status=status
        )

    async def _receive(self) -> Message | None:
        """The next message, or `None` if the stream broke, was opened again or was closed."""
        self._reading = trio.CancelScope()
        with self._requester.while_open(self._reading):
            if self._exchange is None:
                await self._reopen()
                return None
            self._lists.cache.resume(self)
            try:
                return await self._exchange.receive()
            except Interrupted as error:
                logger.info("A listen stream broke, and will be opened again: %s", error)
                self._close_exchange()
            finally:
                self._suspend_cache()
        return None

    async def _reopen(self) -> None:
        await self._backoff.wait()
        try:
            await self.open()
        except Interrupted:  # the server may need longer to come back
            if self._backoff.at_most:
                raise
            self._backoff.mark()
            return
        self._missed += all_changed(self.granted)
        if self._ended:
            self._close_exchange()

    def _take_ending(self, last: Message) -> None:
        if last.result and can_renew(self._requester, last.result):
            self._close_exchange()
        else:
            self.close()
            result_of(last, self._request)

    def _suspend_cache(self) -> None:
        if not self._ended:
            self._lists.cache.suspend(self, methods.list_changes(self.granted))

    def _close_exchange(self) -> None:
        if self._exchange:
            self._exchange.close()
            self._exchange = None


@final
class Events:
    """Iterate over this for the events, in one task at a time.

    The loop ends when the server ends the stream on purpose, or the `listen` block is left. It
    raises if the stream breaks for good. Cancelling a wait for an event loses none.
    """

    def __init__(self, stream: ListenStream) -> None:
        self._stream = stream

    @property
    def granted(self) -> types.SubscriptionFilter:
        """What the server agreed to send."""
        return self._stream.granted

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> types.Event:
        if (event := await self._stream.next_event()) is None:
            raise StopAsyncIteration
        return event


def _granted_by(first: Message, request: Outgoing) -> types.SubscriptionFilter:
    if first.method is None:
        result_of(first, request)
    try:
        if first.method == methods.ACKNOWLEDGED:
            return msgspec.convert(first.params, _Acknowledgement).notifications
    except msgspec.ValidationError:
        pass
    raise InvalidResponse("The listen stream did not begin with a valid acknowledgement")


def can_renew(requester: Requester, final: msgspec.Raw) -> bool:
    """Whether a stream with this final result ended only for a token that can be replaced."""
    return requester.renews_tokens and meta.TOKEN_EXPIRED in (
        decode_result(final, types.Result).meta or ()
    )


def all_changed(granted: types.SubscriptionFilter) -> list[Message]:
    """Anything may have changed while a stream was down."""
    return [Message("2.0", None, *change) for change in methods.possible_changes(granted)]


def _without_subscription_id(event: types.Event) -> types.Event:
    """Only routing needed the id, and without it equal events compare equal."""
    if event.meta:
        event.meta.pop(meta.SUBSCRIPTION_ID, None)
    event.meta = event.meta or None
    return event
