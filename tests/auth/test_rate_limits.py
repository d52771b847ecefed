import pytest
from trio.testing import MockClock

from mcp_trio import Http, RateLimit, RpcError, Server, connect
from mcp_trio.auth import FixedTokens, Principal
from tests.auth.support import SCHEMES, bearer, raw_call

RATE_LIMITED = -31429
TWO_A_MINUTE = RateLimit(2, period=60)


@pytest.fixture
def clock():
    return MockClock()


def limited(**limits):
    server = Server("limited", **limits)

    @server.tool
    async def whoami() -> None: ...

    @server.tool(rate_limit=RateLimit(1, period=10))
    async def costly() -> None: ...

    return server


async def refusal(server, subject, tool="whoami"):
    """The data of the error that a call gets, if it gets one."""
    async with connect(server, auth=Principal(subject)) as client:
        try:
            await client.call_tool(tool)
        except RpcError as error:
            return error.data if error.code == RATE_LIMITED else error
    return None


async def test_a_bucket_refills_evenly_and_says_when(clock):
    server = limited(rate_limit=TWO_A_MINUTE)
    assert [await refusal(server, "a") for _ in range(2)] == [None, None]
    clock.jump(15)
    assert await refusal(server, "a") == {
        "reason": "rate_limited",
        "retryAfterMs": 15_000,
        "limit": "caller",
    }
    assert await refusal(server, "b") is None
    clock.jump(15)
    assert await refusal(server, "a") is None


async def test_a_tools_own_limit_replaces_the_callers(clock):
    server = limited(rate_limit=TWO_A_MINUTE)
    assert await refusal(server, "a", "costly") is None
    assert (await refusal(server, "a", "costly"))["limit"] == "tool"
    assert await refusal(server, "b", "costly") is None
    assert [await refusal(server, "a") for _ in range(2)] == [None, None]


async def test_a_refusal_by_the_total_costs_the_caller_nothing(clock):
    server = limited(rate_limit=RateLimit(1, period=3600), total_rate_limit=RateLimit(1))
    assert await refusal(server, "a") is None
    assert (await refusal(server, "b"))["limit"] == "total"
    clock.jump(1)
    assert await refusal(server, "b") is None


async def test_the_table_of_callers_is_bounded(clock, monkeypatch):
    monkeypatch.setattr("mcp_trio._server.rate_limits._MAX_BUCKETS", 3)
    server = limited(rate_limit=RateLimit(1))
    assert [await refusal(server, subject) for subject in "abcda"] == [None] * 5
    assert await refusal(server, "d")


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("server", [{"rate_limit": TWO_A_MINUTE}], indirect=True)
async def test_a_principal_has_one_bucket_across_connections(serve, ran, scheme):
    url = await serve(FixedTokens({"one": "ci", "two": "ci"}), scheme)
    for _ in range(2):
        await raw_call(url, bearer("one"))
    async with connect(url, auth="two") as client:
        with pytest.raises(RpcError) as caught:
            await client.call_tool("whoami")
    assert (caught.value.code, caught.value.data["limit"]) == (RATE_LIMITED, "caller")
    assert len(ran) == 2


async def test_http_says_when_to_come_back(nursery, clock):
    running = await nursery.start(limited(rate_limit=TWO_A_MINUTE).serve, "http://127.0.0.1:0/mcp")
    replies = [await raw_call(running.urls[0], []) for _ in range(3)]
    assert [reply.status for reply in replies] == [200, 200, 429]
    assert replies[2].headers["retry-after"] == "30"
    assert replies[2].json()["error"]["code"] == RATE_LIMITED


@pytest.mark.parametrize(
    ("trusted", "first", "second", "same_caller"),
    [
        ([], "192.0.2.1", "192.0.2.2", True),
        (["10.0.0.0/8"], "192.0.2.1", "192.0.2.2", True),
        (["127.0.0.1"], "192.0.2.1", "192.0.2.2", False),
        (["127.0.0.1"], "192.0.2.1, 192.0.2.9", "192.0.2.2, 192.0.2.9", True),
        (["127.0.0.1", "10.0.0.0/8"], "192.0.2.1, 10.0.0.9", "192.0.2.2, 10.0.0.9", False),
        (["127.0.0.1"], "2001:db8::1", "2001:db8::2", True),
        (["127.0.0.1"], "2001:db8::1", "2001:db8:0:1::1", False),
        (["127.0.0.1"], "192.0.2.1", "::ffff:192.0.2.1", True),
    ],
)
async def test_only_a_trusted_proxy_says_who_the_caller_is(
    nursery, trusted, first, second, same_caller
):
    endpoint = Http("http://127.0.0.1:0/mcp", trusted_proxies=trusted)
    [url] = (await nursery.start(limited(rate_limit=RateLimit(1, 3600)).serve, endpoint)).urls
    replies = [await raw_call(url, [("x-forwarded-for", hops)]) for hops in (first, second)]
    assert [reply.status for reply in replies] == [200, 429 if same_caller else 200]


async def test_a_call_with_bad_arguments_pays_and_one_to_an_unknown_tool_does_not(clock):
    server = limited(rate_limit=RateLimit(1))
    assert (await refusal(server, "a", "unknown")).code == -32602
    async with connect(server, auth=Principal("a")) as client:
        assert (await client.call_tool("whoami", {"unknown": 1})).is_error
    assert (await refusal(server, "a"))["limit"] == "caller"
