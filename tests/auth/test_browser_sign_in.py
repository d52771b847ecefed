import json
import socket
import webbrowser
from urllib.parse import parse_qsl, urlsplit

import pytest
import trio

from mcp_trio import Limits, connect
from mcp_trio.auth import AuthError, BrowserSignIn
from tests.auth.provider import CLIENT_ID, CLIENT_SECRET, http
from tests.auth.support import whoami


def registrations(provider):
    return [json.loads(body) for path, _, body in provider.requests if path == "/register"]


async def test_a_client_registers_and_signs_in(provider, protect, monkeypatch, caplog):
    provider.metadata["scopes_supported"] = ["read", "offline_access"]
    monkeypatch.setattr(webbrowser, "open", lambda url: trio.from_thread.run(provider.browser, url))
    url = await protect(scopes=["read"])
    assert await whoami(url, BrowserSignIn(client_name="Notes")) == "user-1"
    [client], [asked] = registrations(provider), provider.sign_ins
    assert (client["client_name"], client["application_type"]) == ("Notes", "native")
    assert client["redirect_uris"] == [asked["redirect_uri"]]
    assert (asked["tenant"], asked["resource"], asked["scope"]) == ("1", url, "read offline_access")
    assert f"{provider.url}/authorize" in caplog.text


async def test_a_client_that_is_known_does_not_register(provider, protect):
    provider.metadata["client_id_metadata_document_supported"] = True
    provider.clients[document := "https://app.example/client.json"] = None
    known = {"issuer": provider.issuer, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
    url = await protect()
    for settings in known, {}:
        flow = BrowserSignIn(
            client_metadata_url=document, open_browser=provider.browser, **settings
        )
        await whoami(url, flow)
    assert [asked["client_id"] for asked in provider.sign_ins] == [CLIENT_ID, document]
    assert not registrations(provider)


async def test_a_step_up_keeps_the_client_and_its_port(provider, protect):
    flow = BrowserSignIn(open_browser=provider.browser)
    async with connect(await protect(scopes=["read"]), auth=flow) as client:
        await client.call_tool("erase")
    first, second = provider.sign_ins
    assert (first["scope"], second["scope"]) == ("read", "read write")
    assert (first["client_id"], first["redirect_uri"]) == (
        second["client_id"],
        second["redirect_uri"],
    )


async def test_a_web_application_hands_back_the_redirect_itself(provider, protect):
    async def through_our_site(url):
        return provider.approve(url)

    flow = BrowserSignIn(redirect_uri="https://app.example/back", open_browser=through_our_site)
    await whoami(await protect(), flow)
    assert registrations(provider)[0]["application_type"] == "web"


async def test_the_persons_time_is_not_counted_against_any_waiting_call(provider, protect, clock):
    async def slowly(url):
        await trio.testing.wait_all_tasks_blocked(0.1)
        clock.jump(200)
        await provider.browser(url)

    flow = BrowserSignIn(open_browser=slowly)
    async with connect(await protect(), auth=flow, limits=Limits(request_timeout=20)) as client:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(client.call_tool, "whoami")
    assert len(provider.sign_ins) == 1


async def test_stray_requests_do_not_disturb_the_sign_in(provider, protect):
    pages = []

    async def browser(url):
        back = provider.approve(url)
        with socket.create_connection(("127.0.0.1", urlsplit(back).port)) as unused:
            async with await trio.open_tcp_stream(*unused.getpeername()) as garbage:
                await garbage.send_all(b"\x16\x03\x01 not HTTP\r\n\r\n")
            for stray in "/favicon.ico", "/callback?state=%C3%A9&error=<script>":
                pages.append(await http("GET", back.partition("/callback")[0] + stray))
            await http("GET", back)

    await whoami(await protect(), BrowserSignIn(open_browser=browser))
    assert [page.status for page in pages] == [400, 400]
    assert pages[0].body == pages[1].body


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"iss": None}, "does not come from"),
        ({"iss": "https://other.example", "error": "believe_me"}, "does not come from"),
        ({"code": None, "error": "access_denied"}, "access_denied"),
        ({"code": None}, "no code"),
    ],
)
async def test_a_bad_answer_fails_every_waiting_call_at_once(provider, protect, answer, message):
    async def browser(url):
        await trio.testing.wait_all_tasks_blocked(0.1)
        await http("GET", provider.approve(url, **answer))

    async def call():
        with pytest.raises(AuthError, match=message) as caught:
            await client.call_tool("whoami")
        assert "believe_me" not in str(caught.value)

    async with connect(await protect(), auth=BrowserSignIn(open_browser=browser)) as client:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(call)
    assert (len(provider.sign_ins), provider.grants) == (1, [])


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"code_challenge_methods_supported": None}, "PKCE"),
        ({"code_challenge_methods_supported": ["plain"]}, "PKCE"),
        ({"registration_endpoint": None}, "client_id="),
        ({"authorization_endpoint": "file:///etc/passwd"}, "not an http"),
        ({"authorization_endpoint": "javascript:alert(1)"}, "not an http"),
        ({"authorization_endpoint": "https://issuer.example/a b"}, "not a URL"),
    ],
)
async def test_no_browser_opens_for_an_unfit_issuer(provider, protect, metadata, message):
    provider.metadata.update(metadata)
    with pytest.raises(AuthError, match=message):
        await whoami(await protect(), BrowserSignIn(open_browser=provider.browser))
    assert not provider.sign_ins


async def test_a_sign_in_that_nobody_finishes_ends_and_frees_its_port(provider, protect, clock):
    ports = []

    async def walk_away(url):
        ports.append(urlsplit(dict(parse_qsl(url))["redirect_uri"]).port)
        clock.jump(300)

    with pytest.raises(AuthError, match="within 300 s"):
        await whoami(await protect(), BrowserSignIn(open_browser=walk_away))
    socket.create_server(("127.0.0.1", ports[0])).close()


async def test_an_error_in_open_browser_comes_out_unchanged(protect):
    async def broken(url):
        raise KeyError("display")

    with pytest.raises(KeyError):
        await whoami(await protect(), BrowserSignIn(open_browser=broken))


async def test_a_pasted_url_from_another_sign_in_is_refused(provider, protect):
    async def paste(url):
        return provider.approve(url, state="another")

    with pytest.raises(AuthError, match="does not answer this sign-in"):
        await whoami(await protect(), BrowserSignIn(open_browser=paste))
    assert not provider.grants


async def test_no_two_sign_ins_share_a_state_or_a_challenge(provider, protect):
    for _ in range(2):
        await whoami(await protect(), BrowserSignIn(open_browser=provider.browser))
    for secret in "state", "code_challenge":
        assert len({asked[secret] for asked in provider.sign_ins}) == 2


async def test_a_refused_registration_says_why(provider, protect):
    provider.routes["/register"] = (400, {"error": "invalid_redirect_uri"}, {})
    with pytest.raises(AuthError, match="invalid_redirect_uri"):
        await whoami(await protect(), BrowserSignIn(open_browser=provider.browser))
