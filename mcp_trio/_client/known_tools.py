"""What listing has taught the client about each tool: its headers, and its output schema."""

import logging
from typing import TypeVar

from .._protocol.codec import encode
from .._protocol.errors import InvalidResponse, quoted
from .._protocol.json_schema import QuickSchema
from .._protocol.mirror import header_parameters
from ..types import CallToolResult, JsonObject, Tool
from .rounds import Requester

logger = logging.getLogger("mcp_trio.client")

T = TypeVar("T")

# A server can keep renaming its tools, so the oldest are forgotten past this many.
_MAX_TOOLS = 65_536


class KnownTools:
    def __init__(self, requester: Requester) -> None:
        self._requester = requester
        self._schemas: dict[str, JsonObject | None] = {}
        self._compiled: dict[str, QuickSchema] = {}

    def learn(self, tools: list[Tool]) -> list[Tool]:
        """Take note of a page, and return the tools in it that can be called."""
        return [tool for tool in tools if self._learn(tool)]

    def forget_schemas(self) -> None:
        """The tools have changed, so a result that breaks an old schema may well be right."""
        self._schemas.clear()
        self._compiled.clear()

    async def accepts(self, name: str, result: CallToolResult) -> bool:
        """Whether a result is known to be right. If not, the tools need listing before `check`."""
        if name not in self._schemas:
            return result.is_error or result.structured_content is None
        return await self._fits(name, result)

    async def check(self, name: str, result: CallToolResult) -> None:
        """Raise `InvalidResponse` if a result breaks the schema that its tool was listed with."""
        if name not in self._schemas:
            _keep(self._schemas, name, None)  # it is not listed, so do not look again
        if not await self._fits(name, result):
            raise InvalidResponse(f"The result of {quoted(name)} breaks its output schema")

    async def _fits(self, name: str, result: CallToolResult) -> bool:
        schema = self._schemas[name]
        if schema is None or result.is_error:
            return True
        if name not in self._compiled:
            _keep(self._compiled, name, QuickSchema(schema))
        compiled, value = self._compiled[name], result.structured_content
        try:
            json = encode(value)
            if (verdict := compiled.is_valid(value, len(json))) is not None:
                return verdict
            with self._requester.while_open():
                return await self._requester.checker.is_valid(compiled.json, json)
        except (ValueError, RecursionError) as error:
            reason = f"The result of {quoted(name)} cannot be checked: {error}"
            raise InvalidResponse(reason) from None

    def _learn(self, tool: Tool) -> bool:
        name, requester = tool.name, self._requester
        if requester.link.mirrors_headers:
            try:
                _keep(requester.header_parameters, name, header_parameters(tool.input_schema))
            except ValueError as error:
                logger.warning("Dropped the tool %s: %s", quoted(name), error)
                return False
        if self._schemas.get(name) != tool.output_schema:
            self._compiled.pop(name, None)
        _keep(self._schemas, name, tool.output_schema)
        return True


def _keep(table: dict[str, T], name: str, value: T) -> None:
    table.pop(name, None)
    table[name] = value
    if len(table) > _MAX_TOOLS:
        del table[next(iter(table))]
