"""Finding the `Server` that `APP.py[:name]` means."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from .._server.server import Server
from .terminal import Failure, Misuse, note

_APP = re.compile(r"(.+\.py)(?::(\w+))?")
_USUAL_NAMES = ("server", "mcp", "app")
_LOADERS = (__name__, "importlib")  # their frames mean nothing to the file's author


class App(NamedTuple):
    path: Path
    name: str | None

    @classmethod
    def find(cls, text: str) -> "App | None":
        """The file that `text` names, or `None` if it looks like something else."""
        if not (found := _APP.fullmatch(text)):
            return None
        path = Path(found[1]).expanduser()
        if path.is_file():
            return cls(path.absolute(), found[2])
        if " " in text:
            return None  # such as "python app.py"
        raise Misuse(f"There is no file {found[1]}")

    @classmethod
    def require(cls, text: str) -> "App":
        if app := cls.find(text):
            return app
        raise Misuse(f"{text} is not a Python file: give APP.py, or APP.py:name")

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)

    def load(self) -> Server:
        """Import the file as a script would see things, except that it is not `__main__`."""
        found = {k: v for k, v in self._import().items() if isinstance(v, Server)}
        if self.name in found:
            return found[self.name]
        file = self.path.name
        if not found:
            advice = f'If it starts a server by itself, use the command "python {file}"'
            raise Misuse(f"{file} has no mcp_trio.Server at its top level. {advice}")
        if self.name is None:
            if len(set(found.values())) == 1:
                return found.popitem()[1]
            if usual := [name for name in _USUAL_NAMES if name in found]:
                return found[usual[0]]
        raise Misuse(f"Name one of the servers: {', '.join(f'{file}:{name}' for name in found)}")

    def _import(self) -> dict[str, object]:
        path = self.path.resolve()
        sys.path.insert(0, str(path.parent))
        sys.argv = [str(self.path)]
        try:
            with _without_running():
                return vars(_import_from_package(path) or _import_script(self.path))
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_LOADERS):
                frames = frames.tb_next
            note("".join(traceback.format_exception(type(error), error, frames)).rstrip())
            raise Failure(f"{self.path.name} failed while it was being imported") from None


def _is_free(name: str) -> bool:
    return name.isidentifier() and name not in sys.modules and name not in sys.stdlib_module_names


def _import_from_package(path: Path) -> ModuleType | None:
    """Import a package's file by its dotted name, which its relative imports need."""
    names, root = [] if path.stem == "__init__" else [path.stem], path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        names, root = [root.name, *names], root.parent
    if root == path.parent or not _is_free(names[0]) or not names[-1].isidentifier():
        return None
    sys.path.insert(0, str(root))
    return importlib.import_module(".".join(names))


def _import_script(path: Path) -> ModuleType:
    # Under its own name, a sibling that imports it gets this module and not a second copy.
    name = path.stem if _is_free(path.stem) else "__mcp_app__"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _without_running() -> Iterator[None]:
    """A bare `server.run()` would take over, and ignore the command's options, its tokens too."""
    run = Server.run
    Server.run = lambda *arguments: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        Server.run = run  # type: ignore[method-assign]
