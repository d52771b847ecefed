import subprocess

import pytest

from mcp_trio.auth import FixedTokens
from tests.auth.support import bearer, raw_call
from tests.cli.running import cli, start

APP = """
from mcp_trio import Server

server = Server("notes")

@server.tool
async def whoami() -> None: ...
"""


@pytest.fixture
def variables(tmp_path):
    # `true` stands in for a browser, since the test follows the URL that is printed.
    return {"XDG_STATE_HOME": str(tmp_path), "BROWSER": "true"}


async def first_url(process):
    text = b""
    async with process.stderr:
        async for data in process.stderr:
            text += data
            if b"http://" in text and text.endswith(b"\n"):
                return "http://" + text.decode().partition("http://")[2].split()[0]
    pytest.fail(text.decode())


async def test_it_signs_in_once_and_stays_signed_in(provider, protect, ran, variables, nursery):
    arguments = ["call", await protect(), "whoami"]
    process = await start(nursery, *arguments, variables=variables, stdout=subprocess.DEVNULL)
    await provider.browser(await first_url(process))
    assert await process.wait() == 0
    assert (await cli(*arguments, **variables)).status == 0
    assert (len(ran), provider.grant_types) == (2, ["authorization_code"])


async def test_a_header_can_carry_the_token(serve, ran, variables):
    url = await serve(FixedTokens({"abc": "ci"}))
    arguments = ["call", url, "whoami", "--header", "Authorization: Bearer abc"]
    assert (await cli(*arguments, **variables)).status == 0
    assert ran[0].subject == "ci"


@pytest.mark.parametrize("kind", ["jwt", "fixed"])
async def test_run_protects_its_endpoints(provider, variables, nursery, tmp_path, kind):
    (app := tmp_path / "notes.py").write_text(APP)
    token, options = provider.token(), []
    if kind == "jwt":
        options = ["--jwt-issuer", provider.issuer, "--jwt-audience", provider.AUDIENCE]
    else:
        variables["MCP_TRIO_TOKENS"] = token
    arguments = ["run", app, "--listen", "http://127.0.0.1:0/mcp", *options]
    url = await first_url(
        await start(nursery, *arguments, variables=variables, stdout=subprocess.DEVNULL)
    )
    replies = [await raw_call(url, bearer(each)) for each in (token, provider.token(aud="other"))]
    assert [reply.status for reply in replies] == [200, 401]
