"""Answering a server's questions with the caller's callbacks."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from .. import types
from .._protocol.errors import Declined, InvalidResponse
from .rounds import invoke

ElicitAnswer = types.ElicitResult | Mapping[str, Any] | None
SampleAnswer = types.CreateMessageResult | str
RootsAnswer = types.ListRootsResult | Sequence[types.Root | str]

OnElicit = Callable[[types.ElicitRequestParams], Awaitable[ElicitAnswer] | ElicitAnswer]
OnSample = Callable[[types.CreateMessageRequestParams], Awaitable[SampleAnswer] | SampleAnswer]
OnRoots = Callable[[], Awaitable[RootsAnswer] | RootsAnswer]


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

    async def answer(self, requests: Mapping[str, types.InputRequest]) -> types.JsonObject:
        """One at a time, since a person may be answering."""
        return {key: await self._answer(request) for key, request in requests.items()}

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
            roots = await invoke(self.on_roots)
            if isinstance(roots, types.ListRootsResult):
                return roots
            return types.ListRootsResult(
                [types.Root(r) if isinstance(r, str) else r for r in roots]
            )
        method = request.__struct_config__.tag
        raise InvalidResponse(
            f"The server asked for {method}, and the client has no callback for it"
        )


def _elicit_result(answer: ElicitAnswer, asked: types.ElicitRequestParams) -> types.ElicitResult:
    """A mapping is the form's content, unless it can only be a whole result. `None` declines."""
    if answer is None:
        return types.ElicitResult("decline")
    if isinstance(answer, types.ElicitResult):
        return answer
    content = msgspec.to_builtins(answer)
    if not isinstance(content, dict):
        raise TypeError(f"on_elicit returns a dict, an ElicitResult or None, not {answer!r}")
    if "action" in content and "action" not in (asked.requested_schema or {}).get("properties", ()):
        return msgspec.convert(content, types.ElicitResult)
    return types.ElicitResult("accept", None if asked.url else content)
