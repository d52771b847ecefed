import json
import os
import subprocess
import sys

import pytest
import trio

from mcp_trio import connect
from mcp_trio.auth import AuthError, BrowserSignIn, Dpop, FileStore
from tests.auth.support import whoami


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "tokens.json"


@pytest.fixture
def program(provider, path):
    """The flow of a program that has just started."""
    return lambda: BrowserSignIn(open_browser=provider.browser, store=FileStore(path))


@pytest.mark.parametrize("dpop", [None, Dpop(required=True)], ids=["bearer", "dpop"])
async def test_a_restart_needs_no_browser(provider, protect, program, skip_time, dpop):
    url = await protect(dpop=dpop)
    await whoami(url, program())
    await whoami(url, program())
    assert provider.grant_types == ["authorization_code"]
    for _ in range(2):
        skip_time(4000)
        await whoami(url, program())
    assert provider.grant_types == ["authorization_code", "refresh_token", "refresh_token"]


async def test_programs_that_share_a_file_spend_a_refresh_token_once(
    provider, protect, program, skip_time
):
    await whoami(url := await protect(), program())
    skip_time(4000)
    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(whoami, url, program())
    assert provider.grant_types == ["authorization_code", "refresh_token"]


async def test_a_cancelled_call_does_not_lose_the_next_refresh_token(
    provider, protect, program, skip_time
):
    await whoami(url := await protect(), program())
    skip_time(4000)
    async with connect(url, auth=program()) as client:
        with trio.CancelScope() as scope:

            async def cancel():
                scope.cancel()
                await trio.testing.wait_all_tasks_blocked()

            provider.before_answering = cancel
            await client.call_tool("whoami")
    assert scope.cancelled_caught
    skip_time(4000)
    await whoami(url, program())
    assert provider.grant_types == ["authorization_code", "refresh_token", "refresh_token"]


@pytest.mark.parametrize(("forgotten", "registrations"), [("refresh_tokens", 1), ("clients", 2)])
async def test_what_the_issuer_forgot_is_obtained_again(
    provider, protect, program, skip_time, forgotten, registrations
):
    await whoami(url := await protect(), program())
    getattr(provider, forgotten).clear()
    skip_time(4000)
    await whoami(url, program())
    assert (len(provider.sign_ins), provider.count("/register")) == (2, registrations)


@pytest.mark.parametrize("status", [403, 429, 503])
async def test_an_outage_signs_nobody_out(provider, protect, program, skip_time, status):
    await whoami(url := await protect(), program())
    skip_time(4000)
    working = dict(provider.routes)
    provider.routes["/tenant/token"] = (status, b"<h1>Not now</h1>", {})
    with pytest.raises(AuthError, match=str(status)):
        await whoami(url, program())
    provider.routes = working
    await whoami(url, program())
    assert provider.grant_types == ["authorization_code", "refresh_token"]


async def test_each_server_has_a_token_of_its_own(provider, protect, program):
    urls = [await protect(), await protect()]
    for url in urls * 2:
        await whoami(url, program())
    assert [grant["resource"] for grant in provider.grants] == urls


async def test_the_file_is_private_versioned_and_replaced_whole(path):
    async with FileStore(path).open() as records:
        records["a"] = 1
    with path.open() as earlier:
        async with FileStore(path).open() as records:
            records["b"] = 2
        assert json.load(earlier) == {"version": 1, "tokens": {"a": 1}}
    assert json.loads(path.read_text())["tokens"] == {"a": 1, "b": 2}
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert sorted(os.listdir(path.parent)) == ["tokens.json", "tokens.json.lock"]


@pytest.mark.parametrize(
    ("text", "message"), [('{"version": 2}', "has format 2"), ("my notes", "not a token file")]
)
async def test_a_file_that_cannot_be_read_is_left_alone(tmp_path, text, message):
    (path := tmp_path / "tokens.json").write_text(text)
    with pytest.raises(AuthError, match=message):
        async with FileStore(path).open():
            pass
    assert path.read_text() == text


COUNT = """
import sys, trio
from mcp_trio.auth import FileStore

async def main():
    print(flush=True)
    input()
    for _ in range(20):
        async with FileStore(sys.argv[1]).open() as records:
            seen = records.get("count", 0)
            await trio.sleep(0.002)
            records["count"] = seen + 1

trio.run(main)
"""


def test_two_processes_lose_none_of_each_others_changes(path):
    command = [sys.executable, "-c", COUNT, path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, **pipes) as one, subprocess.Popen(command, **pipes) as other:
        for process in one, other:
            process.stdout.readline()
        for process in one, other:
            process.stdin.write(b"\n")
    assert json.loads(path.read_text())["tokens"] == {"count": 40}


async def test_a_cancelled_call_does_not_wait_long_for_a_silent_issuer(
    provider, protect, program, skip_time
):
    await whoami(url := await protect(), program())
    skip_time(4000)

    async def silence():
        scope.cancel()
        await trio.sleep_forever()

    provider.before_answering, began = silence, trio.current_time()
    with trio.CancelScope() as scope:
        await whoami(url, program())
    assert trio.current_time() - began < 5
