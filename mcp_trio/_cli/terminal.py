"""What the command writes. No control character from a peer reaches a terminal through here."""

import logging
import re
import sys
from traceback import walk_tb
from typing import IO, Any

import click

from .._protocol.codec import encode

# Controls other than tab and line feed, and the marks that reorder text.
_HARMFUL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    return _HARMFUL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(harmless(text).split())


def harmless_json(value: Any) -> str:
    """One line that decodes to exactly `value`."""
    return _HARMFUL.sub(lambda found: f"\\u{ord(found[0]):04x}", encode(value).decode())


def note(text: str) -> None:
    """Write to stderr, wherever a progress bar has pointed it."""
    print(harmless(text), file=sys.stderr, flush=True)


class Failure(click.ClickException):
    """An expected failure: one line, and exit status 1."""

    def show(self, file: IO[Any] | None = None) -> None:
        note(f"Error: {one_line(self.message)}")


class Misuse(Failure):
    """The command line is at fault: one line, and exit status 2."""

    exit_code = 2


def is_from_library(error: BaseException) -> bool:
    """Whether none of the application's code is involved, so that a traceback would not help."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    known = {"mcp_trio", "trio", *sys.stdlib_module_names}
    return all(module.partition(".")[0] in known for module in modules)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


def log_to_stderr(level: str) -> None:
    """Show the library's log, unless the application has set up logging itself."""
    if not logging.root.handlers:
        logging.root.addHandler(_Notes())
    logging.getLogger("mcp_trio").setLevel(level.upper())
