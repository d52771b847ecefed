import os
import subprocess
import sys
from functools import partial

import pytest
import trio

from mcp_trio.auth import FixedTokens
from tests.auth.support import bearer, raw_call

COMMAND = [sys.executable, "-c", "from mcp_trio._cli import main; main()"]
APP = """
from mcp_trio import Server

server = Server("notes")

@server.tool
async def whoami() -> None: ...
"""


@pytest.fixture
def environment(tmp_path):
    # `true` stands in for a browser, since the test follows the URL that is printed.
    return os.environ | {"XDG_STATE_HOME": str(tmp_path), "BROWSER": "true"}


async def start(nursery, environment, *arguments):
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    run = partial(trio.run_process, [*COMMAND, *arguments], env=environment, check=False, **pipes)
    return await nursery.start(run)


async def first_url(process):
    text = b""
    async with process.stderr:
        async for data in process.stderr:
            text += data
            if b"http://" in text and text.endswith(b"\n"):
                return "http://" + text.decode().partition("http://")[2].split()[0]
    pytest.fail(text.decode())


async def test_it_signs_in_once_and_stays_signed_in(provider, protect, ran, environment, nursery):
    arguments = ["call", await protect(), "whoami"]
    process = await start(nursery, environment, *arguments)
    await provider.browser(await first_url(process))
    assert await process.wait() == 0
    await trio.run_process([*COMMAND, *arguments], env=environment, capture_stdout=True)
    assert (len(ran), provider.grant_types) == (2, ["authorization_code"])


async def test_a_header_can_carry_the_token(serve, ran, environment):
    url = await serve(FixedTokens({"abc": "ci"}))
    arguments = ["call", url, "whoami", "--header", "Authorization: Bearer abc"]
    await trio.run_process([*COMMAND, *arguments], env=environment, capture_stdout=True)
    assert ran[0].subject == "ci"


@pytest.mark.parametrize("kind", ["jwt", "fixed"])
async def test_run_protects_its_endpoints(provider, environment, nursery, tmp_path, kind):
    (app := tmp_path / "notes.py").write_text(APP)
    token, options = provider.token(), []
    if kind == "jwt":
        options = ["--jwt-issuer", provider.issuer, "--jwt-audience", provider.AUDIENCE]
    else:
        environment["MCP_TRIO_TOKENS"] = token
    arguments = ["run", app, "--listen", "http://127.0.0.1:0/mcp", *options]
    url = await first_url(await start(nursery, environment, *arguments))
    replies = [await raw_call(url, bearer(each)) for each in (token, provider.token(aud="other"))]
    assert [reply.status for reply in replies] == [200, 401]
