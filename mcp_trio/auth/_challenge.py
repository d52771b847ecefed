"""Reading `WWW-Authenticate` (RFC 9110, section 11.6.1), in one pass and without complaint."""

import re
from dataclasses import dataclass

_PART = re.compile(
    r"""
    (?P<name>[^\s,="]++)
    (?: \s*+ = \s*+ (?: "(?P<quoted>(?:[^"\\]|\\.)*+)"? | (?P<bare>[^\s,]*+) ) )?
    """,
    re.VERBOSE,
)
_ESCAPE = re.compile(r"\\(.)")


@dataclass(frozen=True, slots=True)
class Challenge:
    """What a server's Bearer and DPoP challenges ask for, taken together."""

    error: str | None = None
    scopes: tuple[str, ...] = ()
    resource_metadata: str | None = None

    @property
    def lacking(self) -> tuple[str, ...]:
        """The scopes, if the token was good and was refused only for want of them."""
        return self.scopes if self.error == "insufficient_scope" else ()


def parse_challenge(header: str) -> Challenge:
    parameters: dict[str, str] = {}
    wanted = False
    for part in _PART.finditer(header):
        name = part["name"].lower()
        value = part["bare"] if part["quoted"] is None else _ESCAPE.sub(r"\1", part["quoted"])
        if value is None:
            wanted = name in ("bearer", "dpop")
        elif wanted:
            parameters.setdefault(name, value)
    return Challenge(
        parameters.get("error"),
        tuple(parameters.get("scope", "").split()),
        parameters.get("resource_metadata"),
    )
