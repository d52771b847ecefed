"""What must be checked before h2 sees a peer's bytes, and the way h2 is set up. No I/O.

h2 buffers a frame before it checks its length, has no defence against floods, and on GOAWAY gives
up the streams that the peer means to finish. So frames are screened here first, by their headers.
"""

import struct
from dataclasses import dataclass
from typing import Any

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes, Settings
from h2.utilities import HeaderValidationFlags, normalize_inbound_headers, validate_headers
from hpack import Decoder

from ..._protocol.limits import KIB, MIB, Limits

# Four times the default, since most of what a frame costs does not depend on its size.
MAX_FRAME_BYTES = 64 * KIB
STREAM_WINDOW = 1 * MIB
# It bounds nothing, since it is always given back. Each stream's own window does that.
CONNECTION_WINDOW = 1024 * MIB

# Frames that carry no message (resets, pings, settings and so on) are paid for from an allowance.
# It starts with this many, plus two for each stream, and is earned back by time and by our output.
SPARE_FRAMES = 1000
_FRAMES_PER_SECOND = 100
_FRAMES_PER_DATA_FRAME = 4  # two window updates, a ping and a reset
_BYTES_PER_FRAME = 64  # a longer one counts as several

# Enough for the few kinds of request that a peer repeats, each with a token in it.
_KNOWN_BLOCKS, _KNOWN_BLOCK_BYTES = 8, 4 * KIB

_PREFACE_BYTES = 24
_FRAME_HEADER = struct.Struct(">IBI")  # length and type, flags, stream
_GOAWAY_BODY = struct.Struct(">II")
_DATA, _HEADERS, _GOAWAY, _CONTINUATION = 0, 1, 7, 9
_END_STREAM, _END_HEADERS = 1, 4


class Violation(Exception):
    """The peer has broken the protocol or a limit, which ends the connection."""

    def __init__(self, error_code: ErrorCodes, reason: str) -> None:
        super().__init__(reason)
        self.error_code = error_code


@dataclass(frozen=True, slots=True)
class GoAway:
    """The peer takes no new streams, and has not acted on those after `last_stream_id`."""

    last_stream_id: int
    error_code: int
    reason: bytes


def _max_header_block(limits: Limits) -> int:
    """A head somewhat over its limit is refused on its own stream. This much ends them all."""
    return 4 * limits.max_head_bytes


class Screen:
    """Cuts a peer's bytes into whole frames, and keeps GOAWAY from h2."""

    def __init__(self, limits: Limits, *, client_side: bool) -> None:
        self._max_block = _max_header_block(limits)
        self._block: int | None = None  # the size of a header block that has not ended
        self._partial = bytearray()
        self._wanted = 0
        self._preface = 0 if client_side else _PREFACE_BYTES
        self._full_allowance = SPARE_FRAMES + 2 * limits.max_in_flight
        self._allowance: float = self._full_allowance
        self._refilled = 0.0
        self.goaway: GoAway | None = None
        self.head_began: float | None = None
        """When the header block that is still arriving started to."""

    def sent_data_frame(self) -> None:
        self._allowance += _FRAMES_PER_DATA_FRAME

    def feed(self, data: bytes, now: float) -> bytes | memoryview:
        """The bytes that h2 may have now. Raises `Violation`."""
        if self._partial:
            self._partial += data
            if len(self._partial) < self._wanted:
                return b""
            data = bytes(self._partial)
        earned = max(0.0, now - self._refilled) * _FRAMES_PER_SECOND
        self._allowance = min(self._full_allowance, self._allowance + earned)
        self._refilled = now

        passed, start = [], 0
        position = min(self._preface, len(data))
        self._preface -= position
        self._wanted = 0
        while (body := position + _FRAME_HEADER.size) <= len(data):
            word, flags, _ = _FRAME_HEADER.unpack_from(data, position)
            length, kind = word >> 8, word & 0xFF
            if length > MAX_FRAME_BYTES:
                raise Violation(ErrorCodes.FRAME_SIZE_ERROR, f"a frame has {length} bytes")
            if kind == _HEADERS and self.head_began is None:
                self.head_began = now
            if (end := body + length) > len(data):
                self._wanted = end - position
                break
            self._count(kind, flags, length)
            if kind == _GOAWAY and self._block is None:
                self._note_goaway(data[body:end])
                passed.append(data[start:position])
                start = end
            position = end
        self._partial = bytearray(data[position:])
        last = memoryview(data)[start:position]
        return b"".join([*passed, last]) if passed else last

    def _count(self, kind: int, flags: int, length: int) -> None:
        if kind in (_HEADERS, _CONTINUATION):
            block = (self._block or 0) + length
            if block > self._max_block:
                raise Violation(ErrorCodes.ENHANCE_YOUR_CALM, "a head is far over max_head_bytes")
            self._block = block
            if flags & _END_HEADERS:
                self._block = self.head_began = None
        elif kind != _DATA or not (length or flags & _END_STREAM):
            self._allowance -= 1 + length // _BYTES_PER_FRAME
            if self._allowance < 0:
                raise Violation(ErrorCodes.ENHANCE_YOUR_CALM, "too many frames carry no message")

    def _note_goaway(self, body: bytes) -> None:
        if len(body) < _GOAWAY_BODY.size:
            raise Violation(ErrorCodes.FRAME_SIZE_ERROR, "a GOAWAY frame is cut short")
        last_stream_id, error_code = _GOAWAY_BODY.unpack_from(body)
        self.goaway = GoAway(last_stream_id & 0x7FFFFFFF, error_code, body[_GOAWAY_BODY.size :])


