"""The client's side of Streamable HTTP: each request is a POST, and closing it cancels the call."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing, nullcontext
from urllib.parse import urljoin

from ..._client.link import Diagnostics, Link, LinkOptions, Outgoing
from ..._nursery import open_background
from ..._protocol.errors import ConnectionLost, InvalidResponse, TransportError, quoted
from ..._protocol.jsonrpc import Message
from ..credentials import PauseTimeout
from ..legacy.eras import GuessingLink
from ..remote import Remote
from .pool import Pool, Response
from .replies import Reply
from .url import Url

logger = logging.getLogger("mcp_trio.http")

_MAX_REDIRECTS = 5
_USUAL_HEADERS = {
    "accept": "application/json, text/event-stream",
    "content-type": "application/json",
}


@asynccontextmanager
async def open_link(url: str, options: LinkOptions) -> AsyncIterator[Link]:
    """A link to a server of either era. It connects only when there is something to send."""
    with closing(HttpLink(url, options)) as http:
        async with open_background() as nursery:
            link = GuessingLink(http, options, nursery)
            try:
                yield link
            finally:
                await link.say_goodbye()


class HttpLink:
    mirrors_headers = True

    def __init__(self, url: str, options: LinkOptions) -> None:
        remote = Remote(url, options)
        self.credentials = remote.credentials
        self._url = remote.url
        self._headers = _USUAL_HEADERS | remote.headers
        self._max_bytes = options.limits.max_message_bytes
        self._pool = Pool(remote.dialer, remote.url.origin)

    async def send(self, request: Outgoing) -> "HttpExchange":
        response = await self.request(
            "POST",
            request.headers,
            request.frame,
            repeatable=request.repeatable,
            diagnostics=request.diagnostics,
            pause=request.pause_timeout,
        )
        return HttpExchange(Reply(response, self._max_bytes), request.id)

    async def request(
        self,
        method: str,
        headers: Mapping[str, str],
        body: bytes,
        *,
        repeatable: bool,
        diagnostics: Diagnostics,
        pause: PauseTimeout = nullcontext,
    ) -> Response:
        """Send one HTTP request to the endpoint, through any sign-in and redirects."""
        attempt = self.credentials.attempt(method, pause)
        url, redirects = self._url, 0
        while True:
            fields = {**self._headers, **await attempt.headers(str(url)), **headers}
            response = await self._pool.request(
                method, url.target, fields, body, repeatable=repeatable
            )
            diagnostics.http_status = response.status
            try:
                if not await attempt.should_retry(response.status, response.headers):
                    if not (moved := _redirect_within_origin(url, response)):
                        return response
                    url, redirects = moved, redirects + 1
            except BaseException:
                response.close()
                raise
            response.release()
            if redirects > _MAX_REDIRECTS:
                raise InvalidResponse(
                    f"{self._url.label} redirects more than {_MAX_REDIRECTS} times",
                    http_status=response.status,
                )

    def close(self) -> None:
        self._pool.close()


def _redirect_within_origin(url: Url, response: Response) -> Url | None:
    """Where to send the request instead. Other redirects allow that it has already run."""
    if response.status not in (307, 308) or "location" not in response.headers:
        return None
    try:
        moved = Url.parse(urljoin(str(url), response.headers["location"]))
    except ValueError:
        return None
    return moved if moved.origin == url.origin else None


class HttpExchange:
    __slots__ = ("_id", "_reply")

    def __init__(self, reply: Reply, request_id: int) -> None:
        self._reply = reply
        self._id = request_id

    async def receive(self) -> Message:
        reply = self._reply
        try:
            message = await reply.next_message()
            if message is None:
                raise ConnectionLost("The server ended its stream of events with no response")
            if message.method is not None:
                if not reply.events:
                    raise reply.not_json_rpc("It holds no response")
            # An error that was sent before the request could be read does not have its id.
            elif message.id == self._id or message.error:
                reply.response.release()
            else:
                raise InvalidResponse(f"The server answered another request, {quoted(message.id)}")
        except TransportError as error:
            reply.response.close()
            error.http_status = reply.response.status
            if isinstance(error, InvalidResponse):
                logger.warning("%s", error)
            raise
        return message

    def close(self) -> None:
        self._reply.response.close()
