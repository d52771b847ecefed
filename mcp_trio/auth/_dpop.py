"""DPoP (RFC 9449): tokens that work only with a proof, signed by their owner for each request."""

import hmac
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, final

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm

from .._server.engine import Engine
from .._transports.credentials import canonical
from .._transports.gate import InvalidProof
from .._transports.guard import Head
from ._keys import ASYMMETRIC_ALGORITHMS, private_key, public_jwk, thumbprint
from ._oauth_client import digest

_PROOF_TYPE = "dpop+jwt"
# A nonce is good until the end of the period after its own.
_NONCE_SECONDS = 300


@final
@dataclass(frozen=True, kw_only=True)
class Dpop:
    """A server's DPoP settings. Whatever they are, a proof is accepted only once."""

    required: bool = False
    """Whether to refuse bearer tokens."""
    nonces: bool = False
    """Whether a proof must hold a nonce from this server, so that none can be made in advance."""
    max_age: float = 60
    """The seconds by which the time in a proof may differ from this server's."""

    algorithms: ClassVar[tuple[str, ...]] = ASYMMETRIC_ALGORITHMS

    async def check(
        self, head: Head, urls: Collection[str], token: str, bound_key: str, engine: Engine
    ) -> None:
        """Refuse a request that has no fresh proof. This is for the endpoint to call."""
        claims = _signed_claims(head.headers.get("dpop", ""), bound_key)
        if claims["htm"] != head.method or not _names_one_of(claims["htu"], urls):
            raise InvalidProof("The proof is for another method or URL")
        if claims["ath"] != digest(token.encode()):
            raise InvalidProof("The proof is for another token")
        now, made = time.time(), claims["iat"]
        if not (isinstance(made, int | float) and now - self.max_age < made < now + self.max_age):
            raise InvalidProof(f"The proof's iat is over {self.max_age} s from the server's time")
        if self.nonces:
            secret, period = engine.derive_key("dpop-nonce"), int(now // _NONCE_SECONDS)
            # The next period's is for a replica whose clock is a little ahead.
            nonces = [_nonce(secret, period + offset, bound_key) for offset in (0, -1, 1)]
            given = ascii(claims.get("nonce"))
            if not any(hmac.compare_digest(given, ascii(nonce)) for nonce in nonces):
                raise InvalidProof("The proof needs the nonce in the DPoP-Nonce header", nonces[0])
        name = digest(f"{bound_key} {claims['jti']!a}".encode())
        if not await engine.backend.first_use(f"dpop:{name}", made + self.max_age - now + 1, made):
            raise InvalidProof("The proof has been used before")


def _signed_claims(proof: str, bound_key: str) -> dict[str, Any]:
    if not proof or "," in proof:
        raise InvalidProof("Send exactly one DPoP header")
    try:
        header = jwt.get_unverified_header(proof)
        key = public_jwk(header.get("jwk"))
        if header.get("typ") != _PROOF_TYPE:
            raise InvalidProof(f"The proof's typ must be {_PROOF_TYPE}")
        if thumbprint(header["jwk"]) != bound_key:
            raise InvalidProof("The token is bound to another key")
        required = ["jti", "htm", "htu", "iat", "ath"]
        return jwt.decode(
            proof, key.material, key.algorithms, {"require": required, "verify_iat": False}
        )
    except jwt.MissingRequiredClaimError as error:
        raise InvalidProof(f"The proof has no {error.claim}") from None
    except (jwt.PyJWTError, ValueError, TypeError, OverflowError):
        raise InvalidProof("The proof is not a JWT signed by the public key in it") from None


def _names_one_of(url: object, urls: Collection[str]) -> bool:
    try:
        return isinstance(url, str) and canonical(url) in urls
    except ValueError:
        return False


def _nonce(secret: bytes, period: int, bound_key: str) -> str:
    return hmac.digest(secret, f"{period} {bound_key}".encode(), "sha256")[:16].hex()


class Prover:
    """A client's key. `pem` is stored with the tokens that are bound to it."""

    def __init__(self, pem: str | None = None) -> None:
        self.pem = pem or _generate_key()
        self._key = private_key(self.pem).material
        jwk = ECAlgorithm.to_jwk(self._key.public_key(), as_dict=True)
        self._header = {"typ": _PROOF_TYPE, "jwk": jwk}

    def proof(self, method: str, url: str, nonce: str | None, token: str | None = None) -> str:
        claims = {
            "jti": secrets.token_urlsafe(16),
            "htm": method,
            "htu": url.partition("?")[0],
            "iat": int(time.time()),
        }
        if nonce:
            claims["nonce"] = nonce
        if token:
            claims["ath"] = digest(token.encode())
        return jwt.encode(claims, self._key, "ES256", self._header)


def _generate_key() -> str:
    key = ec.generate_private_key(ec.SECP256R1())
    form = serialization.PrivateFormat.PKCS8
    return key.private_bytes(
        serialization.Encoding.PEM, form, serialization.NoEncryption()
    ).decode()
