import json
import logging
import time

import jwt
import pytest
import trio
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa

from mcp_trio.auth import (
    AuthError,
    FixedTokens,
    IntrospectionVerifier,
    InvalidToken,
    JwtVerifier,
    Principal,
)
from tests.auth.provider import (
    CLIENT_ID,
    CLIENT_SECRET,
    Provider,
    new_key,
    private_pem,
    public_jwk,
    public_pem,
)

AUDIENCE = Provider.AUDIENCE
KEY = new_key()


def signed(key=KEY, algorithm="ES256", **changes):
    claims = {"iss": "issuer", "aud": "api", "sub": "user-1", "exp": time.time() + 60}
    return jwt.encode(claims | changes, key, algorithm)


def verifier(audience="api"):
    return JwtVerifier("issuer", audience, keys=public_pem(KEY))


@pytest.mark.parametrize("algorithm", ["RS256", "PS512", "ES256", "EdDSA"])
async def test_a_pem_key_verifies_each_algorithm_of_its_kind(algorithm):
    makers = {"ES256": new_key, "EdDSA": ed25519.Ed25519PrivateKey.generate}
    key = makers.get(algorithm, lambda: rsa.generate_private_key(65537, 2048))()
    verify = JwtVerifier("issuer", "api", keys=[public_pem(new_key()), public_pem(key)])
    assert (await verify(signed(key, algorithm))).subject == "user-1"


@pytest.mark.parametrize(
    "keys",
    [
        public_jwk(KEY),
        {"keys": [public_jwk(KEY)]},
        "\ufeff" + json.dumps({"keys": [public_jwk(KEY)]}),
        public_pem(KEY).decode().replace("\n", "\r\n"),
    ],
    ids=["jwk", "set", "text with a byte order mark", "pem with crlf"],
)
async def test_keys_are_taken_as_people_have_them(keys):
    assert await JwtVerifier("issuer", "api", keys=keys)(signed())


async def test_a_secret_verifies_only_hmac():
    verify = JwtVerifier("issuer", "api", secret="s" * 32)
    assert await verify(signed("s" * 32, "HS256"))
    for token in signed("t" * 32, "HS256"), signed():
        with pytest.raises(InvalidToken, match="not signed"):
            await verify(token)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"secret": "short"}, "at least 32 bytes"),
        ({"secret": public_pem(KEY)}, "as keys="),
        ({"keys": private_pem(KEY)}, "PEM public key"),
        ({"keys": {"keys": []}}, "no public signing key"),
        ({"keys": []}, "no key"),
        ({"keys": public_pem(rsa.generate_private_key(65537, 1024))}, "2048"),
        ({"keys": public_pem(KEY), "secret": "s" * 32}, "only one"),
        ({"jwks_url": "http://keys.example/"}, "must use https"),
        ({"audience": ""}, "an audience"),
    ],
)
def test_unsafe_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        JwtVerifier(**{"issuer": "https://issuer.example", "audience": "api"} | settings)


@pytest.mark.parametrize(
    "claims",
    [{"scope": "a b"}, {"scp": ["a", "b"]}, {"scp": "a b"}, {"scope": ["a"], "scp": "b"}],
    ids=str,
)
async def test_the_principal_comes_from_the_claims(claims):
    expiry = int(time.time()) + 60
    principal = await verifier()(signed(azp="app", exp=expiry, team="blue", **claims))
    assert principal == Principal("user-1", "issuer", "app", {"a", "b"}, expiry)
    assert principal.claims["team"] == "blue"


@pytest.mark.parametrize(
    ("audience", "accepted"),
    [
        ("HTTPS://Notes.Example/mcp", True),
        (["other", "https://root.example/"], True),
        ("https://notes.example/MCP", False),
        ("https://notes.example/mcp/more", False),
        ("https://notes.example", False),
        ([], False),
        ({"https://notes.example/mcp": 1}, False),
    ],
)
async def test_an_audience_may_differ_only_in_the_case_of_its_origin(audience, accepted):
    verify = verifier(["https://notes.example/mcp", "https://root.example"])
    if accepted:
        assert await verify(signed(aud=audience))
    else:
        with pytest.raises(InvalidToken, match="aud"):
            await verify(signed(aud=audience))


@pytest.mark.parametrize(
    "claims",
    [{"exp": "soon"}, {"exp": [1]}, {"exp": 10**400}, {"nbf": 2**40}, {"sub": 5}, {"scope": 5}],
    ids=lambda claims: str(claims)[:20],
)
async def test_odd_claims_are_refused(claims):
    with pytest.raises(InvalidToken):
        await verifier()(signed(**claims))


async def test_an_issuer_whose_clock_is_a_little_ahead_is_believed():
    assert await verifier()(signed(iat=time.time() + 20, nbf=time.time() + 20))


async def test_parallel_requests_share_one_fetch_of_the_keys(provider):
    verify = JwtVerifier(provider.issuer, AUDIENCE)
    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(verify, provider.token())
    assert provider.count("/keys") == 1


