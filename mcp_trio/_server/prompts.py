"""Prompts: registering one, and `prompts/get`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from .._protocol.codec import DECODE_ERRORS, decode
from .._protocol.errors import INVALID_PARAMS, RpcError
from ..types import ContentBlock, GetPromptResult, Prompt, PromptMessage, Result, TextContent
from .call import Answer, Call
from .catalog import Entry
from .handler import Handler, HandlerOptions, check_options
from .middleware import through_layers
from .questions import InputRequired
from .retries import seal_questions
from .schemas import InvalidArguments

if TYPE_CHECKING:
    from .core import Core


@dataclass(slots=True)
class PromptEntry(Entry):
    @classmethod
    def of(cls, core: Core, function: Callable[..., Any], options: HandlerOptions) -> Self:
        check_options(options, HandlerOptions)
        handler = Handler(core, function, options)
        prompt = Prompt(arguments=handler.signature.parameters or None, **handler.described())
        return cls(prompt.name, prompt, handler, ())

    async def answer(self, call: Call) -> Result:
        self.handler.authorize(call.round)
        try:
            texts = decode(call.round.request.arguments or b"{}") or {}
            arguments = await self.handler.signature.read_text(texts)
        except (InvalidArguments, *DECODE_ERRORS) as error:
            raise RpcError(INVALID_PARAMS, str(error)) from None
        value = await self.handler.run(call, arguments)
        if isinstance(value, InputRequired):
            return seal_questions(call, value)
        if isinstance(value, GetPromptResult):
            return value
        items = value if isinstance(value, list | tuple) else [value]
        return GetPromptResult([_as_message(item) for item in items], self.descriptor.description)


async def get_prompt(call: Call) -> Answer | None:
    prompt = call.core.prompts.require(call.round.request.name)
    return await through_layers(call, prompt.layers, prompt.answer)


async def list_prompts(call: Call) -> Answer:
    return call.core.prompts.page(call)


def _as_message(item: object) -> PromptMessage:
    if isinstance(item, PromptMessage):
        return item
    if isinstance(item, str):
        return PromptMessage("user", TextContent(item))
    if isinstance(item, ContentBlock):
        return PromptMessage("user", item)
    raise TypeError(f"A prompt returns text, content blocks or messages, not {type(item).__name__}")
