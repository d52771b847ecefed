"""How a client finds out that its server is of the handshake era, as each transport has it."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
import trio

from ..._client.link import Diagnostics, Exchange, Link, LinkOptions, Outgoing
from ..._client.rounds import result_type
from ..._protocol import errors, meta, methods
from ..._protocol.codec import DECODE_ERRORS
from ..._protocol.errors import InvalidResponse, McpError, RpcError
from ..._protocol.jsonrpc import Message, encode_request
from ..._protocol.mirror import mirror_headers
from ..._protocol.version import PROTOCOL_VERSION
from ...types import DiscoverResult
from .revisions import VERSIONS, without_mirrored

if TYPE_CHECKING:
    from ..http.link import HttpLink
    from .old_link import OldLink, Wire

# Some older servers never answer a method that they do not know.
_PROBE_SECONDS = 3
_PROBE_ID = 0
_NEW_ERRORS = (errors.HEADER_MISMATCH, errors.MISSING_CAPABILITY, errors.UNSUPPORTED_VERSION)


class _DetectingLink:
    """Passes requests to the right link, once it knows which that is."""

    def __init__(self, link: Link, options: LinkOptions, nursery: trio.Nursery) -> None:
        self.mirrors_headers = link.mirrors_headers
        self._options = options
        self._nursery = nursery
        self._chosen: Link | None = None
        self._old: OldLink | None = None

    def abandon(self, request_state: str) -> None:
        """The questions that came with this state will not be answered."""
        if self._old:
            self._old.abandon(request_state)

    def _wire(self) -> Wire:
        raise NotImplementedError

    async def _shakes_hands(self, request: Outgoing) -> bool:
        from .old_link import OldLink

        self._old = self._old or OldLink(self._wire(), self._options, self._nursery)
        try:
            await self._old.shake_hands(request)
        except (RpcError, InvalidResponse):
            return False
        return True


class ProbingLink(_DetectingLink):
    """On a shared connection no status tells the eras apart, so `server/discover` goes first."""

    def __init__(self, link: Wire, options: LinkOptions, nursery: trio.Nursery) -> None:
        super().__init__(link, options, nursery)
        self._link = link
        self._probing = trio.Lock()

    async def send(self, request: Outgoing) -> Exchange:
        if self._chosen is None:
            async with self._probing:
                self._chosen = self._chosen or await self._probe(request)
        return await self._chosen.send(request)

    def _wire(self) -> Wire:
        return self._link

    async def _probe(self, request: Outgoing) -> Link:
        probe = await self._link.send(_probe_like(request))
        try:
            with trio.move_on_after(_PROBE_SECONDS):
                if await _discovers(probe):
                    return self._link
            answered = probe.ended
            if not await self._shakes_hands(request):
                return self._link
            # A server that was only slow to start has answered the probe by now.
            late = not answered and probe.ended and await _discovers(probe)
            return self._link if late or self._old is None else self._old
        finally:
            probe.close()


class GuessingLink(_DetectingLink):
    """Over HTTP the request itself is the probe: an older server refuses it without running it."""

    def __init__(self, link: HttpLink, options: LinkOptions, nursery: trio.Nursery) -> None:
        super().__init__(link, options, nursery)
        self._link = link
        self.credentials = link.credentials

    async def send(self, request: Outgoing) -> Exchange:
        if self._chosen:
            return await self._chosen.send(request)
        exchange = await self._link.send(request)
        try:
            status, first = request.diagnostics.http_status, await _first_outcome(exchange)
            if _suggests_older(request, status, first):
                if await self._is_older(request) and self._old:
                    exchange.close()
                    self._chosen = self._old
                    return await self._old.send(request)
                request.diagnostics.http_status = status
            if isinstance(first, InvalidResponse):
                raise first
            if first.result and _is_tagged(first):
                self._chosen = self._link
            elif first.result and request.repeatable:
                await self._settle_after_untagged(request)
        except BaseException:
            exchange.close()
            raise
        return _Resumed(first, exchange)

    async def _settle_after_untagged(self, request: Outgoing) -> None:
        """Some older servers answer with no handshake, but need one to ask, notify or resume."""
        older, aside = False, dataclasses.replace(request, diagnostics=Diagnostics())
        with trio.move_on_after(_PROBE_SECONDS), suppress(McpError):
            older = await self._is_older(aside)
        self._chosen = self._chosen or (self._old if older else self._link)

    async def _is_older(self, request: Outgoing) -> bool:
        """A server of both eras shakes hands too, and a tool may have run before it refused."""
        if request.method != methods.DISCOVER:
            probe = await self._link.send(_probe_like(request))
            try:
                if await _discovers(probe):
                    self._chosen = self._link
                    return False
            finally:
                probe.close()
        return await self._shakes_hands(request)

    async def say_goodbye(self) -> None:
        if self._old:
            await self._old.say_goodbye()

    def _wire(self) -> Wire:
        from .old_http import HttpWire

        return HttpWire(self._link, self._options.limits, self._nursery)


class _Resumed:
    """An exchange whose first message has already been read."""

    def __init__(self, first: Message, exchange: Exchange) -> None:
        self._unread = [first]
        self._exchange = exchange

    async def receive(self) -> Message:
        return self._unread.pop() if self._unread else await self._exchange.receive()

    def close(self) -> None:
        self._exchange.close()


def _probe_like(request: Outgoing) -> Outgoing:
    """`server/discover`, within the time and from the client of the caller's request."""
    identity = {k: v for k, v in request.params["_meta"].items() if k != meta.PROGRESS_TOKEN}
    method, params = methods.DISCOVER, {"_meta": identity}
    headers = dict(request.headers)
    if "mcp-method" in headers:
        headers = without_mirrored(headers) | mirror_headers(method, params, ())
    frame = encode_request(_PROBE_ID, method, params)
    return dataclasses.replace(
        request, id=_PROBE_ID, method=method, params=params, frame=frame, headers=headers
    )


async def _first_outcome(exchange: Exchange) -> Message | InvalidResponse:
    try:
        return await exchange.receive()
    except InvalidResponse as error:
        return error


async def _discovers(probe: Exchange) -> bool:
    while isinstance(outcome := await _first_outcome(probe), Message) and outcome.method:
        pass
    return isinstance(outcome, Message) and _is_modern_discovery(outcome)


def _is_modern_discovery(response: Message) -> bool:
    if error := response.error:
        return error.code in _NEW_ERRORS and not _offers_only_older(error.data)
    try:
        versions = msgspec.json.decode(response.result, type=DiscoverResult).supported_versions
    except DECODE_ERRORS:
        return False
    return not _offers_only_older({"supported": versions})


def _offers_only_older(data: object) -> bool:
    supported = data.get("supported") if isinstance(data, dict) else None
    if not isinstance(supported, list) or PROTOCOL_VERSION in supported:
        return False
    return any(version in supported for version in VERSIONS)


def _suggests_older(
    request: Outgoing, status: int | None, first: Message | InvalidResponse
) -> bool:
    probe = request.method == methods.DISCOVER and status in (200, 202, 400)
    if isinstance(first, InvalidResponse):
        return probe or status == 400
    if first.method:
        return False
    if probe or (first.error and first.error.code in _NEW_ERRORS):
        return not _is_modern_discovery(first)
    if first.error and status == 200:  # today's servers give this error status 404
        return first.error.code == errors.METHOD_NOT_FOUND and request.method != methods.CALL_TOOL
    return status == 400 and bool(first.error and first.error.code != errors.INVALID_PARAMS)


def _is_tagged(response: Message) -> bool:
    try:
        return result_type(response.result) is not None
    except InvalidResponse:
        return False
