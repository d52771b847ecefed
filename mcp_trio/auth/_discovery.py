"""From a server's challenge to the metadata of its authorization server.

Identifiers stay the strings that they were given as, and no endpoint is ever guessed.
"""

from urllib.parse import urlsplit

import msgspec

from .._protocol.errors import quoted
from .._transports.credentials import RESOURCE_METADATA_PATH, origin_and_path
from ._errors import AuthError
from ._fetch import Fetcher


class ResourceMetadata(msgspec.Struct):
    """RFC 9728."""

    resource: str
    authorization_servers: list[str] | None = None
    scopes_supported: list[str] | None = None
    dpop_bound_access_tokens_required: bool | None = None


class IssuerMetadata(msgspec.Struct):
    """RFC 8414, or OpenID Connect Discovery."""

    issuer: str
    authorization_endpoint: str | None = None
    token_endpoint: str | None = None
    registration_endpoint: str | None = None
    introspection_endpoint: str | None = None
    jwks_uri: str | None = None
    scopes_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    token_endpoint_auth_signing_alg_values_supported: list[str] | None = None
    client_id_metadata_document_supported: bool | None = None
    authorization_response_iss_parameter_supported: bool | None = None

    def url(self, name: str) -> str:
        url: str | None = getattr(self, name)
        if not url:
            raise AuthError(f"The metadata of {quoted(self.issuer)} has no {name}")
        return url


async def discover_resource(
    fetcher: Fetcher, server_url: str, named: str | None
) -> ResourceMetadata | None:
    """The server's document, at the URL that its challenge `named` or at a well-known one."""
    origin, path = origin_and_path(server_url)
    root = origin + RESOURCE_METADATA_PATH
    for url in [named] if named else dict.fromkeys([root + path, root]):
        answer = await fetcher.get(url)
        if answer.is_absent and not named:
            continue
        metadata = answer.parse(ResourceMetadata)
        if not _covers(metadata.resource, origin, path):
            raise AuthError(
                f"The server at {origin}{path} asks for tokens that are meant for "
                f"{quoted(metadata.resource)}: connect to that URL, or correct the server's url="
            )
        return metadata
    return None


def _covers(resource: str, origin: str, path: str) -> bool:
    try:
        its_origin, its_path = origin_and_path(resource)
    except ValueError:
        return False
    # A gRPC address has no path, and stands for whatever is served at its origin.
    return its_origin == origin and (not path or f"{path}/".startswith(f"{its_path}/"))


async def discover_issuer(fetcher: Fetcher, issuer: str) -> IssuerMetadata:
    fetcher.vet(issuer)
    parts = urlsplit(issuer)
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.removesuffix("/")
    candidates = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]
    for url in dict.fromkeys(candidates):
        answer = await fetcher.get(url)
        if answer.is_absent:
            continue
        metadata = answer.parse(IssuerMetadata)
        if not same_issuer(metadata.issuer, issuer):
            raise AuthError(
                f"The metadata of {quoted(issuer)} is for another issuer, {quoted(metadata.issuer)}"
            )
        return metadata
    raise AuthError(f"{quoted(issuer)} publishes no authorization server metadata")


def same_issuer(one: str, other: str) -> bool:
    """Equal as strings, but for a lone root slash, which gives the same well-known URLs.

    URL types in many servers add that slash to the issuers that they list.
    """
    shorter, longer = sorted((one, other), key=len)
    return one == other or (longer == f"{shorter}/" and shorter.count("/") == 2)
