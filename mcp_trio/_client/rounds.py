"""One round trip: a request out, its notifications to the callbacks, and its result back."""

import inspect
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

import msgspec
import trio
from msgspec import Raw

from .._protocol import meta, methods
from .._protocol.codec import DECODE_ERRORS
from .._protocol.errors import (
    INVALID_PARAMS,
    UNSUPPORTED_VERSION,
    ConnectionLost,
    InvalidResponse,
    RequestTimeout,
    ResourceNotFound,
    RpcError,
)
from .._protocol.jsonrpc import ErrorObject, Message, encode_request
from .._protocol.limits import Limits
from .._protocol.mirror import HeaderParameter, mirror_headers
from .._protocol.version import PROTOCOL_VERSION
from ..types import JsonObject, LogMessage, Progress
from .link import Diagnostics, Exchange, Interrupted, Link, Outgoing

logger = logging.getLogger("mcp_trio.client")

T = TypeVar("T")
Callback = Callable[[T], Awaitable[object] | object]
Relay = Callable[[Message], Awaitable[None]]

_OLD_RESOURCE_NOT_FOUND = -32002
_REPEATABLE = frozenset(
    {
        *(methods.DISCOVER, "completion/complete", "prompts/get", "resources/read", "tasks/get"),
        *("tools/list", "prompts/list", "resources/list", "resources/templates/list"),
    }
)


class CallOptions(TypedDict, total=False):
    """What every request takes."""

    timeout: float | None
    """For each round trip. `None` means `Limits.request_timeout`, and `math.inf` no limit."""
    on_progress: Callback[Progress] | None
    headers: Mapping[str, str] | None
    """Added to the request, on transports where each has its own."""
    meta: JsonObject | None
    diagnostics: Diagnostics | None


async def invoke(callback: Callable[..., Any], *arguments: object) -> Any:
    """Run a callback, whether it is `def` or `async def`."""
    value = callback(*arguments)
    return await value if inspect.isawaitable(value) else value


