"""Answering a server's questions with the caller's callbacks."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from .. import types
from .._protocol.encoding import to_plain
from .._protocol.errors import Declined, InvalidResponse, RpcError, over_limit, quoted

ElicitAnswer = types.ElicitResult | Mapping[str, Any] | None
SampleAnswer = types.CreateMessageResult | str
RootsAnswer = types.ListRootsResult | Sequence[types.Root | str]

OnElicit = Callable[[types.ElicitRequestParams], Awaitable[ElicitAnswer] | ElicitAnswer]
OnSample = Callable[[types.CreateMessageRequestParams], Awaitable[SampleAnswer] | SampleAnswer]
OnRoots = Callable[[], Awaitable[RootsAnswer] | RootsAnswer]


_CALLBACKS = {"elicitation": "on_elicit=", "sampling": "on_sample=", "roots": "on_roots="}


async def invoke(callback: Callable[..., Any], *arguments: object) -> Any:
    """Run a callback, whether it is `def` or `async def`."""
    value = callback(*arguments)
    return await value if inspect.isawaitable(value) else value


def keeps_asking(requests: Mapping[str, types.InputRequest], limit: int) -> InvalidResponse:
    """The usual cause is an answer that does not fit its form, so name the form's fields."""
    text = over_limit("The server keeps asking", "max_input_rounds", limit).message
    for request in requests.values():
        if isinstance(request, types.ElicitRequest) and request.params.requested_schema:
            fields = quoted(request.params.requested_schema.get("properties"))
            return InvalidResponse(f"{text}. Does the answer fit the form's fields, {fields}?")
    return InvalidResponse(text)


@dataclass(frozen=True)
class Answerer:
    on_elicit: OnElicit | None
    on_sample: OnSample | None
    on_roots: OnRoots | None

    def capabilities(self) -> types.ClientCapabilities:
        return types.ClientCapabilities(
            elicitation={"form": {}, "url": {}} if self.on_elicit else None,
            sampling={} if self.on_sample else None,
            roots={} if self.on_roots else None,
        )

    def advise(self, refusal: RpcError) -> None:
        """Add a note to a refusal for want of capabilities, naming the callbacks that give them."""
        data = refusal.data if isinstance(refusal.data, dict) else {}
        if isinstance(required := data.get("requiredCapabilities"), dict):
            for name, option in _CALLBACKS.items():
                if name in required and getattr(self.capabilities(), name) is None:
                    refusal.add_note(f"To declare {name}, give connect() {option}")

    async def answer(self, requests: Mapping[str, types.InputRequest]) -> types.JsonObject:
        """The responses as JSON objects, got one at a time, since a person may be answering."""
        responses = {key: await self._answer(request) for key, request in requests.items()}
        plain: types.JsonObject = to_plain(responses, "responses")
        return plain

    async def _answer(self, request: types.InputRequest) -> types.InputResponse:
        if isinstance(request, types.ElicitRequest) and self.on_elicit:
            try:
                return _elicit_result(await invoke(self.on_elicit, request.params), request.params)
            except Declined as refusal:
                return types.ElicitResult(refusal.action)
        if isinstance(request, types.CreateMessageRequest) and self.on_sample:
            said = await invoke(self.on_sample, request.params)
            if isinstance(said, str):
                return types.CreateMessageResult("assistant", types.TextContent(said), "unknown")
            return msgspec.convert(said, types.CreateMessageResult)
        if isinstance(request, types.ListRootsRequest) and self.on_roots:
            return _roots_result(await invoke(self.on_roots))
        method = request.__struct_config__.tag
        raise InvalidResponse(f"The server asked for {method}, which no callback answers")


def _roots_result(answer: RootsAnswer) -> types.ListRootsResult:
    if not isinstance(answer, types.ListRootsResult):
        roots = [types.Root(root) if isinstance(root, str) else root for root in answer]
        answer = msgspec.convert({"roots": roots}, types.ListRootsResult)
    for root in answer.roots:
        if not root.uri.startswith("file://"):
            raise ValueError(f"A root must be a file:// URI, as from Path.as_uri(): {root.uri!r}")
    return answer


def _elicit_result(answer: ElicitAnswer, asked: types.ElicitRequestParams) -> types.ElicitResult:
    """A mapping is the form's content, unless it can only be a whole result. `None` declines."""
    if answer is None:
        return types.ElicitResult("decline")
    if isinstance(answer, types.ElicitResult):
        return answer
    content = to_plain(answer, "answer")
    if not isinstance(content, dict):
        raise TypeError(f"on_elicit returns a dict, an ElicitResult or None, not {answer!r}")
    if "action" in content and "action" not in (asked.requested_schema or {}).get("properties", ()):
        return msgspec.convert(content, types.ElicitResult)
    return types.ElicitResult("accept", None if asked.url else content)
