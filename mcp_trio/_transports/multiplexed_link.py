"""The client's side of any transport that carries many requests on one connection.

One task owns the connection and sorts what arrives into a mailbox for each request. It never runs a
caller's code, so a slow callback holds up no other call.
"""

import copy
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Protocol

import trio

from .._client.link import Interrupted, Link, LinkOptions, Outgoing, client_closed
from .._client.notifications import addressee, wants_logs
from .._nursery import open_background
from .._protocol.codec import DECODE_ERRORS
from .._protocol.errors import InvalidResponse, TransportError, quoted
from .._protocol.jsonrpc import Message, encode_notification, peek_id, read_message
from .._protocol.limits import Limits
from .._protocol.lines import DroppedLine
from .._protocol.methods import CANCELLED
from .legacy.eras import ProbingLink
from .mailbox import Mailbox

logger = logging.getLogger("mcp_trio.client")

Deliver = Callable[[Sequence[bytes | DroppedLine]], Awaitable[None]]

# How long other calls wait for one whose mailbox is full, before its repeats are merged.
_PATIENCE_SECONDS = 0.05
# For the cancellations of calls that were still open to leave, when the link closes.
_FAREWELL_SECONDS = 0.25


class Channel(Protocol):
    """One open connection."""

    @property
    def backed_up(self) -> bool:
        """Whether the server is so far behind that new requests should wait."""

    async def drained(self) -> None:
        """Wait until the channel is no longer backed up."""

    async def flushed(self) -> None:
        """Wait until all that is queued has been written, or never will be."""

    def send(self, frame: bytes, more: bool = False) -> None:
        """Queue a message. `more` says that others may be ready in a moment, to share a write."""

    async def read_into(self, deliver: Deliver) -> None:
        """Pass on messages until the connection ends, and then raise `ConnectionLost`.

        `Interrupted` says that the next request should make a new connection.
        """


OpenChannel = Callable[[], AbstractAsyncContextManager[Channel]]


@asynccontextmanager
async def open_multiplexed(open_channel: OpenChannel, options: LinkOptions) -> AsyncIterator[Link]:
    """A link over the channels that `open_channel` makes. The first is made now.

    Leaving cancels the open calls. If it is cancelled, the server only sees the connection close.
    """
    link = MultiplexedLink(open_channel, options.limits)
    async with open_background() as nursery:
        await nursery.start(link.own_connections)
        yield ProbingLink(link, options, nursery)
        await link.cancel_open_calls()


