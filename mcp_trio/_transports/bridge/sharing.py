"""Which connection to the target each caller uses, so that none hears what is meant for another.

On a connection that carries many calls, a log message names no call, and neither does an older
server's question. An older server also keeps state for its session. So each principal gets a
session of its own with one, and anonymous callers, who cannot be told apart, take turns on theirs.
"""

from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

import trio

from ..._client.connecting import ConnectOptions, open_requester
from ..._nursery import open_nursery
from ..._protocol import methods
from ..._protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, McpError, ResourceNotFound, RpcError
from ..._protocol.version import LIBRARY_VERSION
from ..._server.call import Answer, Call, Round
from ..._server.server import Server
from ..table import Target
from .listening import ListenStreams
from .overlap import LogReaders, Turns
from .upstream import Upstream, logger

MAX_SESSIONS = 64  # Each may be a process. The one that has been idle for longest makes room.


def bridge_to(target: Target, options: ConnectOptions, *, shared: bool) -> Server:
    """A server that connects to `target` while it runs. If `shared`, it may have many clients."""

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        async with open_requester(target, options) as requester, open_nursery() as nursery:
            bridge = _Bridge(target, options, nursery, Upstream(requester), shared)
            server._core.forward = bridge.forward
            yield
            bridge.close_sessions()

    limits = options.get("limits")
    server = Server("mcp-trio bridge", LIBRARY_VERSION, limits=limits, lifespan=lifespan)
    return server


class _Session:
    def __init__(self) -> None:
        self.upstream: Upstream | None = None
        self.opening = trio.Lock()
        self.closing = trio.Event()
        self.users = 0


class _Bridge:
    def __init__(
        self,
        target: Target,
        options: ConnectOptions,
        nursery: trio.Nursery,
        common: Upstream,
        shared: bool,
    ) -> None:
        self._target = target
        self._options = options
        self._nursery = nursery
        self._common = common
        self._shared = shared
        self._is_ambiguous = (
            shared and not common.requester.link.mirrors_headers
        )  # HTTP and gRPC name calls
        self._turns, self._log_readers = Turns(common), LogReaders(common)
        self._sessions: dict[Hashable, _Session] = {}  # the one that was used last is last
        self._listens = ListenStreams()

    async def forward(self, call: Call) -> Answer:
        try:
            return await self._route(call.round)
        except RpcError as error:
            if isinstance(error, ResourceNotFound) and error.code != INVALID_PARAMS:
                raise ResourceNotFound(error.uri) from None  # an older server's code for it
            raise RpcError(error.code, error.message, error.data) from None
        except McpError as error:
            logger.warning("%s", error)
            # The cause may show an address or a child's stderr, which are not for the network.
            local = call.round.peer.address is None
            cause = str(error) if local else "The server behind this bridge failed: see its log"
            raise RpcError(INTERNAL_ERROR, cause) from None

    def close_sessions(self) -> None:
        for session in self._sessions.values():
            session.closing.set()

    async def _route(self, round: Round) -> Answer:
        is_old = self._shared and await self._common.greet()
        if is_old and round.peer.principal:
            if not self._make_room(round.peer.caller):
                refusal = f"The bridge has no session to spare: the limit is {MAX_SESSIONS}"
                raise RpcError(INTERNAL_ERROR, refusal)
            return await self._in_own_session(round)
        if not self._is_ambiguous or round.request.method == methods.LISTEN:
            return await self._answer(self._common, round)
        if is_old:
            return await self._turns.answer(round)
        # Today's servers keep nothing for a connection, but a second process is another server.
        can_reconnect = isinstance(self._target, str)
        if round.meta.log_level and can_reconnect and self._make_room(round.peer.caller):
            return await self._in_own_session(round)
        return await self._log_readers.answer(round)

    async def _answer(self, upstream: Upstream, round: Round) -> Answer:
        if round.request.method == methods.LISTEN:
            return await self._listens.relay(upstream, round)
        return await upstream.answer(round)

    async def _in_own_session(self, round: Round) -> Answer:
        session = self._sessions.pop(round.peer.caller, None) or _Session()
        self._sessions[round.peer.caller] = session
        session.users += 1
        try:
            async with session.opening:
                upstream = session.upstream or await self._nursery.start(self._hold_open, session)
            await upstream.greet()
            return await self._answer(upstream, round)
        finally:
            session.users -= 1

    def _make_room(self, caller: Hashable) -> bool:
        if caller in self._sessions or len(self._sessions) < MAX_SESSIONS:
            return True
        for other, session in self._sessions.items():
            if not session.users:
                self._sessions.pop(other).closing.set()
                return True
        return False

    async def _hold_open(self, session: _Session, task_status: trio.TaskStatus[Upstream]) -> None:
        async with open_requester(self._target, self._options) as requester:
            session.upstream = Upstream(requester)
            task_status.started(session.upstream)
            await session.closing.wait()
