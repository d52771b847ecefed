"""What a handler can ask a client, and how the answers are read."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack, cast, final, overload

import msgspec

from .. import types
from .._protocol.capabilities import capability_tree
from .._protocol.errors import Declined
from .schemas import Form, InvalidArguments

T = TypeVar("T")
AnswerT = TypeVar("AnswerT", covariant=True)

_DEFAULT_MAX_TOKENS = 1024
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:\S")
_EMPTY_FORM: types.JsonObject = {"type": "object", "properties": {}}

_form_of_type = lru_cache(256)(Form)


class Question(Generic[AnswerT]):
    """Something to ask a client: an `Elicit`, a `Sample` or `Roots`."""

    request: types.InputRequest

    def read(self, response: object) -> AnswerT:
        """The answer in a client's response. An invalid one raises `ValueError`."""
        raise NotImplementedError


@final
class Elicit(Question[T]):
    """A form for the user to fill in, a page to visit, or, with neither, a plain confirmation."""

    @overload
    def __init__(self, message: str, kind: type[T]) -> None: ...
    @overload
    def __init__(
        self: "Elicit[Any]", message: str, kind: Any = None, *, url: str | None = None
    ) -> None: ...
    def __init__(self, message: str, kind: Any = None, *, url: str | None = None) -> None:
        if kind is not None and url is not None:
            raise TypeError("A question has a form or a URL, not both")
        self._form = None
        if url is not None:
            if not _URL.match(url):
                raise ValueError(f"{url!r} is not a URL: it needs a scheme, such as https://")
            params = types.ElicitRequestParams(message, url=url, mode="url")
        elif kind is None:
            params = types.ElicitRequestParams(message, _EMPTY_FORM, mode="form")
        else:
            self._form = _form_of_type(kind) if isinstance(kind, type) else Form(kind)
            params = types.ElicitRequestParams(message, self._form.schema, mode="form")
        self.request = types.ElicitRequest(params)

    def read(self, response: object) -> T:
        """The validated form. A refusal raises `Declined`, and an invalid answer `ValueError`."""
        result = _convert(response, types.ElicitResult)
        try:
            return cast(T, self._form.read(result.content) if self._form else None)
        except InvalidArguments as error:
            raise ValueError(str(error)) from None


class SamplingOptions(TypedDict, total=False):
    max_tokens: int
    system_prompt: str
    model_preferences: types.ModelPreferences
    include_context: Literal["none", "thisServer", "allServers"]
    temperature: float
    stop_sequences: list[str]
    metadata: types.JsonObject
    tools: list[types.Tool]
    tool_choice: types.ToolChoice


@final
class Sample(Question[types.CreateMessageResult]):
    """A conversation for the client's model to continue. A string is one message from the user."""

    def __init__(
        self, messages: str | Sequence[types.SamplingMessage], **options: Unpack[SamplingOptions]
    ) -> None:
        if isinstance(messages, str):
            messages = [types.SamplingMessage("user", types.TextContent(messages))]
        options.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
        params = types.CreateMessageRequestParams(list(messages), **options)
        self.request = types.CreateMessageRequest(params)

    def read(self, response: object) -> types.CreateMessageResult:
        """The model's message. A refusal raises `Declined`, and an invalid one `ValueError`."""
        return _convert(response, types.CreateMessageResult)


@final
class Roots(Question[list[types.Root]]):
    """A request for the client's roots."""

    def __init__(self) -> None:
        self.request = types.ListRootsRequest({})

    def read(self, response: object) -> list[types.Root]:
        """The roots. A refusal raises `Declined`, and an invalid answer `ValueError`."""
        return _convert(response, types.ListRootsResult).roots


@final
@dataclass(frozen=True, slots=True)
class InputRequired:
    """Return this to ask without keeping anything on the server.

    The handler is called again with the answers in `ctx.responses`. `state` (any JSON value)
    travels sealed, and comes back as `ctx.request_state`.
    """

    requests: Mapping[str, Question[Any] | types.InputRequest | types.JsonObject] | None = None
    state: Any = None


def as_input_request(question: object) -> types.InputRequest:
    if isinstance(question, Question):
        return question.request
    return cast(types.InputRequest, msgspec.convert(question, types.InputRequest))


def capabilities_for(requests: Iterable[types.InputRequest]) -> types.JsonObject:
    """What a client must have declared before it may be sent these requests."""
    names = []
    for request in requests:
        if isinstance(request, types.ElicitRequest):
            names.append("elicitation.url" if request.params.url else "elicitation.form")
        elif isinstance(request, types.CreateMessageRequest):
            uses_tools = request.params.tools or request.params.tool_choice
            names.append("sampling.tools" if uses_tools else "sampling")
        else:
            names.append("roots")
    return capability_tree(names)


def _convert(response: object, kind: type[T]) -> T:
    """The response as `kind`. Any question can be refused in the way that a form is."""
    if isinstance(response, types.ElicitResult):
        action = response.action
    else:
        action = response.get("action", "accept") if isinstance(response, dict) else "accept"
    if action in ("decline", "cancel"):
        raise Declined(action)
    try:
        return msgspec.convert(response, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
