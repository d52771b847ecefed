"""Messages out of a stream of bytes: events, lines and gRPC's frames."""

import math
import re
from unittest import mock

from google.protobuf.message import DecodeError
from google.protobuf.struct_pb2 import ListValue

from mcp_trio import InvalidResponse
from mcp_trio._protocol.budget import Budget
from mcp_trio._protocol.codec import BYTE_ORDER_MARK as BOM
from mcp_trio._protocol.lines import DroppedLine, LineSplitter
from mcp_trio._protocol.sse import MAX_ID_BYTES, EventParser
from mcp_trio._transports.grpc import census, wire
from tests.fuzz.choices import Choices

EVENT_TOKENS = [b"data: ", b"data", b"id:", b"event: ", b"retry:", b":", b" ", b"x", b"7", b"\0"]
EVENT_TOKENS += [b"\n", b"\n\n", b"\r", b"\r\n", b"\xc3\xa9", BOM, b"\xe2\x80\xa8", b"\x0b"]
LINE_TOKENS = [b"{}", b"x", b"long" * 3, b" ", b"\n", b"\n", b"\r", b"\r\n", BOM, b"\xe2\x80\xa8"]
WORDS = ["id", "method", "x", ',"id":1}', '"', "\\", "é", "}"]


def events(data):
    """However it is cut, a stream reads as the standard says, up to an event over the limit."""
    choose = Choices(data)
    stream = choose.usually(b"", [BOM], 3) + choose.text(EVENT_TOKENS, 40) + b"\ndata: last\n\n"
    limit = choose.below(12) if choose.one_in(3) else len(stream)
    found, refused = whole = _read_events([stream], limit)
    assert _read_events(choose.cut(stream), limit) == whole
    assert all(len(event.data) <= limit for event in found)
    expected = _events_by_the_standard(stream)
    texts = [(event.type, event.data.decode(errors="replace"), event.id) for event in found]
    assert texts == (expected[: len(found)] if refused and limit < len(stream) else expected)
    return len(found) > 1


def _read_events(pieces, limit):
    parser, found = EventParser(limit), []
    try:
        for piece in pieces:
            found.extend(parser.feed(piece))
    except InvalidResponse:
        return found, True
    return found, False


def _events_by_the_standard(stream):
    """The WHATWG's steps, taken one by one over the whole stream."""
    found, kind, data, last_id = [], "", "", ""
    for line in re.split("\r\n|\r|\n", stream.decode("utf-8-sig", "replace"))[:-1]:
        name, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if not line:
            if data:
                found.append((kind or "message", data[:-1], last_id))
            kind = data = ""
        elif name == "event":
            kind = value
        elif name == "data":
            data += value + "\n"
        elif name == "id" and "\0" not in value and len(value) <= MAX_ID_BYTES:
            last_id = value
    return found


def lines(data):
    """However it is cut, each line comes out once, or is dropped for being over the limit."""
    choose = Choices(data)
    stream, limit = choose.text(LINE_TOKENS, 30), 1 + choose.below(24)
    expected = [
        None if len(line.removesuffix(b"\r")) > limit else line.removeprefix(BOM).strip()
        for line in stream.split(b"\n")
    ]
    found = _read_lines(choose.cut(stream), limit)
    assert [None if isinstance(line, DroppedLine) else line for line in found] == [
        line for line in expected if line != b""
    ]
    return len(found) > 1


def dropped_ids(data):
    """A dropped line is answered under its own id, unless that is buried in the middle of it."""
    choose = Choices(data)
    members = {"jsonrpc": "2.0", "method": "m", "params": ["x" * 1200, choose.json(WORDS)]}
    members |= choose.usually({}, [{"extra": choose.json(WORDS)}], 4)
    members |= choose.usually({"id": choose.pick([5, -5, "a", "é", 'a"b', "", 2**70])}, [{}])
    line = choose.usually(b"", [BOM], 4) + choose.spelled(members) + choose.pick([b"\n", b"\r\n"])
    dropped, following = _read_lines(choose.cut(line + b"{}"), choose.pick([600, 30, 1100]))
    assert following == b"{}"
    assert dropped.id in (members.get("id"), None)
    if "extra" not in members:
        assert dropped.id == members.get("id")
    return dropped.id is not None


def _read_lines(pieces, limit):
    splitter = LineSplitter(limit)
    return [line for piece in [*pieces, b""] for line in splitter.feed(piece)]


def grpc_frames(data):
    """Damaged frames give the messages before the damage, and then a status or a wait for more."""
    choose = Choices(data)
    tokens, limit = [b"\0", b"\1", b"\0\0\0\0", b"\n", b"{}", b"\xff"], 12
    stream = b"".join(choose.several(lambda: wire.wrap(choose.text(tokens, 6)), 5))
    rest = stream = choose.damaged(stream, tokens, odds=2)
    expected, status = [], None
    while len(rest) >= 5 and not status:
        size = int.from_bytes(rest[1:5])
        if rest[0] or size > len(wire.wrap(bytes(limit))) - 5:
            status = wire.Status.UNIMPLEMENTED if rest[0] else wire.Status.RESOURCE_EXHAUSTED
        elif len(rest) < 5 + size:
            break
        else:
            expected, rest = [*expected, rest[5 : 5 + size]], rest[5 + size :]
    reader, found, failed = wire.MessageReader(limit, Budget(math.inf)), [], None
    try:
        for piece in choose.cut(stream):
            found.extend(reader.feed(piece))
    except wire.Failure as failure:
        failed = failure.status
    assert (found, failed) == (expected, status)
    assert failed or reader.mid_message == bool(rest)
    for message in found:
        try:
            assert wire.unwrap(message) in message
        except wire.Failure:
            pass
    return len(found) > 1


def typed_messages(data):
    """Counting fields refuses a clean message only for having too many. Others raise one error."""
    choose = Choices(data)
    items = choose.several(lambda: choose.pick(["text" * 40, 1.5, True, None]), 12)
    message = ListValue()
    message.extend(items)
    clean = message.SerializeToString()
    sent = choose.damaged(clean, [b"\n", b"\x32", b"\x0b", b"\xff", b"\x80" * 10, b"\0"], odds=2)
    with mock.patch.object(census, "MAX_FIELDS", 16):
        try:
            parsed = census.parse(ListValue, sent)
        except DecodeError:
            parsed = None
    if sent == clean:  # each item is two fields
        assert parsed == (message if len(items) <= 8 else None)
    return parsed is not None
