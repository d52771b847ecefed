"""Where one HTTP/1.1 request ends and the next begins."""

from typing import NamedTuple

import h11

from mcp_trio._transports.guard import Refusal
from mcp_trio._transports.http.parser import RequestParser
from tests.fuzz.choices import Choices

TOKENS = [b"\r\n", b"\n", b"\r", b"\r\n\r\n", b" ", b"\t", b":", b";", b",", b"0", b"1", b"\0"]
HIDDEN = [b"x", b"0\r\n\r\n", b"GET /hidden HTTP/1.1\r\nHost: h\r\n\r\n", *TOKENS]
METHODS = [b"GET", b"HEAD", b"CONNECT", b"OPTIONS", b"PRI", b"post", b"\r\nPOST", b"\r\r\r\nPOST"]
PATHS = [b"/mcp?a=1", b"*", b"h:1", b"http://h/mcp", b"/a#b", b"/\xe9"]
VERSIONS = [b"HTTP/1.0", b"HTTP/1.0", b"HTTP/2.0", b"HTTP/0.9", b"HTTP/1.2", b"RTSP/1.0", b""]
HEADERS = [
    *(b"Accept: */*", b"Accept:a \t", b"Empty:", b"X-Content-Length: 3", b"X: content-length: 3"),
    *(b"Connection: Upgrade\r\nUpgrade: h2c", b"Upgrade: websocket", b"Expect: 100-continue"),
    *(b"Connection: keep-alive", b"Connection: close", b"Proxy-Connection: upgrade", b"X: \xe9"),
]
ODD_HEADERS = [
    *(b"Content-Length: 3", b"Content-Length:", b" Content-Length: 3", b"Content-Length : 3"),
    *(b"Transfer-Encoding: chunked", b"Transfer-Encoding: identity", b"Transfer-Encoding:"),
    *(b" 1", b"\tchunked", b" ", b"X: a\nContent-Length: 3", b"X: a\rContent-Length: 3"),
]
LENGTHS = [b"00%d", b"%016d", b"%030d", b"%d ", b"%d\t", b"+%d", b"%d,3", b"\r\n %d"]
LENGTHS += [b"%d" + b"0" * 14, b"%d" + b"0" * 20]
CODINGS = [b"Chunked ", b"chunked\t", b"gzip, chunked", b"chunked, chunked", b"\r\n chunked"]
SIZES = [b"%X", b"00%x", b"%x;a=b", b'%x;a="\\"\r\n"', b"%x ", b"%x;", b"0x%x", b"%x;a\n", b"%020x"]


class Seen(NamedTuple):
    method: str
    path: str
    version: str
    headers: dict
    length: int
    body: bytes
    end: int


def boundaries(data):
    """We and h11 read the same requests from bytes that both accept, however they are cut."""
    choose = Choices(data)
    stream = choose.damaged(pipeline(choose), TOKENS, odds=4)
    ours, _ = whole = read([stream])
    assert read(choose.cut(stream)) == whole
    theirs = read_with_h11(stream)
    for our, their in zip(ours, theirs, strict=False):
        if coding := our.headers.get("transfer-encoding"):
            our.headers["transfer-encoding"] = coding.lower()  # as h11 does
        assert our == their
    return len(ours) > 1 and len(theirs) > 1


def repeated_heads(data):
    """A parser that has seen earlier heads does just what a new one would."""
    choose = Choices(data)
    stream = choose.damaged(pipeline(choose, repeats=7), TOKENS, odds=4)
    limit = stream.find(b"\r\n\r\n") + 3 + choose.below(6) if choose.one_in(4) else 2**16
    pieces = choose.cut(stream) if choose.one_in(4) else [stream]
    requests, _ = remembering = read(pieces, limit)
    assert remembering == read(pieces, limit, afresh=True)
    return len(requests) > 1


def pipeline(choose, repeats=1):
    """Requests whose heads, `repeats` times for each new one, differ only in their length."""
    stream, head = b"", None
    for _ in range(2 + choose.below(4)):
        if head is None or choose.one_in(repeats + 1):
            head = before, framing, after = _head(choose)
        body = choose.text(HIDDEN, 4)
        if framing.lower().startswith(b"content"):
            value = choose.usually(b"%d", LENGTHS) % len(body)
        elif framing.startswith(b"Transfer"):
            value, body = choose.usually(b"chunked", CODINGS), _chunked(choose)
        else:
            value = body = b""
        stream += before + framing + value + b"\r\n" + after + b"\r\n" + body
    return stream


def _head(choose):
    method, path = choose.usually(b"POST", METHODS, 16), choose.usually(b"/mcp", PATHS, 16)
    line = b"%s %s %s\r\n" % (method, path, choose.usually(b"HTTP/1.1", VERSIONS, 16))
    lengths = [b"Content-Length: ", b"content-length:", b"CONTENT-LENGTH:  ", b"Content-Length:\t"]
    framing = choose.pick([*lengths, b"Transfer-Encoding: ", b"Transfer-Encoding:", b"Bodiless:"])
    return line + b"Host: h\r\n" + _fields(choose), framing, _fields(choose)


def _fields(choose):
    fields = choose.several(lambda: choose.usually(choose.pick(HEADERS), ODD_HEADERS, 16), 2)
    return b"".join(field + b"\r\n" for field in fields)


def _chunked(choose):
    chunks = [*filter(None, choose.several(lambda: choose.text(HIDDEN, 3), 3))]
    *lines, last = (choose.usually(b"%x", SIZES) % len(chunk) for chunk in [*chunks, b""])
    body = b"".join(b"%s\r\n%s\r\n" % pair for pair in zip(lines, chunks, strict=True))
    return body + last + b"\r\n" + _fields(choose) + b"\r\n"


def read(pieces, limit=2**16, afresh=False):
    """The whole requests in a stream, and whether the rest is refused."""
    parser, requests, head, body, fed = RequestParser(limit, None), [], None, b"", 0
    try:
        for piece in pieces:
            parser.feed(piece)
            fed += len(piece)
            while head := head or (parser.unread_bytes and parser.read_head()):
                body += parser.read_body()
                if parser.in_body:
                    break
                facts = head.method, head.path, parser.version, dict(head.headers), head.length
                requests.append(Seen(*facts, body, fed - parser.unread_bytes))
                head.headers.clear()  # what a call does to its head must not reach the next
                head, body = None, b""
                if afresh:
                    rest, parser = parser.take(parser.unread_bytes), RequestParser(limit, None)
                    parser.feed(rest)
    except Refusal:
        return requests, True
    return requests, False


def read_with_h11(stream):
    """The whole requests before any that h11 refuses. Every offer to upgrade is declined."""
    requests, rest = [], stream
    # A server may skip blank lines between requests, and h11 does not.
    while rest := rest.lstrip(b"\r\n"):
        connection, events = h11.Connection(h11.SERVER), []
        connection.receive_data(rest)
        connection.receive_data(b"")
        try:
            while not isinstance(event := connection.next_event(), h11.EndOfMessage):
                events.append(event)
        except h11.RemoteProtocolError:
            break
        (head, *chunks), (rest, _) = events, connection.trailing_data
        fields = {}
        for name, value in head.headers:
            fields.setdefault(name.decode(), []).append(value.decode("latin-1"))
        headers = {name: ", ".join(values) for name, values in fields.items()}
        line = head.method.decode(), head.target.decode().partition("?")[0]
        body, end = b"".join(chunk.data for chunk in chunks), len(stream) - len(rest)
        length = int(headers.pop("content-length", 0))
        requests.append(Seen(*line, head.http_version.decode(), headers, length, body, end))
    return requests
