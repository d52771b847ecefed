"""Listen streams through a bridge. They outlast a restart of its target, and its own tokens."""

import itertools
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

import msgspec
import trio

from ..._backoff import Backoff
from ..._client.link import Interrupted
from ..._client.listening import all_changed, can_renew
from ..._protocol import meta, methods
from ..._protocol.jsonrpc import Message
from ..._server.call import Round
from ..._server.listen import check_stream_count, while_token_lasts
from ...types import Result, SubscriptionFilter
from .upstream import Upstream, notify

_MAX_PAUSE_SECONDS = 2

# Gives the connection to listen on, and cancels its block if the stream must move to another.
Borrow = Callable[[], AbstractAsyncContextManager[Upstream]]


class ListenStreams:
    def __init__(self) -> None:
        self._count = 0

    async def relay(self, borrow: Borrow, round: Round) -> Result:
        check_stream_count(self._count, round.engine.limits)
        self._count += 1
        try:
            return await while_token_lasts(round, _Stream(round, borrow).relay)
        finally:
            self._count -= 1


class _Stream:
    def __init__(self, round: Round, borrow: Borrow) -> None:
        self._round = round
        self._borrow = borrow
        self._end = trio.move_on_after(0 if round.engine.draining else math.inf)
        self._acknowledged = False
        self._backoff = Backoff(_MAX_PAUSE_SECONDS)

    async def relay(self) -> None:
        on_drain = self._round.engine.on_drain
        on_drain.add(self._end.cancel)
        try:
            with self._end:
                await self._keep_open()
        finally:
            on_drain.discard(self._end.cancel)

    async def _keep_open(self) -> None:
        for retries in itertools.count():
            try:
                async with self._borrow() as upstream:
                    hear = partial(self._hear, upstream)
                    last = await upstream.send(self._round, {"timeout": math.inf}, hear)
                    if not can_renew(upstream.requester, last):
                        return
            except Interrupted:
                if retries and not self._acknowledged:
                    raise
            await self._backoff.wait()

    async def _hear(self, upstream: Upstream, message: Message) -> None:
        if message.method == methods.CANCELLED:
            self._end.cancel()
        elif message.method != methods.ACKNOWLEDGED:
            await self._pass_on(upstream, message)
        elif not self._acknowledged:
            self._acknowledged = True
            await self._pass_on(upstream, message)
        else:
            self._backoff.reset()
            granted = msgspec.convert(message.params["notifications"], SubscriptionFilter)
            for event in all_changed(granted):
                await self._pass_on(upstream, event)

    async def _pass_on(self, upstream: Upstream, message: Message) -> None:
        if message.method == methods.TOOLS_CHANGED:
            upstream.forget_tools()
        params = message.params or {}
        stamp = {**(params.get("_meta") or {}), meta.SUBSCRIPTION_ID: self._round.request.id}
        await notify(self._round, message, {**params, "_meta": stamp})