async def test_a_new_key_is_fetched_at_a_bounded_rate(provider, clock):
    verify = JwtVerifier(provider.issuer, AUDIENCE)
    await verify(provider.token())
    provider.keys["second"] = new_key()
    for _ in range(5):
        with pytest.raises(InvalidToken):
            await verify(provider.token())
    assert provider.count("/keys") == 1
    clock.jump(10)
    assert await verify(provider.token())
    assert provider.count("/keys") == 2


async def test_a_withdrawn_key_stops_working(provider, clock):
    verify = JwtVerifier(provider.issuer, AUDIENCE, jwks_url=f"{provider.url}/keys")
    await verify(token := provider.token())
    provider.keys = {"second": new_key()}
    clock.jump(300)
    with pytest.raises(InvalidToken):
        await verify(token)


async def test_known_keys_outlast_an_outage_for_an_hour(provider, clock, caplog):
    verify = JwtVerifier(provider.issuer, AUDIENCE)
    await verify(token := provider.token())
    provider.routes["/keys"] = (500, {}, {})
    clock.jump(3000)
    with caplog.at_level(logging.WARNING):
        assert await verify(token)
    assert "HTTP 500" in caplog.text
    clock.jump(600)
    with pytest.raises(AuthError, match="HTTP 500"):
        await verify(token)


async def test_a_slow_fetch_holds_up_no_token_with_a_known_key(provider, clock, nursery):
    verify = JwtVerifier(provider.issuer, AUDIENCE)
    await verify(token := provider.token())
    asked, answer, keys = trio.Event(), trio.Event(), provider.routes["/keys"]

    async def slow(headers, body):
        asked.set()
        await answer.wait()
        return await keys(headers, body)

    provider.routes["/keys"] = slow
    clock.jump(300)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(verify, token)
        await asked.wait()
        with trio.fail_after(5):
            assert await verify(token)
        answer.set()


async def test_tls_settings_apply_to_fetching_keys(secure_provider):
    provider, tls = secure_provider
    assert await JwtVerifier(provider.issuer, AUDIENCE, tls=tls)(provider.token())
    with pytest.raises(AuthError, match="TLS"):
        await JwtVerifier(provider.issuer, AUDIENCE)(provider.token())


def introspection(provider, secret=CLIENT_SECRET):
    return IntrospectionVerifier(
        provider.issuer, AUDIENCE, client_id=CLIENT_ID, client_secret=secret
    )


async def test_introspection_gives_a_principal_without_the_token(provider):
    principal = await introspection(provider)(token := provider.token(scope="read", iss=None))
    assert (principal.issuer, principal.scopes) == (provider.issuer, {"read"})
    assert token not in repr(principal)


@pytest.mark.parametrize(
    "claims",
    [
        {"active": False},
        {"active": "false"},
        {"aud": None},
        {"aud": "other"},
        {"iss": "other"},
        {"token_type": "refresh_token"},
    ],
    ids=str,
)
async def test_introspection_refuses_tokens_that_are_not_for_us(provider, claims):
    with pytest.raises(InvalidToken):
        await introspection(provider)(provider.token(**claims))


async def test_our_own_wrong_secret_is_not_blamed_on_the_token(provider):
    with pytest.raises(AuthError, match="invalid_client"):
        await introspection(provider, "wrong")(provider.token())


async def test_fixed_tokens_match_exactly():
    admin = Principal("admin", scopes={"write"})
    verify = FixedTokens({"first\r\n": "ci", "second": admin})
    assert [await verify(token) for token in ("first", "second", "firs", "First")] == [
        Principal("ci"),
        admin,
        None,
        None,
    ]
    with pytest.raises(ValueError, match="not empty"):
        FixedTokens({"": "anyone"})


async def test_every_key_in_a_pem_file_counts():
    keys = b"# ours\n" + public_pem(new_key()) + public_pem(KEY)
    assert await JwtVerifier("issuer", "api", keys=keys)(signed())


async def test_a_caller_who_hangs_up_neither_waits_for_the_keys_nor_keeps_them_away(
    provider, clock
):
    verify = JwtVerifier(provider.issuer, AUDIENCE)
    await verify(token := provider.token())
    provider.keys, keys = {"second": new_key()}, provider.routes["/keys"]

    async def silent(headers, body):
        provider.routes["/keys"] = keys
        scope.cancel()
        await trio.sleep_forever()

    provider.routes["/keys"] = silent
    clock.jump(300)
    with trio.fail_after(5), trio.CancelScope() as scope:
        await verify(token)
    assert scope.cancelled_caught
    assert await verify(provider.token())


@pytest.mark.parametrize(
    ("claims", "reason"), [({"sub": ""}, "no subject"), ({"exp": 1}, "expired")]
)
async def test_a_token_of_nobody_or_of_long_ago_is_refused(claims, reason):
    with pytest.raises(InvalidToken, match=reason):
        await verifier()(signed(**claims))
