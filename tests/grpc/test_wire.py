"""gRPC's framing, timeouts and trailers."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_trio._protocol.budget import Budget
from mcp_trio._protocol.errors import RpcError
from mcp_trio._transports.grpc import wire
from mcp_trio._transports.http.headers import decode_headers

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@quick
@given(st.lists(st.binary(max_size=40)), st.integers(1, 50))
def test_messages_are_found_wherever_the_data_is_cut(messages, step):
    data = b"".join(map(wire.framed, messages))
    reader = wire.MessageReader(40, Budget(math.inf))
    pieces = [data[start : start + step] for start in range(0, len(data), step)]
    assert [message for piece in pieces for message in reader.feed(piece)] == messages
    assert not reader.mid_message


@pytest.mark.parametrize("limit", [100, 128, 2**14])
def test_the_size_limit_is_for_the_json_inside_the_envelope(limit):
    reader = wire.MessageReader(limit, Budget(math.inf))
    [message] = reader.feed(wire.wrap(b"x" * limit))
    assert wire.unwrap(message) == b"x" * limit
    with pytest.raises(wire.Failure, match="max_message_bytes"):
        list(reader.feed(wire.wrap(b"x" * (limit + 1))[:5]))


@quick
@given(st.floats(0.001, 1e10))
def test_a_timeout_is_never_shortened(seconds):
    assert wire.parse_timeout(wire.format_timeout(seconds).decode()) >= seconds * (1 - 1e-12)


@pytest.mark.parametrize("text", ["", "5", "5s", "-5S", "123456789S", "5S\n", "²S"])
def test_a_malformed_timeout_is_refused(text):
    with pytest.raises(wire.Failure, match="grpc-timeout"):
        wire.parse_timeout(text)


def trailers_for(error):
    return decode_headers(wire.Failure.of(error, wire.Status.INTERNAL).trailers())


@pytest.mark.parametrize("message", ["a", "ab", "abc", "50% é\r\nx: y"])
def test_an_error_survives_the_trailers_with_or_without_padding(message):
    trailers = trailers_for(RpcError(-32602, message, {"k": 1}))
    assert wire.read_status(trailers) == (wire.Status.INVALID_ARGUMENT, message)
    assert all(value.isascii() and value.isprintable() for value in trailers.values())
    unpadded = trailers | {"mcp-error-bin": trailers["mcp-error-bin"].rstrip("=")}
    assert wire.read_error(trailers) == wire.read_error(unpadded)
    assert wire.read_error(unpadded).data == {"k": 1}


def test_a_long_error_keeps_its_code_and_the_start_of_its_message():
    error = wire.read_error(trailers_for(RpcError(7, "€" * 5000)))
    assert (error.code, error.message) == (7, "€" * 341)


def test_a_message_with_no_room_in_the_budget_is_refused():
    reader = wire.MessageReader(10**6, Budget(100_000))
    with pytest.raises(wire.Failure, match="max_buffered_bytes"):
        list(reader.feed(wire.framed(bytes(200_000))[:-1]))
