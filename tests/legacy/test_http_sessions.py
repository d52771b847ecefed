"""A client that opens with `initialize`, over HTTP."""

import time

import trio

from mcp_trio import Http, Limits, Principal
from mcp_trio.testing import request
from tests.http.raw import dial, once, post
from tests.legacy.older import accept, call, initialize, make_server, message
from tests.serving import eventually, serving


def served(server, **options):
    return serving(server, Http("http://127.0.0.1:0/mcp", legacy=True, **options))


def old(body=None, session=None, method="POST", **headers):
    unmirrored = dict.fromkeys(["mcp_protocol_version", "mcp_method", "mcp_name"])
    content = {"message": body} if body else {"body": b""}
    return post(
        **content, line=f"{method} /mcp HTTP/1.1", mcp_session_id=session, **unmirrored | headers
    )


async def open_session(running, **headers):
    return (await once(running, old(initialize(), **headers))).headers["mcp-session-id"]


async def status_of(running, *args, **options):
    return (await once(running, old(*args, **options))).status


async def test_a_session_from_initialize_to_delete():
    async with served(make_server()) as running:
        session = await open_session(running)
        assert await status_of(running, message("notifications/initialized", None), session) == 202
        reply = await once(running, old(call("job"), session, mcp_protocol_version="2025-11-25"))
        assert reply.json["result"]["content"][0]["text"] == "host"
        assert await status_of(running, message("nothing"), session) == 200
        assert await status_of(running, call("job"), session, mcp_protocol_version="2001") == 400
        assert await status_of(running, call("job")) == 400
        assert await status_of(running, method="GET") == 405
        assert await status_of(running, None, session, "DELETE") == 200
        assert await status_of(running, call("job"), session) == 404


async def test_questions_go_on_the_calls_stream_and_changes_wait_for_the_get_stream():
    async with served(server := make_server()) as running, dial(running) as wire:
        session = await open_session(running)
        await wire.send(old(call("ask_twice"), session))
        stream = await wire.head()
        for value, text in (2, b"First?"), (3, b"Second?"):
            question = (await wire.read_until(stream, text)).events[-1]
            assert await status_of(running, accept(question, value), session) == 202
        assert (await wire.read_until(stream)).events[-1]["result"]["content"][0]["text"] == "5"

        server.remove_tool("job")
        await wire.send(old(None, session, "GET", accept="text/event-stream"))
        stream = await wire.read_until(await wire.head(), b"tools/list_changed")
        running.shutdown()
        assert len((await wire.read_until(stream)).events) == 1


async def test_a_request_of_today_cannot_pose_as_older_to_skip_its_checks():
    async with served(make_server()) as running:
        session = await open_session(running)
        modern = request("tools/call", {"name": "job"})
        for headers in ({}, {"mcp_protocol_version": "2025-11-25"}):
            reply = await once(running, old(modern, session, **headers))
            assert (reply.status, reply.json["error"]["code"]) == (400, -32020)
        lying = await once(running, old(call("job"), session, mcp_name="media"))
        assert lying.json["error"]["code"] == -32020
        assert (
            await status_of(running, call("job"), session, mcp_protocol_version="2026-07-28") == 400
        )


async def test_a_session_belongs_to_its_principal_and_its_stream_ends_with_the_token():
    async def verify(token):
        return (
            Principal("ann", expires_at=time.time() + 0.3) if token == "brief" else Principal(token)
        )

    async with served(make_server(), auth=verify) as running:
        session = await open_session(running, authorization="Bearer ann")
        assert await status_of(running, call("job"), session, authorization="Bearer eve") == 404
        assert await status_of(running, None, session, "GET", authorization="Bearer brief") == 200
        assert await status_of(running, call("job"), session, authorization="Bearer ann") == 200


async def test_sessions_are_bounded_and_expire():
    async with served(make_server(limits=Limits(max_sessions=2))) as running:
        sessions = [await open_session(running) for _ in range(3)]
        assert [await status_of(running, message("ping"), id) for id in sessions] == [404, 200, 200]
    async with served(make_server(limits=Limits(session_timeout=0.1))) as running:
        session = await open_session(running)
        await trio.sleep(0.1)
        await eventually(lambda: running.statistics().subscriptions == 0)
        assert await status_of(running, message("ping"), session) == 404


async def test_a_stateless_server_keeps_no_sessions():
    async with served(make_server(stateless=True)) as running:
        assert "mcp-session-id" not in (await once(running, old(initialize()))).headers
        assert "result" in (await once(running, old(call("job")))).json


async def test_a_session_with_an_open_call_does_not_make_room():
    async with served(make_server(limits=Limits(max_sessions=1))) as running, dial(running) as wire:
        session = await open_session(running)
        await wire.send(old(call("ask_twice"), session))
        await wire.head()
        refused = await once(running, old(initialize()))
        assert (refused.status, refused.json["error"]["data"]["limit"]) == (503, "max_sessions")


async def test_a_stateless_server_has_no_stream_to_open():
    async with served(make_server(stateless=True)) as running:
        assert await status_of(running, None, "made-up", "GET") == 405
