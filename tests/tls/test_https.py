"""Certificates and versions, between a real server and a real client."""

import ssl
from urllib.parse import urlsplit

import pytest
import trio
import trio.testing
import trustme
from cryptography.hazmat.primitives import serialization

from mcp_trio import (
    ClientTls,
    ConnectionLost,
    Http,
    Limits,
    RequestTimeout,
    Server,
    ServerTls,
    WebSocket,
    connect,
)
from tests.client.scripted import Names, serve_tcp
from tests.serving import eventually
from tests.tls.authority import CA, CA_PEM, client_tls, expired_pem, pem, server_tls


@pytest.fixture
def serve(nursery):
    Names({name: ["127.0.0.1"] for name in ("localhost", "a.test", "x.b.test", "c.test")})

    async def serve(tls, **options):
        server = Server("secure", **options)

        @server.tool
        async def echo(text: str) -> str:
            return text

        hosts = ["127.0.0.1", "localhost", "a.test", "x.b.test", "c.test"]
        endpoint = Http("https://127.0.0.1:0/mcp", tls=tls, allowed_hosts=hosts)
        return (await nursery.start(server.serve, endpoint)).urls[0]

    return serve


async def call(url, tls, text="hello"):
    async with connect(url, tls=tls) as client:
        assert (await client.call_tool("echo", {"text": text})).content[0].text == text


def port_of(url):
    return int(url.split(":")[2].removesuffix("/mcp"))


@pytest.mark.parametrize("stdlib_server", [False, True])
@pytest.mark.parametrize("stdlib_client", [False, True])
async def test_calls_work_with_either_kind_of_setting(serve, stdlib_server, stdlib_client):
    url = await serve(server_tls(stdlib_server))
    await call(url, client_tls(stdlib_client))
    await call(url.replace("127.0.0.1", "localhost"), client_tls(stdlib_client), "x" * 3_000_000)


@pytest.mark.parametrize("stdlib", [False, True])
@pytest.mark.parametrize(
    ("certificate", "host", "message"),
    [
        (lambda: pem("other.test"), "localhost", "wrong name.*localhost"),
        (lambda: pem("localhost"), "127.0.0.1", "wrong name.*127.0.0.1"),
        (lambda: pem("*.test", "c.test"), "x.b.test", "wrong name"),
        (lambda: pem("other.test", common_name="localhost"), "localhost", "wrong name"),
        (expired_pem, "localhost", "has expired"),
        (lambda: pem(ca=trustme.CA()), "localhost", "not trusted"),
    ],
)
async def test_a_bad_certificate_is_refused_with_the_reason(
    serve, stdlib, certificate, host, message
):
    url = await serve(ServerTls(certificate()))
    with pytest.raises(ConnectionLost, match=message):
        await call(url.replace("127.0.0.1", host), client_tls(stdlib))


