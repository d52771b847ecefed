"""What a request must get right before a handler runs, and the status of each refusal."""

import base64
import json
from typing import Annotated

import pytest

from mcp_trio import Header, Http, RpcError, Server
from mcp_trio.testing import request
from tests.http.raw import call, dial, once, post, served
from tests.serving import serving
from tests.tls.authority import server_tls

INITIALIZE = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {}}
NO_META = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
OLD = request("tools/list", {"_meta": {"io.modelcontextprotocol/protocolVersion": "2031-01-01"}})
UNMIRRORED = {"mcp_protocol_version": None, "mcp_method": None}


def wrapped(text):
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


REFUSALS = {
    "not POST": (post(line="GET /mcp HTTP/1.1", body=b""), 405, -32600, "GET"),
    "DELETE": (post(line="DELETE /mcp HTTP/1.1", body=b""), 405, -32600, "DELETE"),
    "origin": (post(origin="https://evil.example"), 403, -32600, "allowed_origins"),
    "lookalike origin": (post(origin="http://localhost.evil.example"), 403, -32600, "origin"),
    "null origin": (post(origin="null"), 403, -32600, "origin"),
    "two origins": (post(origin="http://evil", Origin="http://localhost"), 403, -32600, "origin"),
    "host": (post(host="evil.example"), 403, -32600, "allowed_hosts"),
    "lookalike host": (post(host="localhost:80@evil"), 403, -32600, "host"),
    "two hosts": (post(Host="evil"), 403, -32600, "host"),
    "no host": (post(host=None), 400, -32600, "Host"),
    "origin before type": (post(origin="http://evil", content_type="text/plain"), 403, -32600, ""),
    "form": (post(content_type="text/plain"), 415, -32600, "text/plain"),
    "no type": (post(content_type=None), 415, -32600, "Content-Type"),
    "accept": (post(accept="text/html"), 406, -32600, "Accept"),
    "length": (post(content_length=10**20 // 100), 413, -32600, "max_message_bytes"),
    "head": (post(padding="x" * 20_000), 431, -32600, "max_head_bytes"),
    "not JSON": (post(body=b"{"), 400, -32700, "Parse"),
    "empty": (post(body=b""), 400, -32700, "Parse"),
    "batch": (post(body=b"[{}]"), 400, -32600, "object"),
    "response": (post({"jsonrpc": "2.0", "id": 1, "result": {}}), 400, -32600, "response"),
    "initialize": (post(INITIALIZE, **UNMIRRORED), 400, -32022, "legacy=True"),
    "no meta": (post(NO_META), 400, -32602, "_meta"),
    "no version": (post(mcp_protocol_version=None), 400, -32020, "missing"),
    "two versions": (
        post(mcp_protocol_version="2025-11-25"),
        400,
        -32020,
        "'2025-11-25'; the body has '2026",
    ),
    "version first": (
        post(OLD, mcp_protocol_version="2031-01-01", mcp_method="x"),
        400,
        -32022,
        "2031",
    ),
    "no method": (post(mcp_method=None), 400, -32020, "Mcp-Method"),
    "method case": (post(mcp_method="Tools/Call"), 400, -32020, "Mcp-Method"),
    "no name": (post(mcp_name=None), 400, -32020, "Mcp-Name"),
    "other name": (post(mcp_name="route"), 400, -32020, "Mcp-Name"),
    "raw name": (post(request("resources/read", {"uri": "n://é"})), 400, -32020, "Mcp-Name"),
    "unpadded": (post(mcp_name="=?base64?ZWNobw?="), 400, -32020, "Mcp-Name"),
    "no parameter": (post(call("route", region="eu")), 400, -32020, "Region"),
    "no argument": (post(call("route"), mcp_param_region="eu"), 400, -32020, "Region"),
    "null argument": (
        post(call("route", region=None), mcp_param_region="eu"),
        400,
        -32020,
        "Region",
    ),
    "nested": (post(call("route", place={"zone": 1}), mcp_param_zone="2"), 400, -32020, "Zone"),
    "hidden in text": (post(call("route", place='{"zone": 1}')), 400, -32020, "Zone"),
    "boolean": (post(call("route", urgent=True), mcp_param_urgent="True"), 400, -32020, "Urgent"),
    "unsafe": (
        post(call("route", place={"zone": 2**53}), mcp_param_zone=2**53),
        400,
        -32020,
        "2^53",
    ),
    "unknown method": (post(request("nothing")), 404, -32601, "nothing"),
    "unknown tool": (post(call("nothing")), 400, -32602, "nothing"),
    "capability": (post(call("picky")), 400, -32021, "sampling"),
    "garbage": (b"\x16\x03\x01\x02\x00", 400, -32600, "Malformed"),
    "control byte": (post(user_agent="a\x01b"), 400, -32600, "Malformed"),
    "two lengths": (post(Content_Length=5), 400, -32600, "Malformed"),
    "length and chunks": (post(transfer_encoding="chunked"), 400, -32600, ""),
    "other coding": (post(transfer_encoding="gzip, chunked", content_length=None), 400, -32600, ""),
}


@pytest.mark.parametrize("case", REFUSALS)
async def test_a_refusal_names_its_cause_and_no_handler_runs(case):
    data, status, code, cause = REFUSALS[case]
    async with served() as running:
        reply = await once(running, data)
        assert (reply.status, reply.json["error"]["code"]) == (status, code)
        assert cause in reply.json["error"]["message"]
        assert running.events == []
        assert (await once(running, post())).status == 200


ACCEPTED = {
    "slash": post(line="POST /mcp/ HTTP/1.1"),
    "query": post(line="POST /mcp?x=1 HTTP/1.1"),
    "HTTP/1.0": post(line="POST /mcp HTTP/1.0"),
    "blank line first": b"\r\n" + post(),
    "header case": post(mcp_name=None, MCP_NAME="echo", host="LOCALHOST:1"),
    "padding": post(mcp_name=" echo\t "),
    "charset": post(content_type="Application/JSON; charset=utf-8", accept="*/*"),
    "no accept": post(accept=None),
    "loopback origin": post(origin="https://[::1]:5173"),
    "offers h2c": post(connection="Upgrade, HTTP2-Settings", upgrade="h2c"),
    "session id": post(mcp_session_id="ignored", last_event_id="5"),
    "wrapped name": post(mcp_name=wrapped("echo")),
    "wrapped value": post(call("route", region=" é\n"), mcp_param_region=wrapped(" é\n")),
    "whole float": post(call("route", place={"zone": 42}), mcp_param_zone="42.0"),
    "safe integer": post(call("route", place={"zone": 1 - 2**53}), mcp_param_zone=1 - 2**53),
    "boolean": post(call("route", urgent=False, region=None), mcp_param_urgent="false"),
}


@pytest.mark.parametrize("case", ACCEPTED)
async def test_requests_as_they_really_come(case):
    async with served() as running:
        reply = await once(running, ACCEPTED[case])
    assert (reply.status, reply.json["result"]["isError"], running.events) == (
        200,
        False,
        ["began"],
    )


async def test_other_paths_notifications_and_the_allow_header():
    async with served() as running, dial(running) as wire:
        notification = {"jsonrpc": "2.0", "method": "notifications/cancelled"}
        accepted = await wire.exchange(post(notification, **UNMIRRORED))
        assert (accepted.status, accepted.body) == (202, b"")
        await wire.send(post(line="HEAD /mcp HTTP/1.1", body=b""))
        assert (await wire.reply("HEAD")).headers["allow"] == "POST"
        lost = await wire.exchange(post(line="POST /other HTTP/1.1"))
        assert (lost.status, lost.headers["content-type"][:10]) == (404, "text/plain")


async def test_the_host_is_checked_before_the_body_is_sent():
    async with served() as running:
        assert (await once(running, post(host="evil", body=b"", content_length=100))).status == 403


@pytest.mark.parametrize(
    ("bound", "allowed", "admitted", "refused"),
    [
        (
            "127.0.0.1",
            ["mcp.example"],
            ["MCP.example:8443", "mcp.example."],
            ["localhost", "a.mcp.example"],
        ),
        ("127.0.0.1", ["*.example:1", "a:1", "*.corp"], ["a:1", "x.corp:2"], ["a:2", "badcorp"]),
        ("127.0.0.1", [], ["[::1]:5"], ["192.0.2.1"]),
        ("0.0.0.0", [], ["localhost", "192.0.2.1:3000"], ["mcp.example"]),
    ],
)
async def test_which_hosts_are_admitted(bound, allowed, admitted, refused):
    async with served(f"http://{bound}:0/mcp", allowed_hosts=allowed) as running:
        statuses = [(await once(running, post(host=host))).status for host in admitted + refused]
    assert statuses == [200] * len(admitted) + [403] * len(refused)


async def test_cors_follows_the_allowed_origins_and_comes_before_auth():
    async def nobody(token):
        return None

    app = "https://app.example"
    asked = "mcp-param-region, authorization"
    preflight = {
        "line": "OPTIONS /mcp HTTP/1.1",
        "body": b"",
        "access_control_request_headers": asked,
    }
    async with served(allowed_origins=[app], auth=nobody) as running:
        allowed = await once(running, post(origin=app, **preflight))
        assert (allowed.status, allowed.headers["access-control-allow-origin"]) == (204, app)
        assert allowed.headers["access-control-allow-headers"] == asked
        challenge = await once(running, post(origin=app))
        assert (challenge.status, challenge.headers["access-control-allow-origin"]) == (401, app)
        assert "WWW-Authenticate" in challenge.headers["access-control-expose-headers"]
        other = await once(running, post(origin="http://localhost", **preflight))
        assert other.status == 403
        assert "access-control-allow-origin" not in other.headers


@pytest.mark.parametrize(
    ("address", "complaint"),
    [
        ("htp://x", "not an address"),
        ("http://", "http://host:port"),
        ("http://x:port", "Port"),
        ("https://127.0.0.1:0", "tls="),
    ],
)
async def test_a_bad_address_is_refused(address, complaint):
    with pytest.raises(ValueError, match=complaint):
        await Server("test").serve(address)


async def test_a_port_that_is_taken_is_named():
    async with serving(Server("first")) as running:
        with pytest.raises(OSError, match="already in use"):
            await Server("second").serve(Http(running.url))


@pytest.mark.parametrize(
    ("member", "twin"),
    [
        ('"name": "where"', '"name": "echo"'),
        ('"name": "where"', '"Name": "echo"'),
        ('"name": "where"', r'"n\u0061me": "echo"'),
        ('"region": "eu"', '"region": "us"'),
        ('"region": "eu"', '"Region": "us"'),
        ('"method": "tools/call"', '"method": "tools/list"'),
    ],
)
async def test_a_second_key_cannot_make_the_headers_lie(member, twin):
    message, regions = call("where", region="eu"), []

    async def where(region: Annotated[str, Header("Region")]) -> None:
        regions.append(region)

    async with served() as running:
        running.server.add_tool(where)
        for both in f"{member}, {twin}", f"{twin}, {member}":
            body = json.dumps(message).replace(member, both).encode()
            reply = await once(running, post(message, body=body, mcp_param_region="eu"))
            assert "tools" not in reply.json.get("result", {})
    assert (running.events, set(regions) - {"eu"}) == ([], set())


async def test_a_repeated_mirrored_header_is_a_mismatch():
    async with served() as running:
        for twins in {"Mcp_Name": "route"}, {"Mcp_Name": "echo"}:
            assert (await once(running, post(**twins))).json["error"]["code"] == -32020


@pytest.mark.parametrize("code", [-32603, -32000, 7])
async def test_any_other_error_has_status_200(code):
    async def refuse() -> None:
        raise RpcError(code, "no")

    async with served() as running:
        running.server.add_tool(refuse)
        reply = await once(running, post(call("refuse")))
    assert (reply.status, reply.json["error"]["code"]) == (200, code)


async def test_initialize_is_told_the_supported_versions_unless_it_speaks_one():
    async with served() as running:
        old = await once(running, post(INITIALIZE, **UNMIRRORED))
        new = await once(running, post(request("initialize")))
    assert old.json["error"]["data"] == {"supported": ["2026-07-28"], "requested": "unknown"}
    assert (new.status, new.json["error"]["code"]) == (404, -32601)
    assert new.json["error"]["data"] == {"supportedVersions": ["2026-07-28"]}


async def test_a_refused_origin_is_not_waited_for_and_loses_its_connection():
    async with served() as running, dial(running) as wire:
        reply = await wire.exchange(post(origin="http://evil", body=b"", content_length=100))
        assert (reply.status, reply.headers["connection"]) == (403, "close")


@pytest.mark.parametrize("header", ["mcp_method", "mcp_name", "mcp_param_region"])
@pytest.mark.parametrize("character", ["\x01", "\x7f", "\xe9"])
async def test_a_mirrored_header_with_an_invalid_character_is_a_mismatch(header, character):
    value = f"e{character}u"
    headers = {"mcp_param_region": value} if header == "mcp_param_region" else {header: value}
    async with served() as running:
        reply = await once(
            running, post(call("route", region=headers.get("mcp_param_region")), **headers)
        )
    assert (reply.status, reply.json["error"]["code"], running.events) == (400, -32020, [])


def test_a_certificate_for_an_address_without_tls_is_refused():
    with pytest.raises(ValueError, match="would be ignored"):
        Http("http://127.0.0.1:0/mcp", tls=server_tls())


@pytest.mark.parametrize(
    ("endpoint", "headers", "status"),
    [
        ({}, {"content_type": "text/plain; application/json"}, 415),
        ({}, {"mcp_name": "=?base64?ZW*Nobw==?="}, 400),
        ({}, {"mcp_name": "=?BASE64?ZWNobw==?="}, 400),
        ({"allowed_origins": ["https://a.example"]}, {"origin": "https://a.example.evil"}, 403),
        ({"allowed_origins": ["https://a.example"]}, {"origin": "https://a.example:444"}, 403),
        ({"allowed_origins": ["https://a.example"]}, {"origin": "http://a.example"}, 403),
        (
            {"url": "http://0.0.0.0:0/mcp", "allowed_hosts": ["a.example"]},
            {"host": "192.0.2.1"},
            403,
        ),
    ],
)
async def test_a_near_miss_is_refused(endpoint, headers, status):
    async with served(**endpoint) as running:
        assert ((await once(running, post(**headers))).status, running.events) == (status, [])


@pytest.mark.parametrize(("method", "origin"), [("OPTIONS", None), ("GET", "http://localhost")])
async def test_only_a_pages_options_request_is_a_preflight(method, origin):
    async with served() as running:
        reply = await once(running, post(line=f"{method} /mcp HTTP/1.1", body=b"", origin=origin))
    assert reply.status == 405


async def test_a_method_that_is_not_ascii_is_a_mismatch_even_if_the_body_agrees():
    async with served() as running:
        assert (await once(running, post(request("é")))).json["error"]["code"] == -32020
