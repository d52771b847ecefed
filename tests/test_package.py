"""The public names, the direction of imports, and the package as it is installed."""

import ast
import importlib
import inspect
from importlib.util import resolve_name

import pytest

import mcp_trio
from tests.processes import ROOT

PUBLIC_NAMES = """
    CacheHint CallNext Client ClientInfo ClientTls Command ConnectionLost Context Declined
    Diagnostics Elicit Events Grpc Header Http InputRequired InvalidResponse Limits McpError
    Principal Proxy RateLimit Request RequestTimeout ResourceNotFound Roots RpcError Running
    Sample Server ServerTls Statistics Stdio TaskHandle ToolError TransportError Unix WebSocket
    connect start_client types
"""
PUBLIC_MODULES = ["", ".asgi", ".auth", ".otel", ".portal", ".testing", ".transport"]

BASE = {"types", "_protocol", "_backoff", "_batch", "_nursery"}
MAY_IMPORT = {
    "types": set(),
    "_protocol": {"types"},
    "_server": BASE,
    "_client": BASE,
    "_transports": BASE | {"_server", "_client"},
}


def imports_of(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_the_public_names():
    assert mcp_trio.__all__ == PUBLIC_NAMES.split()
    assert set(mcp_trio.__all__) <= set(dir(mcp_trio))
    with pytest.raises(AttributeError):
        _ = mcp_trio.missing


@pytest.mark.parametrize("suffix", PUBLIC_MODULES)
def test_every_public_class_function_method_and_property_has_a_docstring(suffix):
    module = importlib.import_module("mcp_trio" + suffix)
    things = {name: getattr(module, name) for name in module.__all__}
    for name, thing in list(things.items()):
        if inspect.isclass(thing):
            assert thing.__doc__, name  # its own, where a member may inherit one
            fields = getattr(thing, "__dataclass_fields__", ())  # a default may be a function
            members = [each for each in dir(thing) if each[0] != "_" and each not in fields]
            things |= {f"{name}.{member}": getattr(thing, member) for member in members}
    assert not [
        name
        for name, thing in things.items()
        if (inspect.isfunction(thing) or inspect.ismethod(thing) or isinstance(thing, property))
        and not inspect.getdoc(thing)
    ]


def test_imports_point_one_way():
    for path in ROOT.glob("mcp_trio/**/*.py"):
        layer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for name in imports_of(path):
            top, _, rest = name.partition(".")
            target = rest.partition(".")[0]
            assert not (layer in ("types", "_protocol") and top == "trio"), path
            if top == "mcp_trio" and target != layer and not rest.startswith("_transports.table"):
                assert target != "_cli" or layer == "__main__", (path, name)
                assert target in MAY_IMPORT.get(layer, {target}), (path, name)


def test_the_errors_form_one_tree():
    for error in (
        mcp_trio.RpcError(1, "no"),
        mcp_trio.RequestTimeout("no"),
        mcp_trio.TransportError("no"),
    ):
        assert (isinstance(error, mcp_trio.McpError), error.http_status) == (True, None)
    for kind in mcp_trio.ConnectionLost, mcp_trio.InvalidResponse:
        assert issubclass(kind, mcp_trio.TransportError)
