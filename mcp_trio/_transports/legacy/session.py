"""The server's translator. It remembers what an older client said once, in `initialize`, and says
it to the engine in every request, so that the engine and handlers see only today's revision.
"""

import itertools
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw

from ..._protocol import meta, methods
from ..._protocol.budget import SMALL_MESSAGE_BYTES
from ..._protocol.codec import BYTE_ORDER_MARK, DECODE_ERRORS, decode, encode
from ..._protocol.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    RpcError,
    over_limit,
    quoted,
    shutting_down,
    too_many_open_requests,
)
from ..._protocol.jsonrpc import (
    BadMessage,
    Request,
    UnexpectedResponse,
    decode_message,
    encode_error,
)
from ..._protocol.mirror import check_sent_headers
from ..._protocol.version import PROTOCOL_VERSION
from ..._server.engine import Engine
from ..._server.seam import Handle, Peer, Reply
from ...types import Implementation, JsonObject, LoggingLevel, RequestId
from .batch import BatchReplies
from .conversation import Conversation
from .detection import is_handshake_era
from .revisions import VERSIONS, WITH_BATCHES, older_result, without_tasks
from .watch import Outlet, Watch

_ALL_LISTS = {"toolsListChanged": True, "promptsListChanged": True, "resourcesListChanged": True}
# An older client has no business with these, whether or not it knows their names.
_NEW_PARAMETERS = ("requestState", "inputResponses", "task")


class _Initialize(msgspec.Struct, rename="camel"):
    protocol_version: str
    capabilities: JsonObject = {}
    client_info: Any = None


class _Level(msgspec.Struct):
    level: LoggingLevel


class _Uri(msgspec.Struct):
    uri: str


