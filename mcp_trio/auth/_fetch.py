"""Small, bounded requests to authorization servers, and which URLs they may go to.

A URL that the user gave, or that an issuer whom the user named gave, need only be secure. One that
an MCP server led us to must also be no more private than that server, or the server could use us to
reach into our own network. No redirect is followed.
"""

import base64
import ipaddress
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec
import trio

from .._client.link import LinkOptions
from .._protocol.codec import BYTE_ORDER_MARK, DECODE_ERRORS, encode
from .._protocol.errors import TransportError, quoted
from .._protocol.limits import MIB
from .._transports.credentials import VISIBLE_ASCII
from .._transports.dialer import Dialer
from .._transports.http.pool import Body, Pool
from .._transports.http.url import Url, is_loopback, parse_address
from ._errors import AuthError

T = TypeVar("T")

FETCH_SECONDS = 10
_MAX_DOCUMENT_BYTES = 1 * MIB

# How far an address is from us. A server may lead us outwards, and never inwards.
_NEVER, _LOOPBACK, _PRIVATE, _PUBLIC = range(4)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class _Refusal(msgspec.Struct):
    error: str | None = None
    error_description: str | None = None


@dataclass(frozen=True)
class Fetched:
    url: str
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def is_absent(self) -> bool:
        """Whether there is no document here. Many sites answer any path with a web page."""
        is_page = self.status == 200 and self.body.lstrip().startswith(b"<")
        return is_page or (300 <= self.status < 500 and self.status != 429)

    def refusal(self) -> _Refusal:
        try:
            return msgspec.json.decode(self.body, type=_Refusal)
        except DECODE_ERRORS:
            return _Refusal()

    def parse(self, kind: type[T]) -> T:
        """The JSON of a successful answer. Any other raises `AuthError`."""
        problem = f"HTTP {self.status}"
        if self.status in (200, 201):
            try:
                return msgspec.json.decode(self.body, type=kind, strict=False)
            except DECODE_ERRORS as error:
                problem = f"a document that is not valid: {error}"
        refusal = self.refusal()
        if refusal.error:
            problem = describe_error(refusal.error, refusal.error_description)
        message = f"{quoted(self.url)} answered with {problem}"
        raise AuthError(message, refusal.error, http_status=self.status)


class Fetcher:
    """`led_by` is the URL of the MCP server, if the URLs to be fetched come from it."""

    def __init__(self, options: LinkOptions, *, led_by: str | None = None) -> None:
        self._server = Url.parse(led_by).origin if led_by else None
        self._trusting = self._vetting = Dialer(options)
        self._nearest = _NEVER
        if self._server:
            # By its spelling alone: what a name resolves to is the server's to change.
            self._nearest = max(_distance(self._server.host), _LOOPBACK)
            self._vetting = Dialer(options, vet=self._vet_host)

    def vet(self, url: str) -> None:
        """Check what can be seen in a URL. Its addresses are checked when it is connected to."""
        try:
            origin = require_secure(url).origin
        except ValueError as error:
            raise AuthError(str(error)) from None
        if origin != self._server:
            self._vet_host(origin.host)

    async def get(self, url: str) -> Fetched:
        return await self._request("GET", url, {}, b"")

    async def post_form(
        self, url: str, form: Mapping[str, str], headers: Mapping[str, str]
    ) -> Fetched:
        headers = {"content-type": "application/x-www-form-urlencoded", **headers}
        return await self._request("POST", url, headers, urlencode(form).encode())

    async def post_json(self, url: str, value: Any) -> Fetched:
        headers = {"content-type": "application/json"}
        return await self._request("POST", url, headers, encode(value))

    async def _request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> Fetched:
        headers = {"accept": "application/json", **headers}
        try:
            self.vet(url)
            origin, target = Url.parse(url)
            dialer = self._trusting if origin == self._server else self._vetting
            with trio.fail_after(FETCH_SECONDS), closing(Pool(dialer, origin)) as pool:
                response = await pool.request(method, target, headers, body)
                data = await Body(response, _MAX_DOCUMENT_BYTES).read()
        except (TransportError, ValueError) as error:
            raise AuthError(f"Cannot fetch {quoted(url)}: {error}") from error
        except trio.TooSlowError:
            raise AuthError(f"{quoted(url)} did not answer in {FETCH_SECONDS} s") from None
        return Fetched(url, response.status, response.headers, data.removeprefix(BYTE_ORDER_MARK))

    def _vet_host(self, host: str) -> None:
        if _distance(host) < self._nearest:
            raise AuthError(
                f"The server leads to {host}, which is not a public address. If your "
                "authorization server is there, name it to the flow with issuer="
            )


def require_secure(url: str) -> Url:
    """Raise `ValueError` unless `url` is https, or is http to this machine."""
    if not VISIBLE_ASCII.fullmatch(url) or "\\" in url:
        raise ValueError(f"{quoted(url)} is not a URL")
    parsed = Url.parse(url)
    if not (parsed.origin.secure or is_loopback(parsed.origin.host)):
        raise ValueError(f"{quoted(url)} must use https, since it is not on this machine")
    return parsed


def _distance(host: str) -> int:
    if is_loopback(host):
        return _LOOPBACK
    address = parse_address(host)
    if address is None:
        return _PUBLIC
    if isinstance(address, ipaddress.IPv6Address):
        carried = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := carried or address.sixtofour:
            return _distance(str(inner))
    if address.is_link_local or address.is_multicast or address.is_unspecified:
        return _NEVER  # clouds serve a machine's own credentials at a link-local address
    return _PUBLIC if address.is_global else _PRIVATE


def basic_authorization(client_id: str, secret: str) -> dict[str, str]:
    pair = f"{quote(client_id, safe='')}:{quote(secret, safe='')}"
    return {"authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


def describe_error(code: str, description: str | None) -> str:
    return f"the error {quoted(code)}" + (f": {quoted(description)}" if description else "")
