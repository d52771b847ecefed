"""Listen streams through a bridge. They outlast a restart of its target, and its own tokens."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

import msgspec
import trio

from ..._client.link import Interrupted
from ..._client.listening import all_changed
from ..._client.rounds import decode_result
from ..._protocol import meta, methods
from ..._protocol.errors import over_limit
from ..._protocol.jsonrpc import Message
from ..._server.call import Round
from ...types import Result, SubscriptionFilter
from .upstream import Upstream, notify

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.05, 2

# Gives the connection to listen on, and cancels its block if the stream must move to another.
Borrow = Callable[[], AbstractAsyncContextManager[Upstream]]


class ListenStreams:
    def __init__(self) -> None:
        self._count = 0

    async def relay(self, borrow: Borrow, round: Round) -> Result:
        engine, principal = round.engine, round.peer.principal
        if self._count >= (limit := engine.limits.max_subscriptions):
            raise over_limit("Too many listen streams", "max_subscriptions", limit)
        expires_at = (principal and principal.expires_at) or math.inf
        validity = trio.move_on_after(max(0, expires_at - time.time()))
        with validity, trio.move_on_after(0 if engine.draining else math.inf) as end:
            self._count += 1
            engine.on_drain.add(end.cancel)
            try:
                await _Stream(round, end).relay(borrow)
            finally:
                self._count -= 1
                engine.on_drain.discard(end.cancel)
        expired = {meta.TOKEN_EXPIRED: True} if validity.cancelled_caught else {}
        return Result(meta={meta.SUBSCRIPTION_ID: round.request.id, **expired})


class _Stream:
    def __init__(self, round: Round, end: trio.CancelScope) -> None:
        self._round = round
        self._end = end
        self._acknowledged = False
        self._pause = _FIRST_PAUSE_SECONDS

    async def relay(self, borrow: Borrow) -> None:
        while True:
            began = trio.current_time()
            try:
                async with borrow() as upstream:
                    hear = partial(self._hear, upstream)
                    last = await upstream.send(self._round, {"timeout": math.inf}, hear)
                    expired = meta.TOKEN_EXPIRED in (decode_result(last, Result).meta or ())
                    if not (expired and upstream.requester.renews_tokens):
                        return
            except Interrupted:
                if not self._acknowledged and self._pause > _FIRST_PAUSE_SECONDS:
                    raise
            await trio.sleep_until(began + self._pause)
            self._pause = min(2 * self._pause, _MAX_PAUSE_SECONDS)

    async def _hear(self, upstream: Upstream, message: Message) -> None:
        if message.method == methods.CANCELLED:
            self._end.cancel()
        elif message.method != methods.ACKNOWLEDGED:
            await self._pass_on(upstream, message)
        elif not self._acknowledged:
            self._acknowledged = True
            await self._pass_on(upstream, message)
        else:
            self._pause = _FIRST_PAUSE_SECONDS
            granted = msgspec.convert(message.params["notifications"], SubscriptionFilter)
            for event in all_changed(granted):
                await self._pass_on(upstream, event)

    async def _pass_on(self, upstream: Upstream, message: Message) -> None:
        if message.method == methods.TOOLS_CHANGED:
            upstream.forget_tools()
        params = message.params or {}
        stamp = {**(params.get("_meta") or {}), meta.SUBSCRIPTION_ID: self._round.request.id}
        await notify(self._round, message, {**params, "_meta": stamp})
