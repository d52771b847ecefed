"""The client's side: which connection a request takes.

A connection is made when a request needs one, and is tied to the token that opened it. When the
token changes, new requests take a new connection, and the old one lasts until its calls have ended.
A request with headers of its own, or one that is over a limit, gets a connection to itself.
"""

import copy
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing, nullcontext

import trio

from ..._client.link import Abandoning, Exchange, Link, LinkOptions, Outgoing
from ..._nursery import open_nursery
from ..._protocol.errors import INSUFFICIENT_SCOPE, InvalidResponse, RpcError, TransportError
from ..._protocol.jsonrpc import Message
from ..credentials import Attempt, scope_challenge
from ..http.pool import Pool, Response
from ..http.replies import excuse, raise_if_unavailable
from ..multiplexed_link import open_multiplexed
from ..remote import Remote
from .channel import WebSocketChannel, open_channel
from .upgrade import OVER_CLIENT_LIMIT, check_acceptance, offer, stated_limit


@asynccontextmanager
async def open_link(url: str, options: LinkOptions) -> AsyncIterator[Link]:
    """A link to the server at `url`. It connects only when there is something to send."""
    async with open_nursery() as nursery:
        with closing(_WebSocketLink(url, options, nursery)) as link:
            yield link


class _Connection:
    def __init__(self, channel: WebSocketChannel, link: Link, max_bytes: float) -> None:
        self.channel = channel
        self.link = link
        self.max_bytes = max_bytes
        self.token: str | None = None
        self.users = 0  # its open calls, and the link for as long as it sends new requests here

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.channel.ended.set()


class _WebSocketLink:
    mirrors_headers = False

    def __init__(self, url: str, options: LinkOptions, nursery: trio.Nursery) -> None:
        self._remote = remote = Remote(url, options)
        self.credentials = remote.credentials
        self._options = options
        self._nursery = nursery
        self._pool = Pool(remote.dialer, remote.url.origin)
        self._connecting = trio.Lock()
        self._current: _Connection | None = None
        self._channels: set[WebSocketChannel] = set()
        self._closed = False

    async def send(self, request: Outgoing) -> Exchange:
        call = _Call(self, request, self.credentials.attempt("GET", request.pause_timeout))
        await call.start()
        return call

    async def connection_for(self, request: Outgoing, attempt: Attempt) -> _Connection:
        """The caller must `release` it."""
        while True:
            credential = await attempt.headers(str(self._remote.url))
            outcome: _Connection | Response
            if request.headers:
                outcome = await self._connect({**credential, **request.headers})
            else:
                outcome = self._shared(credential) or await self._connect_shared(credential)
                # A server refuses a large request by closing, which must not cost the other calls.
                if isinstance(outcome, _Connection) and len(request.frame) > outcome.max_bytes:
                    outcome = await self._connect(await attempt.headers(str(self._remote.url)))
            if isinstance(outcome, _Connection):
                outcome.users += 1
                return outcome
            with closing(outcome):
                request.diagnostics.http_status = outcome.status
                reason = await excuse(outcome) or "Check the URL's scheme and path"
            if not await attempt.should_retry(outcome.status, outcome.headers):
                raise_if_unavailable(outcome)
                text = f"The server refused the WebSocket with status {outcome.status}. {reason}"
                raise InvalidResponse(text, http_status=outcome.status)

    def abandon(self, request_state: str) -> None:
        """Tell a server of the handshake era that its questions will not be answered."""
        if self._current and isinstance(link := self._current.link, Abandoning):
            link.abandon(request_state)

    def close(self) -> None:
        self._closed = True
        self._pool.close()
        for channel in self._channels:
            channel.ended.set()

    def _shared(self, credential: Mapping[str, str]) -> _Connection | None:
        current, token = self._current, credential.get("authorization")
        usable = current and current.token == token and not current.channel.ended.is_set()
        return current if usable else None

    async def _connect_shared(self, credential: Mapping[str, str]) -> _Connection | Response:
        async with self._connecting:
            outcome = self._shared(credential) or await self._connect(credential)
            if isinstance(outcome, _Connection) and outcome is not self._current:
                if self._current:
                    self._current.release()
                self._current, outcome.token = outcome, credential.get("authorization")
                outcome.users += 1
            return outcome

    async def _connect(self, headers: Mapping[str, str]) -> _Connection | Response:
        """A new connection, or else the reply that refuses it."""
        fields = {**self._remote.headers, **headers, **offer(self._options.limits)}
        response = await self._pool.request("GET", self._remote.url.target, fields)
        if response.status != 101:
            return response
        with closing(response):
            check_acceptance(fields, response.headers)
            connection: _Connection = await self._nursery.start(self._hold, response)
        return connection

    async def _hold(self, response: Response, task_status: trio.TaskStatus[_Connection]) -> None:
        (stream, unread), limits = response.detach(), self._options.limits
        max_bytes = min(limits.max_message_bytes, stated_limit(response.headers))
        with closing(stream):
            async with (
                open_channel(stream, unread, limits) as channel,
                open_multiplexed(lambda: nullcontext(channel), self._options) as link,
            ):
                self._channels.add(channel)
                try:
                    task_status.started(_Connection(channel, link, max_bytes))
                    if not self._closed:
                        await channel.ended.wait()
                finally:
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
            if error and error.data == OVER_CLIENT_LIMIT:
                raise InvalidResponse(error.message)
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
