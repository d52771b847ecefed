import contextlib
import logging
import socket
from functools import partial
from urllib.parse import urlsplit

import pytest
import trio

from mcp_trio import CacheHint, Grpc, Http, McpError, Proxy, WebSocket, connect
from mcp_trio.auth import (
    AuthError,
    BrowserSignIn,
    ClientCredentials,
    Dpop,
    EnterpriseSignIn,
    FixedTokens,
    JwtVerifier,
    ResourceServer,
    WorkloadIdentity,
)
from tests.auth.provider import CLIENT_ID, CLIENT_SECRET, Provider, Site, private_pem, unverified
from tests.auth.support import SCHEMES, machine, whoami


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_a_bearer_token_is_taken_as_people_paste_it(serve, scheme):
    url = await serve(FixedTokens({"abc": "ci"}), scheme)
    assert await whoami(url, "abc") == await whoami(url, "Bearer abc\r\n") == "ci"


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_a_client_with_no_credentials_is_told_what_to_pass(serve, scheme, caplog):
    url = await serve(FixedTokens({"abc": "ci"}), scheme)
    with caplog.at_level(logging.WARNING), pytest.raises(McpError) as caught:
        await whoami(url, None)
    assert caught.value.http_status == 401
    assert "auth=" in caplog.text


async def test_a_token_that_cannot_be_sent_is_refused_without_being_shown():
    with pytest.raises(ValueError, match="bearer token") as caught:
        await whoami("http://127.0.0.1:1/mcp", "hunter2\r\nx-admin: yes")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
async def test_a_secret_is_sent_as_the_issuer_wants_it(provider, protect, method):
    provider.metadata["token_endpoint_auth_methods_supported"] = [method]
    url = await protect(scopes=["read"])
    assert await whoami(url, machine(provider)) == "user-1"
    [grant] = provider.grants
    assert (grant["resource"], grant["scope"]) == (url, "read")
    assert ("client_secret" in grant) == (method == "client_secret_post")


async def test_a_client_can_sign_with_a_private_key(provider, protect, ran):
    key = private_pem(provider.client_key)
    await whoami(await protect(), machine(provider, client_secret=None, private_key=key))
    assert ran[0].client_id == CLIENT_ID


async def test_the_issuers_refusal_is_one_clear_error(provider, protect):
    with pytest.raises(AuthError, match="Who") as caught:
        await whoami(await protect(), machine(provider, client_secret="wrong"))
    assert caught.value.error == "invalid_client"
    assert str(caught.value).isprintable()
    assert len(provider.grants) == 1


async def test_the_proxy_carries_requests_to_the_issuer_too(provider, protect, nursery):
    url, tunnels = await protect(), set()

    async def pump(source, sink):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in source:
                await sink.send_all(data)
            await sink.send_eof()

    async def tunnel(client):
        port = int((await client.receive_some()).split()[1].partition(b":")[2])
        tunnels.add(port)
        async with await trio.open_tcp_stream("127.0.0.1", port) as target:
            await client.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
            async with trio.open_nursery() as both:
                both.start_soon(pump, client, target)
                both.start_soon(pump, target, client)

    [listener] = await nursery.start(partial(trio.serve_tcp, tunnel, 0, host="127.0.0.1"))
    proxy = Proxy(f"http://127.0.0.1:{listener.socket.getsockname()[1]}", loopback=True)
    await whoami(url, machine(provider), proxy=proxy)
    assert tunnels == {urlsplit(url).port, urlsplit(provider.url).port}


async def test_tls_settings_apply_to_the_issuer_too(serve, secure_provider):
    provider, tls = secure_provider
    url = await serve(JwtVerifier(provider.issuer, provider.AUDIENCE, tls=tls))
    assert await whoami(url, machine(provider), tls=tls) == "user-1"
    with pytest.raises(AuthError, match="TLS"):
        await whoami(url, machine(provider))


