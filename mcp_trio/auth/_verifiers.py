"""Verifiers: async callables that turn an access token into its `Principal`.

Each raises `InvalidToken` for a bad token, and `AuthError` when it cannot tell.
"""

import hashlib
import hmac
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, final

import jwt
import trio

from .._client.link import LinkOptions
from .._protocol.principal import Principal
from .._transports.credentials import clean_token
from .._transports.gate import InvalidToken, words
from ._discovery import discover_issuer
from ._errors import AuthError
from ._fetch import Fetcher, basic_authorization, require_secure
from ._keys import Key, key_set, public_keys, secret_key

logger = logging.getLogger("mcp_trio.auth")

# An issuer's clock may be this far ahead. Expiry is a deadline, and gets no leeway.
_CLOCK_SKEW_SECONDS = 60
# Keys are fetched again after this long, so that a withdrawn one stops working.
_KEYS_FRESH_SECONDS = 300
# The last keys stay in use for this long while the issuer cannot be reached.
_KEYS_GRACE_SECONDS = 3600
# Between fetches, however many tokens with unknown keys arrive.
_FETCH_INTERVAL_SECONDS = 10
# After a fetch whose caller hung up, which bounds how many it can start.
_RETRY_PAUSE_SECONDS = 0.5
# At once, since anyone can make us ask.
_MAX_INTROSPECTIONS = 64

KeySource = str | bytes | Mapping[str, Any]


class _ClaimsVerifier:
    """The checks on the claims of a token, however they were obtained."""

    def __init__(self, issuer: str, audience: str | Sequence[str]) -> None:
        self.issuer = issuer
        self.audiences = (audience,) if isinstance(audience, str) else tuple(audience)
        if not (issuer and self.audiences and all(self.audiences)):
            raise ValueError("A verifier needs both an issuer and an audience")
        self._accepted = {_normalize_audience(name) for name in self.audiences}

    def _principal(self, claims: dict[str, Any]) -> Principal:
        if claims.get("iss") != self.issuer:
            raise InvalidToken("The token is from another issuer")
        audience = claims.get("aud")
        named = audience if isinstance(audience, list) else [audience]
        if not any(
            isinstance(name, str) and _normalize_audience(name) in self._accepted for name in named
        ):
            raise InvalidToken(f"The token's audience is not {self.audiences[0]}")
        client_id = claims.get("client_id") or claims.get("azp") or claims.get("cid")
        subject = claims.get("sub") or client_id
        if not isinstance(subject, str) or not isinstance(client_id, str | None):
            raise InvalidToken("The token names no subject or client")
        try:
            scopes = {*words(claims.get("scope") or ()), *words(claims.get("scp") or ())}
            expires_at = None if claims.get("exp") is None else float(claims["exp"])
        except (TypeError, ValueError, OverflowError):
            raise InvalidToken("The token's scope or exp is malformed") from None
        return Principal(subject, self.issuer, client_id, scopes, expires_at, claims)


def _normalize_audience(audience: str) -> str:
    """Take out what clients differ on in a URL: the case of its origin, and a lone root slash."""
    scheme, separator, rest = audience.partition("://")
    host, _, path = rest.partition("/")
    return f"{scheme.lower()}://{host.lower()}/{path}" if separator else audience


@final
class JwtVerifier(_ClaimsVerifier):
    """Accepts JWTs that `issuer` signed for `audience`, and that have an expiry.

    The issuer's keys are found through its metadata and kept fresh, unless you give one of
    `jwks_url`, `keys` (PEM public keys, JWKs or JWK sets) and `secret` (for HMAC). `tls` and
    `proxy` are as for `connect`, and apply to fetching keys. If the call that is fetching them is
    cancelled, the next one that needs them fetches them.
    """

    cache_for = 60

    def __init__(
        self,
        issuer: str,
        audience: str | Sequence[str],
        *,
        jwks_url: str | None = None,
        keys: KeySource | Sequence[KeySource] | None = None,
        secret: str | bytes | None = None,
        tls: Any = None,
        proxy: Any = None,
    ) -> None:
        super().__init__(issuer, audience)
        if sum(source is not None for source in (jwks_url, keys, secret)) > 1:
            raise ValueError("Give only one of jwks_url=, keys= and secret=")
        self._keys: list[Key] = []
        self._published = None
        if secret is not None:
            self._keys = [secret_key(secret)]
        elif keys is not None:
            sources = [keys] if isinstance(keys, str | bytes | Mapping) else keys
            self._keys = [key for source in sources for key in public_keys(source)]
            if not self._keys:
                raise ValueError("keys= holds no key")
        else:
            require_secure(jwks_url or issuer)
            fetcher = Fetcher(LinkOptions(tls=tls, proxy=proxy))
            self._published = _PublishedKeys(issuer, jwks_url, fetcher)

    async def __call__(self, token: str) -> Principal:
        """The token's principal. Raises `InvalidToken`, or `AuthError` if it cannot tell."""
        try:
            header = jwt.get_unverified_header(token)
            published = self._published
            claims = _decode(token, header, await published.current() if published else self._keys)
            if claims is None and published:
                claims = _decode(token, header, await published.refreshed())
        except jwt.MissingRequiredClaimError as error:
            raise InvalidToken(f"The token has no {error.claim}") from None
        except jwt.ExpiredSignatureError:
            raise InvalidToken("The token has expired") from None
        except jwt.ImmatureSignatureError:
            raise InvalidToken("The token is not valid yet") from None
        except (jwt.PyJWTError, TypeError, OverflowError):
            raise InvalidToken("The token is not a well-formed JWT") from None
        if claims is None:
            raise InvalidToken("The token is not signed by one of the issuer's keys")
        return self._principal(claims)


