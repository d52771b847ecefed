"""Signing in, and the environment's proxy."""

import sys

import pytest
import trio

from mcp_trio import Context, Http, Server
from mcp_trio.auth import FixedTokens, JwtVerifier
from tests.auth.provider import CLIENT_ID, CLIENT_SECRET, Provider, Site
from tests.cli.running import cli
from tests.serving import eventually


@pytest.fixture
async def provider(nursery):
    return await Provider().start(nursery)


@pytest.fixture
async def url(nursery, provider):
    server = Server("test")

    @server.tool
    async def whoami(ctx: Context) -> str:
        return ctx.principal.subject

    endpoint = Http("http://127.0.0.1:0/mcp", auth=JwtVerifier(provider.issuer, provider.AUDIENCE))
    return (await nursery.start(server.serve, endpoint)).urls[0]


@pytest.fixture
def state(tmp_path):
    return {"XDG_STATE_HOME": str(tmp_path), "LOCALAPPDATA": str(tmp_path)}


@pytest.mark.skipif(sys.platform == "win32", reason="the browser is a shell script")
async def test_a_script_is_told_to_sign_in_and_then_stays_signed_in(
    nursery, provider, url, state, tmp_path
):
    refused = await cli("call", url, "whoami", **state)
    assert refused.status == 1
    assert "MCP_TRIO_TOKEN" in refused.complaint

    visited, browser = trio.Path(tmp_path / "visited"), trio.Path(tmp_path / "browser")
    await browser.write_text(f'#!/bin/sh\necho "$1" > {visited}.new; mv {visited}.new {visited}\n')
    await browser.chmod(0o700)

    async def person():
        await eventually(visited.exists)
        await provider.browser((await visited.read_text()).strip())

    nursery.start_soon(person)
    first = await cli("call", url, "whoami", BROWSER=str(browser), **state)
    second = await cli("call", url, "whoami", **state)
    assert (first.status, second.status, second.out) == (0, 0, first.out)
    assert len(provider.sign_ins) == 1


async def test_a_client_with_a_secret_acts_for_itself(provider, url, state):
    options = "--issuer", provider.issuer, "--client-id", CLIENT_ID
    done = await cli("call", url, "whoami", *options, MCP_TRIO_CLIENT_SECRET=CLIENT_SECRET, **state)
    assert (done.status, provider.grant_types) == (0, ["client_credentials"])


async def test_the_environments_proxy_is_used(nursery):
    proxy = await Site().start(nursery)
    done = await cli("list", "http://api.example.test:8080/mcp", http_proxy=proxy.url)
    assert proxy.count("api.example.test:8080") == 1
    assert done.status == 1
    assert "refused a tunnel" in done.complaint


async def test_an_open_server_costs_no_import_of_the_means_to_sign_in(nursery):
    [url] = (await nursery.start(Server("open").serve, "http://127.0.0.1:0/mcp")).urls
    done = await cli("list", url, PYTHONPROFILEIMPORTTIME="1")
    assert (done.status, "h11" in done.err, "cryptography" in done.err) == (0, True, False)
    assert "404" in (await cli("list", f"{url}/wrong")).complaint


async def test_a_fixed_token_is_asked_for_in_the_commands_own_words(nursery, state):
    endpoint = Http("http://127.0.0.1:0/mcp", auth=FixedTokens({"abc": "ci"}))
    [url] = (await nursery.start(Server("closed").serve, endpoint)).urls
    assert "MCP_TRIO_TOKEN" in (await cli("list", url, **state)).complaint
    assert (await cli("list", url, MCP_TRIO_TOKEN="abc")).status == 0