class Session:
    """One older client. Without an outlet, it hears of no changes."""

    def __init__(
        self, engine: Engine, outlet: Outlet | None, versions: tuple[str, ...] = VERSIONS
    ) -> None:
        self.engine = engine
        self.version = versions[0]
        self.initialized = False
        self._versions = versions
        self._outlet = outlet
        self._meta: JsonObject = {
            meta.VERSION: PROTOCOL_VERSION,
            meta.CLIENT_CAPABILITIES: {},
            meta.LOG_LEVEL: "info",
        }
        self._open: dict[RequestId, Conversation] = {}
        self._questions: dict[str, Conversation] = {}
        self._question_numbers = itertools.count(1)
        self._watches: dict[str | None, Watch] = {}  # by URI, and `None` for the lists
        if outlet:
            engine.on_drain.add(self._drain)

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def start(self, request: Request, peer: Peer, reply: Reply) -> Handle:
        """Like `Engine.start`, for a request of the handshake era."""
        assert request.id is not None
        conversation = Conversation(self, request.id, peer, reply)
        try:
            if request.id in self._open:
                raise RpcError(INVALID_REQUEST, f"The id {quoted(request.id)} is already in use")
            if len(self._open) >= (limit := self.engine.limits.max_in_flight):
                raise too_many_open_requests(limit)
            self._open[request.id] = conversation
            self._begin(conversation, request, peer)
        except RpcError as error:
            conversation.fail(error)
        return conversation

    def split_batch(self, frame: bytes) -> list[bytes]:
        """The members of a batch. There are none if it is no batch, or the revision has none."""
        if self.version != WITH_BATCHES:
            return []
        try:
            members = msgspec.json.decode(frame.removeprefix(BYTE_ORDER_MARK), type=list[Raw])
        except DECODE_ERRORS:
            return []
        if len(members) > (limit := self.engine.limits.max_in_flight):
            raise over_limit("The batch is too long", "max_in_flight", limit, INVALID_REQUEST)
        return [bytes(member) for member in members]

    def start_batch(self, frames: list[bytes], peer: Peer, reply: Reply) -> Handle:
        """If no member needs an answer, the reply is finished with `None` before this returns."""
        batch = BatchReplies(self.engine, reply)
        for frame in frames:
            try:
                request = Request(frame)
                if request.method == "initialize" or not is_handshake_era(request):
                    message = f"Invalid request: {quoted(request.method)} cannot be in a batch"
                    raise BadMessage(INVALID_REQUEST, message, request.id)
            except UnexpectedResponse:
                self.take_response(frame, peer)
            except BadMessage as error:
                batch.expect(error.id).finish(encode_error(error.id, error))
            else:
                if request.id is None:
                    self.take_notification(request)
                else:
                    batch.members.append(self.start(request, peer, batch.expect(request.id)))
        batch.seal()
        return batch

    def take_notification(self, notification: Request) -> None:
        if (id := notification.cancelled_id) is not None and id in self._open:
            self._open[id].abort()

    def take_response(self, frame: bytes, peer: Peer) -> None:
        try:
            response = decode_message(frame.removeprefix(BYTE_ORDER_MARK))
        except DECODE_ERRORS:
            return
        if isinstance(response.id, str) and response.id in self._questions:
            self._questions.pop(response.id).take_response(response.id, response, peer)

    def renew_watches(self, peer: Peer) -> None:
        for watch in list(self._watches.values()):
            watch.open(self.engine, peer)

    def _drain(self) -> None:
        """At shutdown, nobody waits for a person."""
        for conversation in list(self._open.values()):
            if conversation.asking:
                conversation.fail(shutting_down())

    def close(self) -> None:
        self.engine.on_drain.discard(self._drain)
        for conversation in list(self._open.values()):
            conversation.fail(RpcError(INTERNAL_ERROR, "The session has ended"))
        while self._watches:
            self._watches.popitem()[1].close()

    def expect_response(self, conversation: Conversation) -> str:
        id = f"question-{next(self._question_numbers)}"
        self._questions[id] = conversation
        return id

    def forget_question(self, id: str) -> None:
        del self._questions[id]

    def forget(self, conversation: Conversation) -> None:
        if self._open.get(conversation.id) is conversation:
            del self._open[conversation.id]

    def _begin(self, conversation: Conversation, request: Request, peer: Peer) -> None:
        check_sent_headers(peer.headers, request, self.engine.header_parameters(request))
        match request.method:
            case "initialize":
                self._initialize(conversation, request.params_as(_Initialize), peer)
            case "ping":
                conversation.succeed({})
            case "logging/setLevel":
                self._meta[meta.LOG_LEVEL] = request.params_as(_Level).level
                conversation.succeed({})
            case "resources/subscribe" if self._outlet:
                self._subscribe(conversation, request.params_as(_Uri).uri, self._outlet, peer)
            case "resources/unsubscribe" if self._outlet:
                if watch := self._watches.pop(request.params_as(_Uri).uri, None):
                    watch.close()
                conversation.succeed({})
            case method:
                params: JsonObject = request.params_as(dict[str, Raw])
                for name in _NEW_PARAMETERS:
                    params.pop(name, None)
                params["_meta"] = {**(request.meta or {}), **self._meta}
                translate = partial(older_result, method, version=self.version)
                conversation.begin(method, params, translate)

    def _initialize(self, conversation: Conversation, params: _Initialize, peer: Peer) -> None:
        # What is kept here lasts as long as the session, and is counted in no budget.
        if len(encode(params.capabilities)) > SMALL_MESSAGE_BYTES:
            message = f"Invalid params: the capabilities are over {SMALL_MESSAGE_BYTES} bytes"
            raise RpcError(INVALID_PARAMS, message)
        if params.protocol_version in self._versions:
            self.version = params.protocol_version
        self._meta[meta.CLIENT_CAPABILITIES] = without_tasks(params.capabilities)
        # Its name is only ever shown, so a bad one is no reason to turn a host away.
        if len(encode(params.client_info)) <= SMALL_MESSAGE_BYTES:
            with suppress(msgspec.ValidationError):
                self._meta[meta.CLIENT_INFO] = msgspec.convert(params.client_info, Implementation)
        self.initialized = True
        conversation.begin(methods.DISCOVER, {"_meta": self._meta}, partial(self._greet, peer))

    def _greet(self, peer: Peer, discovered: dict[str, Raw]) -> JsonObject:
        result = {name: decode(raw) for name, raw in discovered.items()}
        if self._outlet and None not in self._watches:
            self._watches[None] = Watch(self._listen_params(_ALL_LISTS), self._outlet)
            self._watches[None].open(self.engine, peer)
        greeting = {
            "protocolVersion": self.version,
            "capabilities": without_tasks(result["capabilities"]),
            "serverInfo": result["_meta"][meta.SERVER_INFO],
        }
        return greeting | {name: result[name] for name in ["instructions"] if name in result}

    def _subscribe(self, conversation: Conversation, uri: str, outlet: Outlet, peer: Peer) -> None:
        if uri in self._watches:
            self._watches[uri].open(self.engine, peer)
            conversation.succeed({})
            return
        if len(self._watches) > (limit := self.engine.limits.max_subscription_uris):
            what = "Too many subscriptions"
            raise over_limit(what, "max_subscription_uris", limit, INVALID_PARAMS)

        def on_open(error: RpcError | None) -> None:
            if error:
                self._watches.pop(uri, None)
                conversation.fail(error)
            else:
                conversation.succeed({})

        params = self._listen_params({"resourceSubscriptions": [uri]})
        self._watches[uri] = Watch(params, outlet, on_open)
        self._watches[uri].open(self.engine, peer)

    def _listen_params(self, wanted: JsonObject) -> JsonObject:
        return {"_meta": self._meta, "notifications": wanted}
