"""Short texts from a peer or the environment: trailers, `no_proxy`, challenges, sealed state."""

import ipaddress
from urllib.request import proxy_bypass_environment

from mcp_trio import RpcError
from mcp_trio._server.keys import Keys
from mcp_trio._transports.grpc import wire
from mcp_trio._transports.proxy import bypasses
from mcp_trio.auth._challenge import Challenge, parse_challenge
from tests.fuzz.choices import Choices

UNITS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
TEXT = ["a", " ", "é", "😀", "%", "%41", "\r\n", "=", ",", '"', "\\", "Bearer ", "error=", "-"]
NAMES = ["a.test", "b.a.test", "ba.test", "A.Test", "test"]
ADDRESSES = ["10.1.2.3", "10.1.2.30", "11.1.2.3", "fd00::1", "fd00::1:80", "::ffff:11.1.2.4"]
NETWORKS = ["10.0.0.0/8", "10.1.2.3/30", "fd00::/16"]


def grpc_timeouts(data):
    """A timeout is read as gRPC's grammar says, or refused."""
    choose = Choices(data)
    text = choose.text(["1", "0", "9999", "5"], 3) + choose.pick(list(UNITS))
    text = choose.damaged(text, ["٣", "²", " ", "\n", "-", ".", "_", "S", "s"])
    digits, unit = text[:-1], text[-1:]
    valid = digits.isascii() and digits.isdigit() and len(digits) <= 8 and unit in UNITS
    try:
        seconds = wire.parse_timeout(text)
    except wire.Failure:
        seconds = None
    assert seconds == (int(digits) * UNITS[unit] if valid else None)
    return valid


def grpc_trailers(data):
    """An error comes back from its trailers, which are printable. Damaged ones raise nothing."""
    choose = Choices(data)
    message = choose.text(TEXT) * choose.pick([1, 1, 1, 300])
    error = RpcError(choose.pick([-32602, -32601, 7]), message, choose.json(TEXT))
    failure = wire.Failure.of(error, wire.Status.INTERNAL, 1)
    trailers = {name.decode(): value.decode() for name, value in failure.trailers()}
    assert all(value.isascii() and value.isprintable() for value in trailers.values())
    assert sum(map(len, trailers.values())) < 8000
    status, shortened = wire.read_status(trailers)
    assert status == failure.status
    assert message.strip().startswith(shortened)
    found, whole = wire.read_error(trailers), "mcp-error-bin" in trailers
    rest = (message, error.data) if whole else (shortened, None)
    assert (found.code, found.message, found.data) == (error.code, *rest)
    damaged = {name: choose.damaged(value, TEXT, odds=2) for name, value in trailers.items()}
    assert wire.read_status(damaged)[0] in wire.Status
    assert (found := wire.read_error(damaged)) is None or isinstance(found.message, str)
    return whole


def no_proxy(data):
    """A list names what one of its entries names. For names, `urllib` is the judge of that."""
    choose = Choices(data)
    host = choose.pick(NAMES + ADDRESSES)
    entries = choose.several(lambda: choose.pick(NAMES + ADDRESSES + NETWORKS), 4)
    listed, expected = "", False
    for entry in entries:
        port = "" if entry in NETWORKS else choose.usually("", [":80", ":8080"], 3)
        spelling = f"[{entry}]" if port and ":" in entry else entry
        wildcard = choose.pick(["", ".", "*."]) if entry in NAMES else ""
        listed += wildcard + spelling + port + choose.pick([",", " , ", " ", ",,"])
        expected |= port != ":8080" and _names(entry, host)
    assert bypasses(listed, host, 80) == expected
    rubbish = choose.text(["[", "]", ":", "/", ".", "*", "%", "80", "::", "a", "10.1", "٣"])
    assert bypasses(f"{rubbish},{listed}", host, 80) == (expected or bypasses(rubbish, host, 80))
    return expected


def _names(entry, host):
    if host in NAMES:
        return proxy_bypass_environment(host, {"no": entry})
    return entry not in NAMES and ipaddress.ip_address(host) in ipaddress.ip_network(entry, False)


def challenges(data):
    """Of any list that RFC 9110 allows, only the Bearer and DPoP challenges are heeded."""
    choose = Choices(data)
    listed, heeded = [], {}
    for scheme in choose.several(lambda: choose.pick(["Bearer", "dpop", "Basic", "Negotiate"]), 3):
        parameters = []
        names = ["error", "scope", "resource_metadata", "realm", "Error", "bearer"]
        for name in choose.several(lambda: choose.pick(names), 3):  # noqa: B023
            value = spelling = choose.pick(["a", "invalid_token", "Bearer"])
            if choose.below(3):
                value = choose.text(TEXT, 4).replace("\n", "")
                spelling = '"{}"'.format(value.replace("\\", "\\\\").replace('"', '\\"'))
            parameters.append(name + choose.pick(["=", " = "]) + spelling)
            if scheme in ("Bearer", "dpop"):
                heeded.setdefault(name.lower(), value)
        token = "YQ==" if scheme == "Negotiate" else ""
        listed.append(f"{scheme} {choose.pick([', ', ',', ' ,, ']).join(parameters) or token}")
    header, scopes = ", ".join(listed), tuple(heeded.get("scope", "").split())
    expected = Challenge(heeded.get("error"), scopes, heeded.get("resource_metadata"))
    assert parse_challenge(header) == expected
    assert "" not in parse_challenge(choose.damaged(header, TEXT, odds=2)).scopes
    return bool(heeded)


def sealed_state(data):
    """Only the very text that was sealed opens, with its key and for its request."""
    choose = Choices(data)
    old, new = b"o" * 16, b"n" * 16
    state, request = choose.text([b"{}", b"\0"], 20), choose.text([b"r"])
    sealed = Keys(old).seal(state, request)
    text = choose.damaged(sealed, ["=", "A", "v1.", "+", "-", "\n", "é", "\ud800", "."], odds=4)
    text = text[: choose.usually(None, range(len(text) + 1))]
    secrets = choose.usually([new, old], [[old], [new]], 4)
    asked = choose.damaged(request, [b"r", b"\0"], odds=8)
    intact = text == sealed and asked == request and old in secrets
    assert Keys(secrets).open(text, asked) == (state if intact else None)
    return intact
