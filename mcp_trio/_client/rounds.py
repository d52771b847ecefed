"""One round trip: a request out, its notifications to the callbacks, and its result back."""

import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict, TypeVar

import msgspec
import trio
from msgspec import Raw

from .._protocol import meta, methods
from .._protocol.codec import DECODE_ERRORS
from .._protocol.encoding import check_finite, to_plain
from .._protocol.errors import (
    INVALID_PARAMS,
    MISSING_CAPABILITY,
    OLD_RESOURCE_NOT_FOUND,
    UNSUPPORTED_VERSION,
    InvalidResponse,
    RequestTimeout,
    ResourceNotFound,
    RpcError,
)
from .._protocol.jsonrpc import ErrorObject, Message, encode_request
from .._protocol.mirror import HeaderParameter, mirror_headers
from .._protocol.version import PROTOCOL_VERSION
from ..types import JsonObject, LogMessage, Progress
from .answering import Answerer, invoke
from .checking import Checker
from .link import (
    Abandoning,
    Authorized,
    Diagnostics,
    Exchange,
    InProcess,
    Interrupted,
    Link,
    LinkOptions,
    Outgoing,
    client_closed,
)
from .notifications import read_notification

T = TypeVar("T")
Callback = Callable[[T], Awaitable[object] | object]
Relay = Callable[[Message], Awaitable[None]]

_REPEATABLE = frozenset(
    {
        methods.DISCOVER,
        "completion/complete",
        "prompts/get",
        "prompts/list",
        "resources/list",
        "resources/read",
        "resources/templates/list",
        "tasks/get",
        "tools/list",
    }
)


class CallOptions(TypedDict, total=False):
    """What every request takes."""

    timeout: float | None
    """For each round trip, with its progress and log callbacks.

    `None` means `Limits.request_timeout`, and `math.inf` no limit.
    """
    on_progress: Callback[Progress] | None
    headers: Mapping[str, str] | None
    """Added to the request, on transports where each has its own."""
    meta: JsonObject | None
    diagnostics: Diagnostics | None


