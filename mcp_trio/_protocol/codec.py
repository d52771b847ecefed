"""JSON out and in. What we write is UTF-8, on one line for every kind of line splitter."""

import json
import re
from typing import Any

import msgspec

# What msgspec raises for bytes that are not JSON, or not the JSON that was asked for.
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

BYTE_ORDER_MARK = b"\xef\xbb\xbf"

_LINE_SEPARATORS = [(c.encode(), b"\\u%04x" % ord(c)) for c in "\x85\u2028\u2029"]
_SURROGATE = re.compile("[\ud800-\udfff]")
_encode = msgspec.json.Encoder().encode

decode = msgspec.json.Decoder().decode


def encode(value: Any) -> bytes:
    """Encode a value. A lone surrogate, which UTF-8 cannot hold, becomes U+FFFD."""
    try:
        data = _encode(value)
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(value, str_keys=True, enc_hook=decode)
        text = json.dumps(plain, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        data = _SURROGATE.sub("\ufffd", text).encode()
    if not data.isascii():
        for separator, escaped in _LINE_SEPARATORS:
            if separator[-1:] in data:  # one byte is found many times faster than three
                data = data.replace(separator, escaped)
    return data
