"""Getting each change to the listen streams that want it, without ever waiting for one.

A change is encoded once and written straight to every stream that is keeping up. Only a stream that
has fallen behind has its task woken, and its repeated changes are merged while it waits.
"""

from typing import NamedTuple

import trio

from .._protocol import meta
from .._protocol.codec import encode
from .._protocol.errors import RpcError, over_limit
from .._protocol.jsonrpc import encode_notification
from ..types import JsonObject
from .call import Round

# Other tasks get a turn after this many streams have been written to.
_STREAMS_PER_TURN = 256
_AFTER_ID = b"}}}"


class Change(NamedTuple):
    """Something that listeners to `topic` must hear of. It supersedes earlier ones like it."""

    topic: str
    method: str
    params: JsonObject


def frame_before_id(method: str, params: JsonObject) -> bytes:
    """A notification, cut off where its subscription's id goes."""
    frame = encode_notification(method, {**params, "_meta": {meta.SUBSCRIPTION_ID: 0}})
    return frame[: -len(_AFTER_ID) - 1]


class Subscription:
    __slots__ = ("_backlog", "_ending", "_error", "_over", "_round", "_wakeup", "topics")

    def __init__(self, round: Round, topics: set[str]) -> None:
        self.topics = topics
        self._ending = encode(round.request.id) + _AFTER_ID
        self._round = round
        self._backlog: dict[str, bytes] = {}
        self._wakeup = trio.Event()
        self._over = False
        self._error: RpcError | None = None

    def deliver(self, topic: str, frame_start: bytes) -> None:
        if self._over:
            return
        if not (self._backlog or self._round.backed_up):
            self._round.notify(frame_start + self._ending)
            return
        self._backlog[topic] = frame_start
        self._wakeup.set()
        if len(self._backlog) > (limit := self._round.engine.limits.max_pending_events):
            self.end(over_limit("The listener is too slow", "max_pending_events", limit))

    def end(self, error: RpcError | None = None) -> None:
        if not self._over:
            self._over, self._error = True, error
            self._wakeup.set()

    async def run(self) -> None:
        """Feed the backlog to the stream as it catches up, until the subscription is ended."""
        while not self._over:
            await self._wakeup.wait()
            self._wakeup = trio.Event()
            while self._backlog and not self._error:
                await self._round.drained()
                self._round.notify(self._backlog.pop(next(iter(self._backlog))) + self._ending)
        if self._error:
            raise self._error


class Subscriptions:
    def __init__(self) -> None:
        self._by_topic: dict[str, dict[Subscription, None]] = {}
        self._all: set[Subscription] = set()
        self._token: trio.lowlevel.TrioToken | None = None
        self._waiting: dict[str, bytes] = {}
        self._broadcast: tuple[str, bytes, list[Subscription]] | None = None

    @property
    def count(self) -> int:
        return len(self._all)

    def has_listeners(self, topic: str) -> bool:
        return topic in self._by_topic

    def add(self, subscription: Subscription) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._all.add(subscription)
        for topic in subscription.topics:
            self._by_topic.setdefault(topic, {})[subscription] = None

    def remove(self, subscription: Subscription) -> None:
        self._all.remove(subscription)
        for topic in subscription.topics:
            del self._by_topic[topic][subscription]
            if not self._by_topic[topic]:
                del self._by_topic[topic]

    def publish(self, change: Change) -> None:
        """Deliver a change to this process's listeners. This is safe from any thread."""
        if change.topic not in self._by_topic or self._token is None:
            return
        if not _runs_here(self._token):
            self._token.run_sync_soon(self.publish, change)
            return
        self._waiting[change.topic] = frame_before_id(change.method, change.params)
        if not self._broadcast:
            self._take_turn()

    def end(self, subscription: Subscription) -> None:
        """End a subscription gracefully, after the changes that were already published."""
        while self._deliver_some():
            pass
        subscription.end()

    def end_all(self, error: RpcError, prefix: str = "") -> None:
        """Tell every listener to a topic with this prefix that it may have missed changes."""
        for subscription in self._all:
            if any(topic.startswith(prefix) for topic in subscription.topics):
                subscription.end(error)

    def _take_turn(self) -> None:
        if self._deliver_some() and self._token:
            self._token.run_sync_soon(self._take_turn)

    def _deliver_some(self) -> bool:
        """Write to one turn's worth of streams, and return whether more remain."""
        for _ in range(_STREAMS_PER_TURN):
            while not (self._broadcast and self._broadcast[2]):
                self._broadcast = None
                if not self._waiting:
                    return False
                topic = next(iter(self._waiting))
                listeners = list(self._by_topic.get(topic, ()))
                self._broadcast = (topic, self._waiting.pop(topic), listeners)
            topic, frame_start, listeners = self._broadcast
            listeners.pop().deliver(topic, frame_start)
        return True


def _runs_here(token: trio.lowlevel.TrioToken) -> bool:
    return trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is token
