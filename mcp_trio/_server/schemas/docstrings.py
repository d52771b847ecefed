"""Docstrings in the Google, NumPy and Sphinx styles, split into what a schema publishes."""

import inspect
import re

_PARAMETERS = r"args|arguments|parameters|params|keyword args|keyword arguments|other parameters"
_OMITTED = r"returns?|yields?|raises?"
_GOOGLE_HEADING = re.compile(rf"(?:({_PARAMETERS}):|(?:{_OMITTED}):.*)", re.IGNORECASE)
_NUMPY_HEADING = re.compile(rf"({_PARAMETERS})|{_OMITTED}", re.IGNORECASE)
_UNDERLINE = re.compile(r"-{3,}")
_GOOGLE_ENTRY = re.compile(r"(?:[-*] )?[*`]*(\w+)`?\s*(?:\(.*?\))?\s*:(.*)")
_SPHINX_PARAMETER = re.compile(r":(?:param|parameter|arg|argument|key|keyword) [^:]*?(\w+):(.*)")
_SPHINX_OMITTED = re.compile(rf":(?:type|rtype|{_OMITTED})(?: [^:]*)?:")

_Block = list[str]  # a line at the margin, then the indented and blank lines that follow it


def parse_docstring(docstring: str | None) -> tuple[str | None, dict[str, str]]:
    """The description, without parameters, results and errors; and each parameter's own."""
    text = inspect.cleandoc(docstring or "").strip()
    if ":" not in text and "---" not in text:
        return text or None, {}
    blocks = _blocks(text.split("\n"))
    kept: list[str] = []
    described: dict[str, str] = {}
    while blocks:
        block = blocks.pop(0)
        head = block[0].rstrip()
        if _is_underline(blocks, 0) and (heading := _NUMPY_HEADING.fullmatch(head)):
            del blocks[0]
            while blocks and not _is_underline(blocks, 1):
                names, *rest = blocks.pop(0)
                if heading[1]:
                    for name in re.findall(r"\w+", names.partition(":")[0]):
                        described[name] = _joined(rest)
        elif heading := _GOOGLE_HEADING.fullmatch(head):
            entries = _blocks(inspect.cleandoc("\n".join(block)).split("\n")[1:])
            # A heading on a docstring's first line leaves its entries at the margin.
            while heading[1] and len(block) == 1 and blocks and _is_entry(blocks[0][0]):
                entries.append(blocks.pop(0))
            for first, *rest in entries if heading[1] else ():
                if entry := _GOOGLE_ENTRY.fullmatch(first):
                    described[entry[1]] = _joined([entry[2], *rest])
        elif entry := _SPHINX_PARAMETER.fullmatch(head):
            described[entry[1]] = _joined([entry[2], *block[1:]])
        elif not _SPHINX_OMITTED.match(head):
            kept += block
    return "\n".join(kept).strip() or None, described


def _blocks(lines: list[str]) -> list[_Block]:
    blocks: list[_Block] = []
    for line in lines:
        if blocks and not line[:1].strip():
            blocks[-1].append(line)
        else:
            blocks.append([line])
    return blocks


def _is_underline(blocks: list[_Block], index: int) -> bool:
    return index < len(blocks) and bool(_UNDERLINE.fullmatch(blocks[index][0].rstrip()))


def _is_entry(line: str) -> bool:
    return bool(_GOOGLE_ENTRY.fullmatch(line)) and not _GOOGLE_HEADING.fullmatch(line)


def _joined(lines: list[str]) -> str:
    return " ".join(" ".join(lines).split())
