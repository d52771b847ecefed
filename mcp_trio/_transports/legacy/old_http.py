"""An older server over HTTP: its session, its GET stream, and streams that close and resume."""

import logging
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing

import trio

from ..._client.link import Diagnostics, Interrupted, Outgoing
from ..._protocol import methods
from ..._protocol.errors import ConnectionLost, InvalidResponse, McpError, TransportError
from ..._protocol.jsonrpc import Message, encode_notification
from ..._protocol.limits import Limits
from ..http.link import HttpLink
from ..http.pool import Response
from ..http.replies import Reply
from ..mailbox import Mailbox
from .old_link import SessionGone
from .revisions import without_mirrored

logger = logging.getLogger("mcp_trio.client")

_DEFAULT_RETRY_MS, _MIN_RETRY_MS, _MAX_RETRY_MS = 1000, 10, 60_000
# For a courtesy to a server that may no longer be there.
_COURTESY_SECONDS = 1


class HttpWire:
    mirrors_headers = False
    on_unasked: Callable[[Message, Mailbox | None], None]
    on_lost: Callable[[TransportError], None]

    def __init__(self, link: HttpLink, limits: Limits, nursery: trio.Nursery) -> None:
        self._link = link
        self._limits = limits
        self._nursery = nursery
        self._session: dict[str, str] = {}  # the headers that every request of it carries
        self._listening = trio.CancelScope()
        self._open: dict[int, Mailbox] = {}

    async def send(self, request: Outgoing) -> Mailbox:
        if request.method == "initialize":
            self._session = {}
        session, reading = self._session, trio.CancelScope()
        try:
            response = await self._link.request(
                "POST",
                without_mirrored(request.headers) | session,
                request.frame,
                repeatable=request.repeatable,
                diagnostics=request.diagnostics,
                pause=request.pause_timeout,
            )
        except trio.Cancelled:
            self._cancel(request, reading)
            raise
        self._check_session(response, session)
        if request.method == "initialize" and "mcp-session-id" in response.headers:
            session["mcp-session-id"] = response.headers["mcp-session-id"]
        mailbox = Mailbox(self._limits, lambda: self._cancel(request, reading))
        self._open[request.id] = mailbox
        self._nursery.start_soon(self._read_reply, request.id, response, mailbox, reading)
        return mailbox

    async def post(self, frame: bytes) -> None:
        response = await self._request("POST", body=frame)
        response.release()
        if response.status >= 400:
            raise InvalidResponse("The server refused a message", http_status=response.status)

    async def begin_session(self, version: str, initialized: bytes) -> None:
        self._session["mcp-protocol-version"] = version
        await self.post(initialized)
        self._listening.cancel()
        self._listening, opened = trio.CancelScope(), trio.Event()
        self._nursery.start_soon(self._listen, self._listening, opened)
        # A question that the server sends before the stream is open would be lost.
        with trio.move_on_after(_COURTESY_SECONDS):
            await opened.wait()

    async def end_session(self) -> None:
        self._listening.cancel()
        if "mcp-session-id" in self._session:
            with trio.move_on_after(_COURTESY_SECONDS, shield=True):
                try:
                    (await self._request("DELETE")).release()
                except McpError:
                    pass  # it will expire

    async def _request(
        self, method: str, extra: Mapping[str, str] | None = None, body: bytes = b""
    ) -> Response:
        session = self._session
        response = await self._link.request(
            method,
            {**session, **(extra or {})},
            body,
            repeatable=not body,
            diagnostics=Diagnostics(),
        )
        self._check_session(response, session)
        return response

    def _check_session(self, response: Response, session: dict[str, str]) -> None:
        if response.status == 404 and "mcp-session-id" in session:
            response.close()
            if session is self._session:
                self._session = {}
                self._listening.cancel()
                self.on_lost(Interrupted("The server has ended the session", http_status=404))
            raise SessionGone("The server has ended the session", http_status=404)

    async def _read_reply(
        self, id: int, response: Response, mailbox: Mailbox, reading: trio.CancelScope
    ) -> None:
        try:
            with reading:
                async with aclosing(self._messages(response, endless=False)) as messages:
                    async for message in messages:
                        await self._route(message, mailbox)
                        if mailbox.ended:
                            response.release()
                            return
                raise ConnectionLost("The server ended its stream of events with no response")
        except TransportError as error:
            error.http_status = error.http_status or response.status
            mailbox.fail(error)
        finally:
            response.close()
            del self._open[id]

    async def _listen(self, scope: trio.CancelScope, opened: trio.Event) -> None:
        with scope:
            try:
                try:
                    response = await self._request("GET", {"accept": "text/event-stream"})
                finally:
                    opened.set()
                if response.media_type != "text/event-stream":  # the stream is optional
                    response.close()
                    return
                async with aclosing(self._messages(response, endless=True)) as messages:
                    async for message in messages:
                        await self._route(message, None)
            except TransportError as error:
                if not scope.cancel_called:
                    self.on_lost(error)

    async def _route(self, message: Message, origin: Mailbox | None) -> None:
        params = message.params if isinstance(message.params, dict) else {}
        if message.method is None:
            mailbox = self._open.get(message.id) if isinstance(message.id, int) else origin
        elif message.method == methods.PROGRESS:
            token = params.get("progressToken")
            mailbox = self._open.get(token) if type(token) is int else None
        elif message.method == methods.LOG:
            mailbox = origin or next(iter(self._open.values()), None)
        else:
            self.on_unasked(message, origin)
            mailbox = None
        if mailbox:
            mailbox.put(message, 0)
            if mailbox is not origin:
                mailbox.shed_load()
        if origin:
            await origin.wait_for_room()

    async def _messages(
        self, response: Response, *, endless: bool
    ) -> AsyncGenerator[Message, None]:
        """A stream's messages. When it closes, resume it if it has an event to resume from."""
        last_id, retry_ms = "", _DEFAULT_RETRY_MS
        while True:
            reply = Reply(response, self._limits.max_message_bytes, last_id)
            try:
                while message := await reply.next_message():
                    yield message
                    if not reply.events:
                        return
            except ConnectionLost:
                pass
            finally:
                response.close()
            if reply.events:
                last_id, retry_ms = reply.events.last_id, reply.events.retry or retry_ms
            if not (last_id or endless):
                return
            await trio.sleep(min(max(retry_ms, _MIN_RETRY_MS), _MAX_RETRY_MS) / 1000)
            resume = {"last-event-id": last_id} if last_id.isascii() and last_id else {}
            response = await self._request("GET", {"accept": "text/event-stream", **resume})

    def _cancel(self, request: Outgoing, reading: trio.CancelScope) -> None:
        """In that era, closing a stream did not cancel its call."""
        reading.cancel()
        if request.method != "initialize" and not self._nursery.cancel_scope.cancel_called:
            self._nursery.start_soon(self._post_cancellation, request.id)

    async def _post_cancellation(self, id: int) -> None:
        with trio.move_on_after(_COURTESY_SECONDS, shield=True):
            try:
                await self.post(encode_notification(methods.CANCELLED, {"requestId": id}))
            except McpError as error:
                logger.debug("A cancellation was lost: %s", error)
