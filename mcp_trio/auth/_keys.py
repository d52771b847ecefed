"""Signing keys. A key's own type decides its algorithms: a token's header never does."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from .._protocol import codec
from ._oauth_client import digest

# Smaller keys can be broken, and larger ones let a peer choose how long a check takes.
_RSA_BITS = range(2048, 8192 + 1)
_RSA_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
_CURVE_ALGORITHMS = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}
_HMAC_BYTES = {"HS256": 32, "HS384": 48, "HS512": 64}
_PEM_BLOCK = re.compile(rb"-----BEGIN .+?-----END [A-Z ]+-----", re.DOTALL)
_THUMBPRINT_MEMBERS = {
    "EC": ("crv", "kty", "x", "y"),
    "OKP": ("crv", "kty", "x"),
    "RSA": ("e", "kty", "n"),
}

ASYMMETRIC_ALGORITHMS = (*_CURVE_ALGORITHMS.values(), "EdDSA", *_RSA_ALGORITHMS)


@dataclass(frozen=True, slots=True)
class Key:
    """A key with the algorithms that it may be used for, best first."""

    material: Any = field(repr=False)
    algorithms: tuple[str, ...]
    id: str | None = None

    def sign(self, claims: dict[str, Any], algorithm: str) -> str:
        return jwt.encode(claims, self.material, algorithm, {"kid": self.id} if self.id else None)


def secret_key(secret: str | bytes) -> Key:
    data = secret.encode() if isinstance(secret, str) else secret
    if b"-----BEGIN" in data:
        raise ValueError("secret= is for an HMAC secret: give a PEM public key as keys=")
    algorithms = tuple(name for name, size in _HMAC_BYTES.items() if len(data) >= size)
    if not algorithms:
        raise ValueError(f"An HMAC secret must have at least 32 bytes, not {len(data)}")
    return Key(data, algorithms)


def private_key(pem: str | bytes, key_id: str | None = None) -> Key:
    data = pem.encode() if isinstance(pem, str) else pem
    try:
        material = serialization.load_pem_private_key(data, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise ValueError("A private key must be PEM text with no passphrase") from error
    return Key(material, _algorithms(material.public_key()), key_id)


def public_keys(source: str | bytes | Mapping[str, Any]) -> list[Key]:
    """The keys in PEM text, or in a JWK or JWK set as JSON text or a mapping."""
    if isinstance(source, Mapping):
        return key_set(source) if "keys" in source else [public_jwk(source)]
    data = source.encode() if isinstance(source, str) else source
    data = data.removeprefix(codec.BYTE_ORDER_MARK).strip()
    if data.startswith(b"{"):
        return public_keys(codec.decode(data))
    try:
        found = list(map(serialization.load_pem_public_key, _PEM_BLOCK.findall(data) or [data]))
    except (ValueError, UnsupportedAlgorithm) as error:
        raise ValueError("keys= takes a PEM public key, a JWK or a JWK set") from error
    return [Key(material, _algorithms(material)) for material in found]


def key_set(document: Mapping[str, Any]) -> list[Key]:
    """The public signing keys of a JWK set. Issuers list other kinds too, which are skipped."""
    members = document.get("keys")
    keys = []
    for member in members if isinstance(members, list) else ():
        try:
            keys.append(public_jwk(member))
        except ValueError:
            continue
    if not keys:
        raise ValueError("The JWK set has no public signing key that can be used")
    return keys


def public_jwk(jwk: Any) -> Key:
    if not isinstance(jwk, Mapping) or str(jwk.get("kty")) not in _THUMBPRINT_MEMBERS or "d" in jwk:
        raise ValueError("The JWK is not a public RSA, EC or OKP key")
    if jwk.get("use", "sig") != "sig":
        raise ValueError("The JWK is not for signatures")
    try:
        material = jwt.PyJWK(_required_members(jwk)).key
    except (jwt.PyJWTError, KeyError) as error:
        raise ValueError("The JWK is malformed") from error
    algorithms = tuple(name for name in _algorithms(material) if jwk.get("alg", name) == name)
    if not algorithms:
        raise ValueError("The JWK's alg is not a signature algorithm for its kind of key")
    return Key(material, algorithms, jwk.get("kid"))


def thumbprint(jwk: Mapping[str, Any]) -> str:
    """The RFC 7638 thumbprint of a JWK that `public_jwk` accepts."""
    return digest(codec.encode(_required_members(jwk)))


def _required_members(jwk: Mapping[str, Any]) -> dict[str, Any]:
    return {name: jwk[name] for name in _THUMBPRINT_MEMBERS[jwk["kty"]]}


def _algorithms(public: object) -> tuple[str, ...]:
    if isinstance(public, rsa.RSAPublicKey) and public.key_size in _RSA_BITS:
        return _RSA_ALGORITHMS
    if isinstance(public, ec.EllipticCurvePublicKey) and public.curve.name in _CURVE_ALGORITHMS:
        return (_CURVE_ALGORITHMS[public.curve.name],)
    if isinstance(public, ed25519.Ed25519PublicKey):
        return ("EdDSA",)
    raise ValueError("A key must be RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519")
