"""What the client sends over HTTP, and when it sends it again."""

import base64

import pytest
import trio

from mcp_trio import ConnectionLost, Diagnostics, InvalidResponse, Limits, RpcError, connect
from tests.client.scripted import EVENTS_HEAD, answer, calls_only, tool, tools_page

VERSION = "2026-07-28"
ROUTED = tool(
    properties={
        "region": {"type": "string", "x-mcp-header": "Region"},
        "place": {
            "type": "object",
            "properties": {"shard": {"type": "integer", "x-mcp-header": "Shard"}},
        },
    }
)


async def test_a_request_is_one_post_with_mirrored_headers(scripted):
    server = await scripted()
    async with connect(f"{server.url}?tenant=é") as client:
        result = await client.call_tool("wörk")
    assert result.content[0].text == "done"
    (request,) = server.requests
    assert (request.http_method, request.target) == ("POST", "/mcp?tenant=%C3%A9")
    assert request.headers.items() >= {
        ("host", f"127.0.0.1:{server.port}"),
        ("accept", "application/json, text/event-stream"),
        ("content-type", "application/json"),
        ("mcp-protocol-version", VERSION),
        ("mcp-method", "tools/call"),
        ("mcp-name", "=?base64?d8O2cms=?="),
    }


async def test_annotated_arguments_are_learnt_from_the_list(scripted):
    server = await scripted(calls_only(answer, ROUTED))
    async with connect(server.url) as client:
        await client.list_tools()
        await client.call_tool("work", {"region": "eu", "place": {"shard": 7}})
        await client.call_tool("work", {"region": None})
    full, bare = server.asked("tools/call")
    assert (full.headers["mcp-param-region"], full.headers["mcp-param-shard"]) == ("eu", "7")
    assert not [name for name in bare.headers if name.startswith("mcp-param")]


async def test_a_tool_with_an_invalid_annotation_is_dropped_with_a_warning(scripted, caplog):
    invalid = tool("invalid", {"a": {"type": "string", "x-mcp-header": "two words"}})
    server = await scripted(calls_only(answer, invalid, ROUTED))
    async with connect(server.url) as client:
        assert [listed.name for listed in await client.list_tools()] == ["work"]
    assert "invalid" in caplog.text
    assert "two words" in caplog.text


async def test_an_unsafe_integer_is_refused_before_sending(scripted):
    server = await scripted(calls_only(answer, ROUTED))
    async with connect(server.url) as client:
        await client.list_tools()
        with pytest.raises(ValueError, match=r"place\.shard"):
            await client.call_tool("work", {"place": {"shard": 2**53}})
    assert server.asked("tools/call") == []


async def test_a_header_mismatch_leads_to_a_new_list_and_one_retry(scripted):
    async def demand_region(request):
        await (
            request.answer() if "mcp-param-region" in request.headers else request.refuse(-32020)
        )

    server = await scripted(calls_only(demand_region, ROUTED))
    async with connect(server.url) as client:
        await client.call_tool("work", {"region": "eu"})
    assert [r.method for r in server.requests] == ["tools/call", "tools/list", "tools/call"]


async def test_the_list_after_a_mismatch_does_not_come_from_the_cache(scripted):
    pages = [tools_page(tool(), ttl=60_000), tools_page(ROUTED, ttl=60_000)]

    async def script(request):
        if request.method == "tools/list":
            await request.answer(pages.pop(0))
        else:
            await request.refuse(-32020)

    server = await scripted(script)
    async with connect(server.url) as client:
        await client.list_tools()
        with pytest.raises(RpcError) as caught:
            await client.call_tool("work", {"region": "eu"})
    assert (caught.value.code, caught.value.http_status) == (-32020, 400)
    assert [r.headers.get("mcp-param-region") for r in server.asked("tools/call")] == [None, "eu"]


@pytest.mark.parametrize(("supported", "requests"), [([VERSION], 2), (["2099-01-01"], 1)])
async def test_an_unsupported_version_is_retried_once_if_one_is_shared(
    scripted, supported, requests
):
    data = {"supported": supported, "requested": VERSION}
    server = await scripted(lambda request: request.refuse(-32022, data))
    async with connect(server.url) as client:
        with pytest.raises(RpcError) as caught:
            await client.call_tool("work")
    assert caught.value.code == -32022
    assert len(server.asked("tools/call")) == requests


async def test_a_call_has_its_own_headers_and_meta(scripted):
    server = await scripted()
    async with connect(server.url, headers={"X-Tenant": "a", "X-Key": " k\n"}) as client:
        await client.call_tool("work", headers={"x-TENANT": "b"}, meta={"traceparent": "00-1"})
        await client.call_tool("work")
    first, second = server.requests
    assert (first.headers["x-tenant"], second.headers["x-tenant"]) == ("b", "a")
    assert first.headers["x-key"] == "k"
    assert first.params["_meta"]["traceparent"] == "00-1"
    assert "traceparent" not in second.params["_meta"]


@pytest.mark.parametrize("value", ["secret\r\nx-admin: 1", "secret\0", "secret é", ["secret"]])
async def test_a_header_that_http_cannot_carry_is_refused_without_its_value(scripted, value):
    server = await scripted()
    async with connect(server.url) as client:
        with pytest.raises(ValueError, match="x-key") as caught:
            await client.call_tool("work", headers={"x-key": value})
    assert "secret" not in str(caught.value)
    assert server.streams == []


@pytest.mark.parametrize(
    "url", ["http://", "http://a b/", "http://127.0.0.1:99999/", "http://u:secret@127.0.0.1/"]
)
async def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(ValueError, match=r"(?i)url|port|host|address") as caught:
        async with connect(url):
            pass
    assert "secret" not in str(caught.value)


