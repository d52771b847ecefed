"""Write docs/reference.md from the package's docstrings: `python docs/make_reference.py`.

It reads the source and imports none of it, so signatures appear as they were written, attributes'
docstrings are seen, and no optional dependency is needed.
"""

import ast
import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "reference.md"
MODULES = [
    f"mcp_trio{suffix}"
    for suffix in ("", ".auth", ".portal", ".asgi", ".otel", ".testing", ".transport")
]
TYPES = "mcp_trio.types"
# The library makes these and hands them out, so their constructors are not public.
HANDED_OUT = re.compile(
    r"Blocking\w+|Client|Context|Engine|Events|Request|Running|Serving|Subject|TaskHandle"
)
UNPACKED = re.compile(r"Unpack\[(?:\w+\.)?(\w+)\]")
INTRODUCTION = """# API reference

`python docs/make_reference.py` writes this page from the docstrings. A module, class or function
that is not here is private. What `**options` may hold is under [Options](#options)."""

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Definition(NamedTuple):
    module: str
    node: ast.stmt
    doc: str


@cache
def source(module: str) -> tuple[str, str]:
    """A module's package, and its text."""
    path = ROOT.joinpath(*module.split("."))
    if path.is_dir():
        return module, (path / "__init__.py").read_text(encoding="utf-8")
    return module.rpartition(".")[0], path.with_suffix(".py").read_text(encoding="utf-8")


@cache
def parse(module: str) -> ast.Module:
    return ast.parse(source(module)[1])


def definitions(module: str, body: list[ast.stmt]) -> dict[str, Definition]:
    """What a module's or a class's body defines. Of overloads, the implementation wins."""
    found = {}
    for node, following in zip(body, [*body[1:], None], strict=True):
        match node:
            case ast.If():
                found |= definitions(module, node.body)
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                found[node.name] = Definition(module, node, ast.get_docstring(node) or "")
            case ast.AnnAssign(target=target) | ast.Assign(targets=[target]):
                doc = following.value.value if is_text(following) else ""
                found[ast.unparse(target).removeprefix("self.")] = Definition(module, node, doc)
    return found


def is_text(node: ast.stmt | None) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@cache
def find(module: str, name: str) -> Definition | None:
    """Follow relative imports to where a name is defined."""
    package, tree = source(module)[0], parse(module)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level and node.module:
            for alias in node.names:
                if name == (alias.asname or alias.name):
                    return find(resolve_name("." * node.level + node.module, package), alias.name)
    return definitions(module, tree.body).get(name)


@cache
def exports(module: str) -> dict[str, Definition]:
    defined = definitions(module, parse(module).body)
    names = ast.literal_eval(defined["__all__"].node.value) if "__all__" in defined else defined
    return {name: found for name in names if name[0] != "_" and (found := find(module, name))}


def bases(cls: Definition) -> list[Definition]:
    names = [ast.unparse(base).partition("[")[0] for base in cls.node.bases]
    return [base for name in names if (base := find(cls.module, name))]


def is_exported(definition: Definition) -> bool:
    return any(definition in exports(module).values() for module in MODULES)


def members(cls: Definition) -> dict[str, Definition]:
    """A class's own members, and then those of the bases that have no entry themselves."""
    found = definitions(cls.module, cls.node.body)
    if "__init__" in found:
        assigned = definitions(cls.module, found["__init__"].node.body)
        found = {name: member for name, member in assigned.items() if member.doc} | found
    for base in bases(cls):
        if not is_exported(base):
            found |= {name: member for name, member in members(base).items() if name not in found}
    return found


def signature(name: str, function: Function) -> str:
    arguments = copy.deepcopy(function.args)
    for group in (arguments.posonlyargs, arguments.args):
        group[:] = [argument for argument in group if argument.arg not in ("self", "cls")]
    shown = re.sub(r"(?<=[\w\]])=", " = ", ast.unparse(arguments))
    shown = UNPACKED.sub(r"\1", shown)
    result = ast.unparse(function.returns) if function.returns else "None"
    decorators = {ast.unparse(decorator) for decorator in function.decorator_list}
    if "property" in decorators:
        return f"{name}: {result}"
    if decorators & {"contextmanager", "asynccontextmanager"}:
        keyword = "with" if "contextmanager" in decorators else "async with"
        return f"{keyword} {name}({shown}) as {result.partition('[')[2][:-1]}"
    keyword = "await " if isinstance(function, ast.AsyncFunctionDef) else ""
    return f"{keyword}{name}({shown})" + ("" if result == "None" else f" -> {result}")


