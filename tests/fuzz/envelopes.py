"""JSON-RPC envelopes, and the headers that mirror them."""

import base64
import enum
import json
from dataclasses import dataclass

import h11

from mcp_trio import RpcError
from mcp_trio._protocol import meta
from mcp_trio._protocol.codec import BYTE_ORDER_MARK, encode
from mcp_trio._protocol.errors import PARSE_ERROR
from mcp_trio._protocol.jsonrpc import BadMessage, Request, decode_message, encode_error
from mcp_trio._protocol.mirror import HeaderParameter, check_headers, mirror_headers
from mcp_trio._protocol.version import PROTOCOL_VERSION
from tests.fuzz.choices import Choices

WORDS = ["id", "name", "params", "_meta", "result", "é", "\u2028", "\x85", "\n", '"', "\\", "😀"]
TOKENS = [b'"', b",", b"{", b"}", b"[", b"\\", b"\\u0069", b"1e999", b"NaN", b"\xff", b"-", b"0"]
TOKENS += [b',"id":2', b',"params":null', b',"params":{"name":"b"}', b',"name":"c"', b"\t", b"\0"]
VALUE_TOKENS = ["a", " ", "\t", "\r\n", "é", "\ud800", "=?base64?", "?=", "YQ==", "7", "true", ","]
PARAMETER = HeaderParameter("mcp-param-p", ("outer", "p"))


class Region(enum.Enum):
    NORTH = "north"


@dataclass
class Outer:
    p: object


def requests(data):
    """A frame means to us what it means to `json`, or gets an error that can be sent."""
    choose = Choices(data)
    params = {key: choose.json(WORDS) for key in ("name", "arguments", "_meta") if choose.below(3)}
    members = {"jsonrpc": "2.0", "id": choose.pick([1, "a"]), "method": "tools/call"}
    members["params"] = params
    if unusual := choose.one_in(3):
        members.pop(key := choose.pick([*members, "result"]), None)
        members |= {key: choose.json(WORDS)} if choose.below(3) else {}
    clean = choose.usually(b"", [BYTE_ORDER_MARK]) + choose.spelled(members)
    frame = choose.damaged(clean, TOKENS)
    try:
        message, is_json = json.loads(frame.decode("utf-8-sig"), parse_constant=int), True
    except ValueError:
        message, is_json = None, False
    try:
        request = Request(frame)
    except BadMessage as error:
        refusal = error
    else:
        assert is_json
        _compare(request, message)
        return True
    assert unusual or frame != clean
    if b"\\ud" not in frame.lower():  # `json` lets half of a surrogate pair through
        assert (refusal.code != PARSE_ERROR) == is_json
    assert refusal.id is None or refusal.id == message["id"]
    reply = encode_error(refusal.id, refusal)
    assert len(reply.decode().splitlines()) == 1
    assert decode_message(reply).id == refusal.id
    return False


def _compare(request, message):
    params = message.get("params") or {}
    assert (request.id, request.method) == (message.get("id"), message["method"])
    assert type(request.id) in (int, str, type(None))
    assert request.name is None or request.name == params["name"]
    assert request.meta is None or request.meta == params["_meta"]
    assert json.loads(bytes(request.arguments) or b"null") == params.get("arguments")
    try:
        assert request.params == params
    except RpcError:
        return  # a number too large for a float, in a member that was skipped until now
    again = encode(request.params).decode()
    assert (json.loads(again), len(again.splitlines())) == (params, 1)


def mirrored_headers(data):
    """Our headers are valid HTTP and pass our check. Others pass only if they say the same."""
    choose = Choices(data)
    name, text = choose.text(VALUE_TOKENS, 4), choose.text(VALUE_TOKENS, 4)
    value = choose.usually(text, [7, -7, 7.0, 2**53 - 1, True, False, None, Region.NORTH], 2)
    params = {"name": name, "arguments": {"outer": choose.usually({"p": value}, [Outer(value)])}}
    params["_meta"] = {meta.VERSION: PROTOCOL_VERSION}
    request = Request.build(1, "tools/call", params)
    headers = mirror_headers("tools/call", params, [PARAMETER])
    sent = h11.Request(method="POST", target="/", headers=[("host", "h"), *headers.items()])
    assert {key.decode(): field.decode() for key, field in list(sent.headers)[1:]} == headers
    check_headers(headers, request, [PARAMETER])

    header = choose.pick(["mcp-name", PARAMETER.header])
    headers[header] = choose.damaged(headers.get(header, ""), [*VALUE_TOKENS, "0", ".0", "="], 2)
    try:
        check_headers(headers, request, [PARAMETER])
    except RpcError:
        return False
    said = headers[header]
    if said.startswith("=?base64?") and said.endswith("?=") and len(said) > 10:
        said = base64.b64decode(said[9:-2]).decode()
    meant = request.name if header == "mcp-name" else request.params["arguments"]["outer"]["p"]
    read = {str: str, bool: json.loads, int: float, float: float}[type(meant)]
    assert read(said) == meant
    return True
