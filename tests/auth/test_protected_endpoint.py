import contextlib
import logging
import time

import pytest
import trio
import trio_websocket

from mcp_trio import Context, McpError, connect
from mcp_trio.auth import (
    Dpop,
    FixedTokens,
    IntrospectionVerifier,
    InvalidToken,
    JwtVerifier,
    Principal,
    ResourceServer,
)
from tests.auth.provider import (
    CLIENT_ID,
    CLIENT_SECRET,
    http,
    new_key,
    proof,
    public_jwk,
    thumbprint,
)
from tests.auth.support import SCHEMES, bearer, open_websocket, raw_call, web_form

WELL_KNOWN = "/.well-known/oauth-protected-resource"


def metadata_url(url):
    return web_form(url).replace("/mcp", f"{WELL_KNOWN}/mcp")


@pytest.mark.parametrize("scheme", ["http", "ws"])
async def test_the_challenge_leads_to_the_metadata(provider, protect, scheme):
    url = await protect(scheme, scopes="read list", dpop=Dpop())
    challenge = (await raw_call(url, [])).headers["www-authenticate"]
    assert challenge.count(f'resource_metadata="{metadata_url(url)}"') == 2
    assert challenge.startswith("Bearer ")
    document = (await http("GET", metadata_url(url))).json()
    assert "ES256" in document.pop("dpop_signing_alg_values_supported")
    assert document == {
        "resource": web_form(url),
        "authorization_servers": [provider.issuer],
        "bearer_methods_supported": ["header"],
        "scopes_supported": ["read", "list"],
        "dpop_bound_access_tokens_required": False,
    }
    assert (await http("POST", metadata_url(url))).status == 405


async def test_an_audience_that_is_a_url_is_the_public_address(provider, serve):
    public, key = "https://notes.example/api/mcp", new_key()
    url = await serve(ResourceServer(JwtVerifier(provider.issuer, public), dpop=Dpop()))
    challenge = (await raw_call(url, [])).headers["www-authenticate"]
    assert f'resource_metadata="https://notes.example{WELL_KNOWN}/api/mcp"' in challenge
    reply = await http("GET", url.replace("/mcp", f"{WELL_KNOWN}/api/mcp"))
    assert reply.json()["resource"] == public

    token = provider.token(aud=public, cnf={"jkt": thumbprint(public_jwk(key))})
    made = proof(key, "POST", "HTTPS://Notes.Example:443/api/mcp", token)
    assert (await raw_call(url, [("authorization", f"DPoP {token}"), ("dpop", made)])).status == 200


async def test_fixed_tokens_publish_no_metadata(serve):
    url = await serve(FixedTokens({"abc": "ci"}))
    assert (await raw_call(url, [])).headers["www-authenticate"] == 'Bearer realm="mcp"'
    assert (await http("GET", metadata_url(url))).status == 404


async def test_the_token_is_checked_before_the_body_arrives(protect):
    headers = [("content-type", "application/json"), *bearer("a.b.c")]
    with trio.fail_after(10):
        assert (await http("POST", await protect(), headers, length=1_000_000)).status == 401


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_a_handler_gets_the_principal_and_no_credential(provider, protect, server, scheme):
    seen = []

    @server.tool
    async def look(ctx: Context) -> None:
        seen.extend([ctx.principal, dict(ctx.headers), ctx.meta])

    url, key = await protect(scheme, dpop=Dpop()), new_key()
    token = provider.token(cnf={"jkt": thumbprint(public_jwk(key))})
    made = proof(key, "GET" if scheme == "ws" else "POST", web_form(url), token)
    await raw_call(url, [("authorization", f"DPoP {token}"), ("dpop", made)], "look")
    assert seen[0].identity == (provider.issuer, "user-1", None)
    assert "eyJ" not in repr(seen)


async def test_a_function_is_asked_about_every_request(serve):
    keys = {"abc": Principal("ci")}

    async def verify(token):
        if token == "old":
            raise InvalidToken(f'"{token}" was replaced\r\nx-injected: é')
        return keys.get(token)

    url = await serve(verify)
    assert (await raw_call(url, bearer("abc"))).status == 200
    keys.clear()
    assert (await raw_call(url, bearer("abc"))).status == 401
    refused = await raw_call(url, bearer("old"))
    assert (
        'error_description="?[token]? was replaced??x-injected: ?"'
        in refused.headers["www-authenticate"]
    )


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("token", ["hunter2", "truthy"])
async def test_a_verifier_that_fails_admits_nobody(serve, ran, caplog, scheme, token):
    async def verify(token):
        return {"truthy": True}[token]

    url = await serve(verify, scheme)
    with caplog.at_level(logging.ERROR):
        assert (await raw_call(url, bearer(token))).status == 503
    assert not ran
    assert "Traceback" in caplog.text
    assert "hunter2" not in caplog.text


async def test_a_remembered_token_still_expires(provider, protect, skip_time):
    url, headers = await protect(), bearer(provider.token(exp=time.time() + 30))
    assert (await raw_call(url, headers)).status == 200
    skip_time(30)
    assert (await raw_call(url, headers)).status == 401