class _HeaderDecoder(Decoder):
    """Decodes and validates a header block, once for as long as the peer repeats it.

    That is a quarter of the cost of a call. A block means the same until the dynamic table changes.
    """

    def __init__(self, limits: Limits, *, client_side: bool) -> None:
        super().__init__(_max_header_block(limits))
        self._client_side = client_side
        self._known: dict[bytes, Any] = {}

    def decode(self, data: bytes, raw: bool = False) -> Any:
        if (headers := self._known.get(data)) is not None:
            return headers
        table = self.header_table.dynamic_entries
        newest, count = table[0] if table else None, len(table)
        headers = self._validated(list(super().decode(data, raw)))
        resizes = bool(data) and data[0] >> 5 == 0b001
        if resizes or count != len(table) or (table and table[0] is not newest):
            self._known.clear()
        elif len(data) <= _KNOWN_BLOCK_BYTES:
            if len(self._known) >= _KNOWN_BLOCKS:
                del self._known[next(iter(self._known))]
            self._known[data] = headers
        return headers

    def _validated(self, headers: list[Any]) -> list[Any]:
        flags = HeaderValidationFlags(
            is_client=self._client_side,
            is_trailer=not is_head(headers),
            is_response_header=self._client_side and is_head(headers),
            is_push_promise=False,
        )
        return list(validate_headers(normalize_inbound_headers(headers, flags), flags))


def is_head(headers: list[tuple[bytes, bytes]]) -> bool:
    """Whether a block is of the kind that opens a request or a reply, as opposed to trailers."""
    return bool(headers) and headers[0][0].startswith(b":")


class Machine(H2Connection):
    """h2's state machine with our settings. The channel enforces the limit on open streams.

    h2 would end the connection for one stream too many, and for each new stream it counts all the
    others. That count is also when it forgets closed streams, so it still runs now and then.
    """

    # Remembered so that frames which cross a reset are ignored. h2's 65,536 take megabytes.
    MAX_CLOSED_STREAMS = 4096

    def __init__(self, limits: Limits, *, client_side: bool) -> None:
        super().__init__(
            H2Configuration(
                client_side,
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
                validate_inbound_headers=False,  # the decoder does it
                normalize_inbound_headers=False,
            )
        )
        self._sweep_at = 0
        self.local_settings = Settings(
            client_side,
            {
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
                SettingCodes.MAX_CONCURRENT_STREAMS: min(limits.max_in_flight, 2**31 - 1),
                SettingCodes.MAX_FRAME_SIZE: MAX_FRAME_BYTES,
                SettingCodes.MAX_HEADER_LIST_SIZE: _max_header_block(limits),
            },
        )
        self.max_inbound_frame_size = MAX_FRAME_BYTES
        self.decoder = _HeaderDecoder(limits, client_side=client_side)
        self.initiate_connection()

    @property
    def open_inbound_streams(self) -> int:
        if len(self.streams) >= self._sweep_at:
            self._sweep_at = 2 * (super().open_inbound_streams + super().open_outbound_streams) + 16
        return 0

    open_outbound_streams = open_inbound_streams

    def bound_remote_settings(self) -> None:
        """h2 keeps every unknown setting, and as large a header table as the peer allows."""
        for code in [code for code in self.remote_settings if code > max(SettingCodes)]:
            del self.remote_settings[code]
        if self.encoder.header_table_size > MAX_FRAME_BYTES:
            self.encoder.header_table_size = MAX_FRAME_BYTES
