"""The whole server, and not only its parser, finds the requests that h11 finds."""

import json
import random

import trio

from tests.fuzz.choices import Choices
from tests.fuzz.http_requests import read_with_h11
from tests.http.raw import call, dial, post, served

OFFERS = [{"connection": "Upgrade", "upgrade": "h2c"}, {"upgrade": "unknown"}]


def any_request(choose, id):
    """A call, or a notification. Each kind of framing may come with an offer to upgrade."""
    message = call(text="x" * choose.below(200)) | {"id": id}
    if choose.one_in(4):
        del message["id"]
    headers = choose.usually({}, OFFERS, 3)
    if not choose.one_in(3):
        return post(message, **headers)
    chunks = choose.cut(json.dumps(message).encode() + b"\r\n\r\n")
    body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
    body += b"0\r\n%s\r\n" % choose.usually(b"", [b"Expires: never\r\n"], 2)
    return post(message, body=body, content_length=None, transfer_encoding="chunked", **headers)


async def send(wire, pieces):
    for piece in pieces:
        await wire.send(piece)


async def test_each_request_gets_its_own_reply_and_there_are_no_others():
    generator = random.Random(0)
    async with served() as running:
        for _ in range(10):
            choose = Choices(generator.randbytes(512))
            stream = b"".join(any_request(choose, id) for id in range(8))
            stream += post(connection="close")
            ids = [json.loads(request.body).get("id") for request in read_with_h11(stream)]
            assert len(ids) == 9
            async with dial(running) as wire, trio.open_nursery() as nursery:
                nursery.start_soon(send, wire, choose.cut(stream))
                replies = [await wire.reply() for _ in ids]
                assert [reply.json["id"] if reply.body else None for reply in replies] == ids
                assert {reply.status for reply in replies} <= {200, 202}
                assert await wire.is_closed()
