import base64
import logging

import pytest
import trio

from mcp_trio import ConnectionLost, InvalidResponse, Proxy, RequestTimeout, connect
from mcp_trio._client.link import LinkOptions
from mcp_trio._transports.dialer import Dialer
from mcp_trio._transports.http.url import Origin
from tests.serving import eventually

URL = "http://api.example.test:8080/mcp"


async def tunnel(request):
    """A proxy that is also the server at the tunnel's far end."""
    if request.http_method == "CONNECT":
        await request.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
    else:
        await request.answer()


def chosen(proxy, host="api.example.test", port=443, secure=True):
    found = Dialer(LinkOptions(proxy=proxy)).proxy_for(Origin(secure, host, port))
    return found and found.host


async def test_an_http_url_goes_through_a_tunnel_and_its_name_is_not_resolved(scripted, names):
    proxy = await scripted(tunnel)
    async with connect(URL, proxy=f"127.0.0.1:{proxy.port}", auth="token") as client:
        await client.call_tool("work")
        await client.call_tool("work")
    opening, *calls = proxy.requests
    assert (opening.http_method, opening.target) == ("CONNECT", "api.example.test:8080")
    assert opening.headers == {"host": "api.example.test:8080"}
    assert [call.target for call in calls] == ["/mcp", "/mcp"]
    assert "api.example.test" not in names.asked


async def test_credentials_go_only_in_the_connect_request(scripted):
    proxy = await scripted(tunnel)
    environment = {"http_proxy": f"http://me%40work:p%3Ass%2Fé@127.0.0.1:{proxy.port}/"}
    async with connect(URL, proxy=environment) as client:
        await client.call_tool("work")
    opening, call = proxy.requests
    expected = base64.b64encode("me@work:p:ss/é".encode()).decode()
    assert opening.headers["proxy-authorization"] == f"Basic {expected}"
    assert "proxy-authorization" not in call.headers


async def test_the_environment_is_ignored_unless_it_is_given(scripted, monkeypatch):
    proxy, server = await scripted(tunnel), await scripted()
    for name in "http_proxy", "HTTP_PROXY", "ALL_PROXY":
        monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.port}")
    async with connect(f"http://api.example.test:{server.port}/mcp") as client:
        await client.call_tool("work")
    assert (len(server.requests), proxy.streams) == (1, [])


@pytest.mark.parametrize(
    ("status", "user", "message"),
    [
        (407, "", "status 407: its URL has no user and password"),
        (407, "me:hunter2@", "status 407: its URL has a wrong user or password"),
        (403, "me:hunter2@", "status 403"),
    ],
)
async def test_a_refused_tunnel_is_explained_without_the_password(
    scripted, caplog, status, user, message
):
    caplog.set_level(logging.DEBUG)
    proxy = await scripted(lambda request: request.http(status))
    setting = Proxy(f"http://{user}127.0.0.1:{proxy.port}")
    async with connect(URL, proxy=setting) as client:
        with pytest.raises(ConnectionLost, match=message) as caught:
            await client.call_tool("work")
    (record,) = (record for record in caplog.records if record.name == "mcp_trio.proxy")
    assert f"127.0.0.1:{proxy.port} refused a tunnel to api.example.test:8080" in record.message
    assert "hunter2" not in f"{caplog.text} {caught.value!r} {setting!r}"


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (b"HTTP/1.1 200 OK\r\n", RequestTimeout),
        (b"", ConnectionLost),
        (b"\x05\xff\r\n\r\n", InvalidResponse),
        pytest.param(b"HTTP/1.1 200 OK\r\n" + b"a: b\r\n" * 5000, InvalidResponse, id="endless"),
        (b"HTTP/1.1 200 OK\r\n\r\nHTTP/1.1 200 OK\r\n\r\n", ConnectionLost),
    ],
)
async def test_a_broken_proxy_gives_one_error_and_is_left(scripted, reply, error):
    async def script(request):
        await request.send(reply)
        await (request.stall() if reply else request.stream.aclose())

    proxy = await scripted(script)
    async with connect(URL, proxy=f"127.0.0.1:{proxy.port}") as client:
        with pytest.raises(error):
            await client.call_tool("work", timeout=0.1 if error is RequestTimeout else 20)
        await eventually(lambda: all(stream.socket.fileno() < 0 for stream in proxy.streams))


