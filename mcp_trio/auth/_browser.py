"""The authorization code flow, with PKCE: a person signs in with a browser."""

import logging
import math
import secrets
import time
import webbrowser
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import final
from urllib.parse import urlencode, urlsplit

import msgspec
import trio

from .._nursery import open_background
from .._protocol.errors import quoted
from ._credentials import GrantRequest
from ._discovery import IssuerMetadata
from ._errors import AuthError
from ._fetch import describe_error, require_secure
from ._flows import OAuthFlow
from ._loopback import response_in, serve_callback
from ._oauth_client import Registration, TokenResponse, digest, first_offered

logger = logging.getLogger("mcp_trio.auth")

_OFFLINE = "offline_access"
_REGISTRATION_METHODS = ("none", "client_secret_basic", "client_secret_post")


async def _open_browser(url: str) -> None:
    logger.warning("Sign in with your browser. If it does not open, go to %s", url)
    await trio.to_thread.run_sync(webbrowser.open, url, abandon_on_cancel=True)


@final
@dataclass(kw_only=True, eq=False)
class BrowserSignIn(OAuthFlow):
    """A person signs in with a browser, and again if a call needs more scopes.

    The client is `client_id` if you give one, then `client_metadata_url` if the issuer supports
    that, and otherwise one that is registered on the spot. Cancelling the call that is waiting
    ends the sign-in and closes its port.
    """

    client_name: str = "mcp-trio"
    """What the person is told is asking, when a client is registered on the spot."""
    client_metadata_url: str | None = None
    """The https URL of a client ID metadata document that you publish."""
    redirect_uri: str | None = None
    """By default `http://127.0.0.1:PORT/callback`, on a free port."""
    open_browser: Callable[[str], Awaitable[str | None]] = _open_browser
    """Shows the person a URL. It may return the URL that they were redirected to, and it must if
    `redirect_uri` is https."""
    timeout: float = 300
    """The seconds that the person has. They do not count against the call's own timeout."""

    _interactive = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.redirect_uri:
            require_secure(self.redirect_uri)
        if url := self.client_metadata_url:
            origin, target = require_secure(url)
            if not origin.secure or target == "/":
                raise ValueError("client_metadata_url= must be an https URL with a path")
            self._identity.append(url)
        elif self.private_key and not self.client_id:
            raise ValueError("private_key= needs client_id= or client_metadata_url=")
        self._one_at_a_time = trio.Lock()

    async def _grant(self, request: GrantRequest) -> TokenResponse:
        metadata = request.endpoint.metadata
        if "S256" not in (metadata.code_challenge_methods_supported or ()):
            raise AuthError(f"{quoted(metadata.issuer)} does not say that it supports PKCE (S256)")
        page = metadata.url("authorization_endpoint")
        request.endpoint.fetcher.vet(page)
        verifier, state = secrets.token_urlsafe(48), secrets.token_urlsafe(24)

        async with AsyncExitStack() as stack:
            with request.pause():
                await stack.enter_async_context(self._one_at_a_time)
                redirect_uri, listener = await self._listen(request.registration)
                if listener:
                    stack.enter_context(listener.socket)
                client = await self._client_for(request, redirect_uri)
                query = {
                    "response_type": "code",
                    "client_id": client.client_id,
                    "redirect_uri": redirect_uri,
                    "state": state,
                    "code_challenge": digest(verifier.encode()),
                    "code_challenge_method": "S256",
                    **request.target,
                }
                # Alone, this scope would stand in place of the issuer's default ones.
                if request.scopes and _OFFLINE in (metadata.scopes_supported or ()):
                    query["scope"] = " ".join(dict.fromkeys([*request.scopes, _OFFLINE]))
                url = f"{page}{'&' if '?' in page else '?'}{urlencode(query)}"
                response = await self._ask(url, state, listener)

        form = {
            "grant_type": "authorization_code",
            "code": _code_in(response, metadata),
            "redirect_uri": redirect_uri,
            "code_verifier": verifier,
            "resource": request.resource,
        }
        return await request.endpoint.request(client, form)

    async def _listen(self, known: Registration | None) -> tuple[str, trio.SocketListener | None]:
        """The redirect URI, with a listener on it if it is on this machine."""
        if self.redirect_uri and require_secure(self.redirect_uri).origin.secure:
            return self.redirect_uri, None
        # Many issuers insist on the very port that a client was registered with.
        earlier = [uri for uri in (known.redirect_uris if known else ()) if uri.startswith("http:")]
        uris = (
            [self.redirect_uri] if self.redirect_uri else [*earlier, "http://127.0.0.1:0/callback"]
        )
        for uri in uris:
            _, host, port = require_secure(uri).origin
            try:
                address = host if ":" in host or host[0].isdigit() else "127.0.0.1"
                [listener] = await trio.open_tcp_listeners(port, host=address)
            except OSError as error:
                failure = error
            else:
                return uri.replace(":0/", f":{listener.socket.getsockname()[1]}/", 1), listener
        raise AuthError(f"Cannot listen at {uri} for the sign-in: {failure}") from failure

    async def _client_for(self, request: GrantRequest, redirect_uri: str) -> Registration:
        metadata, known = request.endpoint.metadata, request.registration
        if self.client_id:
            return self._client
        if self.client_metadata_url and metadata.client_id_metadata_document_supported:
            request.registration = Registration(self.client_metadata_url)
        elif known is None or not _still_serves(known, redirect_uri):
            request.registration = await self._register(request, redirect_uri)
        else:
            return known
        return request.registration

    async def _register(self, request: GrantRequest, redirect_uri: str) -> Registration:
        metadata = request.endpoint.metadata
        if not metadata.registration_endpoint:
            raise AuthError(
                f"{quoted(metadata.issuer)} does not register clients on request: register one "
                "there, and give BrowserSignIn its issuer= and client_id="
            )
        offered = metadata.token_endpoint_auth_methods_supported
        description = {
            "client_name": self.client_name,
            "application_type": "web" if urlsplit(redirect_uri).scheme == "https" else "native",
            "redirect_uris": [redirect_uri],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": first_offered(_REGISTRATION_METHODS, offered),
        }
        url = metadata.registration_endpoint
        client = (await request.endpoint.fetcher.post_json(url, description)).parse(Registration)
        return msgspec.structs.replace(client, redirect_uris=[redirect_uri])

    async def _ask(
        self, url: str, state: str, listener: trio.SocketListener | None
    ) -> dict[str, str]:
        """Send the person to `url`, and give the parameters that they come back with."""
        send, receive = trio.open_memory_channel[dict[str, str]](0)

        async def show() -> None:
            redirected_to = await self.open_browser(url)
            if isinstance(redirected_to, str) or not listener:
                response = response_in(str(redirected_to).strip(), state)
                if response is None:
                    raise AuthError("The URL from open_browser does not answer this sign-in")
                await send.send(response)

        with trio.move_on_after(self.timeout):
            async with open_background() as nursery:
                nursery.start_soon(show)
                if listener:
                    nursery.start_soon(serve_callback, listener, state, send)
                return await receive.receive()
        raise AuthError(f"Nobody finished signing in within {self.timeout} s")


def _still_serves(client: Registration, redirect_uri: str) -> bool:
    expires_at = client.client_secret_expires_at or math.inf
    return redirect_uri in client.redirect_uris and time.time() < expires_at


def _code_in(response: dict[str, str], metadata: IssuerMetadata) -> str:
    """RFC 9207: nothing in a response is believed, not even an error, until its issuer is."""
    promised = metadata.authorization_response_iss_parameter_supported
    if response.get("iss", None if promised else metadata.issuer) != metadata.issuer:
        raise AuthError(f"The answer to the sign-in does not come from {quoted(metadata.issuer)}")
    if error := response.get("error"):
        problem = describe_error(error, response.get("error_description"))
        raise AuthError(f"The sign-in ended with {problem}", error)
    if not response.get("code"):
        raise AuthError("The answer to the sign-in has no code")
    return response["code"]
