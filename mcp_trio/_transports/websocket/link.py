"""The client's side: which connection a request takes.

A connection is made when a request needs one, and is tied to the token that opened it. When the
token changes, new requests take a new connection, and the old one lasts until its calls have ended.
"""

import copy
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext

import trio

from ..._client.link import Exchange, Link, LinkOptions, Outgoing
from ..._nursery import open_nursery
from ..._protocol.errors import INSUFFICIENT_SCOPE, RpcError, TransportError
from ..._protocol.jsonrpc import Message
from ..credentials import Attempt, credentials_for, scope_challenge
from ..dialer import Dialer
from ..http.url import Url
from ..multiplexed_link import open_multiplexed
from .channel import Rejected, WebSocketChannel, open_channel


@asynccontextmanager
async def open_link(url: str, options: LinkOptions) -> AsyncIterator[Link]:
    """A link to the server at `url`. It connects only when there is something to send."""
    async with open_nursery() as nursery:
        link = _WebSocketLink(url, options, nursery)
        yield link
        link.close()


class _Connection:
    def __init__(self, channel: WebSocketChannel, link: Link, token: str | None) -> None:
        self.channel = channel
        self.link = link
        self.token = token
        self.users = 0  # its open calls, and the link for as long as it sends new requests here

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.channel.ended.set()


class _WebSocketLink:
    mirrors_headers = False

    def __init__(self, url: str, options: LinkOptions, nursery: trio.Nursery) -> None:
        self._url = Url.parse(re.sub("(?i)^ws", "http", url))
        self._options = options
        self._nursery = nursery
        self.credentials = credentials_for(url, options)
        self._dialer = Dialer(options)
        secure, host, port = self._url.origin
        self._dialer.proxy_for(host, port, secure=secure)  # a bad setting is refused now
        self._connecting = trio.Lock()
        self._current: _Connection | None = None
        self._channels: set[WebSocketChannel] = set()
        self._closed = False

    async def send(self, request: Outgoing) -> Exchange:
        call = _Call(self, request, self.credentials.attempt("GET", request.pause_timeout))
        await call.start()
        return call

    async def connection_for(self, request: Outgoing, attempt: Attempt) -> _Connection:
        # A server refuses a large request by closing, which must not cost the other calls.
        shared = len(request.frame) <= self._options.limits.max_message_bytes
        while True:
            credential = await attempt.headers()
            if shared and (connection := self._opened_with(credential)):
                return connection
            try:
                async with self._connecting:
                    if shared and (connection := self._opened_with(credential)):
                        return connection
                    made: _Connection = await self._nursery.start(self._hold, credential, shared)
                    return made
            except Rejected as rejected:
                status = request.diagnostics.http_status = rejected.http_status
                if not await attempt.should_retry(status or 0, rejected.headers):
                    raise

    def abandon(self, request_state: str) -> None:
        """Tell a server of the handshake era that its questions will not be answered."""
        if self._current and (abandon := getattr(self._current.link, "abandon", None)):
            abandon(request_state)

    def close(self) -> None:
        self._closed = True
        for channel in self._channels:
            channel.ended.set()

    def _opened_with(self, credential: Mapping[str, str]) -> _Connection | None:
        current = self._current
        if current and current.token == credential.get("authorization"):
            return None if current.channel.ended.is_set() else current
        return None

    async def _hold(
        self, credential: Mapping[str, str], shared: bool, task_status: trio.TaskStatus[_Connection]
    ) -> None:
        headers = {**self._options.headers, **credential}
        async with open_channel(self._dialer, self._url, headers) as channel:
            async with open_multiplexed(lambda: nullcontext(channel), self._options) as link:
                await trio.lowlevel.checkpoint_if_cancelled()  # or `started` would do nothing
                connection = _Connection(channel, link, credential.get("authorization"))
                if shared:
                    if self._current:
                        self._current.release()
                    self._current = connection
                    connection.users += 1
                self._channels.add(channel)
                task_status.started(connection)
                if not self._closed:
                    await channel.ended.wait()
                self._channels.discard(channel)


class _Call:
    """An `Exchange` that sends its request again if it lacked a scope that can be had."""

    __slots__ = ("_answered", "_attempt", "_link", "_refusal", "_request", "_sent")

    def __init__(self, link: _WebSocketLink, request: Outgoing, attempt: Attempt) -> None:
        self._link = link
        self._request = request
        self._attempt = attempt
        self._sent: tuple[_Connection, Exchange] | None = None
        self._refusal: Message | None = None
        self._answered = False

    async def start(self) -> Exchange:
        connection = await self._link.connection_for(self._request, self._attempt)
        connection.users += 1
        try:
            exchange = await connection.link.send(self._request)
        except BaseException as error:
            connection.release()
            if isinstance(error, TransportError) and connection.channel.error:
                raise copy.copy(connection.channel.error) from None
            raise
        self._sent = connection, exchange
        return exchange

    async def receive(self) -> Message:
        while True:
            exchange = self._sent[1] if self._sent else await self.start()
            message = self._refusal or await exchange.receive()
            error = message.error
            if self._answered or not error or error.code != INSUFFICIENT_SCOPE:
                self._answered = True
                return message
            self._refusal = message  # kept, in case we are cancelled
            challenge = scope_challenge(RpcError(error.code, error.message, error.data))
            if not await self._attempt.should_retry(403, challenge):
                return message
            self._refusal = None
            self.close()

    def close(self) -> None:
        if self._sent:
            (connection, exchange), self._sent = self._sent, None
            exchange.close()
            connection.release()
