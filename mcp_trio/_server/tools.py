"""Tools: registering one, and `tools/call`."""

from __future__ import annotations

import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec

from .._protocol.capabilities import TASKS, require_capabilities
from .._protocol.errors import INVALID_PARAMS, RpcError
from .._protocol.mirror import HeaderParameter, header_parameters
from ..types import CallToolResult, JsonObject, Result, TextContent, Tool, ToolAnnotations
from .call import Answer, Call
from .catalog import Entry
from .failures import failure_in, is_deliberate, public_text
from .handler import Handler, HandlerOptions, check_options
from .middleware import through_layers
from .questions import InputRequired
from .rate_limits import RateLimit
from .retries import seal_questions
from .schemas import InvalidArguments, ToolOutput

if TYPE_CHECKING:
    from .core import Core

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


class ToolOptions(HandlerOptions, total=False):
    annotations: ToolAnnotations
    input_schema: JsonObject
    output_schema: JsonObject
    strict: bool
    inline_refs: bool
    rate_limit: RateLimit
    task: Literal["optional", "required"] | bool


@dataclass(slots=True)
class ToolEntry(Entry):
    output: ToolOutput
    header_parameters: list[HeaderParameter]
    task: Literal["optional", "required"] | bool

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.key):
            rule = "1 to 128 letters, digits, '_', '-' and '.'"
            raise ValueError(f"{self.key!r} cannot name a tool: use {rule}")

    @classmethod
    def of(cls, core: Core, function: Callable[..., Any], options: ToolOptions) -> Self:
        check_options(options, ToolOptions)
        inline_refs = options.get("inline_refs", True)
        handler = Handler(
            core,
            function,
            options,
            rate_limit=options.get("rate_limit"),
            input_schema=options.get("input_schema"),
            strict=options.get("strict", False),
            inline_refs=inline_refs,
        )
        described = handler.described()
        output = ToolOutput(
            handler.signature.return_annotation,
            name=described["name"],
            output_schema=options.get("output_schema"),
            inline_refs=inline_refs,
            ignore=(InputRequired,),
        )
        tool = Tool(
            input_schema=handler.signature.input_schema,
            output_schema=output.schema,
            annotations=msgspec.convert(options.get("annotations"), ToolAnnotations | None),
            **described,
        )
        task = options.get("task", False)
        if task not in ("optional", "required", True, False):
            raise ValueError(f'task must be "optional" or "required", not {task!r}')
        if task == "required" and core.stateless:
            raise ValueError(f"{tool.name} requires a task, which a stateless server cannot keep")
        try:
            mirrored = header_parameters(tool.input_schema)
        except ValueError as error:
            raise ValueError(f"Tool {tool.name}: {error}") from None
        return cls(tool.name, tool, handler, (), output, mirrored, task)

    @property
    def may_become_task(self) -> bool:
        return bool(self.task or self.handler.signature.context_parameter)

    async def answer(self, call: Call) -> Result:
        core, round, handler = call.core, call.round, self.handler
        if handler.scopes or handler.requires:
            handler.authorize(round)
        if self.task == "required":
            require_capabilities(TASKS, round.meta.capabilities)
        if handler.rate_limit or core.rate_limiter.limits_every_tool:
            await core.rate_limiter.charge(round, handler)
        try:
            arguments = await handler.signature.read(round.request.arguments)
        except InvalidArguments as error:
            if bytes(round.request.arguments)[:1] not in (b"", b"{", b"n"):
                message = "Invalid params: arguments must be an object"
                raise RpcError(INVALID_PARAMS, message) from None
            return _failed(str(error))
        if self.task:
            call.handler = handler
            core.tasks.start(call)
        try:
            value = await handler.run(call, arguments)
            if type(value) is InputRequired:
                return seal_questions(call, value)
            return self.output.to_result(value)
        except BaseException as error:
            if is_deliberate(failure := failure_in(error)):
                raise
            return _failed(public_text(failure, round.request, handler.shown_errors))


def call_tool(call: Call) -> Coroutine[Any, Any, Answer | None]:
    tool = call.core.tools.require(call.round.request.name)
    return through_layers(call, tool.layers, tool.answer) if tool.layers else tool.answer(call)


async def list_tools(call: Call) -> Answer:
    return call.core.tools.page(call)


def _failed(text: str) -> CallToolResult:
    return CallToolResult([TextContent(text)], is_error=True)