def declaration(name: str, definition: Definition) -> str:
    node = definition.node
    if isinstance(node, Function):
        return signature(name, node)
    if not isinstance(node, ast.AnnAssign):
        return name
    declared = f"{name}: {ast.unparse(node.annotation)}"
    if node.value is None or isinstance(node.target, ast.Attribute) or name.isupper():
        return declared
    default = ast.get_source_segment(source(definition.module)[1], node.value)
    if default.startswith("field("):
        return f"{declared} = ..." if "default" in default else declared
    return f"{declared} = {default}"


def one_line(text: str) -> str:
    return " ".join(text.split())


def prose(doc: str) -> str:
    """A docstring as Markdown: its `Args:` section becomes a list."""
    text, _, arguments = doc.partition("\n\nArgs:\n")
    items = re.findall(r"^    (\S[^:]*): (.*(?:\n     .*)*)", arguments, re.MULTILINE)
    listed = "\n".join(f"- `{name}`: {one_line(meaning)}" for name, meaning in items)
    return f"{text}\n\n{listed}".strip()


def listed_members(cls: Definition, shown: dict[Definition, str]) -> str:
    """Fields and documented members. Those in `shown`, under another class, are only named."""
    is_protocol = any(ast.unparse(base) == "Protocol" for base in cls.node.bases)
    lines, shared = [], defaultdict(list)
    for name, member in members(cls).items():
        is_field = isinstance(member.node, ast.AnnAssign) and name.islower()
        if name[0] == "_" or not (member.doc or is_field or is_protocol):
            continue
        if (owner := shown.setdefault(member, cls.node.name)) != cls.node.name:
            shared[owner].append(f"`{name}`")
        else:
            meaning = f":\n  {one_line(member.doc)}" if member.doc else ""
            lines.append(f"- `{declaration(name, member)}`{meaning}")
    lines += [f"- As in `{owner}`: {', '.join(names)}" for owner, names in shared.items()]
    return "\n".join(lines)


def entry(name: str, definition: Definition, shown: dict[Definition, str]) -> Iterator[str]:
    node = definition.node
    yield f"### {name}"
    if not isinstance(node, ast.ClassDef):
        is_alias = isinstance(node, ast.Assign)
        yield f"`{ast.unparse(node) if is_alias else declaration(name, definition)}`"
        yield prose(definition.doc)
        return
    if (constructor := members(definition).get("__init__")) and not HANDED_OUT.fullmatch(name):
        yield f"`{signature(name, constructor.node)}`"
    yield " ".join(f"Extends `{b.node.name}`." for b in bases(definition) if is_exported(b))
    yield prose(definition.doc)
    if name == "Limits":
        yield "[Limits and security](limits.md#limits) has its fields."
    else:
        yield listed_members(definition, shown)


def options(shown: dict[Definition, str]) -> Iterator[str]:
    """The `TypedDict`s that the public functions unpack."""
    found = {
        name: unpacked
        for module in MODULES
        for definition in exports(module).values()
        for name in UNPACKED.findall(ast.unparse(definition.node))
        if (unpacked := find(definition.module, name))
    }
    for name in sorted(found):
        yield from (f"### {name}", listed_members(found[name], shown))


def type_row(name: str, definition: Definition) -> str:
    if isinstance(definition.node, ast.ClassDef):
        fields = ", ".join(f"`{field}`" for field in members(definition))
    else:
        fields = f"`{ast.unparse(definition.node.value)}`".replace("|", r"\|")
    return f"| `{name}` | {one_line(definition.doc)} | {fields} |"


def render() -> str:
    contents = ", ".join(f"[`{name}`](#{name.replace('.', '')})" for name in [*MODULES, TYPES])
    parts = [INTRODUCTION, f"Modules: {contents}."]
    seen, shown = set(), {}
    for module in MODULES:
        parts += [f"## {module}", ast.get_docstring(parse(module))]
        for name, definition in exports(module).items():
            if definition not in seen:
                seen.add(definition)
                parts += entry(name, definition, shown)
    rows = [type_row(name, definition) for name, definition in exports(TYPES).items()]
    parts += [f"## {TYPES}", ast.get_docstring(parse(TYPES))]
    parts.append("\n".join(["| Name | Meaning | Members |", "|---|---|---|", *rows]))
    parts += ["## Options", *options(shown)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