@pytest.mark.parametrize(
    ("secure", "order"),
    [
        (True, ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]),
        (False, ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"]),
    ],
)
async def test_the_first_variable_with_a_value_wins(secure, order):
    environment = {"http_proxy": "wrong", "https_proxy": "wrong"}
    environment |= {name: f"proxy{rank}" for rank, name in enumerate(order)}
    for rank, name in enumerate(order):
        assert chosen(environment, secure=secure) == f"proxy{rank}"
        environment[name] = ""
    assert chosen(environment, secure=secure) is None


async def test_under_cgi_the_http_variables_are_ignored():
    environment = {
        "REQUEST_METHOD": "GET",
        "http_proxy": "a",
        "HTTP_PROXY": "a",
        "HTTPS_PROXY": "b",
    }
    assert chosen(environment, secure=False) is None
    assert chosen(environment, secure=True) == "b"
    assert chosen({**environment, "ALL_PROXY": "c"}, secure=False) == "c"


async def test_no_proxy_in_lower_case_wins():
    assert chosen({"all_proxy": "p", "NO_PROXY": "*"}) is None
    assert chosen({"all_proxy": "p", "NO_PROXY": "*", "no_proxy": "other.test"}) == "p"


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("*", "a.test", True),
        ("example.test", "example.test", True),
        ("example.test", "api.example.test.", True),
        (".Example.TEST", "example.test", True),
        ("*.example.test", "example.test", True),
        ("example.test", "badexample.test", False),
        ("a.test,b.test c.test\td.test", "d.test", True),
        (",, .", "a.test", False),
        ("example.test:443", "api.example.test", True),
        ("example.test:8443", "example.test", False),
        ("192.0.2.1", "192.0.2.1", True),
        ("2.1", "192.0.2.1", False),
        ("192.0.2.1:443", "192.0.2.1", True),
        ("192.0.2.1:80", "192.0.2.1", False),
        ("a.test,192.0.2.0/24", "192.0.2.200", True),
        ("192.0.2.0/25", "192.0.2.200", False),
        ("192.0.2.0/24", "::ffff:192.0.2.1", True),
        ("192.0.2.0/24", "2001:db8::1", False),
        ("2001:DB8:0::1", "2001:db8::1", True),
        ("[2001:db8::1]:443", "2001:db8::1", True),
        ("[2001:db8::1]:80", "2001:db8::1", False),
        ("2001:db8::/32", "2001:db8::1", True),
    ],
)
async def test_no_proxy_entries(no_proxy, host, direct):
    expected = None if direct else "p"
    assert chosen({"https_proxy": "p", "no_proxy": no_proxy}, host) == expected
    assert chosen(Proxy("p", no_proxy=no_proxy), host) == expected


@pytest.mark.parametrize("host", ["localhost", "app.localhost", "127.9.8.7", "::1"])
async def test_loopback_hosts_get_a_proxy_only_on_request(host):
    assert chosen({"all_proxy": "socks5://p"}, host) is None
    assert chosen("http://p", host) is None
    assert chosen(Proxy("http://p", loopback=True), host) == "p"


async def test_the_scheme_and_port_may_be_left_out():
    assert (Proxy("p").port, Proxy("me:pw@[::1]:3128").host) == (80, "::1")


@pytest.mark.parametrize(
    "url",
    ["socks5://me:hunter2@p", "https://me:hunter2@p", "me:hunter2/@p", "me:12#hunter2@p", "/"],
)
async def test_other_proxies_are_refused_by_source_and_not_by_value(names, caplog, url):
    for setting, message in (url, "must be http://"), ({"ALL_PROXY": url}, "ALL_PROXY"):
        with pytest.raises(ValueError, match=message) as caught:
            async with connect(URL, proxy=setting):
                pass
        assert "hunter2" not in f"{caught.value} {caplog.text}"
    assert "ALL_PROXY" in caplog.text


async def test_the_next_address_is_tried_and_only_vetted_ones_are(scripted, names):
    server = await scripted()
    names.table["two.test"] = ["127.0.0.2", "127.0.0.1"]
    origin, vetted = Origin(False, "two.test", server.port), []
    async with await Dialer(LinkOptions(), vet=vetted.append).dial(origin) as stream:
        assert stream.socket.getpeername() == ("127.0.0.1", server.port)
    assert vetted == names.table["two.test"]
    assert names.asked.count("two.test") == 1

    def refuse_the_first(address):
        if address == "127.0.0.2":
            raise LookupError(address)

    for proxy in None, f"127.0.0.1:{server.port}":
        with pytest.raises(LookupError):
            await Dialer(LinkOptions(proxy=proxy), vet=refuse_the_first).dial(origin)
    await trio.testing.wait_all_tasks_blocked()
    assert len(server.streams) == 1
