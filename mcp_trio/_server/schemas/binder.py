"""JSON to values: one strict decoding, and a repair only if that fails."""

import decimal
from collections.abc import Callable
from typing import Any

import msgspec

from ..._protocol.codec import decode
from ..._protocol.errors import place
from ..._protocol.json_schema import OwnSchema
from ...types import JsonObject
from .problems import InvalidArguments, Mismatch
from .repair import Leniency, Repair

Reader = Callable[[bytes | msgspec.Raw], Any]


def bind(read: Reader, data: bytes | msgspec.Raw, schema: JsonObject, leniency: Leniency) -> Any:
    """What `read` makes of `data`, which `schema` describes. Raises `InvalidArguments`."""
    try:
        try:
            return read(data)
        except Mismatch as error:
            first_fault = error.where
        data = b"{}" if bytes(data) == b"null" else data
        # In a long array the fault is usually alone, and looking at every item is slow.
        for focus in (first_fault, ""):
            repair = Repair(data, schema, leniency, focus)
            if first_fault in repair.places:  # both readers agree that it is wrong
                raise InvalidArguments(*repair.problems)
            try:
                return read(repair.encode())
            except Mismatch as error:
                problems = repair.problems or error.problems()
                if not repair.skipped_items:
                    break
        raise InvalidArguments(*problems)
    except RecursionError:
        raise InvalidArguments("the values are nested too deeply") from None
    except decimal.InvalidOperation:
        raise InvalidArguments("a number is out of range") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidArguments(*Mismatch.from_error(error).problems()) from None


def enforcing(schema: OwnSchema, read: Reader) -> Reader:
    """A reader that first holds its input to a hand-written schema."""

    def read_valid(data: bytes | msgspec.Raw) -> Any:
        if fault := schema.first_fault(decode(data)):
            raise Mismatch((place(fault[0]), fault[1]))
        return read(data)

    return read_valid