async def test_a_workloads_file_is_read_for_each_grant(provider, protect, tmp_path, skip_time):
    (path := tmp_path / "token").write_text("first\n")
    flow = WorkloadIdentity(issuer=provider.issuer, token=path)
    async with connect(await protect(), auth=flow) as client:
        await client.call_tool("whoami")
        path.write_text("second\n")
        skip_time(3590)
        await client.call_tool("whoami")
    assert [grant["assertion"] for grant in provider.grants] == ["first", "second"]


async def test_an_id_token_goes_only_to_the_identity_provider(provider, protect, nursery):
    idp = await Provider().start(nursery)

    async def id_token():
        return "the-id-token"

    flow = EnterpriseSignIn(
        issuer=provider.issuer,
        client_id=CLIENT_ID,
        client_secret=CLIENT_SECRET,
        idp_issuer=idp.issuer,
        idp_client_id=CLIENT_ID,
        idp_client_secret=CLIENT_SECRET,
        id_token=id_token,
    )
    await whoami(url := await protect(), flow)
    [exchange], [grant] = idp.grants, provider.grants
    assert exchange["subject_token"] == "the-id-token"
    assert (exchange["audience"], exchange["resource"]) == (provider.issuer, url)
    assert grant["assertion"] == idp.issued[0]
    assert "the-id-token" not in repr(provider.requests)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("nonces", [False, True])
async def test_a_flow_uses_dpop_when_the_server_insists(provider, protect, ran, scheme, nonces):
    provider.dpop_nonce = "from-the-issuer" if nonces else None
    url = await protect(scheme, dpop=Dpop(required=True, nonces=nonces))
    async with connect(url, auth=machine(provider)) as client:
        await client.call_tool("whoami")
        await client.call_tool("whoami")
    assert [list(principal.claims["cnf"]) for principal in ran] == [["jkt"]] * 2
    assert len(provider.grants) == 1


async def test_one_token_serves_every_transport_on_a_port(provider, server, nursery):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        origin = f"127.0.0.1:{probe.getsockname()[1]}"
    verifier = JwtVerifier(provider.issuer, provider.AUDIENCE)
    auth = ResourceServer(verifier, url=f"http://{origin}/mcp", dpop=Dpop(required=True))
    running = await nursery.start(
        server.serve,
        Http(f"http://{origin}/mcp", auth=auth),
        WebSocket(f"ws://{origin}/mcp", auth=auth),
        Grpc(f"grpc://{origin}", auth=auth),
    )
    flow = machine(provider)
    assert [await whoami(url, flow) for url in running.urls] == ["user-1"] * 3
    assert len(provider.grants) == 1


async def test_dpop_can_be_asked_for(provider, protect, ran):
    url = await protect(dpop=Dpop())
    await whoami(url, machine(provider))
    await whoami(url, machine(provider, dpop=True))
    assert ["cnf" in principal.claims for principal in ran] == [False, True]


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_a_missing_scope_is_added_to_the_others(provider, protect, scheme):
    async with connect(await protect(scheme, scopes=["read"]), auth=machine(provider)) as client:
        assert (await client.call_tool("erase")).content[0].text == "erased"
    assert [grant["scope"] for grant in provider.grants] == ["read", "read write"]


async def test_a_scope_that_is_withheld_is_asked_for_once(provider, protect):
    provider.withheld = {"write"}
    async with connect(await protect(), auth=machine(provider)) as client:
        for _ in range(3):
            with pytest.raises(McpError, match="write") as caught:
                await client.call_tool("erase")
            assert caught.value.http_status == 403
        await client.call_tool("whoami")
    assert len(provider.grants) == 2


async def test_a_server_that_refuses_every_token_is_not_tried_for_ever(provider, serve):
    url = await serve(JwtVerifier(provider.issuer, "another audience"))
    with pytest.raises(McpError, match="audience") as caught:
        await whoami(url, machine(provider))
    assert caught.value.http_status == 401
    assert len(provider.grants) == 1


