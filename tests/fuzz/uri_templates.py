"""URI templates, against RFC 6570's expansion."""

import re
from urllib.parse import quote, unquote

from mcp_trio._protocol.uri_template import TemplateIndex, UriTemplate, normalize_uri
from tests.fuzz.choices import Choices

LITERALS = ["/", "a", "/b", ".", "-", "é", "%41", "/a/", ":", ";", "?k=1", "#"]
URI_TOKENS = [
    *LITERALS,
    "..",
    "%2e",
    "%2F",
    "%5c",
    "\\",
    "%00",
    "%",
    "%ff",
    "&",
    "=",
    ",",
    "\ud800",
]
VALUE_TOKENS = ["a", "b", "é", " ", "%", "%41", "/", "?", "#", "&", "=", ",", ";", "-"]
# What comes first, what comes between, and whether the variables are named.
OPERATORS = {
    "": ("", ",", False),
    "+": ("", ",", False),
    "#": ("#", ",", False),
    ".": (".", ".", False),
    "/": ("/", "/", False),
    ";": (";", ";", True),
    "?": ("?", "&", True),
    "&": ("&", "&", True),
}


def templates(data):
    """Every expansion matches, a match expands to the URI again, and no value leaves its path."""
    choose = Choices(data)
    text = _template(choose)
    if not (template := _parse(text)):
        return False
    values = {name: _value(choose, f"{name}*" in text) for name in template.variables}
    values = {k: v for k, v in values.items() if k not in template.optional or choose.below(4)}
    expansion = _expand(text, values)
    uri = choose.damaged(expansion, URI_TOKENS, odds=2)
    found = template.match(uri)
    assert normalize_uri(normalize_uri(uri)) == normalize_uri(uri)
    assert found == template.match(normalize_uri(uri))
    if found is None:
        assert uri != expansion, (text, uri)
        return False
    for value in found.values():
        for item in [value] if isinstance(value, str) else value:
            assert ".." not in re.split(r"[/\\]", item)
            assert "\0" not in item
    if not re.search("{[?&]", text):  # a query's other variables are ignored
        assert unquote(_expand(text, found)) == unquote(normalize_uri(uri))
    return True


def indexed_templates(data):
    """An index finds a template whenever trying each in turn would."""
    choose = Choices(data)
    index, filed = TemplateIndex(), {}
    for text in choose.several(lambda: choose.damaged(_template(choose), ["{", "}", ":2"], 16), 6):
        if template := _parse(text):
            index.add(template, text)
            filed[text] = template
    if not filed:
        return False
    template = choose.pick(list(filed.values()))
    values = {name: "v" for name in template.variables if choose.below(3)}
    uri = choose.damaged(_expand(template.text, values), URI_TOKENS)
    if choose.one_in(4):
        index.remove(filed.pop(choose.pick(list(filed))).text)
    matches = [(text, template.match(uri)) for text, template in filed.items()]
    matches = [match for match in matches if match[1] is not None]
    assert index.match(uri) in (matches or [None])
    return bool(matches)


def _template(choose):
    names = iter("pqrstuvw")

    def part():
        if choose.one_in(2):
            return choose.pick(LITERALS)
        listed = choose.usually(next(names), [f"{next(names)}*", "y,z"], 4)
        return f"{{{choose.pick(list(OPERATORS))}{listed}}}"

    return "x://" + "".join(choose.several(part, 4))


def _parse(text):
    try:
        return UriTemplate(text)
    except ValueError:
        return None


def _value(choose, exploded):
    """No value may hold a NUL or lead out of its path, and in `{.a}` a dot would end it."""
    # Two letters first, since one and a colon would make it a Windows drive.
    items = ["vv" + re.sub("[.\0]", "", choose.text(VALUE_TOKENS, 2)) for _ in range(2)]
    return items if exploded else items[0]


def _expand(text, values):
    def expression(found):
        symbol = found[1][:1] if found[1][:1] in OPERATORS else ""
        first, separator, named = OPERATORS[symbol]
        items = []
        for name in re.findall(r"\w+", found[1]):
            value = values.get(name, [])
            for item in [value] if isinstance(value, str) else value:
                items.append(f"{name}=" * named + quote(item, safe=""))
        return first + separator.join(items) if items else ""

    return re.sub(r"\{(.*?)\}", expression, text)
