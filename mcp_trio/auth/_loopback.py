"""The page on this machine that a browser is sent back to after signing in (RFC 8252).

Any local program or web page can reach it, so a request counts only if it has the right `state`,
and the page shows nothing that a request holds.
"""

import hmac
from urllib.parse import parse_qsl, urlsplit

import h11
import trio

from .._protocol.limits import KIB
from .._transports.streams import STREAM_ERRORS

# Browsers open a few that they never use.
_MAX_CONNECTIONS = 64
_HEAD_SECONDS = 10
# A head carries the cookies of everything else that is served locally.
_MAX_HEAD_BYTES = 256 * KIB

_DONE = b"You can close this page and go back to the program.\n"
_UNEXPECTED = b"This is not the sign-in that the program is waiting for.\n"


def response_in(url: str, state: str) -> dict[str, str] | None:
    """The parameters of the authorization response in `url`, if it answers our request."""
    parameters = dict(parse_qsl(urlsplit(url).query, keep_blank_values=True))
    is_ours = hmac.compare_digest(ascii(parameters.get("state")), ascii(state))
    return parameters if is_ours else None


async def serve_callback(
    listener: trio.SocketListener, state: str, responses: trio.MemorySendChannel[dict[str, str]]
) -> None:
    """Answer requests until cancelled, and pass on each authorization response."""
    slots = trio.Semaphore(_MAX_CONNECTIONS)

    async def handle(stream: trio.SocketStream) -> None:
        response = None
        try:
            with trio.move_on_after(_HEAD_SECONDS), stream.socket:
                connection = h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
                while (request := connection.next_event()) is h11.NEED_DATA:
                    connection.receive_data(await stream.receive_some())
                if isinstance(request, h11.Request):
                    response = response_in(request.target.decode(), state)
                    await stream.send_all(
                        _page(200, _DONE) if response else _page(400, _UNEXPECTED)
                    )
        except (h11.RemoteProtocolError, ValueError, *STREAM_ERRORS):
            pass
        finally:
            slots.release()
        if response:
            await responses.send(response)

    async with trio.open_nursery() as nursery:
        while True:
            await slots.acquire()
            nursery.start_soon(handle, await listener.accept())


def _page(status: int, text: bytes) -> bytes:
    return (
        b"HTTP/1.1 %d \r\ncontent-type: text/plain\r\ncontent-length: %d\r\n"
        b"cache-control: no-store\r\nconnection: close\r\n\r\n%s" % (status, len(text), text)
    )