async def test_the_systems_trust_is_the_default_and_a_given_ca_replaces_it(
    serve, tmp_path, monkeypatch
):
    url = await serve(server_tls())
    with pytest.raises(ConnectionLost, match="not trusted"):
        await call(url, None)
    CA.cert_pem.write_to_path(tmp_path / "roots.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    await call(url, None)
    with pytest.raises(ConnectionLost, match="not trusted"):
        await call(url, ClientTls(ca=trustme.CA().cert_pem.bytes()))


async def test_a_chain_is_sent_and_the_leaf_alone_can_be_trusted(serve):
    issued = CA.create_child_ca().issue_cert("127.0.0.1")
    url = await serve(ServerTls(issued.private_key_and_cert_chain_pem.bytes()))
    await call(url, client_tls())
    await call(url, ClientTls(ca=issued.cert_chain_pems[0].bytes()))


async def test_a_context_that_does_not_verify_is_refused(serve):
    context = client_tls(stdlib=True)
    context.check_hostname = False
    with pytest.raises(ValueError, match="must verify"):
        await call(await serve(server_tls()), context)
    with pytest.raises(TypeError, match="ClientTls"):
        await call(await serve(server_tls()), False)


async def test_the_server_speaks_tls_12_only_when_told_to(serve):
    old = client_tls(stdlib=True)
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(ConnectionLost, match="protocol version"):
        await call(await serve(server_tls()), old)
    await call(await serve(ServerTls(pem(), min_version="1.2")), old)


async def test_the_client_speaks_tls_12(serve):
    old = server_tls(stdlib=True)
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    await call(await serve(old), client_tls())


async def test_the_name_that_a_client_asks_for_chooses_the_certificate(serve):
    others = [(pem("a.test"), None), (pem("*.b.test"), None)]
    url = await serve(ServerTls(pem(), others=others))
    for host in "127.0.0.1", "localhost", "a.test", "x.b.test":
        await call(url.replace("127.0.0.1", host), client_tls())
    with pytest.raises(ConnectionLost, match="wrong name"):
        await call(url.replace("127.0.0.1", "c.test"), client_tls())


@pytest.mark.parametrize("host", ["127.0.0.1", "a.test"])
async def test_a_server_can_demand_a_clients_certificate(serve, host):
    clients = trustme.CA()
    tls = ServerTls(pem(), others=[(pem("a.test"), None)], client_ca=clients.cert_pem.bytes())
    url = (await serve(tls)).replace("127.0.0.1", host)
    await call(url, ClientTls(ca=CA_PEM, cert=pem("me", ca=clients)))
    with pytest.raises(ConnectionLost, match="certificate required"):
        await call(url, client_tls())
    with pytest.raises(ConnectionLost, match="unknown ca"):
        await call(url, ClientTls(ca=CA_PEM, cert=pem("me")))


async def test_a_refused_client_that_is_still_sending_hears_why(serve):
    url = await serve(ServerTls(pem(), client_ca=trustme.CA().cert_pem.bytes()))
    plain = await trio.open_tcp_stream("127.0.0.1", urlsplit(url).port)
    context = client_tls(stdlib=True)
    async with plain:
        secured = trio.SSLStream(plain, context, server_hostname="127.0.0.1")
        for _ in range(5):
            await secured.send_all(b"a piece of a request")
            await trio.testing.wait_all_tasks_blocked(0.01)
        with pytest.raises(trio.BrokenResourceError) as caught:
            await secured.receive_some()
    assert "CERTIFICATE_REQUIRED" in str(caught.value.__cause__)


async def test_new_files_are_used_without_a_restart(serve, tmp_path, caplog):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    old, new_ca = CA.issue_cert("127.0.0.1"), trustme.CA()
    new = new_ca.issue_cert("127.0.0.1")
    old.cert_chain_pems[0].write_to_path(cert)
    old.private_key_pem.write_to_path(key)
    url = await serve(ServerTls(cert, str(key)))
    async with connect(url, tls=client_tls()) as early:
        await early.call_tool("echo", {"text": "before"})

        new.cert_chain_pems[0].write_to_path(cert)
        await call(url, client_tls())
        assert "old ones stay in use" in caplog.text

        new.private_key_pem.write_to_path(key)
        await call(url, ClientTls(ca=new_ca.cert_pem.bytes()))
        await early.call_tool("echo", {"text": "on its old connection"})


async def test_files_that_cannot_be_used_are_named(serve, tmp_path):
    issued = CA.issue_cert("127.0.0.1")
    cert = issued.cert_chain_pems[0].bytes()
    locked = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"open"),
    )
    (tmp_path / "junk.pem").write_text("junk")
    for arguments, error, message in [
        ((tmp_path / "missing.pem",), FileNotFoundError, r"missing\.pem"),
        ((tmp_path / "junk.pem",), ValueError, r"No PEM certificate in .*junk\.pem"),
        ((cert,), ValueError, "No usable private key"),
        ((cert, pem()), ValueError, "is not that of"),
        ((cert, locked), ValueError, "encrypted"),
    ]:
        with pytest.raises(error, match=message):
            ServerTls(*arguments)
    await call(await serve(ServerTls(cert, locked, password="open")), client_tls())


@pytest.mark.parametrize("sent", [b"", b"\x16\x03\x01\x02\x00\x01", b"GET / HTTP/1.1\r\n\r\n"])
async def test_a_handshake_that_stalls_or_fails_costs_only_its_connection(serve, sent):
    url = await serve(server_tls(), limits=Limits(head_timeout=0.5))
    async with await trio.open_tcp_stream("127.0.0.1", port_of(url)) as stream:
        await stream.send_all(sent)
        await call(url, client_tls())
        with trio.fail_after(5):  # half of the default head_timeout
            try:
                async for _ in stream:
                    pass
            except trio.BrokenResourceError:
                pass


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (b"\x16\x03\x03\x02\x00", RequestTimeout),
        (b"", ConnectionLost),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", ConnectionLost),
    ],
)
@pytest.mark.parametrize("stdlib", [False, True])
async def test_a_server_that_breaks_the_handshake_is_sent_nothing(nursery, reply, error, stdlib):
    heard, ended = bytearray(), trio.Event()

    async def converse(stream):
        try:
            heard.extend(await stream.receive_some())
            await (stream.send_all(reply) if reply else stream.send_eof())
            async for data in stream:
                heard.extend(data)
        finally:
            ended.set()

    port = await nursery.start(serve_tcp, converse)
    async with connect(f"https://127.0.0.1:{port}/mcp", tls=client_tls(stdlib)) as client:
        with pytest.raises(error):
            await client.call_tool("echo", timeout=0.2 if error is RequestTimeout else 20)
        await ended.wait()
    assert heard.startswith(b"\x16\x03")
    assert b"POST" not in heard


async def test_two_ports_that_share_an_ssl_context_each_offer_their_own_protocols(nursery):
    tls = server_tls(stdlib=True)
    endpoints = Http("https://127.0.0.1:0", tls=tls), WebSocket("wss://localhost:0", tls=tls)
    Names({"localhost": ["127.0.0.1"]})
    running = await nursery.start(Server("two").serve, *endpoints)
    first = await trio.open_tcp_stream("127.0.0.1", port_of(running.urls[0]))
    await eventually(lambda: running.statistics().connections == 1)
    async with await trio.open_tcp_stream("127.0.0.1", port_of(running.urls[1])):
        await eventually(lambda: running.statistics().connections == 2)
        context = client_tls(stdlib=True)
        context.set_alpn_protocols(["h2"])
        async with trio.SSLStream(first, context, server_hostname="127.0.0.1") as stream:
            await stream.do_handshake()
            assert stream.selected_alpn_protocol() == "h2"


def test_a_path_is_refused_as_an_endpoints_tls():
    with pytest.raises(TypeError, match="takes a ServerTls"):
        Http("https://127.0.0.1:0", tls="certificate.pem")