class Requester:
    """Makes one client's round trips. `traced` is its link with telemetry, if there is any."""

    def __init__(
        self,
        link: Link,
        options: LinkOptions,
        identity: JsonObject,
        answerer: Answerer,
        on_log: Callback[LogMessage] | None,
        traced: Link | None = None,
    ) -> None:
        self.link = traced or link
        self.limits = options.limits
        self.answerer = answerer
        self.checker = Checker()
        self.header_parameters: dict[str, Sequence[HeaderParameter]] = {}
        """By tool, from the last listing."""
        self._credentials = link.credentials if isinstance(link, Authorized) else None
        self._abandoning = link if isinstance(link, Abandoning) else None
        self._in_process = link if isinstance(link, InProcess) else None
        self._direct = None if traced else self._in_process
        self.renews_tokens = bool(self._credentials) and not isinstance(options.auth, str | None)
        self._identity = identity
        self._on_log = on_log
        self._ids = itertools.count(1)
        self._closed = False
        self._waits: set[trio.CancelScope] = set()

    @property
    def credential(self) -> int:
        """Stands for the credential that requests carry just now."""
        return self._credentials.generation if self._credentials else 0

    @property
    def closing_waits_for_others(self) -> bool:
        return self._in_process is not None and self._in_process.has_guests

    def close(self) -> None:
        """Fail the calls that are waiting, and all later ones."""
        self._closed = True
        for scope in self._waits:
            scope.cancel()

    @contextmanager
    def while_open(self, scope: trio.CancelScope | None = None) -> Iterator[None]:
        """Enter a scope in which closing the client raises `ConnectionLost`."""
        scope = scope or trio.CancelScope()
        if self._closed:
            raise client_closed()
        self._waits.add(scope)
        try:
            with scope:
                yield
        finally:
            self._waits.discard(scope)
        if scope.cancelled_caught and self._closed:
            raise client_closed()

    def abandon(self, request_state: str | None) -> None:
        """The questions that came with this state will not be answered."""
        if self._abandoning and request_state is not None:
            self._abandoning.abandon(request_state)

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
            if error.code == MISSING_CAPABILITY:
                self.answerer.advise(error)
            if not offers_our_version(error):
                raise
        return await self._try(method, params, options, relay)

    def prepare(
        self, method: str, params: JsonObject, options: CallOptions, timer: trio.CancelScope
    ) -> Outgoing:
        if self._closed:
            raise client_closed()
        id, request_meta = next(self._ids), self._identity
        headers: Mapping[str, str] = {}
        diagnostics = None
        if options or "_meta" in params:
            if unknown := options.keys() - CallOptions.__optional_keys__:
                raise TypeError(f"Unknown option {min(unknown)!r}")
            added = options.get("meta") or {}
            request_meta = {**request_meta, **params.get("_meta", {}), **added}
            if options.get("on_progress"):
                request_meta[meta.PROGRESS_TOKEN] = id
            headers = {name.lower(): text for name, text in (options.get("headers") or {}).items()}
            diagnostics = options.get("diagnostics")
        params = {**params, "_meta": request_meta}
        try:
            frame = encode_request(id, method, params)
        except TypeError:  # it holds a pydantic model or the like, which no link need know of
            params = to_plain(params, "params")
            frame = encode_request(id, method, params)
        if b"null" in frame:
            check_finite(params, "params")
        if self.link.mirrors_headers:
            headers = {**headers, **self._mirror(method, params)}
        repeatable = _is_repeatable(method, params)
        return Outgoing(
            id, method, params, frame, headers, timer, repeatable, diagnostics or Diagnostics()
        )

    def _mirror(self, method: str, params: JsonObject) -> Mapping[str, str]:
        name = params.get("name") if method == methods.CALL_TOOL else None
        mirrored = self.header_parameters.get(name, ()) if isinstance(name, str) else ()
        # A header may stand for a field of a record, or for a member of an enum.
        return mirror_headers(method, to_plain(params) if mirrored else params, mirrored)

    async def _try(
        self, method: str, params: JsonObject, options: CallOptions, relay: Relay | None
    ) -> Raw:
        timeout = options.get("timeout")
        timeout = self.limits.request_timeout if timeout is None else timeout
        timer = trio.CancelScope(deadline=trio.current_time() + timeout)
        request = self.prepare(method, params, options, timer)
        exchange: Exchange | None = None
        self._waits.add(timer)  # as `while_open` does, at less cost
        try:
            if self._direct and timeout > 0:
                # Entering the timer costs a sixth of a quick call, which may not need it.
                await trio.lowlevel.checkpoint_if_cancelled()
                exchange = ready = self._direct.send_nowait(request)
                for _ in range(2):
                    await trio.lowlevel.cancel_shielded_checkpoint()
                    if response := ready.take_response():
                        return result_of(response, request)
            with timer:
                await trio.lowlevel.checkpoint_if_cancelled()
                exchange = exchange or await self.link.send(request)
                while (message := await exchange.receive()).method is not None:
                    await (relay(message) if relay else self._call_back(message, options))
                return result_of(message, request)
        finally:
            self._waits.discard(timer)
            if exchange:
                exchange.close()
        status = request.diagnostics.http_status
        if self._closed:
            raise client_closed(status)
        raise RequestTimeout(f"{method} got no answer in {timeout:g} s", http_status=status)

    async def _call_back(self, notification: Message, options: CallOptions) -> None:
        callback: Callback[Any] | None
        kind: type[Progress | LogMessage]
        if notification.method == methods.PROGRESS:
            callback, kind = options.get("on_progress"), Progress
        elif notification.method == methods.LOG:
            callback, kind = self._on_log, LogMessage
        else:
            return
        if callback and (argument := read_notification(notification, kind)):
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


class _Tagged(msgspec.Struct):
    resultType: object = None


def result_type(result: Raw) -> object:
    """`None` for an earlier revision's result, which has none."""
    return decode_result(result, _Tagged).resultType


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
    missing = sent.code == OLD_RESOURCE_NOT_FOUND or (sent.code == INVALID_PARAMS and about_uri)
    if request.method == "resources/read" and missing:
        error = ResourceNotFound(request.params.get("uri"))
        error.code, error.message, error.data = sent.code, sent.message, sent.data
        return error
    return RpcError(sent.code, sent.message, sent.data)


def _is_repeatable(method: str, params: JsonObject) -> bool:
    # A retry resumes a parked call, and its state works only once.
    return method in _REPEATABLE and "requestState" not in params