async def test_a_revoked_token_stops_working_after_cache_for(provider, serve, skip_time):
    client = {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
    url = await serve(IntrospectionVerifier(provider.issuer, provider.AUDIENCE, **client))
    token = provider.token()
    for _ in range(3):
        assert (await raw_call(url, bearer(token))).status == 200
        provider.revoked.add(token)
    assert provider.count("/introspect") == 1
    skip_time(10)
    assert (await raw_call(url, bearer(token))).status == 401


async def test_required_dpop_refuses_a_bearer_token(provider, protect):
    reply = await raw_call(await protect(dpop=Dpop(required=True)), bearer(provider.token()))
    assert reply.status == 401
    assert reply.headers["www-authenticate"].startswith("DPoP ")


async def test_a_nonce_is_demanded_and_grows_stale(provider, protect, skip_time):
    url, key = await protect(dpop=Dpop(nonces=True)), new_key()
    token = provider.token(cnf={"jkt": thumbprint(public_jwk(key))})

    async def call(nonce):
        made = proof(key, "POST", url, token, nonce=nonce)
        return await raw_call(url, [("authorization", f"DPoP {token}"), ("dpop", made)])

    for wrong in None, "é", 5:
        refused = await call(wrong)
        assert 'error="use_dpop_nonce"' in refused.headers["www-authenticate"]
    assert (await call(refused.headers["dpop-nonce"])).status == 200
    skip_time(600)
    assert (await call(refused.headers["dpop-nonce"])).status == 401


async def test_a_full_replay_table_refuses_rather_than_forgets(provider, protect, monkeypatch):
    monkeypatch.setattr("mcp_trio._server.backend._MAX_USED_KEYS", 2)
    url, key = await protect(dpop=Dpop()), new_key()
    token = provider.token(cnf={"jkt": thumbprint(public_jwk(key))})
    calls = [
        [("authorization", f"DPoP {token}"), ("dpop", proof(key, "POST", url, token))]
        for _ in range(3)
    ]
    statuses = [(await raw_call(url, headers)).status for headers in [*calls, calls[0]]]
    assert statuses == [200, 200, 503, 401]


async def test_a_websocket_closes_when_its_token_expires(provider, protect, clock, skip_time):
    headers = bearer(provider.token(exp=time.time() + 5))
    async with open_websocket(await protect("ws"), headers) as websocket:
        await websocket.ping()
        skip_time(5)
        clock.jump(5)
        with trio.fail_after(10), pytest.raises(trio_websocket.ConnectionClosed):
            await websocket.get_message()
    assert websocket.closed.code == 1008


@pytest.mark.parametrize("scheme", ["http", "ws", "grpc"])
async def test_a_listen_stream_ends_when_its_token_expires(
    provider, protect, server, clock, skip_time, scheme
):
    async with connect(await protect(scheme), auth=provider.token(exp=time.time() + 5)) as client:
        events_seen = 0
        with trio.fail_after(15), contextlib.suppress(McpError):
            async with client.listen(tools=True) as events:
                server.remove_tool("whoami")
                async for _ in events:
                    events_seen += 1
                    skip_time(5)
                    clock.jump(5)
    assert events_seen == 1


@pytest.mark.parametrize(
    ("settings", "error"),
    [({"verifier": "a token"}, TypeError), ({"url": "notes.example"}, ValueError)],
)
def test_bad_settings_are_refused(settings, error):
    with pytest.raises(error):
        ResourceServer(**{"verifier": FixedTokens({})} | settings)


async def test_a_token_in_the_query_is_not_accepted(serve, ran):
    url = await serve(FixedTokens({"abc": "ci"}))
    assert (await raw_call(f"{url}?access_token=abc", [])).status == 401


async def test_a_remembered_token_still_needs_the_endpoints_scopes(provider, protect):
    url, headers = await protect(scopes=["read"]), bearer(provider.token(scope="other"))
    assert [(await raw_call(url, headers)).status for _ in range(2)] == [403, 403]


async def test_a_proof_is_remembered_for_as_long_as_it_would_be_accepted(
    provider, protect, clock, skip_time
):
    url, key = await protect(dpop=Dpop()), new_key()
    token = provider.token(cnf={"jkt": thumbprint(public_jwk(key))})
    made = proof(key, "POST", url, token, iat=time.time() + 50)
    headers = [("authorization", f"DPoP {token}"), ("dpop", made)]
    assert (await raw_call(url, headers)).status == 200
    skip_time(100)
    clock.jump(100)
    assert "used before" in (await raw_call(url, headers)).headers["www-authenticate"]


async def test_a_verifier_that_hangs_admits_nobody(serve, clock):
    async def verify(token):
        clock.jump(30)
        await trio.sleep(5)
        return Principal("late")

    assert (await raw_call(await serve(verify), bearer("abc"))).status == 503


async def test_the_oldest_remembered_token_makes_room(serve, monkeypatch):
    monkeypatch.setattr("mcp_trio._transports.gate._MAX_REMEMBERED_TOKENS", 2)
    asked = []

    async def verify(token):
        asked.append(token)
        return Principal(token)

    verify.cache_for = 60
    url = await serve(verify)
    for token in "abbca":
        await raw_call(url, bearer(token))
    assert "".join(asked) == "abca"


async def test_a_nonce_is_for_one_key(provider, protect):
    url, nonce = await protect(dpop=Dpop(nonces=True)), None
    for key in new_key(), new_key():
        token = provider.token(cnf={"jkt": thumbprint(public_jwk(key))})
        made = proof(key, "POST", url, token, nonce=nonce)
        refused = await raw_call(url, [("authorization", f"DPoP {token}"), ("dpop", made)])
        assert refused.status == 401
        nonce = refused.headers["dpop-nonce"]
