"""Results on stdout: styled for a terminal, plain for a pipe, or as JSON."""

from collections.abc import Sequence
from typing import Any, TextIO

import msgspec

from .. import types
from .terminal import harmless, harmless_json, one_line


class Output:
    def __init__(self, file: TextIO, *, as_json: bool) -> None:
        self.as_json = as_json
        self.is_terminal = file.isatty()
        self._file = file

    def text(self, text: str) -> None:
        self._write(harmless(text).removesuffix("\n"))

    def json(self, value: Any) -> None:
        line = harmless_json(value)
        self._write(msgspec.json.format(line) if self.is_terminal else line)

    def exactly(self, data: bytes) -> None:
        """Write bytes unchanged, which only a file or a pipe may get."""
        self._file.buffer.write(data)
        self._file.flush()

    def table(self, heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """For a pipe, each row is a line of tab-separated cells that begins with its kind."""
        cells = [[one_line(cell) for cell in row] for row in rows]
        if not self.is_terminal:
            self._write("\n".join("\t".join([heading[0].lower(), *row]) for row in cells))
            return
        from rich import box
        from rich.console import Console
        from rich.table import Column, Table
        from rich.text import Text

        columns = [Column(name, overflow="fold") for name in heading]
        columns[0].style = "bold cyan"
        table = Table(*columns, box=box.SIMPLE_HEAD)
        for row in cells:
            table.add_row(*map(Text, row))  # as `Text`, brackets are not markup
        Console(file=self._file).print(table)

    def _write(self, line: str) -> None:
        print(line, file=self._file, flush=True)


def as_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[link: {block.uri}]"
    if isinstance(block, types.EmbeddedResource):
        return contents_as_text(block.resource)
    return f"[{block.type}: {block.mime_type}, {len(block.data):,} bytes]"


def contents_as_text(contents: types.ResourceContents) -> str:
    if contents.blob is None:
        return contents.text or ""
    return f"[{contents.uri}: {contents.mime_type or 'binary'}, {len(contents.blob):,} bytes]"
