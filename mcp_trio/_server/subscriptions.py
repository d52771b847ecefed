"""Getting each change to the listen streams that want it, without ever waiting for one.

A change is encoded once and written straight to every stream that is keeping up. Only a stream that
has fallen behind has its task woken, and its repeated changes are merged while it waits.
"""

from collections.abc import Callable
from typing import NamedTuple

import trio

from .._nursery import call_soon, runs_here
from .._protocol import meta
from .._protocol.codec import encode
from .._protocol.errors import RpcError, over_limit
from .._protocol.jsonrpc import encode_notification
from .._protocol.methods import TASK_UPDATED, UNFINISHED
from ..types import JsonObject
from .call import Round

# Other tasks get a turn after this many streams have been written to.
_STREAMS_PER_TURN = 256
_AFTER_ID = b"}}}"
_NO_TOPICS = frozenset[str]()


class Change(NamedTuple):
    """Something that listeners to `topic` must hear of. It supersedes earlier ones like it."""

    topic: str
    method: str
    params: JsonObject

    @property
    def is_last(self) -> bool:
        """Whether its topic can never change again."""
        return self.method == TASK_UPDATED and self.params["status"] not in UNFINISHED

    def frame_before_id(self) -> bytes:
        """Its notification, cut off where a subscription's id goes."""
        stamp = {meta.SUBSCRIPTION_ID: 0}
        frame = encode_notification(self.method, {**self.params, "_meta": stamp})
        return frame[: -len(_AFTER_ID) - 1]


class Subscription:
    """One listen stream. It ends by itself once none of its topics can change again."""

    __slots__ = ("_backlog", "_ending", "_error", "_final", "_over", "_round", "_wakeup", "topics")

    def __init__(self, round: Round, topics: set[str]) -> None:
        self.topics = topics
        self._final = _NO_TOPICS  # those whose last change has been delivered
        self._ending = encode(round.request.id) + _AFTER_ID
        self._round = round
        self._backlog: dict[str, bytes] = {}
        self._wakeup = trio.Event()
        self._over = False
        self._error: RpcError | None = None

    def has_scopes(self, scopes: frozenset[str]) -> bool:
        principal = self._round.peer.principal
        return principal is not None and scopes <= principal.scopes

    def deliver(self, topic: str, frame_start: bytes, is_last: bool) -> None:
        if self._over or topic in self._final:
            return
        if self._backlog or self._round.backed_up:
            self._backlog[topic] = frame_start
            self._wakeup.set()
            if len(self._backlog) > (limit := self._round.engine.limits.max_pending_events):
                self.end(over_limit("The listener is too slow", "max_pending_events", limit))
        else:
            self._round.notify(frame_start + self._ending)
        if is_last:
            self._final |= {topic}
            if len(self._final) == len(self.topics):
                self.end()

    def end(self, error: RpcError | None = None) -> None:
        if not self._over:
            self._over, self._error = True, error
            self._wakeup.set()

    async def run(self) -> None:
        """Feed the backlog to the stream as it catches up, until the subscription is ended."""
        while not self._over or (self._backlog and not self._error):
            await self._wakeup.wait()
            self._wakeup = trio.Event()
            while self._backlog and not self._error:
                await self._round.drained()
                self._round.notify(self._backlog.pop(next(iter(self._backlog))) + self._ending)
        if self._error:
            raise self._error


class _Broadcast(NamedTuple):
    """A change on its way out, and the streams that have yet to hear of it."""

    topic: str
    frame_start: bytes
    is_last: bool
    listeners: list[Subscription]


class Subscriptions:
    def __init__(self, scopes_to_hear: Callable[[Change], frozenset[str]]) -> None:
        self._scopes_to_hear = scopes_to_hear
        self._by_topic: dict[str, dict[Subscription, None]] = {}
        self._all: set[Subscription] = set()
        self._token: trio.lowlevel.TrioToken | None = None
        self._waiting: dict[str, Change] = {}
        self._broadcast: _Broadcast | None = None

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
        if not self._all:  # the event loop may end before it takes another turn
            self._waiting, self._broadcast = {}, None

    def publish(self, change: Change) -> None:
        """Deliver a change to this process's listeners. This is safe from any thread."""
        if change.topic not in self._by_topic or self._token is None:
            return
        if not runs_here(self._token):
            call_soon(self._token, self.publish, change)
            return
        self._waiting[change.topic] = change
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
            call_soon(self._token, self._take_turn)

    def _deliver_some(self) -> bool:
        """Write to one turn's worth of streams, and return whether more remain."""
        for _ in range(_STREAMS_PER_TURN):
            while not (self._broadcast and self._broadcast.listeners):
                self._broadcast = None
                if not self._waiting:
                    return False
                self._broadcast = self._prepare(self._waiting.pop(next(iter(self._waiting))))
            topic, frame_start, is_last, listeners = self._broadcast
            listeners.pop().deliver(topic, frame_start, is_last)
        return True

    def _prepare(self, change: Change) -> _Broadcast:
        listeners = list(self._by_topic.get(change.topic, ()))
        if scopes := self._scopes_to_hear(change):
            listeners = [listener for listener in listeners if listener.has_scopes(scopes)]
        return _Broadcast(change.topic, change.frame_before_id(), change.is_last, listeners)
