"""What is particular to Redis: joining, what is stored there, and its going away."""

import json
import re
import signal
import subprocess
import sys
import time
import traceback

import pytest
import trio
from cryptography.hazmat.primitives.asymmetric import ec

from mcp_trio import Http, Limits, RateLimit, RpcError, Server, connect
from mcp_trio._server.redis import backlog, roster
from mcp_trio.auth import Dpop, Principal, ResourceServer
from mcp_trio.testing import Harness
from tests.auth.provider import proof, public_jwk, sha256
from tests.auth.support import raw_call
from tests.cluster.programs import Redis, free_port
from tests.cluster.support import KEY, OTHER_KEY, Worker, advance, park, serving
from tests.legacy import older
from tests.serving import eventually
from tests.tls.authority import CA_PEM, pem

ADD = ("add", {"a": 1, "b": 2})


@pytest.fixture
def pair(redis):
    return Worker(redis.url), Worker(redis.url)


async def start_and_stop(url, **options):
    async with Server("app", backend=url, **options).running():
        pass


async def test_a_plain_call_sends_no_command(redis, monkeypatch):
    monkeypatch.setattr(roster, "HEARTBEAT_SECONDS", 3600)
    async with serving(Worker(redis.url)) as (worker,), worker.connect() as client:
        redis.cli("CONFIG", "RESETSTAT")
        await client.list_tools()
        await client.call_tool(*ADD)
        await client.read_resource("notes://a")
        await client.call_tool("greet")
        assert re.findall(r"cmdstat_(\w+)", redis.cli("INFO", "commandstats")) == ["config"]


async def test_records_have_a_namespace_a_version_and_an_expiry(redis):
    worker = Worker(redis.url, "my app:1", rate_limit=RateLimit(9, 3600))
    async with serving(worker), worker.connect() as client:
        await client.call_tool("job")
        await eventually(lambda: redis.cli("KEYS", "*:task:*"))
        keys = redis.cli("KEYS", "*").split()
    assert sorted(key.split(":")[3] for key in keys) == ["bucket", "task", "workers"]
    for key in keys:
        assert key.startswith("mcp_trio:my%20app%3A1:0:")
        assert 0 < int(redis.cli("TTL", key)) <= 3600
        assert redis.cli("HVALS" if key.endswith("workers") else "GET", key).startswith("1 ")


@pytest.mark.parametrize(("name", "path"), [("other", ""), ("app", "/1")])
async def test_another_name_or_database_is_another_server(redis, pair, name, path):
    stranger, uris = Worker(redis.url + path, name), ["notes://a", "notes://b"]
    async with serving(*pair, stranger) as (a, b, _), a.connect() as client:
        async with client.listen(resources=uris) as events:
            stranger.server.notify_resource_updated("notes://a")
            await trio.sleep(0.1)
            b.server.notify_resource_updated("notes://b")
            assert (await anext(events)).uri == "notes://b"


async def test_outcomes_outlast_their_worker(pair):
    async with serving(*pair) as (a, b), a.connect() as near, b.connect() as far:
        done, held = await near.start_tool("job"), await near.start_tool("job", {"hold": True})
        await done.result()
        await a.shut_down()
        assert (await far.task(done.id).result()).content[0].text == "xxxx"
        await far.task(done.id).cancel()
        with pytest.raises(RpcError, match="stopped before the task finished"):
            await far.task(held.id).result()
        async with b.connect("bob") as bob:
            with pytest.raises(RpcError, match="Unknown or expired task"):
                await bob.task(done.id).status()


async def test_a_task_needs_its_scopes_on_every_worker_and_after_its_own_has_gone(pair):
    async with serving(*pair) as (a, b), a.connect() as near, b.connect("ann-without-scope") as far:
        task = await near.start_tool("secret_job")
        await task.result()
        with pytest.raises(RpcError, match="Insufficient scope"):
            await far.task(task.id).status()
        await a.shut_down()
        with pytest.raises(RpcError, match="Insufficient scope"):
            await far.task(task.id).status()


async def test_no_more_outcomes_are_stored_than_the_worker_keeps(redis):
    worker = Worker(redis.url, limits=Limits(max_tasks=4))
    async with serving(worker), worker.connect() as client:
        for _ in range(20):
            await client.call_tool("job")
        await worker.shut_down()
    assert 0 < len(redis.cli("KEYS", "*:task:*").split()) <= 4


async def test_a_relayed_call_that_outlasts_the_grace_gets_an_error(redis):
    workers = [Worker(redis.url, limits=Limits(shutdown_grace=0.1)) for _ in range(2)]
    async with serving(*workers) as (a, b), a.connect() as near, b.connect() as far:
        retry = await park(near, "count", to=1, hold=True)
        with pytest.raises(RpcError, match="worker stopped before it answered"):
            await far.request("tools/call", retry, on_progress=lambda _: a.running.shutdown())


