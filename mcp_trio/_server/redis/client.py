"""One worker's way to Redis: a connection for commands, and one that hears its channels.

The two are made and lost together, and never replaced in silence, so while `connected` lasts no
message has been missed. Commands go out in the order in which they were queued. None has a timeout
of its own: the roster's heartbeat ends both connections if Redis stops answering.
"""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, cast
from urllib.parse import quote

import anyio
import coredis
import trio

from ..._nursery import open_background
from ..._protocol.errors import INTERNAL_ERROR, RpcError
from ..._protocol.limits import KIB
from ..core import Core
from .address import Address
from .records import BadRecord, Pointer, Record, Signer

logger = logging.getLogger("mcp_trio.backend")

# For Redis to answer, and for a worker to be heard from.
PATIENCE_SECONDS = 5.0
# Long past the patience, so nobody is still waiting for a message that has expired.
MESSAGE_SECONDS = 60
# Redis drops a subscriber that is a few megabytes behind, so larger messages are fetched by key.
MAX_PUBLISHED_BYTES = 32 * KIB


class Unavailable(RpcError):
    """What a client is told. The cause is for the log."""

    def __init__(self, consequence: str = "try again shortly") -> None:
        message = f"The server cannot reach its backend: {consequence}"
        super().__init__(INTERNAL_ERROR, message, {"reason": "backend_unavailable"})


class RedisClient:
    def __init__(self, address: Address, core: Core, worker: str) -> None:
        self.worker = worker
        self.signer = Signer(core.keys)
        # Channels are common to all of a Redis server's databases.
        self.prefix = f"mcp_trio:{quote(core.info.name, safe='')}:{address.database}:"
        self.everyone = f"{self.prefix}all"
        self._address = address
        self._core = core
        self._commands: coredis.BaseConnection | None = None

    def channel_of(self, worker: str) -> str:
        return f"{self.prefix}worker:{worker}"

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[trio.Nursery]:
        """Raises if either connection is lost, or a task in the nursery fails."""
        async with open_background() as self._nursery:
            commands = self._address.new_connection()
            subscriber = self._subscriber = self._address.new_connection()
            with trio.fail_after(PATIENCE_SECONDS):
                await self._nursery.start(_run, commands)
                await self._nursery.start(_run, subscriber)
                subscriber.send_command(b"SUBSCRIBE", self.everyone, self.channel_of(self.worker))
                await subscriber.create_request(b"PING")  # answered after it, or with its refusal
            self._commands = commands
            try:
                yield self._nursery
            finally:
                self._commands = None

    async def command(self, name: bytes, *arguments: str | bytes | float) -> Any:
        return await _reply_to(self._queue(name, *arguments))

    async def fetch(self, key: str, command: bytes = b"GET") -> Record | None:
        data = await self.command(command, key)
        return None if data is None else self._read(data, key)

    async def send(self, channel: str, message: Record, topics: list[str] | None = None) -> bool:
        """Publish a message, and return whether anyone was there to hear it."""
        return bool(await _reply_to(self._publish(channel, message, topics)))

    def post(self, worker: str, message: Record) -> None:
        """Send without waiting. If Redis is lost, the other worker learns that by itself."""
        try:
            self._publish(self.channel_of(worker), message, None)
        except Unavailable:
            pass

    async def listen(self, handle: Callable[[Record], None]) -> None:
        """Pass on the messages that are genuine, in order."""
        async with aclosing(self._subscriber.push_messages) as pushes:
            async for push in pushes:
                if push[0] != b"message":
                    continue
                _, channel, data = cast(list[bytes], push)
                message = self._read(data, channel.decode())
                if isinstance(message, Pointer):
                    message = await self._collect(message)
                if message:
                    handle(message)

    async def _collect(self, pointer: Pointer) -> Record | None:
        if pointer.topics and not any(map(self._core.subscriptions.has_listeners, pointer.topics)):
            return None
        if message := await self.fetch(pointer.key, b"GET" if pointer.topics else b"GETDEL"):
            return message
        raise ConnectionError("a large message was lost")

    def _publish(self, channel: str, message: Record, topics: list[str] | None) -> Awaitable[Any]:
        data = self.signer.sign(message, channel, MESSAGE_SECONDS)
        if len(data) > MAX_PUBLISHED_BYTES:
            key = f"{self.prefix}message:{os.urandom(16).hex()}"
            data = self.signer.sign(message, key, MESSAGE_SECONDS)
            stored = self._queue(b"SET", key, data, b"PX", milliseconds(2 * PATIENCE_SECONDS))
            self._core.budget.used += len(data)
            self._nursery.start_soon(self._hold_until, stored, len(data))
            data = self.signer.sign(Pointer(key, topics), channel, MESSAGE_SECONDS)
        return self._queue(b"PUBLISH", channel, data)

    async def _hold_until(self, stored: Awaitable[Any], size: int) -> None:
        try:
            await stored
        finally:
            self._core.budget.used -= size

    def _queue(self, name: bytes, *arguments: str | bytes | float) -> Awaitable[Any]:
        if not (self._commands and self._commands.usable):
            raise Unavailable
        try:
            return self._commands.create_request(name, *arguments, decode=False)
        except anyio.ClosedResourceError:  # it is on its way down
            raise Unavailable from None

    def _read(self, data: bytes, place: str) -> Record | None:
        try:
            return self.signer.read(data, place)
        except BadRecord as fault:
            logger.warning("Ignored a record at %s, which %s", place, fault)
            return None


def milliseconds(seconds: float) -> int:
    """A time to live that Redis accepts."""
    return max(1, int(min(seconds, 1e9) * 1000))


async def _run(connection: coredis.BaseConnection, task_status: trio.TaskStatus[None]) -> None:
    await connection.run(task_status=task_status)
    raise ConnectionError("the connection was closed")


async def _reply_to(request: Awaitable[Any]) -> Any:
    try:
        return await request
    except coredis.exceptions.ResponseError as refusal:
        logger.error("Redis refused a command: %s", refusal)
        raise Unavailable from refusal
    except Exception as failure:  # coredis passes on whatever broke the connection
        raise Unavailable from failure
