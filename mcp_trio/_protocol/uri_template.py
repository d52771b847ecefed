"""RFC 6570 templates, read backwards: from a URI to the values that would expand to it.

A URI is normalized, then matched, and each value is decoded once, after that. Matching never
backtracks: it keeps the set of positions that can lead to a match as the bits of one integer.
"""

import functools
import itertools
import re
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from .errors import quoted

MAX_LENGTH = 64 * 1024
MAX_VARIABLES = 256

T = TypeVar("T")
Values = dict[str, str | list[str]]

_RESERVED = ":/?#[]@!$&'()*+,;="
_NOT_NORMAL = re.compile(rf"%[0-9A-Fa-f]{{2}}|%|[^%\w.~{re.escape(_RESERVED)}-]+", re.ASCII)
_EXPRESSION = re.compile(r"\{([^{}]*)\}")
_VARIABLE = re.compile(r"(\w+(?:\.\w+)*)(?:(\*)|:([1-9][0-9]{0,3}))?", re.ASCII)
_PARENT_OR_NUL = re.compile(r"(?:^|[/\\])\.\.(?:[/\\]|\Z)|\0")
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_WORD = re.compile(r"[\w%]+")


class _Operator(NamedTuple):
    first: str
    separator: str
    stops: str
    """Characters that end a value."""


_OPERATORS = {
    "": _Operator("", ",", "/?#"),
    "+": _Operator("", ",", ""),
    "#": _Operator("#", ",", ""),
    ".": _Operator(".", ".", "/?#"),
    "/": _Operator("/", "/", "/?#"),
    ";": _Operator(";", ";", "/?#"),
    "?": _Operator("?", "&", ""),
    "&": _Operator("&", "&", ""),
}


class _Step(NamedTuple):
    """Fixed text, and then the value of a variable if there is a `name`."""

    lead: str
    name: str = ""
    stops: str = ""
    optional: bool = False
    separator: str = ""
    """What stands between the items of an exploded variable."""
    may_be_absolute: bool = False
    dependents: int = 0
    """How many of the next steps are absent if this one is, as `b` is in `{#a,b}`."""


def normalize_uri(uri: str) -> str:
    """One ASCII spelling for all the ways to percent-encode the same URI."""
    return _NOT_NORMAL.sub(_normalized, uri)


def _normalized(found: re.Match[str]) -> str:
    text = found[0]
    if text[0] == "%" and len(text) == 3:
        return quote(bytes.fromhex(text[1:]), safe="")
    return quote(text, safe="", errors="surrogatepass")