class Requester:
    def __init__(
        self, link: Link, limits: Limits, identity: JsonObject, on_log: Callback[LogMessage] | None
    ) -> None:
        self.link = link
        self.limits = limits
        self.closed = False
        self.header_parameters: dict[str, Sequence[HeaderParameter]] = {}
        """By tool, from the last listing."""
        self._identity = identity
        self._on_log = on_log
        self._ids = itertools.count(1)
        self.waits: set[trio.CancelScope] = set()
        """The scopes in which callers are waiting, for `close` to cancel."""

    def close(self) -> None:
        """Fail the calls that are waiting, and all later ones."""
        self.closed = True
        for timer in self.waits:
            timer.cancel()

    async def round_trip(
        self, method: str, params: JsonObject, options: CallOptions, relay: Relay | None = None
    ) -> Raw:
        """The result's JSON. A request that is known to be safe is tried a second time.

        A `relay` gets every notification as it came, in place of the callbacks.
        """
        try:
            return await self._try(method, params, options, relay)
        except Interrupted:
            if not _is_repeatable(method, params):
                raise
        except RpcError as error:
            if not offers_our_version(error):
                raise
        return await self._try(method, params, options, relay)

    def prepare(
        self, method: str, params: JsonObject, options: CallOptions, timer: trio.CancelScope
    ) -> Outgoing:
        if self.closed:
            raise ConnectionLost("The client is closed")
        id, request_meta = next(self._ids), self._identity
        headers: Mapping[str, str] = {}
        diagnostics = None
        if options or "_meta" in params:
            if unknown := options.keys() - CallOptions.__optional_keys__:
                raise TypeError(f"Unknown option {min(unknown)!r}")
            request_meta = {
                **request_meta,
                **params.get("_meta", {}),
                **(options.get("meta") or {}),
            }
            if options.get("on_progress"):
                request_meta[meta.PROGRESS_TOKEN] = id
            headers = {name.lower(): text for name, text in (options.get("headers") or {}).items()}
            diagnostics = options.get("diagnostics")
        params = {**params, "_meta": request_meta}
        if self.link.mirrors_headers:
            mirrored: Sequence[HeaderParameter] = ()
            if method == methods.CALL_TOOL and isinstance(name := params.get("name"), str):
                mirrored = self.header_parameters.get(name, ())
            headers = {**headers, **mirror_headers(method, params, mirrored)}
        frame, repeatable = encode_request(id, method, params), _is_repeatable(method, params)
        return Outgoing(
            id, method, params, frame, headers, timer, repeatable, diagnostics or Diagnostics()
        )

    async def _try(
        self, method: str, params: JsonObject, options: CallOptions, relay: Relay | None
    ) -> Raw:
        timeout = options.get("timeout")
        timeout = self.limits.request_timeout if timeout is None else timeout
        timer = trio.CancelScope(deadline=trio.current_time() + timeout)
        request = self.prepare(method, params, options, timer)
        exchange: Exchange | None = None
        self.waits.add(timer)
        try:
            with timer:
                await trio.lowlevel.checkpoint_if_cancelled()
                exchange = await self.link.send(request)
                while (message := await exchange.receive()).method is not None:
                    await (relay(message) if relay else self._call_back(message, options))
                return result_of(message, request)
        finally:
            self.waits.discard(timer)
            if exchange:
                exchange.close()
        raise self.why_cut_off(request, f"{method} got no answer in {timeout:g} s")

    def why_cut_off(self, request: Outgoing, lateness: str) -> RequestTimeout | ConnectionLost:
        """The error for a request whose timer was cancelled."""
        status = request.diagnostics.http_status
        if self.closed:
            return ConnectionLost("The client is closed", http_status=status)
        return RequestTimeout(lateness, http_status=status)

    async def _call_back(self, notification: Message, options: CallOptions) -> None:
        callback: Callback[Any] | None
        kind: type[Progress | LogMessage]
        if notification.method == methods.PROGRESS:
            callback, kind = options.get("on_progress"), Progress
        elif notification.method == methods.LOG:
            callback, kind = self._on_log, LogMessage
        else:
            return
        if callback:
            try:
                argument = msgspec.convert(notification.params, kind)
            except msgspec.ValidationError as error:
                logger.warning("Skipped an invalid %s: %a", notification.method, str(error))
            else:
                await invoke(callback, argument)


def result_of(response: Message, request: Outgoing) -> Raw:
    if response.error:
        error = _rpc_error(response.error, request)
        error.from_peer, error.http_status = True, request.diagnostics.http_status
        raise error
    return response.result


def decode_result(result: Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(result, type=kind)
    except DECODE_ERRORS as error:
        raise InvalidResponse(f"The server's result is invalid: {str(error)[:200]!a}") from None


def offers_our_version(error: RpcError) -> bool:
    """A server that refuses a version which it lists may be one of several, mid-upgrade."""
    supported = error.data.get("supported") if isinstance(error.data, dict) else None
    return (
        error.code == UNSUPPORTED_VERSION
        and isinstance(supported, list)
        and PROTOCOL_VERSION in supported
    )


def _rpc_error(sent: ErrorObject, request: Outgoing) -> RpcError:
    about_uri = isinstance(sent.data, dict) and "uri" in sent.data
    missing = sent.code == _OLD_RESOURCE_NOT_FOUND or (sent.code == INVALID_PARAMS and about_uri)
    if request.method == "resources/read" and missing:
        error = ResourceNotFound(request.params.get("uri"))
        error.code, error.message, error.data = sent.code, sent.message, sent.data
        return error
    return RpcError(sent.code, sent.message, sent.data)


def _is_repeatable(method: str, params: JsonObject) -> bool:
    # A retry resumes a parked call, and its state works only once.
    return method in _REPEATABLE and "requestState" not in params