def _decode(token: str, header: Mapping[str, Any], keys: list[Key]) -> dict[str, Any] | None:
    """The claims, or `None` if none of the keys signed them."""
    key_id = header.get("kid")
    for key in keys:
        if header.get("alg") in key.algorithms and (None in (key.id, key_id) or key.id == key_id):
            try:
                return jwt.decode(
                    token,
                    key.material,
                    key.algorithms,
                    {"require": ["exp", "iss", "aud"], "verify_aud": False},
                    leeway=_CLOCK_SKEW_SECONDS,
                )
            except jwt.InvalidSignatureError:
                continue
    return None


class _PublishedKeys:
    """An issuer's JWK set. The request that finds it out of date fetches it, one at a time."""

    def __init__(self, issuer: str, url: str | None, fetcher: Fetcher) -> None:
        self._issuer = issuer
        self._url = url
        self._fetcher = fetcher
        self._lock = trio.Lock()
        self._keys: list[Key] = []
        self._fetched_at = self._tried_at = -math.inf
        self._cut_short = False
        self._failure = ""

    async def current(self) -> list[Key]:
        # Callers who hang up must not keep old keys in use, by seeming to fetch new ones.
        can_rely_on_another = self._lock.locked() and not self._cut_short
        max_age = _KEYS_GRACE_SECONDS if can_rely_on_another else _KEYS_FRESH_SECONDS
        if _since(self._fetched_at) < max_age:
            return self._keys
        return await self.refreshed()

    async def refreshed(self) -> list[Key]:
        async with self._lock:
            if _since(self._tried_at) >= _FETCH_INTERVAL_SECONDS:
                if self._cut_short:
                    await trio.sleep(_RETRY_PAUSE_SECONDS)
                try:
                    with trio.move_on_after(_FETCH_INTERVAL_SECONDS):
                        await self._fetch()
                except trio.Cancelled:
                    self._cut_short = True
                    raise
                self._tried_at, self._cut_short = trio.current_time(), False
        if _since(self._fetched_at) >= _KEYS_GRACE_SECONDS:
            raise AuthError(f"Cannot get the keys of {self._issuer}: {self._failure}")
        return self._keys

    async def _fetch(self) -> None:
        self._failure = f"no answer in {_FETCH_INTERVAL_SECONDS} s"
        try:
            url = self._url or (await discover_issuer(self._fetcher, self._issuer)).url("jwks_uri")
            self._keys = key_set((await self._fetcher.get(url)).parse(dict[str, Any]))
        except (AuthError, ValueError) as error:
            self._failure = str(error)
            logger.warning("Cannot refresh the keys of %s: %s", self._issuer, error)
        else:
            self._fetched_at = trio.current_time()


def _since(then: float) -> float:
    """Each `trio.run` has a clock of its own, so a time that seems to be ahead was long ago."""
    return age if (age := trio.current_time() - then) >= 0 else math.inf


@final
class IntrospectionVerifier(_ClaimsVerifier):
    """Asks `issuer` about each token (RFC 7662), and accepts those that are for `audience`.

    The endpoint is found through the issuer's metadata unless you give `url`. A yes is reused for
    `cache_for` seconds, which is how long a revoked token can go on working.
    """

    def __init__(
        self,
        issuer: str,
        audience: str | Sequence[str],
        *,
        client_id: str,
        client_secret: str,
        url: str | None = None,
        cache_for: float = 10,
        tls: Any = None,
        proxy: Any = None,
    ) -> None:
        super().__init__(issuer, audience)
        require_secure(url or issuer)
        self.cache_for = cache_for
        self._url = url
        self._headers = basic_authorization(client_id, client_secret)
        self._fetcher = Fetcher(LinkOptions(tls=tls, proxy=proxy))
        self._limiter = trio.CapacityLimiter(_MAX_INTROSPECTIONS)

    async def __call__(self, token: str) -> Principal:
        """The token's principal. Raises `InvalidToken`, or `AuthError` if it cannot tell."""
        async with self._limiter:
            if self._url is None:
                metadata = await discover_issuer(self._fetcher, self.issuer)
                self._url = metadata.url("introspection_endpoint")
            form = {"token": token, "token_type_hint": "access_token"}
            answer = await self._fetcher.post_form(self._url, form, self._headers)
        claims = answer.parse(dict[str, Any])
        if claims.get("active") is not True:
            raise InvalidToken("The token is not active")
        if str(claims.get("token_type")).lower() in ("refresh", "refresh_token"):
            raise InvalidToken("The token is not an access token")
        claims = {name: value for name, value in claims.items() if value != token}
        return self._principal({"iss": self.issuer, **claims})


@final
class FixedTokens:
    """Accepts the tokens in a mapping, whose values are principals or just their subjects."""

    cache_for = math.inf

    def __init__(self, tokens: Mapping[str, Principal | str]) -> None:
        self._principals = [
            (_hash(clean_token(token)), Principal(who) if isinstance(who, str) else who)
            for token, who in tokens.items()
        ]

    async def __call__(self, token: str) -> Principal | None:
        """The token's principal, or `None` if it is not in the mapping."""
        given = _hash(token)
        # Every entry is compared, as a hash, so the time taken shows nothing about any token.
        matches = [who for known, who in self._principals if hmac.compare_digest(known, given)]
        return matches[0] if matches else None


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