class UriTemplate:
    """A template, or a fixed URI. `ValueError` says why one is malformed or cannot be matched."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"A URI template is limited to {MAX_LENGTH} characters")
        self.text = text
        self.variables: tuple[str, ...] = ()
        self._steps: list[_Step] = []
        self._query: dict[str, bool] = {}  # whether each variable is exploded
        self._owns_query = False
        self._max_lengths: dict[str, int] = {}
        try:
            for index, part in enumerate(_EXPRESSION.split(text)):
                if index % 2:
                    self._add_expression(part)
                elif part:
                    self._add_literal(part)
        except ValueError as error:
            raise ValueError(f"URI template {quoted(text)}: {error}") from None
        self.optional = frozenset([*self._query, *(s.name for s in self._steps if s.optional)])
        self._literals = [step.lead for step in self._steps if not step.name]
        self._prefix = self._steps.pop(0).lead if self._steps and not self._steps[0].name else ""

    def match(self, uri: str) -> Values | None:
        """The variables' values, or `None` if the URI does not fit or a value leaves its path."""
        return self._match(normalize_uri(uri)) if len(uri) <= MAX_LENGTH else None

    def _add_literal(self, text: str) -> None:
        if "{" in text or "}" in text:
            raise ValueError("its braces do not pair up")
        if self._query and text[0] != "#":
            raise ValueError("only a fragment can follow a query expression")
        self._steps.append(_Step(normalize_uri(text)))

    def _add_expression(self, text: str) -> None:
        symbol = text[:1] if text[:1] in _OPERATORS else ""
        first, separator, stops = _OPERATORS[symbol]
        specifications = text[len(symbol) :].split(",")
        before = self._steps[-1] if self._steps else _Step("")
        if not first and (before.name or self._query):
            raise ValueError(f"nothing separates {{{text}}} from the variable before it")
        fixed = "".join(step.lead for step in self._steps)
        in_query = "?" in fixed or self._owns_query
        if symbol == "?" and in_query:
            raise ValueError(f"the query has begun already, so write {{&{text[1:]}}}")
        if symbol == "&" and not in_query:
            raise ValueError(f"no query has begun, so write {{?{text[1:]}}}")
        if symbol in ("?", "&") and "#" in fixed:
            raise ValueError("a query cannot follow the fragment")
        if stops and self._query and "#" not in fixed:
            raise ValueError("only a fragment can follow a query expression")
        if stops and "?" in fixed:
            stops = "&#"
        for index, specification in enumerate(specifications):
            name, exploded = self._add_variable(specification)
            if symbol in ("?", "&"):
                self._query[name] = exploded
                self._owns_query |= symbol == "?"
                continue
            label = f"{name}=" if symbol == ";" else ""
            delimited = not exploded and (len(specifications) > 1 or first == separator)
            # `file://{+path}` and `https://host{+path}` need the leading slash.
            rooted = before.lead == "file://" or not before.lead.endswith(("/", ":"))
            self._steps.append(
                _Step(
                    lead=(separator if index else first) + label,
                    name=name,
                    stops=stops + separator if delimited else stops.replace(separator, ""),
                    optional=bool(first),
                    separator=separator + label if exploded else "",
                    may_be_absolute=symbol == "#" or (symbol == "+" and rooted),
                    dependents=len(specifications) - 1 - index if symbol == "#" else 0,
                )
            )

    def _add_variable(self, specification: str) -> tuple[str, bool]:
        if not (found := _VARIABLE.fullmatch(specification)):
            raise ValueError(f"{quoted(specification)} is not a variable")
        name, exploded, max_length = found.groups()
        if name in self.variables:
            raise ValueError(f"the variable {name!r} is used twice")
        if len(self.variables) == MAX_VARIABLES:
            raise ValueError(f"it is limited to {MAX_VARIABLES} variables")
        self.variables += (name,)
        if max_length:
            self._max_lengths[name] = int(max_length)
        return name, bool(exploded)

    def _match(self, uri: str) -> Values | None:
        values: Values = {}
        try:
            if self._query:
                uri = self._take_query(uri, values)
            if not uri.startswith(self._prefix):
                return None
            for step, text in _split(uri[len(self._prefix) :], self._steps):
                if step.separator:
                    items = text.split(step.separator)
                    values[step.name] = [_decoded(item, step.may_be_absolute) for item in items]
                else:
                    values[step.name] = _decoded(text, step.may_be_absolute)
        except ValueError:
            return None
        too_long = any(len(values.get(name, "")) > n for name, n in self._max_lengths.items())
        return None if too_long else values

    def _take_query(self, uri: str, values: Values) -> str:
        """Move the query's variables, in any order, to `values`, and return what is left."""
        rest, hash_mark, fragment = uri.partition("#")
        if "?" not in rest and "{&" in self.text:  # `{?a}{&b}` expands to `&b=1` if `a` is absent
            rest = re.sub(f"&(?=(?:{'|'.join(map(re.escape, self._query))})=)", "?", rest, count=1)
        path, _, query = rest.partition("?")
        others, lists = [], dict[str, list[str]]()
        for pair in query.split("&"):
            name, _, text = pair.partition("=")
            if name not in self._query:
                others.append(pair)
            elif self._query[name]:
                lists.setdefault(name, []).append(_decoded(text, True))
            else:
                values[name] = _decoded(text, True)
        values.update(lists)
        if query and not self._owns_query:
            path += "?" + "&".join(others)
        return path + hash_mark + fragment


def _decoded(text: str, may_be_absolute: bool) -> str:
    value = unquote(text, errors="strict")
    if _PARENT_OR_NUL.search(value) or (not may_be_absolute and _ABSOLUTE.match(value)):
        raise ValueError("the value could lead out of a directory")
    return value


