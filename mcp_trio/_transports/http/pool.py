"""An HTTP/1.1 client for one origin, which keeps idle connections for the next request.

It runs no task: an idle connection is looked at only when it is about to be used. A request that
may have reached the server is sent again only if the caller says that it is repeatable.
"""

import math
from collections import deque
from collections.abc import Mapping

import h11
import trio

from ..._client.link import client_closed
from ..._protocol.budget import Accumulator, Budget
from ..._protocol.errors import ConnectionLost, InvalidResponse
from ..dialer import Dialer
from ..streams import EagerStream
from .connection import Connection, ReplyHead
from .headers import USER_AGENT, checked_headers, decode_headers
from .url import Origin

# Node and uvicorn close an idle connection after 5 s, and a call that crossed the close is lost.
_MAX_IDLE_SECONDS = 4
_MAX_IDLE_CONNECTIONS = 128
# A stream of events is let go at its last one, and many servers write its end a moment later.
_LATE_END_SECONDS = 0.25
_FRAMING_HEADERS = ("content-length", "transfer-encoding")


class Response:
    """A reply whose body is still to be read. Its owner must call `close` or `release`."""

    __slots__ = ("_connection", "_pool", "headers", "status")

    def __init__(self, pool: "Pool", connection: Connection, head: ReplyHead) -> None:
        self._pool = pool
        self._connection: Connection | None = connection
        self.status = head.status_code
        self.headers = decode_headers(head.headers.raw_items())

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    async def receive_some(self) -> bytes:
        """The next piece of the body, or nothing at its end. Cancelling this loses nothing."""
        if not self._connection:
            raise ConnectionLost("The reply was closed")
        return await self._connection.receive_body()

    def close(self) -> None:
        """Close the connection, which tells the server to stop."""
        if connection := self._connection:
            self._connection = None
            self._pool._discard(connection)

    def release(self) -> None:
        """Keep the connection for another request, if by then the body has ended."""
        if connection := self._connection:
            self._connection = None
            self._pool._keep(connection)

    def detach(self) -> tuple[EagerStream, bytes]:
        """After a 101, the stream and what has been read of it. The caller must close it."""
        connection, self._connection = self._connection, None
        assert connection
        self._pool._open.discard(connection)
        return connection.stream, connection.unread


class Body:
    """A whole body of at most `max_bytes`. `read` can be cancelled and called again."""

    __slots__ = ("_limit_name", "_max_bytes", "_pieces", "_response")

    def __init__(self, response: Response, max_bytes: int, limit_name: str = "for it") -> None:
        self._response = response
        self._max_bytes = max_bytes
        self._limit_name = limit_name
        self._pieces = Accumulator(Budget(math.inf))

    async def read(self) -> bytes:
        size = int(self._response.headers.get("content-length", 0))
        while size <= self._max_bytes:
            if not (piece := await self._response.receive_some()):
                return self._pieces.take()
            self._pieces.add(piece)
            size = self._pieces.size
        raise InvalidResponse(
            f"The reply is too large: the limit {self._limit_name} is {self._max_bytes}",
            http_status=self._response.status,
        )


class Pool:
    """The connections to one origin. Its owner must call `close`."""

    def __init__(self, dialer: Dialer, origin: Origin) -> None:
        self._dialer = dialer
        self._origin = origin
        self._usual_headers = {"host": origin.host_header, "user-agent": USER_AGENT}
        self._open: set[Connection] = set()
        self._idle: deque[Connection] = deque()
        self._dialing: set[trio.CancelScope] = set()
        self._closed = False

    async def request(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes = b"",
        *,
        repeatable: bool = False,
    ) -> Response:
        """Send a request, and return when the head of the reply has come.

        A header that HTTP cannot carry raises `ValueError`, and any other failure is a
        `TransportError`. Cancelling this closes the connection.
        """
        head = self._head(method, target, headers, len(body))
        await trio.lowlevel.checkpoint_if_cancelled()
        reused = self._take_idle()
        while True:
            connection = reused or await self._dial()
            try:
                return Response(self, connection, await connection.exchange(head, body))
            except BaseException as error:
                self._discard(connection)
                # The server may have closed an idle connection just as we took it.
                stale = reused and isinstance(error, ConnectionLost) and not connection.received
                if not (stale and (repeatable or not connection.sent_any)):
                    raise
            reused = None

    def close(self) -> None:
        """Close every connection. Requests that are under way fail with `ConnectionLost`."""
        self._closed = True
        self._idle.clear()
        for scope in self._dialing:
            scope.cancel()
        while self._open:
            self._open.pop().close()

    def _head(self, method: str, target: str, headers: Mapping[str, str], size: int) -> h11.Request:
        fields = self._usual_headers | checked_headers(headers)
        for name in _FRAMING_HEADERS:
            fields.pop(name, None)
        if size or method == "POST":
            fields["content-length"] = str(size)
        return h11.Request(method=method, target=target, headers=list(fields.items()))

    async def _dial(self) -> Connection:
        if not self._closed:
            with trio.CancelScope() as scope:
                self._dialing.add(scope)
                try:
                    stream = await self._dialer.dial(self._origin)
                finally:
                    self._dialing.remove(scope)
                if not scope.cancel_called:
                    name = f"The server {self._origin.host_header}"
                    connection = Connection(stream, name, self._dialer.limits)
                    self._open.add(connection)
                    return connection
                stream.close()
        raise client_closed()

    def _take_idle(self) -> Connection | None:
        idle, now = self._idle, trio.current_time()
        while idle and now - idle[0].idle_since > _MAX_IDLE_SECONDS:
            self._discard(idle.popleft())
        for index in reversed(range(len(idle))):
            connection = idle[index]
            if connection.prepare_for_reuse():
                del idle[index]
                return connection
            if not connection.in_body or now - connection.idle_since > _LATE_END_SECONDS:
                del idle[index]
                self._discard(connection)
        return None

    def _keep(self, connection: Connection) -> None:
        if self._closed or not connection.may_be_reused:
            self._discard(connection)
            return
        connection.idle_since = trio.current_time()
        self._idle.append(connection)
        if len(self._idle) > _MAX_IDLE_CONNECTIONS:
            self._discard(self._idle.popleft())

    def _discard(self, connection: Connection) -> None:
        self._open.discard(connection)
        connection.close()
