"""One link's tokens: presenting them, and getting new ones when they run out or are refused.

A request with a good token takes no lock. Requests that need a new one queue on a lock, and all get
the outcome of the first, whether that is a token or a failure. A token is only ever looked up by an
issuer and a resource that the server's own metadata has just confirmed, so it reaches no other.
"""

from __future__ import annotations

import math
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import trio

from .._client.link import LinkOptions
from .._nursery import open_background
from .._protocol.errors import quoted
from .._transports.credentials import PauseTimeout, canonical
from ._challenge import Challenge, parse_challenge
from ._discovery import discover_issuer, discover_resource, same_issuer
from ._errors import AuthError
from ._fetch import FETCH_SECONDS, Fetcher, require_secure
from ._oauth_client import Registration, TokenEndpoint
from ._tokens import Tokens

if TYPE_CHECKING:
    from ._dpop import Prover
    from ._flows import OAuthFlow

# For a refresh that is under way when its call is cancelled. Shutdown allows 1 s.
_REFRESH_GRACE_SECONDS = 0.7
# For one request: a stored token, a refreshed one, and a new grant.
_MAX_RENEWALS = 3
_MAX_NONCE_RETRIES = 2

Renewal = Literal["reused", "refreshed", "granted"]


@dataclass
class _TokenSource:
    """Where tokens for one server come from."""

    endpoint: TokenEndpoint
    resource: str
    default_scopes: list[str]
    needs_dpop: bool


@dataclass
class GrantRequest:
    """What a flow is asked for."""

    endpoint: TokenEndpoint
    resource: str
    scopes: list[str]
    registration: Registration | None
    """One from an earlier grant. A flow that registers a client leaves it here."""
    pause: PauseTimeout

    @property
    def target(self) -> dict[str, str]:
        """The form fields that say what the token is for."""
        scope = {"scope": " ".join(self.scopes)} if self.scopes else {}
        return {"resource": self.resource, **scope}


class OAuthCredentials:
    def __init__(self, flow: OAuthFlow, url: str, options: LinkOptions, lock: trio.Lock) -> None:
        self.generation = 0
        self.tokens: Tokens | None = None
        self.nonce: str | None = None
        self._flow = flow
        self._url = canonical(url)
        self._options = options
        self._lock = lock
        self._source: _TokenSource | None = None
        self._prover: Prover | None = None
        self._failure: AuthError | None = None
        self._asked: set[str] = set()  # the scopes of this link's last grant
        self._retry_at = -math.inf

    def attempt(self, method: str, pause: PauseTimeout = nullcontext) -> _Attempt:
        return _Attempt(self, method, pause)

    def headers(self, method: str, url: str | None) -> Mapping[str, str]:
        tokens = self.tokens
        if tokens is None:
            return {}
        if not (tokens.is_bound and self._prover):
            return {"authorization": f"Bearer {tokens.access_token}"}
        proof = self._prover.proof(method, url or self._url, self.nonce, tokens.access_token)
        return {"authorization": f"DPoP {tokens.access_token}", "dpop": proof}

    async def renew_early(self, tokens: Tokens, pause: PauseTimeout) -> None:
        """Replace a token that is about to expire, unless a person would have to sign in."""
        usable = time.time() < (tokens.expires_at or 0)
        if self._flow._interactive and not tokens.refresh_token:
            return
        if usable and (self._lock.locked() or time.time() < self._retry_at):
            return
        try:
            await self.renew(tokens, None, pause)
        except AuthError:
            self._retry_at = time.time() + FETCH_SECONDS
            if not usable:
                raise

    async def renew(
        self,
        spent: Tokens | None,
        challenge: Challenge | None,
        pause: PauseTimeout,
        *,
        may_refresh: bool = True,
    ) -> Renewal | None:
        """Get a token other than `spent`. Says how, or gives `None` if no other would do better."""
        failure = self._failure
        with pause() if self._flow._interactive else nullcontext():
            await self._lock.acquire()
        try:
            if self.tokens is not spent:
                return "reused"
            if self._failure and self._failure is not failure:
                error = self._failure
                raise AuthError(str(error), error.error, http_status=error.http_status)
            try:
                return await self._renew(challenge, pause, may_refresh)
            except AuthError as error:
                self._failure = error
                raise
        finally:
            self._lock.release()

    async def _renew(
        self, challenge: Challenge | None, pause: PauseTimeout, may_refresh: bool
    ) -> Renewal | None:
        named = challenge.scopes if challenge else ()
        lacking = set(challenge.lacking if challenge else ())
        if lacking and lacking <= self._asked:
            return None
        if challenge or self._source is None:
            self._source = await self._discover(challenge or Challenge())
        source, flow = self._source, self._flow
        endpoint = source.endpoint
        key = " ".join([endpoint.metadata.issuer, source.resource, *flow._identity])

        async with flow.store.open() as records:
            stored = Tokens.read(records.get(key))
            dpop_key = stored.dpop_key if stored else None
            wants_dpop = flow.dpop or source.needs_dpop
            endpoint.prover = _prover(dpop_key) if dpop_key or wants_dpop else None
            registration = stored.registration if stored else None
            is_ours = stored == self.tokens
            if (
                stored
                and not (lacking and is_ours)
                and lacking.union(flow.scopes) <= set(stored.scopes)
                and (dpop_key or not wants_dpop)
            ):
                if not (is_ours or stored.is_due):  # another link or process has done the work
                    self._adopt(stored, endpoint.prover)
                    return "reused"
                if stored.refresh_token and may_refresh:
                    try:
                        await self._refresh(source, stored, records, key)
                        return "refreshed"
                    except AuthError as error:
                        if not _is_refusal(error):
                            raise  # an outage is no reason to sign in again
                        if error.error == "invalid_client":
                            registration = None
                # If the issuer has forgotten the client, this grant fails but the next will not.
                del records[key]

        scopes = _union(stored.scopes if stored else (), flow.scopes, named)
        request = GrantRequest(
            endpoint, source.resource, scopes or source.default_scopes, registration, pause
        )
        response = await flow._grant(request)
        tokens = Tokens.issued(response, endpoint.dpop_key, request.scopes, request.registration)
        self._asked = set(request.scopes)
        self._adopt(tokens, endpoint.prover)
        async with flow.store.open() as records:
            records[key] = msgspec.to_builtins(tokens)
        return "granted"

    async def _refresh(
        self, source: _TokenSource, old: Tokens, records: dict[str, Any], key: str
    ) -> None:
        endpoint = source.endpoint
        form = {
            "grant_type": "refresh_token",
            "refresh_token": old.refresh_token or "",
            "resource": source.resource,
        }
        # Once the issuer has the old refresh token, the new one must not be lost.
        async with _slow_to_cancel(_REFRESH_GRACE_SECONDS):
            response = await endpoint.request(old.registration or self._flow._client, form)
            response.refresh_token = response.refresh_token or old.refresh_token
            tokens = Tokens.issued(response, endpoint.dpop_key, old.scopes, old.registration)
            records[key] = msgspec.to_builtins(tokens)
            self._adopt(tokens, endpoint.prover)

    async def _discover(self, challenge: Challenge) -> _TokenSource:
        try:
            require_secure(self._url)
        except ValueError as error:
            raise AuthError(f"The server wants a token, and {error}", http_status=401) from None
        fetcher = Fetcher(self._options, led_by=self._url)
        resource = await discover_resource(fetcher, self._url, challenge.resource_metadata)
        listed = (resource and resource.authorization_servers) or []
        issuer = self._flow.issuer
        if issuer:
            if listed and not any(same_issuer(issuer, other) for other in listed):
                raise AuthError(
                    f"The server wants tokens from {quoted(listed[0])}, but these credentials "
                    f"are for {issuer}"
                )
            fetcher = Fetcher(self._options)
        elif not listed:
            raise AuthError(
                f"The server at {self._url} wants a token but names no authorization server: "
                "give a bearer token as auth= (MCP_TRIO_TOKEN), or the flow issuer= (--issuer)",
                http_status=401,
            )
        metadata = await discover_issuer(fetcher, issuer or listed[0])
        return _TokenSource(
            TokenEndpoint(fetcher, metadata, self._flow._key),
            resource.resource if resource else self._url,
            (resource and resource.scopes_supported) or [],
            bool(resource and resource.dpop_bound_access_tokens_required),
        )

    def _adopt(self, tokens: Tokens, prover: Prover | None) -> None:
        self.tokens, self._prover = tokens, prover
        self.generation += 1


