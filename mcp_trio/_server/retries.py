"""Reading a retry: what it must match, and the answers and sealed state that it brings."""

from __future__ import annotations

import time
from typing import Any

import msgspec

from .._protocol.capabilities import require_capabilities
from .._protocol.codec import DECODE_ERRORS, decode
from .._protocol.encoding import to_json
from .._protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, RpcError, quoted
from .._protocol.jsonrpc import Request
from ..types import (
    CreateMessageResult,
    ElicitResult,
    InputRequiredResult,
    InputResponse,
    JsonObject,
    ListRootsResult,
)
from .call import Call, Round
from .questions import InputRequired, as_input_request, capabilities_for

# Responses carry no tag, but each kind has a member that the others lack.
_RESPONSE_TYPES: dict[str, type[InputResponse]] = {
    "action": ElicitResult,
    "model": CreateMessageResult,
    "roots": ListRootsResult,
}


def invalid_state() -> RpcError:
    causes = "it has expired, was used or altered, or belongs to another request or caller"
    message = f"Invalid requestState: {causes}. Send the request again without it."
    return RpcError(INVALID_PARAMS, message, {"reason": "invalid_request_state"})


def binding(round: Round) -> bytes:
    """What a retry must have in common with the request that it follows."""
    from hashlib import sha256  # loads OpenSSL, which most stdio servers never need

    request = round.received
    try:
        arguments = decode(request.arguments or b"{}") or {}
    except DECODE_ERRORS as error:
        raise RpcError(INVALID_PARAMS, f"Invalid params: arguments: {error}") from None
    facts = (round.engine.core.info.name, round.peer.owner, request.method, request.name, arguments)
    return sha256(msgspec.json.encode(facts, order="sorted")).digest()


def responses_in(request: Request) -> JsonObject:
    responses = request.input_responses
    if not isinstance(responses, dict | None):
        raise RpcError(INVALID_PARAMS, "Invalid params: inputResponses must be an object")
    return responses or {}


def typed_responses(request: Request) -> dict[str, InputResponse]:
    """The responses as structs. Objects of no known kind are left out."""
    typed = {}
    for key, response in responses_in(request).items():
        try:
            members = msgspec.convert(response, dict)
            if marker := next((name for name in _RESPONSE_TYPES if name in members), None):
                typed[key] = msgspec.convert(members, _RESPONSE_TYPES[marker])
        except msgspec.ValidationError as error:
            message = f"Invalid params: inputResponses {quoted(key)}: {error}"
            raise RpcError(INVALID_PARAMS, message) from None
    return typed


def seal_questions(call: Call, asking: InputRequired) -> InputRequiredResult:
    core, round = call.core, call.round
    if call.task:
        raise RuntimeError("A task cannot return InputRequired: it asks with ctx.elicit")
    requests = {key: as_input_request(value) for key, value in (asking.requests or {}).items()}
    require_capabilities(capabilities_for(requests.values()), round.meta.capabilities)
    if requests and asking.state is None:
        return InputRequiredResult(requests)
    if core.stateless and not core.keys.given:
        raise RpcError(INTERNAL_ERROR, "A stateless server needs state_keys= to seal state")
    expiry = time.time() + min(core.limits.max_parked_age, 1e9)  # JSON has no infinity
    sealed = core.keys.seal(to_json([expiry, asking.state]), binding(round))
    return InputRequiredResult(requests or None, sealed)


def open_state(call: Call) -> Any:
    sealed = call.round.request.request_state
    if sealed is None:
        return None
    opened = call.core.keys.open(sealed, binding(call.round)) if isinstance(sealed, str) else None
    if opened is None:
        raise invalid_state()
    expiry, state = decode(opened)
    if time.time() > expiry:
        raise invalid_state()
    return state
