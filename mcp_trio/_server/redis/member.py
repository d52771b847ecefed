"""One run of one worker among the others: it joins, routes what it hears, and joins again.

Losing Redis ends whatever depended on hearing every message: listen streams and relayed requests.
Tasks and parked calls are not touched, and can be reached again once it is back.
"""

import trio
from coredis.exceptions import UnknownCommandError

from ..._protocol.codec import decode
from ..._protocol.errors import INTERNAL_ERROR, RpcError
from ..core import Core
from ..engine import Engine
from ..subscriptions import Change
from ..tasks import TASK_TOPIC_PREFIX
from .address import Address
from .backlog import Backlog
from .checks import note_outage
from .client import PATIENCE_SECONDS, RedisClient, Unavailable, logger
from .records import Ack, Cancel, Changes, Finish, Heartbeat, Notify, Record, Relayed
from .relay import Inbound, Outbound
from .roster import Roster

RECONNECT_SECONDS = 0.25


class Member:
    def __init__(self, address: Address, core: Core, worker: str) -> None:
        assert core.lifetime is not None
        self.core = core
        self.token = trio.lowlevel.current_trio_token()
        self.joined = False
        self.redis = RedisClient(address, core, worker)
        self.roster = Roster(self.redis, core.keys, self._on_gone)
        self.backlog = Backlog(self.redis, core)
        self.outbound = Outbound(self.redis)
        self.inbound = Inbound(self.redis, Engine(core.lifetime))
        self._address = address

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Only a failure to join for the first time is raised."""
        first = True
        while True:
            try:
                async with self.redis.connected() as nursery:
                    await self.roster.join(strict=first)
                    if not first:
                        with trio.fail_after(PATIENCE_SECONDS):
                            await note_outage(self.redis)
                    nursery.start_soon(self.redis.listen, self._hear)
                    nursery.start_soon(self.backlog.keep_sending)
                    self.joined = True
                    if first:
                        first = False
                        task_status.started()
                    else:
                        logger.warning("%s is back", self._address)
                    await self.roster.send_heartbeats()
            except Exception as failure:
                if first:
                    kind = ValueError if isinstance(failure, ValueError) else ConnectionError
                    raise kind(f"Cannot join {self._address}: {_cause(failure)}") from None
                if self.joined:
                    self._on_lost(failure)
            await trio.sleep(RECONNECT_SECONDS)

    def _hear(self, message: Record) -> None:
        if isinstance(message, Notify | Finish):
            self.outbound.hear(message)
        elif isinstance(message, Relayed | Ack | Cancel):
            self.inbound.hear(message)
        elif isinstance(message, Heartbeat):
            self.roster.hear(message)
        elif isinstance(message, Changes) and message.worker != self.redis.worker:
            subscriptions = self.core.subscriptions
            if message.incomplete:
                subscriptions.end_all(RpcError(INTERNAL_ERROR, "A worker has dropped some events"))
            for changed in message.changes:
                if subscriptions.has_listeners(changed.topic):
                    params = decode(changed.params)
                    subscriptions.publish(Change(changed.topic, changed.method, params))

    def _on_gone(self, worker: str) -> None:
        self.outbound.give_up(worker)
        self.inbound.give_up(worker)
        error = RpcError(INTERNAL_ERROR, "The worker that had a task of this stream has stopped")
        self.core.subscriptions.end_all(error, f"{TASK_TOPIC_PREFIX}{worker}-")

    def _on_lost(self, failure: Exception) -> None:
        logger.error("Lost %s: %s", self._address, _cause(failure))
        self.joined = False
        self.outbound.give_up()
        self.inbound.give_up()
        self.core.subscriptions.end_all(Unavailable("events may have been missed"))


def _cause(failure: BaseException) -> str:
    """What lies under the wrappers that coredis and anyio put on a failure."""
    if isinstance(failure, trio.TooSlowError):
        return "it does not answer"
    if isinstance(failure, UnknownCommandError):  # its text repeats HELLO's password
        return "it lacks a command that Redis 6.2 has"
    if isinstance(failure, BaseExceptionGroup):
        return _cause(failure.exceptions[0])
    if failure.__cause__ and (cause := _cause(failure.__cause__)):
        return cause
    return str(failure)