class _Attempt:
    __slots__ = ("_credentials", "_method", "_nonce_retries", "_pause", "_renewals", "_sent")

    def __init__(self, credentials: OAuthCredentials, method: str, pause: PauseTimeout) -> None:
        self._credentials = credentials
        self._method = method
        self._pause = pause
        self._sent: Tokens | None = None
        self._renewals: list[Renewal] = []
        self._nonce_retries = 0

    async def headers(self, url: str | None = None) -> Mapping[str, str]:
        credentials = self._credentials
        if credentials.tokens and credentials.tokens.is_due and not self._renewals:
            await credentials.renew_early(credentials.tokens, self._pause)
        self._sent = credentials.tokens
        return credentials.headers(self._method, url)

    async def should_retry(self, status: int, headers: Mapping[str, str]) -> bool:
        credentials = self._credentials
        credentials.nonce = headers.get("dpop-nonce", credentials.nonce)
        if status != 401 and status != 403:
            return False
        challenge = parse_challenge(headers.get("www-authenticate", ""))
        if challenge.error == "use_dpop_nonce" and self._sent:
            self._nonce_retries += 1
            return self._nonce_retries <= _MAX_NONCE_RETRIES
        if not challenge.lacking:
            # A new token would meet the same end.
            if status == 403 or challenge.error == "invalid_dpop_proof":
                return False
            if "granted" in self._renewals:
                return False
        if len(self._renewals) >= _MAX_RENEWALS:
            return False
        may_refresh = "refreshed" not in self._renewals
        how = await credentials.renew(self._sent, challenge, self._pause, may_refresh=may_refresh)
        if how:
            self._renewals.append(how)
        return how is not None


@asynccontextmanager
async def _slow_to_cancel(grace: float) -> AsyncIterator[None]:
    """A cancellation from outside reaches the block only `grace` seconds later."""
    await trio.lowlevel.checkpoint_if_cancelled()
    shield = trio.CancelScope(shield=True)

    async def pass_on_cancellation() -> None:
        try:
            await trio.sleep_forever()
        finally:
            shield.deadline = trio.current_time() + grace

    async with open_background() as nursery:
        nursery.start_soon(pass_on_cancellation)
        with shield:
            yield
    await trio.lowlevel.checkpoint_if_cancelled()


def _prover(pem: str | None) -> Prover:
    from ._dpop import Prover

    return Prover(pem)


def _is_refusal(error: AuthError) -> bool:
    """Whether the issuer itself said no, which a gateway's 403 page does not show."""
    status = error.http_status
    return status in (400, 401) or (status in (200, 403) and error.error is not None)


def _union(*groups: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(scope for group in groups for scope in group))