async def test_an_altered_or_moved_outcome_is_not_believed(redis, pair, caplog):
    async with serving(*pair) as (a, b), a.connect() as near, b.connect("bob") as bob:
        task = await near.start_tool("job")
        await a.shut_down()
        key = redis.cli("KEYS", "*:task:*")
        record = redis.cli("GET", key)
        redis.cli("SET", key, record.replace('"ann"', '"bob"'))
        with pytest.raises(RpcError, match="Unknown or expired task"):
            await bob.task(task.id).status()
        redis.cli("SET", key[:-32] + "0" * 32, record)
        async with b.connect() as ann:
            with pytest.raises(RpcError, match="Unknown or expired task"):
                await ann.task(task.id[:-32] + "0" * 32).status()
    assert "is not signed" in caplog.text


async def test_a_forged_principal_is_refused(redis, caplog):
    async with serving(Worker(redis.url)) as (worker,), worker.connect() as client:
        task = await client.start_tool("job", {"hold": True})
        frame = {"jsonrpc": "2.0", "id": 1, "method": "tasks/cancel", "params": {"taskId": task.id}}
        ask = {"type": "relayed", "worker": "0" * 12, "number": 0, "frame": frame, "address": None}
        ask |= {"headers": {}, "principal": {"subject": "ann"}}
        signed = f"{int(time.time()) + 60} {'0' * 64} {json.dumps(ask)}"
        channel = redis.cli("PUBSUB", "CHANNELS", "*:worker:*")
        for message in "", "1 x y z", f"2 {signed}", f"1 {signed}":
            redis.cli("PUBLISH", channel, message)
        await eventually(lambda: caplog.text.count("Ignored a record") == 4)
        assert (await task.status()).status == "working"


@pytest.mark.parametrize("keys", [OTHER_KEY, None])
async def test_a_replica_with_other_keys_does_not_start(redis, keys):
    async with serving(Worker(redis.url)) as (worker,):
        with pytest.raises(ValueError, match="every replica needs the same state_keys"):
            await start_and_stop(redis.url, state_keys=keys)
        await start_and_stop(redis.url, state_keys=KEY)  # the refused one left no mark
        await worker.shut_down()
        await start_and_stop(redis.url, state_keys=keys)


async def test_a_worker_that_has_long_been_silent_keeps_nobody_from_starting(redis, monkeypatch):
    monkeypatch.setattr(roster, "HEARTBEAT_SECONDS", 3600)
    monkeypatch.setattr(roster, "MESSAGE_SECONDS", 1)
    async with serving(Worker(redis.url)):
        redis.cli("PERSIST", "mcp_trio:app:0:workers")  # as the heartbeats of other workers would
        await trio.sleep(3.1)
        assert redis.cli("HLEN", "mcp_trio:app:0:workers") == "1"
        await start_and_stop(redis.url, state_keys=OTHER_KEY)


async def test_a_rotation_works_in_both_directions(redis):
    old, both = Worker(redis.url), Worker(redis.url, state_keys=[OTHER_KEY, KEY])
    async with serving(old, both), old.connect() as one, both.connect() as other:
        for first, second in (one, other), (other, one):
            for tool in "greet", "sealed":
                result = await second.request("tools/call", await park(first, tool))
                assert result["resultType"] == "complete"
                assert not result.get("isError")
        await old.shut_down()
        async with (
            serving(Worker(redis.url, state_keys=OTHER_KEY)) as (new,),
            new.connect() as last,
        ):
            await last.call_tool(*ADD)

            async def sealed_with_the_new_key():
                retry = await advance(other, {"name": "sealed"})
                return await last.request("tools/call", retry)

            assert (await eventually(sealed_with_the_new_key, ignoring=RpcError))["content"][0][
                "text"
            ] == "opened"


async def test_handshake_era_sessions_are_refused_at_start(redis):
    with trio.fail_after(30), pytest.raises(ValueError, match="legacy=True"):
        await Server("app", backend=redis.url).serve(Http("http://127.0.0.1:0", legacy=True))


async def test_a_frozen_redis_refuses_shared_checks_and_recovers(redis, monkeypatch):
    monkeypatch.setattr(roster, "PATIENCE_SECONDS", 1)
    worker = Worker(redis.url, rate_limit=RateLimit(1000))
    async with serving(worker), worker.connect() as client:
        redis.process.send_signal(signal.SIGSTOP)
        with pytest.raises(RpcError, match="cannot reach its backend"):
            await client.call_tool(*ADD)
        redis.process.send_signal(signal.SIGCONT)
        assert await eventually(lambda: client.call_tool(*ADD), ignoring=RpcError)


async def test_losing_redis_ends_a_relayed_call_on_both_sides(redis, pair):
    async with serving(*pair) as (a, b), a.connect() as near, b.connect() as far:
        retry = await park(near, "count", to=1, hold=True)
        with pytest.raises(RpcError, match="cannot reach its backend"):
            await far.request("tools/call", retry, on_progress=lambda _: redis.stop())
        await a.cancelled.wait()


async def test_outcomes_are_written_again_after_an_outage(redis, pair):
    async with serving(*pair) as (a, _), a.connect() as near:
        await near.call_tool("job")
        redis.stop()
        await near.call_tool("job")
        redis.start()
        await eventually(lambda: len(redis.cli("KEYS", "*:task:*").split()) == 2)


