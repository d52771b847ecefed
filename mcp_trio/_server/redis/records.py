"""What workers put in Redis, and how they know that one of them put it there.

A record is `VERSION EXPIRY MAC,MAC,... JSON`. There is one MAC for each state key, so workers whose
lists overlap can read each other. A MAC also covers the record's key or channel, so a record is of
no use anywhere else. Expiry is by Redis's clock, the only one that all workers have.
"""

import hashlib
import hmac
from typing import Any, TypeAlias

import msgspec
import trio
from msgspec import Raw, Struct

from ..._protocol.codec import DECODE_ERRORS, encode
from ..keys import Keys
from ..seam import Owner

VERSION = b"1"


class _Record(Struct, tag=str.lower, omit_defaults=True):
    pass


class Heartbeat(_Record):
    """A worker is alive. If `connection` has changed, it may have missed messages."""

    worker: str
    connection: int
    key_ids: list[str]


class Changed(Struct, array_like=True):
    topic: str
    method: str
    params: Raw


class Changes(_Record):
    worker: str
    changes: list[Changed]
    incomplete: bool = False


class Pointer(_Record):
    """Stands for a large message, which is at `key`. One with `topics` is for their listeners."""

    key: str
    topics: list[str] | None = None


class Relayed(_Record):
    """A request for the worker that has its task or parked call. `worker` wants the reply."""

    worker: str
    number: int
    frame: Raw
    address: str | None
    headers: dict[str, str]
    principal: dict[str, Any] | None


class Ack(_Record):
    """The client has taken `size` more bytes of notifications."""

    worker: str
    number: int
    size: int


class Cancel(_Record):
    worker: str
    number: int


class Notify(_Record):
    number: int
    frame: Raw


class Finish(_Record):
    """The response to a `Relayed` request. There is no frame if the worker gave the request up."""

    number: int
    frame: Raw = Raw()


class Outcome(_Record):
    """A finished task, as `tasks/get` gives it."""

    owner: Owner
    task: Raw
    scopes: frozenset[str] = frozenset()
    """Those of its tool, which every request for it needs."""


Record: TypeAlias = (
    Heartbeat | Changes | Pointer | Relayed | Ack | Cancel | Notify | Finish | Outcome
)

_decode = msgspec.json.Decoder(Record).decode


class BadRecord(Exception):
    """The message completes the sentence "The record ..."."""


class Expired(BadRecord):
    pass


class Signer:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys.derive("backend")
        self._clock_offset = 0.0

    def set_clock(self, now: float) -> None:
        self._clock_offset = now - trio.current_time()

    def sign(self, record: Record, place: str, lifetime: float) -> bytes:
        json, expiry = encode(record), b"%d" % (self._now() + lifetime + 1)
        return b" ".join((VERSION, expiry, b",".join(self._macs(place, expiry, json)), json))

    def read(self, data: bytes, place: str) -> Record:
        fields = data.split(b" ", 3)
        if len(fields) < 4 or fields[0] != VERSION or not fields[1].isdigit():
            raise BadRecord(f"is not in format {VERSION.decode()}, which this mcp_trio uses")
        _, expiry, macs, json = fields
        if float(expiry) < self._now():
            raise Expired("has expired")
        ours = self._macs(place, expiry, json)
        if not any(hmac.compare_digest(mac, our) for mac in macs.split(b",") for our in ours):
            raise BadRecord(
                "is not signed with any of this worker's state keys: every replica needs the same "
                "state_keys= (MCP_TRIO_STATE_KEYS), or during a rotation one key in common"
            )
        try:
            record: Record = _decode(json)
        except DECODE_ERRORS as error:
            raise BadRecord(f"cannot be read: {error}") from None
        return record

    def _now(self) -> float:
        return trio.current_time() + self._clock_offset

    def _macs(self, place: str, expiry: bytes, json: bytes) -> list[bytes]:
        signed = b" ".join((VERSION, expiry, place.encode(), hashlib.sha256(json).digest()))
        return [hmac.digest(key, signed, "sha256").hex().encode() for key in self._keys]
