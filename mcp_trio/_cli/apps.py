"""Finding the `Server` that `APP.py[:name]` means."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .._server.server import Server
from .terminal import Failure, Misuse, note

_APP = re.compile(r"(.+\.py)(?::(\w+))?")
_USUAL_NAMES = ("server", "mcp", "app")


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
        # Under its own name, a sibling that imports it gets this module and not a second copy.
        name = self.path.stem
        if name in sys.modules or name in sys.stdlib_module_names or not name.isidentifier():
            name = "__mcp_app__"
        spec = importlib.util.spec_from_file_location(name, self.path)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(self.path.resolve().parent))
        sys.argv = [str(self.path)]
        try:
            with _without_running():
                spec.loader.exec_module(module)
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals is not vars(module):
                frames = frames.tb_next
            note("".join(traceback.format_exception(type(error), error, frames)).rstrip())
            raise Failure(f"{self.path.name} failed while it was being imported") from None
        return vars(module)


@contextmanager
def _without_running() -> Iterator[None]:
    """A bare `server.run()` would take over, and ignore the command's options, its tokens too."""
    run = Server.run
    Server.run = lambda *arguments: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        Server.run = run  # type: ignore[method-assign]
