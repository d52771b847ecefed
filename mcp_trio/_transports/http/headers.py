"""Headers between the wire and a dictionary, for every version of HTTP."""

import re
from collections.abc import Iterable, Mapping

from ..._protocol.errors import quoted
from ..._protocol.version import LIBRARY_VERSION

USER_AGENT = f"mcp-trio/{LIBRARY_VERSION}"

_is_name = re.compile(r"[!#$%&'*+\-.^_`|~0-9a-z]+").fullmatch
_is_value = re.compile(r"[\t -~]*").fullmatch


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """A caller's headers, trimmed and by lower-case name. One that is unfit raises `ValueError`."""
    checked = {}
    for given, value in headers.items():
        name = given.lower()
        if not (_is_name(name) and isinstance(value, str) and _is_value(value := value.strip())):
            raise ValueError(  # without the value, which may be a secret
                f"The header {quoted(name)} cannot be sent: its name must be a token, and its "
                "value a string of printable ASCII on one line"
            )
        checked[name] = value
    return checked


def decode_headers(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Headers by lower-case name, with the values of a repeated one joined by commas."""
    decoded: dict[str, str] = {}
    for raw_name, raw_value in headers:
        name, value = raw_name.lower().decode("latin-1"), raw_value.decode("latin-1")
        decoded[name] = f"{decoded[name]}, {value}" if name in decoded else value
    return decoded


def take_length(headers: dict[str, str]) -> float:
    """Remove a request's Content-Length. It is a float, since it may have any number of digits."""
    length = headers.pop("content-length", "")
    return float(length) if length.isdecimal() else 0


def encode_headers(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode("latin-1")) for name, value in headers]