@pytest.mark.parametrize("joins", ["before", "during"])
async def test_an_older_host_hears_of_changes_again_after_an_outage(redis, caplog, joins):
    server, changed = Worker(redis.url).server, "notifications/tools/list_changed"
    async with Harness(server) as host:
        if joins == "before":
            await host.exchange(older.initialize())
            await host.exchange(older.message("resources/subscribe", uri="notes://a"))
        redis.stop()
        await eventually(lambda: "Lost Redis" in caplog.text)
        if joins == "during":
            await host.exchange(older.initialize())
        redis.start()
        with trio.fail_after(10):  # anything may have changed meanwhile
            missed = [(await host.receive())["method"] for _ in range(2 + (joins == "before"))]
        assert changed in missed
        assert ("notifications/resources/updated" in missed) == (joins == "before")
        server.remove_tool("add")
        assert (await host.receive())["method"] == changed


async def test_a_proof_cannot_be_replayed_once_redis_has_forgotten_it(redis, pair):
    key, url = ec.generate_private_key(ec.SECP256R1()), "https://mcp.example.com/mcp"
    thumbprint = sha256(json.dumps(public_jwk(key), sort_keys=True, separators=(",", ":")))

    async def verify(token):
        return Principal("ann", claims={"cnf": {"jkt": thumbprint}})

    async def is_accepted(worker, made=None):
        made = made or proof(key, "POST", url, "t", iat=time.time())
        headers = [("authorization", "DPoP t"), ("dpop", made)]
        return (await raw_call(worker.running.urls[0], headers, "add")).status == 200

    auth, (old, new) = ResourceServer(verify, url=url, dpop=Dpop()), pair
    async with serving(old, auth=auth):
        used = proof(key, "POST", url, "t", iat=time.time() - 5)
        assert await is_accepted(old, used)
        redis.stop()
        redis.start()
        await eventually(lambda: is_accepted(old))
        async with serving(new, auth=auth):
            assert [await is_accepted(worker, used) for worker in pair] == [False, False]


async def test_listeners_are_told_when_events_were_dropped(pair, monkeypatch):
    monkeypatch.setattr(backlog, "_MAX_CHANGE_BYTES", 10_000)
    async with serving(*pair) as (a, b), b.connect() as far:
        async with far.listen(resources=["notes://0"]) as events:
            for number in range(1000):
                a.server.notify_resource_updated(f"notes://{number}")
            with pytest.raises(RpcError, match="dropped some events"):
                await anext(events)


async def test_a_client_in_memory_uses_the_backend_too(pair):
    a, b = pair
    async with connect(a.server) as near, connect(b.server) as far:
        task = await near.start_tool("job")
        assert (await far.task(task.id).result()).content[0].text == "xxxx"


async def test_a_password_is_used_and_never_shown(tmp_path):
    with Redis(tmp_path, "--requirepass", "s3/cret") as redis:
        await start_and_stop(f"redis://:s3%2Fcret@127.0.0.1:{redis.port}")
        faults = {
            f"redis://:s3cret@127.0.0.1:{redis.port}": "Cannot join .* invalid username-password",
            f"redis://:s3cret@127.0.0.1:{free_port()}": "Cannot join Redis at 127.0.0.1 port",
            "redis://ann:s3/cret@127.0.0.1": "Percent-encode",
            "redis://ann:s3cret": "URL is redis://",
            "http://:s3cret@127.0.0.1": "URL is redis://",
        }
        for url, expected in faults.items():
            with pytest.raises((ConnectionError, ValueError), match=expected) as raised:
                await start_and_stop(url)
            assert "s3" not in "".join(traceback.format_exception(raised.value))


async def test_a_redis_that_is_too_old_does_not_get_the_password_shown(tmp_path):
    with Redis(tmp_path, "--rename-command", "HELLO", "") as redis:
        url = f"redis://:s3cret@127.0.0.1:{redis.port}"
        with pytest.raises(ConnectionError, match="lacks a command") as raised:
            await start_and_stop(url)
    assert "s3" not in "".join(traceback.format_exception(raised.value))


async def test_tls_checks_the_name_in_the_certificate(tmp_path):
    port, ca, own = free_port(), tmp_path / "ca.pem", tmp_path / "own.pem"
    ca.write_bytes(CA_PEM)
    own.write_bytes(pem("localhost"))
    files = ("--tls-cert-file", own, "--tls-key-file", own, "--tls-auth-clients", "no")
    with Redis(tmp_path, "--tls-port", port, *files):
        await start_and_stop(f"rediss://localhost:{port}?ssl_ca_certs={ca}")
        with pytest.raises(ConnectionError, match="mismatch"):
            await start_and_stop(f"rediss://127.0.0.1:{port}?ssl_ca_certs={ca}")


def test_coredis_is_loaded_on_demand_and_its_absence_names_the_extra():
    program = (
        "import sys, mcp_trio; mcp_trio.Server('a'); assert 'coredis' not in sys.modules;"
        "sys.modules['coredis'] = None; mcp_trio.Server('b', backend='redis://127.0.0.1')"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "mcp-trio[redis]" in ended.stderr
