"""What listing has taught the client about each tool: its headers, and its output schema."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from .._protocol.errors import InvalidResponse, quoted
from .._protocol.mirror import header_parameters
from ..types import CallToolResult, JsonObject, Tool
from .rounds import Requester

if TYPE_CHECKING:
    from .._protocol.json_schema import PeerSchema

logger = logging.getLogger("mcp_trio.client")

# A server can keep renaming its tools, so the oldest are forgotten past this many.
_MAX_TOOLS = 65_536


class KnownTools:
    def __init__(self, requester: Requester) -> None:
        self._requester = requester
        self._schemas: dict[str, JsonObject | None] = {}
        self._compiled: dict[str, PeerSchema] = {}

    def learn(self, tools: list[Tool]) -> list[Tool]:
        """Take note of a page, and return the tools in it that can be called."""
        return [tool for tool in tools if self._learn(tool)]

    def forget_schemas(self) -> None:
        """The tools have changed, so a result that breaks an old schema may well be right."""
        self._schemas = dict.fromkeys(self._schemas)
        self._compiled.clear()

    def check(self, name: str, result: CallToolResult) -> None:
        """Raise `InvalidResponse` if a result breaks the schema that its tool was listed with."""
        schema = self._schemas.get(name)
        if schema is None or result.is_error:
            return
        if name not in self._compiled:
            from .._protocol.json_schema import PeerSchema

            try:
                self._compiled[name] = PeerSchema(schema)
            except ValueError as error:
                cause = quoted(str(error))
                raise InvalidResponse(f"{quoted(name)} has an unusable schema: {cause}") from None
        if not self._compiled[name].is_valid(result.structured_content):
            raise InvalidResponse(f"The result of {quoted(name)} breaks its output schema")

    def _learn(self, tool: Tool) -> bool:
        name, headers = tool.name, self._requester.header_parameters
        if self._requester.link.mirrors_headers:
            try:
                headers[name] = header_parameters(tool.input_schema)
            except ValueError as error:
                logger.warning("Dropped the tool %s: %s", quoted(name), error)
                return False
        if self._schemas.pop(name, None) != tool.output_schema:
            self._compiled.pop(name, None)
        self._schemas[name] = tool.output_schema
        if len(self._schemas) > _MAX_TOOLS:
            oldest = next(iter(self._schemas))
            for table in (self._schemas, self._compiled, headers):
                table.pop(oldest, None)
        return True