async def test_idle_connections_are_used_again(scripted, mock_clock):
    server = await scripted()
    async with connect(server.url) as client:
        for _ in range(3):
            async with trio.open_nursery() as nursery:
                for _ in range(4):
                    nursery.start_soon(client.call_tool, "work")
    assert len(server.requests) == 12
    assert len(server.streams) <= 4


async def test_connections_are_used_again_after_events_that_end_late(scripted, mock_clock):
    async def end_only_the_previous_stream(request):
        for previous in server.requests[-2:-1]:
            await previous.chunk(b"")
        await request.send(EVENTS_HEAD)
        await request.events(request.response())

    server = await scripted(end_only_the_previous_stream)
    async with connect(server.url) as client:
        for _ in range(6):
            await client.call_tool("work")
    assert len(server.streams) == 2


async def test_a_connection_that_servers_may_be_about_to_close_is_not_used(scripted, mock_clock):
    server = await scripted()
    async with connect(server.url) as client:
        for idle, connections in (0, 1), (3.5, 1), (4.5, 2):
            mock_clock.jump(idle)
            await client.call_tool("work")
            assert len(server.streams) == connections


@pytest.mark.parametrize("last_words", [None, b"HTTP/1.1 408 Timeout\r\ncontent-length: 0\r\n\r\n"])
async def test_an_idle_connection_that_closed_or_spoke_is_not_used(scripted, last_words):
    server = await scripted()
    async with connect(server.url) as client:
        await client.call_tool("work")
        (stream,) = server.streams
        await (stream.send_all(last_words) if last_words else stream.aclose())
        await client.call_tool("work")
    assert len(server.streams) == 2


async def test_a_connection_that_the_server_will_close_is_not_used(scripted):
    async def script(request):
        body = b'{"jsonrpc":"2.0","id":%d,"result":{"content":[]}}' % request.message["id"]
        await request.http(200, body, {"Content-Type": "Application/JSON", "Connection": "close"})

    server = await scripted(script)
    async with connect(server.url) as client:
        await client.call_tool("work")
        await client.call_tool("work")
    assert len(server.streams) == 2


async def test_only_a_safe_request_is_repeated_after_it_may_have_arrived(scripted):
    async def drop_each_second_request(request):
        if sum(earlier.stream is request.stream for earlier in server.requests) == 2:
            request.stream.close()
        else:
            await request.answer({"content": [], **tools_page()})

    server = await scripted(drop_each_second_request)
    async with connect(server.url) as client:
        await client.list_tools()
        assert await client.list_tools() == []
        with pytest.raises(ConnectionLost, match="no reply"):
            await client.call_tool("work")
    assert [r.method for r in server.requests] == ["tools/list"] * 3 + ["tools/call"]


@pytest.mark.parametrize("status", [307, 308])
async def test_a_redirect_within_the_origin_is_followed(scripted, status):
    async def script(request):
        moved = request.target == "/mcp"
        await (request.http(status, b"moved", {"location": "mcp/"}) if moved else request.answer())

    server = await scripted(script)
    diagnostics = Diagnostics()
    async with connect(server.url, auth="token") as client:
        await client.call_tool("work", diagnostics=diagnostics)
    first, second = server.requests
    assert (second.target, second.message, second.headers) == (
        "/mcp/",
        first.message,
        first.headers,
    )
    assert diagnostics.http_status == 200


@pytest.mark.parametrize(
    ("status", "location"),
    [
        (307, "{other}"),
        (308, "https://127.0.0.1:{port}/mcp"),
        (307, "//localhost:{port}/mcp"),
        (307, "http://[broken"),
        (303, "/elsewhere"),
    ],
)
async def test_other_redirects_are_not_followed(scripted, status, location):
    other = await scripted()
    server = await scripted(lambda request: request.http(status, headers={"location": location}))
    location = location.format(other=other.url, port=server.port)
    async with connect(server.url) as client:
        with pytest.raises(InvalidResponse, match="redirects to") as caught:
            await client.call_tool("work")
    assert caught.value.http_status == status
    assert (len(server.requests), len(server.streams), other.streams) == (1, 1, [])


async def test_a_loop_of_redirects_ends(scripted):
    server = await scripted(lambda request: request.http(307, headers={"location": "/mcp"}))
    async with connect(server.url) as client:
        with pytest.raises(InvalidResponse, match="more than 5 times"):
            await client.call_tool("work")
    assert len(server.requests) == 6


@pytest.mark.parametrize("value", ["=?base64?ZXU=?=", " eu", "eu\t", "a\r\nb", "é"])
async def test_a_value_that_a_header_would_change_is_wrapped(scripted, value):
    server = await scripted(calls_only(answer, ROUTED))
    async with connect(server.url) as client:
        await client.list_tools()
        await client.call_tool("work", {"region": value})
    wrapped = f"=?base64?{base64.b64encode(value.encode()).decode()}?="
    assert server.requests[-1].headers["mcp-param-region"] == wrapped


async def test_a_json_body_over_the_limit_is_not_asked_for_again(scripted, caplog):
    server = await scripted(lambda request: request.answer(tools_page(tool("x" * 2000))))
    async with connect(server.url, limits=Limits(max_message_bytes=2000)) as client:
        with pytest.raises(InvalidResponse, match="max_message_bytes"):
            await client.list_tools()
    assert (len(server.requests), "max_message_bytes" in caplog.text) == (1, True)


async def test_a_number_that_json_cannot_hold_is_refused_before_sending(scripted):
    server = await scripted()
    async with connect(server.url) as client:
        with pytest.raises(ValueError, match="NaN"):
            await client.call_tool("work", {"limit": float("nan")})
    assert server.requests == []