class MultiplexedLink:
    mirrors_headers = False

    def __init__(self, open_channel: OpenChannel, limits: Limits) -> None:
        self._open_channel = open_channel
        self._limits = limits
        self._channel: Channel | None = None
        self._error: TransportError | None = None
        self._wanted = trio.Event()
        self._attempted = trio.Event()
        self._mailboxes: dict[int, Mailbox] = {}
        self._wanting_logs: dict[int, None] = {}
        self._pause = trio.CancelScope()
        self.on_unasked: Callable[[Message, Mailbox | None], None] = lambda message, origin: None
        self.on_lost: Callable[[TransportError], None] = lambda error: None

    async def send(self, request: Outgoing) -> Mailbox:
        channel = self._channel
        while channel is None or channel.backed_up:
            await (channel.drained() if channel else self._reconnect())
            channel = self._channel
        id = request.id
        channel.send(request.frame, more=bool(self._mailboxes))
        mailbox = self._mailboxes[id] = Mailbox(self._limits, partial(self._cancel, id))
        if wants_logs(request):
            self._wanting_logs[id] = None
        if len(self._mailboxes) == 2:
            self._pause.deadline = trio.current_time() + _PATIENCE_SECONDS
        return mailbox

    async def post(self, frame: bytes) -> None:
        if channel := self._channel:
            await channel.drained()
            channel.send(frame)

    async def begin_session(self, version: str, initialized: bytes) -> None:
        await self.post(initialized)

    async def end_session(self) -> None:
        """A session on a connection ends with it."""

    async def own_connections(self, task_status: trio.TaskStatus[None]) -> None:
        """Hold a connection open, and after an interruption make another when it is wanted."""
        connected_once = False
        try:
            while True:
                try:
                    async with self._open_channel() as channel:
                        if not connected_once:
                            connected_once = True
                            task_status.started()
                        await self._read(channel)
                except TransportError as error:
                    if not connected_once:
                        raise
                    self._lose(error)
                if not isinstance(self._error, Interrupted):
                    return
                await self._wanted.wait()
        finally:
            if isinstance(self._error, Interrupted | None):
                self._lose(client_closed())

    async def cancel_open_calls(self) -> None:
        for mailbox in list(self._mailboxes.values()):
            mailbox.give_up(client_closed())
        if self._channel:
            with trio.move_on_after(_FAREWELL_SECONDS):
                await self._channel.flushed()

    async def _reconnect(self) -> None:
        if isinstance(self._error, Interrupted):
            self._wanted.set()
            await self._attempted.wait()
        if self._error:
            await trio.lowlevel.checkpoint_if_cancelled()  # which may be why the link has closed
            raise copy.copy(self._error)

    async def _read(self, channel: Channel) -> None:
        self._channel, self._error = channel, None
        self._end_attempt()
        try:
            await channel.read_into(self._deliver)
        except TransportError as error:
            # Fail the calls now: closing the channel, a process's above all, can take seconds.
            self._lose(error)
        finally:
            if self._channel:  # cancelled, and a shielded caller must not wait for another
                self._lose(client_closed())

    def _lose(self, error: TransportError) -> None:
        self._channel, self._error = None, error
        self._end_attempt()
        while self._mailboxes:
            self._mailboxes.popitem()[1].fail(copy.copy(error))
        self._wanting_logs.clear()
        self.on_lost(error)

    def _end_attempt(self) -> None:
        self._attempted.set()
        self._wanted, self._attempted = trio.Event(), trio.Event()

    def _forget(self, id: object) -> Mailbox | None:
        if type(id) is not int:
            return None
        self._wanting_logs.pop(id, None)
        return self._mailboxes.pop(id, None)

    def _cancel(self, id: int) -> None:
        if self._forget(id) and self._channel:
            self._channel.send(encode_notification(CANCELLED, {"requestId": id}))

    def _fail(self, id: object, cause: str) -> None:
        """Fail the request that an unusable message answers, if we can tell which that is."""
        if type(id) is int and (mailbox := self._mailboxes.get(id)):
            mailbox.give_up(InvalidResponse(cause))
        else:
            logger.warning("Skipped some output of the server. %s", cause)

    async def _deliver(self, frames: Sequence[bytes | DroppedLine]) -> None:
        for frame in frames:
            if isinstance(frame, DroppedLine):
                self._fail(frame.id, frame.error.message)
                continue
            try:
                message = read_message(frame)
            except DECODE_ERRORS as error:
                cause = f"{quoted(frame)} is not JSON-RPC: {quoted(str(error))}"
                self._fail(peek_id(frame, frame), cause)
                continue
            if message.method is None:
                self._answer(message, len(frame))
            elif (
                type(id := addressee(message, self._wanting_logs)) is int and id in self._mailboxes
            ):
                await self._notify(id, message, len(frame))
            else:
                self.on_unasked(message, None)

    def _answer(self, response: Message, size: int) -> None:
        id = response.id
        if id is None and response.error:  # the server could not read some request
            if len(self._mailboxes) != 1:
                logger.warning("The server sent an error: %s", quoted(response.error.message))
                return
            [id] = self._mailboxes
        if mailbox := self._forget(id):
            mailbox.put(response, size)

    async def _notify(self, id: int, notification: Message, size: int) -> None:
        mailbox = self._mailboxes[id]
        mailbox.put(notification, size)
        if not mailbox.full:
            return
        # Not reading slows the server down, which is right as long as nobody else is waiting.
        with trio.CancelScope() as self._pause:
            if len(self._mailboxes) > 1:
                self._pause.relative_deadline = _PATIENCE_SECONDS
            await mailbox.wait_for_room()
            return
        mailbox.shed_load()
