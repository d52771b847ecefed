"""Where a server can, and cannot, lead a client."""

import socket

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_trio import McpError
from mcp_trio._client.link import LinkOptions
from mcp_trio.auth import AuthError, BrowserSignIn
from mcp_trio.auth._challenge import Challenge, parse_challenge
from tests.auth.provider import Provider, Site
from tests.auth.support import machine, whoami

WELL_KNOWN = "/.well-known/oauth-protected-resource"


class Resolver(trio.abc.HostnameResolver):
    def __init__(self, addresses):
        self.addresses = addresses

    async def getaddrinfo(self, host, port, *args, **kwargs):
        if not self.addresses:
            raise socket.gaierror("no such name")
        return [
            (
                socket.AF_INET6 if ":" in ip else socket.AF_INET,
                socket.SOCK_STREAM,
                6,
                "",
                (ip, port),
            )
            for ip in self.addresses
        ]

    async def getnameinfo(self, address, flags):
        raise NotImplementedError


class NoSockets(trio.abc.SocketFactory):
    """Counts the attempts to connect, none of which gets as far as having a socket."""

    attempts = 0

    def socket(self, *args, **kwargs):
        self.attempts += 1
        raise OSError("there is no network in this test")


async def would_connect(server_url, named, addresses=()):
    """Whether a challenge from `server_url` makes the client try to reach the URL that it names."""
    trio.socket.set_custom_socket_factory(sockets := NoSockets())
    trio.socket.set_custom_hostname_resolver(Resolver(addresses))
    attempt = BrowserSignIn().credentials_for(server_url, LinkOptions()).attempt("POST")
    with pytest.raises(AuthError):
        await attempt.should_retry(401, {"www-authenticate": f'Bearer resource_metadata="{named}"'})
    return sockets.attempts > 0


PUBLIC, PRIVATE, LOCAL = "https://notes.example/mcp", "https://10.0.0.1/mcp", "http://localhost/mcp"


@pytest.mark.parametrize(
    ("addresses", "allowed_for"),
    [
        (["1.2.3.4"], [PUBLIC, PRIVATE, LOCAL]),
        (["64:ff9b::102:304"], [PUBLIC, PRIVATE, LOCAL]),
        (["10.1.2.3"], [PRIVATE, LOCAL]),
        (["100.64.0.1"], [PRIVATE, LOCAL]),
        (["fd00::1"], [PRIVATE, LOCAL]),
        (["64:ff9b::a00:1"], [PRIVATE, LOCAL]),
        (["1.2.3.4", "192.168.0.1"], [PRIVATE, LOCAL]),
        (["127.0.0.2"], [LOCAL]),
        (["::1"], [LOCAL]),
        (["::ffff:127.0.0.1"], [LOCAL]),
        (["169.254.1.1"], []),
        (["fe80::1"], []),
        (["0.0.0.0"], []),
        (["224.0.0.1"], []),
    ],
    ids=str,
)
async def test_a_server_leads_nowhere_more_private_than_itself(addresses, allowed_for):
    for server_url in PUBLIC, PRIVATE, LOCAL:
        tried = await would_connect(server_url, "https://other.example/metadata", addresses)
        assert tried == (server_url in allowed_for), server_url


@pytest.mark.parametrize(
    "named",
    [
        "http://other.example/metadata",
        "https://user@other.example/metadata",
        "https://other.example:99999/",
        "ftp://other.example/metadata",
        "https://[/",
        "http://localhost/metadata",
        "https://10.1.2.3/metadata",
        "/metadata",
    ],
)
async def test_an_unsafe_url_is_not_connected_to(named):
    assert not await would_connect(PUBLIC, named, ["1.2.3.4"])


async def test_the_server_that_the_user_named_may_be_private():
    assert await would_connect(PUBLIC, "https://notes.example/metadata", ["10.1.2.3"])


@pytest.fixture
async def site(nursery, provider):
    """A server that refuses everyone. No name resolves, so only loopback can be reached."""
    trio.socket.set_custom_hostname_resolver(Resolver([]))
    site = await Site().start(nursery)
    site.document = {"resource": f"{site.url}/mcp", "authorization_servers": [provider.issuer]}
    site.routes = {"/mcp": (401, {}, {}), f"{WELL_KNOWN}/mcp": (200, site.document, {})}
    return site


async def refusal(site, flow):
    with pytest.raises(McpError) as caught:
        await whoami(f"{site.url}/mcp", flow)
    return str(caught.value)


