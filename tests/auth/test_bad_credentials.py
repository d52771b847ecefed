import hmac
import json
import logging
import time

import jwt
import pytest

from mcp_trio.auth import Dpop
from tests.auth.provider import base64url, new_key, proof, public_jwk, public_pem, thumbprint
from tests.auth.support import SCHEMES, bearer, raw_call, web_form

NO_TOKEN = (401, None)
MALFORMED = (400, "invalid_request")
BAD_TOKEN = (401, "invalid_token")
BAD_PROOF = (401, "invalid_dpop_proof")


def signed_with_the_public_key(provider):
    parts = [{"alg": "HS256", "kid": "first"}, provider.claims(scope="read")]
    text = ".".join(base64url(json.dumps(part).encode()) for part in parts)
    signature = hmac.digest(public_pem(provider.keys["first"]), text.encode(), "sha256")
    return f"{text}.{base64url(signature)}"


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_no_bad_credential_reaches_a_handler(provider, protect, ran, scheme, caplog):
    caplog.set_level(logging.DEBUG, "mcp_trio")
    url = await protect(scheme, scopes=["read"], dpop=Dpop())
    key, method = new_key(), "GET" if scheme == "ws" else "POST"

    def token(**changes):
        return provider.token(**{"scope": "read"} | changes)

    def proved(token, key=key, method=method, url=url, **changes):
        made = proof(key, method, web_form(url), token, **changes)
        return [("authorization", f"DPoP {token}"), ("dpop", made)]

    good, bound = token(), token(cnf={"jkt": thumbprint(public_jwk(key))})
    used = proved(bound)
    for headers in bearer(good), [("authorization", f"bearer  {good}")], used:
        assert (await raw_call(url, headers)).status == 200
    assert len(ran) == 3
    ran.clear()

    claims = provider.claims(scope="read")
    private = jwt.algorithms.ECAlgorithm.to_jwk(key, as_dict=True)
    table = {
        "none": ([], NO_TOKEN),
        "empty": ([("authorization", "Bearer")], MALFORMED),
        "another scheme": ([("authorization", "Basic YTpi")], MALFORMED),
        "duplicated header": (bearer(good) * 2, MALFORMED),
        "not a JWT": (bearer("a.b.c"), BAD_TOKEN),
        "deeply nested": (bearer(f"{base64url(b'[' * 9000)}.e30.e30"), BAD_TOKEN),
        "expired": (bearer(token(exp=time.time() - 1)), BAD_TOKEN),
        "no exp": (bearer(token(exp=None)), BAD_TOKEN),
        "wrong audience": (bearer(token(aud="other")), BAD_TOKEN),
        "no audience": (bearer(token(aud=None)), BAD_TOKEN),
        "wrong issuer": (bearer(token(iss=provider.url)), BAD_TOKEN),
        "no issuer": (bearer(token(iss=None)), BAD_TOKEN),
        "another key": (bearer(jwt.encode(claims, key, "ES256", {"kid": "first"})), BAD_TOKEN),
        "alg none": (bearer(jwt.encode(claims, None, "none")), BAD_TOKEN),
        "public key as HMAC secret": (bearer(signed_with_the_public_key(provider)), BAD_TOKEN),
        "missing scope": (bearer(token(scope="other")), (403, "insufficient_scope")),
        "bound token as Bearer": (bearer(bound), BAD_TOKEN),
        "bound token as Bearer, with a proof": (bearer(bound) + proved(bound)[1:], BAD_TOKEN),
        "token bound to a certificate": (bearer(token(cnf={"x5t#S256": "abc"})), BAD_TOKEN),
        "unbound token as DPoP": (proved(good), BAD_TOKEN),
        "no proof": (used[:1], BAD_PROOF),
        "replayed proof": (used, BAD_PROOF),
        "duplicated proof": (proved(bound) + proved(bound)[1:], BAD_PROOF),
        "proof by another key": (proved(bound, key=new_key()), BAD_PROOF),
        "forged proof": (proved(bound, new_key(), header={"jwk": public_jwk(key)}), BAD_PROOF),
        "proof with a private key": (proved(bound, header={"jwk": private}), BAD_PROOF),
        "proof with a broken key": (proved(bound, header={"jwk": {"kty": "EC"}}), BAD_PROOF),
        "deeply nested proof": (
            [used[0], ("dpop", f"{base64url(b'[' * 9000)}.e30.e30")],
            BAD_PROOF,
        ),
        "proof of another type": (proved(bound, header={"typ": "JWT"}), BAD_PROOF),
        "proof for another method": (proved(bound, method="PUT"), BAD_PROOF),
        "proof for another URL": (proved(bound, url=f"{url}/other"), BAD_PROOF),
        "proof for another token": (proved(bound, ath="abc"), BAD_PROOF),
        "proof with no jti": (proved(bound, jti=None), BAD_PROOF),
        "proof with a list for exp": (proved(bound, exp=[]), BAD_PROOF),
        "old proof": (proved(bound, iat=time.time() - 61), BAD_PROOF),
        "proof from the future": (proved(bound, iat=time.time() + 600), BAD_PROOF),
    }
    for name, (headers, (status, error)) in table.items():
        reply = await raw_call(url, headers)
        challenge = reply.headers["www-authenticate"]
        assert reply.status == status, name
        assert f'error="{error}"' in challenge if error else "error=" not in challenge, name
        assert 'scope="read"' in challenge, name
        assert "eyJ" not in repr(reply), name
        assert not ran, name
    assert "eyJ" not in caplog.text


async def test_no_odd_value_in_a_proof_is_mistaken_for_an_outage(provider, protect, ran):
    url, key = await protect(dpop=Dpop()), new_key()
    token = provider.token(cnf={"jkt": thumbprint(public_jwk(key))})
    for odd in 5, 10**400, float("nan"), True, "", "\ud800", "http://[", [[]], {"a": {}}:
        proofs = [proof(key, "POST", url, token, header={"jwk": odd})]
        for name in "kty", "crv", "x", "alg", "use":
            proofs.append(proof(key, "POST", url, token, {"jwk": public_jwk(key) | {name: odd}}))
        proofs += [
            proof(key, "POST", url, token, **{name: odd}) for name in ("htm", "htu", "iat", "ath")
        ]
        for made in proofs:
            reply = await raw_call(url, [("authorization", f"DPoP {token}"), ("dpop", made)])
            assert 'error="invalid_dpop_proof"' in reply.headers["www-authenticate"], odd
    assert not ran
