import tracemalloc

import pytest

from mcp_trio import InvalidResponse
from mcp_trio._protocol.sse import Event, EventParser

BOM = b"\xef\xbb\xbf"


def parse(*pieces, limit=1000):
    parser = EventParser(limit)
    return [event for piece in pieces for event in parser.feed(piece)]


def test_an_event_that_ends_in_cr_does_not_wait_for_the_next_byte():
    assert parse(b"data: a\r\r") == [Event("message", b"a", "")]


def test_an_id_over_256_bytes_is_ignored():
    longest = b"i" * 256
    events = parse(b"id: %s\ndata: a\n\nid: %sx\ndata: b\n\n" % (longest, longest))
    assert [event.id for event in events] == [longest.decode()] * 2


def test_the_id_and_retry_time_are_kept_for_reconnecting():
    parser = EventParser(100)
    assert list(parser.feed(b"id: 7\nretry: 500\n\nretry: soon\nretry: -1\nid: unfinished\n")) == []
    assert (parser.last_id, parser.retry) == ("7", 500)


@pytest.mark.parametrize("event", [b"data: 0123456789\r\n\r\n", b"data:01234\ndata:5678\n\n"])
def test_the_limit_is_exact_and_for_each_event(event):
    assert len(parse(*(bytes([byte]) for byte in BOM + event * 50), limit=10)) == 50
    with pytest.raises(InvalidResponse, match="max_message_bytes is 9"):
        parse(event, limit=9)


@pytest.mark.parametrize("endless", [b"data: " + b"x" * 99, b"data\n" * 99, b":" * 99])
def test_events_before_an_oversized_one_come_first(endless):
    events = EventParser(20).feed(b"data: a\n\n" + endless)
    assert next(events).data == b"a"
    with pytest.raises(InvalidResponse):
        next(events)


def test_a_line_that_trickles_in_is_not_copied_for_each_piece():
    parser = EventParser(10**8)
    list(parser.feed(b"data: " + b"x" * 10**7))
    tracemalloc.start()
    try:
        list(parser.feed(b"x"))  # the buffer grows once, with room to spare
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        for _ in range(100):
            list(parser.feed(b"x"))
        assert tracemalloc.get_traced_memory()[1] - held < 10**5
    finally:
        tracemalloc.stop()