async def test_an_outage_at_the_issuer_costs_nothing_until_expiry(provider, protect, skip_time):
    async with connect(await protect(), auth=machine(provider)) as client:
        await client.call_tool("whoami")
        working, provider.routes["/tenant/token"] = provider.routes["/tenant/token"], (503, {}, {})
        skip_time(3570)
        for _ in range(3):
            await client.call_tool("whoami")
        assert provider.count("/tenant/token") == 2
        skip_time(60)
        with pytest.raises(AuthError, match="503"):
            await client.call_tool("whoami")
        provider.routes["/tenant/token"] = working
        await client.call_tool("whoami")


async def test_parallel_refusals_share_one_refresh(provider, serve):
    verify = JwtVerifier(provider.issuer, provider.AUDIENCE)

    async def unless_revoked(token):
        return None if token in provider.revoked else await verify(token)

    url = await serve(ResourceServer(unless_revoked, authorization_servers=[provider.issuer]))
    async with connect(url, auth=BrowserSignIn(open_browser=provider.browser)) as client:
        for _ in range(3):
            async with trio.open_nursery() as nursery:
                for _ in range(10):
                    nursery.start_soon(client.call_tool, "whoami")
            provider.revoked.update(provider.issued)
    assert provider.grant_types == ["authorization_code", "refresh_token", "refresh_token"]


async def test_an_open_stream_does_not_hold_up_a_refresh(provider, protect, skip_time):
    async with connect(await protect(), auth=machine(provider)) as client:
        async with client.listen(tools=True):
            skip_time(3570)
            await client.call_tool("whoami", timeout=10)
    assert len(provider.grants) == 2


@pytest.mark.parametrize("server", [{"cache": CacheHint(ttl=60)}], indirect=True)
async def test_a_private_list_is_not_reused_with_another_token(provider, protect):
    async with connect(await protect(), auth=machine(provider)) as client:
        for _ in range(2):
            assert [tool.name for tool in await client.list_tools()] == ["whoami"]
        await client.call_tool("erase")
        assert {tool.name for tool in await client.list_tools()} == {"whoami", "erase"}


@pytest.mark.parametrize(
    ("flow", "settings", "message"),
    [
        (ClientCredentials, {"client_id": "a", "client_secret": "b"}, "needs issuer="),
        (BrowserSignIn, {"client_id": "a"}, "needs issuer="),
        (WorkloadIdentity, {"token": "a"}, "needs issuer="),
        (WorkloadIdentity, {"token": "a", "issuer": "http://issuer.example"}, "must use https"),
        (ClientCredentials, {"issuer": "https://issuer.example", "client_id": "a"}, "a secret"),
        (BrowserSignIn, {"redirect_uri": "http://app.example/back"}, "must use https"),
        (BrowserSignIn, {"client_metadata_url": "https://app.example"}, "with a path"),
        (BrowserSignIn, {"private_key": "not a key"}, "PEM"),
    ],
)
def test_unsafe_settings_are_refused(flow, settings, message):
    with pytest.raises(ValueError, match=message):
        flow(**settings)


def test_a_flow_does_not_show_its_secrets():
    flow = WorkloadIdentity(
        issuer="https://issuer.example", client_id="a", client_secret="hunter2", token="hunter2"
    )
    assert "hunter2" not in repr(flow)


async def test_a_proof_names_the_url_that_it_is_sent_to(provider, nursery):
    site = await Site().start(nursery)

    async def moved(headers, body):
        return (307, {}, {"location": "/new/"}) if "dpop" in headers else (401, {}, {})

    site.routes = {"/old/": moved, "/new/": (500, {}, {})}
    with pytest.raises(McpError):
        await whoami(f"{site.url}/old/", machine(provider, dpop=True))
    sent = [(path, headers["dpop"]) for path, headers, _ in site.requests if "dpop" in headers]
    assert [path for path, _ in sent] == ["/old/", "/new/"]
    assert all(unverified(proof)["htu"] == site.url + path for path, proof in sent)
