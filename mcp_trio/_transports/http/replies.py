"""The JSON-RPC messages in an HTTP reply, whether it is one JSON body or a stream of events."""

import re
from collections.abc import Iterator
from contextlib import suppress

import trio

from ..._protocol.codec import DECODE_ERRORS, decode
from ..._protocol.errors import ConnectionLost, InvalidResponse, TransportError, quoted
from ..._protocol.jsonrpc import Message, read_message
from ..._protocol.limits import KIB
from ..._protocol.sse import Event, EventParser
from .pool import Body, Response

_SHOWN_CHARACTERS = 100
# The body of a refusal only adds to an error's text, so it gets little room and time.
_EXCUSE_BYTES, _EXCUSE_SECONDS = 16 * KIB, 0.25
_ADVICE = {
    401: "The server wants credentials that it accepts: see auth=",
    403: "The server forbids this client: see auth=",
    404: "Check the URL's path",
    405: "Check the URL's path",
}


class Reply:
    """Reads one `Response`. `events` is its parser, if it is a stream of events."""

    __slots__ = ("_body", "_body_is_read", "_parsed", "events", "response")

    def __init__(self, response: Response, max_bytes: int, last_event_id: str = "") -> None:
        self.response = response
        self.events: EventParser | None = None
        self._body: Body | None = None
        self._body_is_read = False
        self._parsed: Iterator[Event] = iter(())
        media_type = response.media_type
        if media_type == "application/json":
            self._body = Body(response, max_bytes, "max_message_bytes")
        elif media_type == "text/event-stream":
            self.events = EventParser(max_bytes, last_event_id)

    async def next_message(self) -> Message | None:
        """The next message, or `None` at the end of the reply. Cancelling this loses nothing."""
        if self.events:
            while True:
                for event in self._parsed:
                    # An event with no data only sets the id to resume from.
                    if event.type == "message" and event.data and not event.data.isspace():
                        return self._decode(event.data)
                if not (data := await self.response.receive_some()):
                    return None
                self._parsed = self.events.feed(data)
        if self._body:
            if self._body_is_read:
                return None
            frame = await self._body.read()
            self._body_is_read = True
            return self._decode(frame)
        raise_if_unavailable(self.response)
        raise self.not_json_rpc(await excuse(self.response) if self.response.status == 404 else "")

    def not_json_rpc(self, cause: str = "") -> InvalidResponse:
        status, headers = self.response.status, self.response.headers
        content_type = re.sub("[^ -~]", "?", headers.get("content-type", "")[:_SHOWN_CHARACTERS])
        text = f"The reply is not JSON-RPC: status {status}, content type {content_type or 'none'}"
        if 300 <= status < 400:
            location = quoted(headers.get("location", "").partition("?")[0])
            cause = f"It redirects to {location}; only a 307 or 308 within the origin is followed"
        if status in (401, 403):
            challenge = headers.get("www-authenticate", "")
            cause = challenge and f"It says {quoted(challenge, 500)}"
        sentences = filter(None, (_ADVICE.get(status), text, cause))
        return InvalidResponse(". ".join(sentences), http_status=status)

    def _decode(self, frame: bytes) -> Message:
        try:
            return read_message(frame)
        except DECODE_ERRORS as error:
            raise self.not_json_rpc(f"The decoder says {quoted(str(error))}") from None


def raise_if_unavailable(response: Response) -> None:
    """A server that is shutting down says so with a status, where others close a connection."""
    if response.status == 503 and "retry-after" in response.headers:
        raise ConnectionLost("The server is unavailable for now (status 503)", http_status=503)


async def excuse(response: Response) -> str:
    """A sentence with the reason in a refusal's body, if it has one: plain, OAuth or JSON-RPC."""
    unreadable = (TransportError, *DECODE_ERRORS, AttributeError, KeyError, TypeError)
    with suppress(*unreadable), trio.move_on_after(_EXCUSE_SECONDS):
        body = await Body(response, _EXCUSE_BYTES).read()
        if response.media_type == "text/plain":
            reason = body.decode().strip()
        else:
            error = decode(body)
            reason = error.get("error_description") or error["error"]["message"]
        return f"It says {quoted(reason)}"
    return ""
