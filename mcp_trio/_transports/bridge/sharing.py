"""Which connection to the target each caller uses, so that none hears what is meant for another.

On a connection that carries many calls, a log message names no call, and neither does an older
server's question. An older server also keeps state for its session. So each principal, and each IP
address, gets a session of its own with one. Anonymous callers at one address take turns on theirs.
"""

from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, nullcontext
from functools import partial

import trio

from ..._client.connecting import ConnectOptions
from ..._nursery import open_nursery
from ..._protocol import methods
from ..._protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, McpError, ResourceNotFound, RpcError
from ..._protocol.version import LIBRARY_VERSION
from ..._server.call import Answer, Call, Round
from ..._server.server import Server
from ..table import Target
from .listening import ListenStreams
from .overlap import LogReaders, client_of
from .sessions import Sessions
from .upstream import Upstream, logger


def bridge_to(target: Target, options: ConnectOptions, *, shared: bool) -> Server:
    """A server that connects to `target` while it runs. If `shared`, it may have many clients."""

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        async with open_nursery() as nursery:
            sessions = Sessions(target, options, nursery)
            await sessions.open(sessions.first)
            server._core.forward = _Bridge(target, sessions, shared).forward
            yield
            sessions.close()

    limits = options.get("limits")
    server = Server("mcp-trio bridge", LIBRARY_VERSION, limits=limits, lifespan=lifespan)
    return server


class _Bridge:
    def __init__(self, target: Target, sessions: Sessions, shared: bool) -> None:
        self._sessions = sessions
        self._common = sessions.first.upstream
        self._shared = shared
        # Today's servers keep nothing for a connection, but a second process is another server.
        self._can_reconnect = isinstance(target, str)
        self._target_asks = False
        self._log_readers = LogReaders(self._common)
        self._listens = ListenStreams()

    async def forward(self, call: Call) -> Answer:
        try:
            if self._shared and await self._common.greet():
                return await self._to_older(call.round)
            return await self._to_current(call.round)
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

    async def _to_current(self, round: Round) -> Answer:
        common, caller = self._common, client_of(round)
        if round.request.method == methods.LISTEN:
            return await self._listens.relay(lambda: nullcontext(common), round)
        if not self._shared or common.requester.link.mirrors_headers:  # HTTP and gRPC name calls
            return await common.answer(round)
        if round.meta.log_level and self._can_reconnect and self._sessions.make_room(caller):
            async with self._sessions.of(caller) as session:
                return await session.upstream.answer(round)
        return await self._log_readers.answer(round)

    async def _to_older(self, round: Round) -> Answer:
        sessions, peer = self._sessions, round.peer
        caller = peer.caller if peer.principal or peer.address else None
        sessions.give_away_first(caller)
        if round.request.method == methods.LISTEN:
            return await self._listens.relay(partial(self._until_set_aside, caller), round)
        if peer.principal:
            async with sessions.of(caller) as session:
                return await session.upstream.answer(round)
        while True:
            # An answer goes where its question came from, even if it comes from another address.
            key = next((key for key, one in sessions if one.turns.expects(round)), caller)
            async with sessions.of(key) as session:
                turns = session.turns
                try:
                    answer = await turns.answer(session.upstream, round, self._target_asks)
                finally:
                    self._target_asks |= turns.was_asked
                if answer is not None:
                    return answer
                sessions.set_aside(caller, session)

    @asynccontextmanager
    async def _until_set_aside(self, caller: Hashable) -> AsyncIterator[Upstream]:
        async with self._sessions.of(caller) as session:
            session.listens.add(scope := trio.CancelScope())
            try:
                with scope:
                    yield session.upstream
            finally:
                session.listens.discard(scope)