def _split(text: str, steps: list[_Step]) -> list[tuple[_Step, str]]:
    """Each variable's text, the earliest being the longest. `ValueError` if there is no match.

    Bit `n` of a set stands for the position that has `n` characters after it.
    """
    data, size = b"\0" + text.encode(), len(text)

    def before(characters: str) -> int:
        """The positions just past any of `characters`."""
        return int(data.translate(_bit_table(characters)), 2)

    escapes = before("%") if "%" in text else 0
    boundaries = ~(escapes | escapes >> 1)
    # From the last step to the first: where it can start, if the rest is to match too.
    starts, plan = 1, []
    for step in reversed(steps):
        ends = present = starts
        if step.name:
            run = (1 << size) - 1 & ~before(step.stops)
            present &= run
            present = (((present + run) ^ run | present) & run) << 1  # the carry fills each run
        for character in reversed(step.lead):
            present = (present & before(character)) << 1
        present &= boundaries
        plan.append((step, present, ends))
        starts = present | plan[-1 - step.dependents][2] if step.optional else present
    if not starts >> size:
        raise ValueError("no match")
    found, left = [], size
    while plan:
        step, present, ends = plan.pop()
        if not present >> left & 1:
            del plan[len(plan) - step.dependents :]
            continue
        left -= len(step.lead)
        if step.name:
            start = size - left
            stop = min((i for c in step.stops if (i := text.find(c, start)) >= 0), default=size)
            within = (1 << left) - (1 << size - stop)
            # Leave something for an optional variable that follows, as in `{name}{.extension}`.
            ends = (plan and plan[-1][1] & within) or ends & within
            left = (ends & -ends).bit_length() - 1
            found.append((step, text[start : size - left]))
    return found


@functools.cache
def _bit_table(characters: str) -> bytes:
    return bytes(b"01"[chr(code) in characters] for code in range(256))


class _Entry(NamedTuple, Generic[T]):
    rank: tuple[int, int, int]
    longest_literal: str
    template: UriTemplate
    value: T


class TemplateIndex(Generic[T]):
    """Templates, each filed under its rarest fixed word, so that a URI is tried against few.

    The one with the most fixed text wins, then the one whose variables cross the fewest slashes,
    then the one that was added first.
    """

    def __init__(self) -> None:
        self._shelves: dict[str, dict[str, _Entry[T]]] = {}
        self._words: dict[str, str] = {}
        self._order = itertools.count()

    def add(self, template: UriTemplate, value: T) -> None:
        """File a template, in place of any that has the same text."""
        self.remove(template.text)
        word = min(_whole_words(template), key=lambda w: len(self._shelves.get(w, ())), default="")
        greedy = sum("/" not in step.stops for step in template._steps if step.name)
        rank = (-sum(map(len, template._literals)), greedy, next(self._order))
        longest = max(re.split("[?&]", "?".join(template._literals)), key=len)
        self._shelves.setdefault(word, {})[template.text] = _Entry(rank, longest, template, value)
        self._words[template.text] = word

    def remove(self, text: str) -> None:
        if (word := self._words.pop(text, None)) is not None:
            del self._shelves[word][text]
            if not self._shelves[word]:
                del self._shelves[word]

    def match(self, uri: str) -> tuple[T, Values] | None:
        if len(uri) > MAX_LENGTH:
            return None
        uri = normalize_uri(uri)
        candidates = [
            entry
            for word in self._shelves.keys() & {"", *_WORD.findall(uri)}
            for entry in self._shelves[word].values()
            if entry.longest_literal in uri
        ]
        for _, _, template, value in sorted(candidates):
            if (values := template._match(uri)) is not None:
                return value, values
        return None


def _whole_words(template: UriTemplate) -> list[str]:
    """The words of a template's fixed text that no variable can lengthen."""
    outline = template._prefix + "".join(
        step.lead if not step.name else "\1" if step.optional else "\0" for step in template._steps
    )
    # An optional variable ends the word before it, unless its absence would join two words.
    outline = re.sub(r"\x01+(?=[\w%\0])", "\0", outline)
    return [word for word in re.findall(r"[\w%\0]+", outline) if "\0" not in word]
