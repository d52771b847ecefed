"""A bridge's connections to its target, of which each caller that needs one has its own."""

import math
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager

import trio

from ..._client.connecting import ConnectOptions, open_requester
from ..._protocol.errors import INTERNAL_ERROR, RpcError
from ..table import Target
from .overlap import Turns
from .upstream import Upstream

MAX_SESSIONS = 64  # Each may be a process. The one that has been idle for longest makes room.


class Session:
    upstream: Upstream

    def __init__(self) -> None:
        self.opening = trio.Lock()
        self.is_open = False
        self.life = trio.CancelScope()
        self.users = 0
        self.turns = Turns()
        self.listens: set[trio.CancelScope] = set()


class Sessions:
    def __init__(self, target: Target, options: ConnectOptions, nursery: trio.Nursery) -> None:
        self._target = target
        self._options = options
        self._nursery = nursery
        self._table: dict[Hashable, Session] = {}  # the one that was used last is last
        self.first = Session()
        """It serves all who need none of their own. If all do, it goes to the first of them."""
        self._first_is_taken = False

    def __iter__(self) -> Iterator[tuple[Hashable, Session]]:
        return iter(self._table.items())

    async def open(self, session: Session) -> None:
        async with session.opening:
            if not session.is_open:
                await self._nursery.start(self._hold_open, session)

    def close(self) -> None:
        for session in (self.first, *self._table.values()):
            session.life.cancel()

    def give_away_first(self, caller: Hashable) -> None:
        if not self._first_is_taken:
            self._first_is_taken, self._table[caller] = True, self.first

    def make_room(self, caller: Hashable) -> bool:
        if caller in self._table or len(self._table) < MAX_SESSIONS:
            return True
        for other, session in self._table.items():
            if not session.users:
                self._table.pop(other).life.cancel()
                return True
        return False

    @asynccontextmanager
    async def of(self, caller: Hashable) -> AsyncIterator[Session]:
        if not self.make_room(caller):
            refusal = f"The bridge has no session to spare: the limit is {MAX_SESSIONS}"
            raise RpcError(INTERNAL_ERROR, refusal)
        session = self._table.pop(caller, None) or Session()
        self._table[caller] = session
        session.users += 1
        session.life.deadline = math.inf
        try:
            await self.open(session)
            await session.upstream.greet()
            yield session
        finally:
            session.users -= 1
            if session.turns.is_retired and not session.users:
                age = session.upstream.requester.limits.max_parked_age
                session.life.deadline = trio.current_time() + (age if session.turns.asking else 0)

    def set_aside(self, caller: Hashable, session: Session) -> None:
        """The caller gets a new session. This one lasts until its questions have been answered."""
        if self._table.get(caller) is session:
            self._table[session] = self._table.pop(caller)
            for listen in session.listens:
                listen.cancel()

    async def _hold_open(self, session: Session, task_status: trio.TaskStatus[None]) -> None:
        async with open_requester(self._target, self._options) as requester:
            session.upstream, session.is_open = Upstream(requester), True
            task_status.started()
            with session.life:
                await trio.sleep_forever()
            self._table.pop(session, None)