@pytest.mark.parametrize("resource", ["https://notes.example/mcp", "{}/other", "{}/mc", "{}/mcp/x"])
async def test_a_server_cannot_ask_for_another_servers_token(site, provider, resource):
    site.document["resource"] = resource.format(site.url)
    assert "meant for" in await refusal(site, machine(provider))
    assert not provider.requests


async def test_a_secret_goes_only_to_its_own_issuer(site, provider, nursery):
    other = await Provider().start(nursery)
    site.document["authorization_servers"] = [other.issuer]
    assert f"these credentials are for {provider.issuer}" in await refusal(site, machine(provider))
    assert not other.requests


@pytest.mark.parametrize("suffix", ["/", "2"])
async def test_metadata_for_another_issuer_is_not_used(site, provider, suffix):
    provider.metadata["issuer"] += suffix
    assert "another issuer" in await refusal(site, machine(provider))
    assert not provider.grants


async def test_identifiers_are_kept_as_given_but_for_a_lone_root_slash(site, provider):
    provider.metadata["issuer"] = provider.url
    provider.routes["/.well-known/oauth-authorization-server"] = (200, provider.metadata, {})
    document = {"resource": site.url, "authorization_servers": [f"{provider.url}/"]}
    site.routes |= {
        f"{WELL_KNOWN}/mcp": (200, b"<!doctype html>", {}),
        WELL_KNOWN: (200, document, {}),
    }
    await refusal(site, machine(provider, issuer=provider.url))
    assert [grant["resource"] for grant in provider.grants] == [site.url]


async def test_a_redirect_takes_no_credential_elsewhere(site, provider, nursery):
    elsewhere = await Site().start(nursery)
    moved = (307, {}, {"location": f"{elsewhere.url}/"})

    async def move_if_signed_in(headers, body):
        return moved if "authorization" in headers else (401, {}, {})

    site.routes["/mcp"] = move_if_signed_in
    assert "307" in await refusal(site, machine(provider))
    provider.routes["/tenant/token"] = moved
    assert "307" in await refusal(site, machine(provider))
    assert not elsewhere.requests


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b" " * (2**20 + 1), "too large"),
        (b"[" * 100_000, "not valid"),
        ({"access_token": "a\r\nb: c"}, "cannot be sent"),
        ({"error": "slow_down"}, "slow_down"),
    ],
    ids=["large", "deep", "line break", "error with status 200"],
)
async def test_an_unfit_token_response_is_a_clear_error(site, provider, answer, message):
    provider.routes["/tenant/token"] = (200, answer, {})
    assert message in await refusal(site, machine(provider))


async def test_a_secret_is_not_sent_in_the_clear(site, provider):
    provider.metadata["token_endpoint"] = "http://issuer.example/token"
    assert "must use https" in await refusal(site, machine(provider))


async def test_a_server_with_no_metadata_needs_the_issuer_named(site, provider):
    del site.routes[f"{WELL_KNOWN}/mcp"]
    assert "issuer=" in await refusal(site, BrowserSignIn(open_browser=provider.browser))
    await refusal(site, machine(provider))
    assert provider.grants[0]["resource"] == f"{site.url}/mcp"


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ('bearer ERROR = invalid_token,scope="a  b"', Challenge("invalid_token", ("a", "b"))),
        ('Negotiate YWJj==, Basic scope="x", DPoP scope=a', Challenge(None, ("a",))),
        (r'Bearer realm="x\", scope=\"no", error_scope="no"', Challenge()),
        ("Bearer resource_metadata=https://a/b?c=d", Challenge(None, (), "https://a/b?c=d")),
        ('Bearer realm="a", DPoP error="use_dpop_nonce', Challenge("use_dpop_nonce")),
    ],
)
def test_challenges_are_read_as_servers_write_them(header, expected):
    assert parse_challenge(header) == expected


@settings(derandomize=True, deadline=None)
@given(st.text(' ,="\\abBearer'), st.text(st.characters(min_codepoint=32, max_codepoint=126)))
def test_a_quoted_value_comes_back_whatever_follows_it(rest, value):
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    assert parse_challenge(f'Bearer error="{escaped}"{rest}').error == value


async def test_a_flow_sends_no_token_in_the_clear():
    trio.socket.set_custom_socket_factory(sockets := NoSockets())
    trio.socket.set_custom_hostname_resolver(Resolver(["192.0.2.1"]))
    with pytest.raises((AuthError, ValueError), match="https"):
        await (
            BrowserSignIn()
            .credentials_for("http://notes.example/mcp", LinkOptions())
            .attempt("POST")
            .should_retry(401, {})
        )
    assert not sockets.attempts
