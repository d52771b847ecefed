import ssl
import time

import pytest
import trustme
from trio.testing import MockClock

from mcp_trio import ClientTls, Context, Server
from mcp_trio._transports.endpoints import endpoint_class
from mcp_trio.auth import JwtVerifier, ResourceServer
from tests.auth.provider import Provider


@pytest.fixture
async def provider(nursery):
    return await Provider().start(nursery)


@pytest.fixture
async def secure_provider(nursery):
    """A provider on https, and the `tls=` that trusts it."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return await Provider().start(nursery, context), ClientTls(ca=authority.cert_pem.bytes())


@pytest.fixture
def ran():
    """The principal of each handler that has run."""
    return []


@pytest.fixture
def server(request, ran):
    server = Server("notes", **getattr(request, "param", {}))

    @server.tool
    async def whoami(ctx: Context) -> str:
        ran.append(ctx.principal)
        return ctx.principal.subject

    @server.tool(scopes=["write"])
    async def erase(ctx: Context) -> str:
        ran.append(ctx.principal)
        return "erased"

    return server


@pytest.fixture
def serve(nursery, server):
    """Serves `server` with `auth=`, and gives its URL."""

    async def serve(auth, scheme="http", **options):
        address = f"{scheme}://127.0.0.1:0"
        endpoint = endpoint_class(address)(address, auth=auth, **options)
        running = await nursery.start(server.serve, endpoint)
        return running.urls[0]

    return serve


@pytest.fixture
def protect(serve, provider):
    """Serves `server` to those who have a token from `provider`, and gives its URL."""

    async def protect(scheme="http", **settings):
        verifier = JwtVerifier(provider.issuer, provider.AUDIENCE)
        return await serve(ResourceServer(verifier, **settings), scheme)

    return protect


@pytest.fixture
def clock():
    """Runs at the real rate, so that sockets work, and can jump."""
    return MockClock(rate=1)


@pytest.fixture
def skip_time(monkeypatch):
    """Moves the wall clock on, which is the one that tokens expire by."""

    def skip(seconds):
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + seconds)

    return skip
