"""The flow that the client uses in each of the suite's authorization scenarios."""

from mcp_trio.auth import BrowserSignIn, ClientCredentials, EnterpriseSignIn, WorkloadIdentity
from tests.auth.provider import http

CLIENT_METADATA_URL = "https://conformance-test.local/client-metadata.json"


async def browser(url):
    """The suite's authorization server approves at once, so a browser has only to follow it."""
    approved = await http("GET", url)
    await http("GET", approved.headers["location"])


async def issuer_of(url):
    """Whoever registers a client knows its issuer, but the suite does not pass that on."""
    metadata = await http("GET", url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp"))
    return metadata.json()["authorization_servers"][0]


async def flow_for(scenario, url, context):
    client = {name: context[name] for name in ("client_id", "client_secret") if name in context}
    if client:
        client["issuer"] = await issuer_of(url)
    match scenario.removeprefix("auth/"):
        case "client-credentials-basic" | "client-credentials-jwt":
            return ClientCredentials(**client, private_key=context.get("private_key_pem"))
        case "wif-jwt-bearer":
            return WorkloadIdentity(**client, token=context["valid_jwt"])
        case "enterprise-managed-authorization":
            provider = {name: context[name] for name in ("idp_issuer", "idp_client_id")}
            return EnterpriseSignIn(**client, **provider, id_token=context["idp_id_token"])
        case "basic-cimd":
            return BrowserSignIn(client_metadata_url=CLIENT_METADATA_URL, open_browser=browser)
        case name:
            return BrowserSignIn(**client, dpop=name.startswith("dpop"), open_browser=browser)
