"""What a client may rely on, whichever worker it reaches. In process, the two workers are one."""

import json

import pytest
import trio
from cryptography.hazmat.primitives.asymmetric import ec

from mcp_trio import Limits, RateLimit, RpcError
from mcp_trio._nursery import open_background
from mcp_trio.auth import Dpop, Principal, ResourceServer
from tests.auth.provider import proof, public_jwk, sha256
from tests.auth.support import raw_call
from tests.cluster.support import Worker, park, serving
from tests.serving import eventually


@pytest.fixture(params=["in process", "redis"])
def pair(request):
    url = request.getfixturevalue("redis").url if request.param == "redis" else None

    def make(**options):
        first = Worker(url, **options)
        return first, Worker(url, **options) if url else first

    return make


async def test_an_event_reaches_each_listener_once(pair):
    uris = ["notes://a", "notes://b"]
    async with serving(*pair()) as (a, b), a.connect() as near, b.connect() as far:
        async with near.listen(resources=uris) as one, far.listen(resources=uris) as other:
            for uri in uris:
                await trio.to_thread.run_sync(a.server.notify_resource_updated, uri)
                assert [(await anext(events)).uri for events in (one, other)] == [uri, uri]


async def test_a_burst_of_events_loses_none(pair):
    uris = [f"notes://{number}" for number in range(1000)]
    async with serving(*pair()) as (a, b), b.connect() as far, far.listen(resources=uris) as events:
        for uri in uris:
            a.server.notify_resource_updated(uri)
        assert [(await anext(events)).uri for _ in uris] == uris


async def test_a_retry_brings_its_caller_and_no_credentials(pair):
    async with serving(*pair()) as (a, b), a.connect() as near, b.connect() as far:
        retry = await park(near, "greet")
        result = await far.request("tools/call", retry, headers={"x-trace": "7", "cookie": "c=1"})
    seen = result["structuredContent"]
    assert (seen["name"], seen["claims"], seen["headers"]["x-trace"]) == (
        "Ann",
        {"team": "red"},
        "7",
    )
    assert not {"authorization", "cookie"} & seen["headers"].keys()


async def test_a_retry_is_authorized_afresh_and_works_once(pair):
    async with serving(*pair()) as (a, b), a.connect() as near, b.connect() as far:
        retry = await park(near, "greet")
        async with b.connect("bob") as bob:
            with pytest.raises(RpcError, match="Invalid requestState"):
                await bob.request("tools/call", retry)
        mirrored = {"name": "greet", "arguments": {"other": 1}}
        with pytest.raises(RpcError, match="Invalid requestState"):
            await far.request("tools/call", retry | mirrored)
        async with b.connect("ann-without-scope") as weaker:
            with pytest.raises(Exception, match="scope") as refused:
                await weaker.request("tools/call", retry)
        assert refused.value.http_status == 403
        assert (await far.request("tools/call", retry))["structuredContent"]["name"] == "Ann"
        with pytest.raises(RpcError, match="Invalid requestState"):
            await far.request("tools/call", retry)


async def test_all_progress_comes_back_in_order(pair):
    seen = []
    async with serving(*pair()) as (a, b), a.connect() as near, b.connect() as far:
        retry = await park(near, "count", to=2000)
        result = await far.request("tools/call", retry, on_progress=seen.append)
    assert result["content"][0]["text"] == "counted"
    assert [report.progress for report in seen] == list(range(1, 2001))


async def test_a_slow_client_slows_the_handler_and_its_disconnect_cancels(pair):
    async def stall(report):
        await trio.sleep_forever()

    async with serving(*pair()) as (a, b), a.connect() as near, b.connect() as far:
        retry = await park(near, "count", to=5000, padding=50_000)
        async with open_background() as nursery:
            nursery.start_soon(lambda: far.request("tools/call", retry, on_progress=stall))
            steps = 0
            while not steps or steps != a.steps:
                steps = a.steps
                await trio.sleep(0.3)
            assert steps < 2000
        await a.cancelled.wait()


async def test_a_shutdown_lets_a_resumed_call_finish(pair):
    async with serving(*pair()) as (a, b), a.connect() as near, b.connect() as far:

        async def stop_then_release(report):
            a.running.shutdown()
            await trio.sleep(0.3)
            a.release.set()

        retry = await park(near, "count", to=1, hold=True)
        result = await far.request("tools/call", retry, on_progress=stop_then_release)
        assert result["content"][0]["text"] == "counted"
        await a.stopped.wait()


async def test_every_task_method_works_for_the_owner_alone(pair):
    async with serving(*pair()) as (a, b), a.connect() as near, b.connect() as far:
        asking = await near.start_tool("job", {"ask": True})
        held = await near.start_tool("job", {"hold": True})
        async with b.connect("bob") as bob:
            for method in bob.task(held.id).status, bob.task(held.id).cancel:
                with pytest.raises(RpcError, match="Unknown or expired task"):
                    await method()
        assert (await far.task(asking.id).result()).content[0].text == "Ann"
        assert (await far.task(held.id).status()).status == "working"
        await far.task(held.id).cancel()
        assert (await held.status()).status == "cancelled"


@pytest.mark.parametrize("id", ["nope", "-", "* x\r\n"])
async def test_a_made_up_task_is_unknown(pair, id):
    async with serving(*pair()) as (a, _), a.connect() as client:
        with pytest.raises(RpcError, match=r"^Unknown or expired task"):
            await client.task(id).status()


@pytest.mark.parametrize("size", [4, 5_000_000])
async def test_a_result_reaches_those_who_listen_and_poll(pair, size):
    async with serving(*pair()) as (a, b), a.connect() as near, b.connect() as far:
        task = await near.start_tool("job", {"hold": True, "size": size})
        async with far.listen(tasks=[task.id]) as events:
            a.release.set()
            assert (await anext(events)).result["content"][0]["text"] == "x" * size
        assert (await far.task(task.id).result()).content[0].text == "x" * size


async def test_a_listener_hears_of_a_task_that_has_already_ended(pair):
    async with serving(*pair()) as (a, b), a.connect() as near, b.connect() as far:
        task = await near.start_tool("job")
        await task.result()
        with trio.fail_after(5):
            async with far.listen(tasks=[task.id]) as events:
                assert [event.status async for event in events] == ["completed"]


async def test_listening_to_a_task_needs_its_owner_and_its_tools_scopes(pair):
    async with serving(*pair()) as (a, b), a.connect() as near:
        task = await near.start_tool("secret_job", {"hold": True})
        async with b.connect("ann-without-scope") as far:
            with pytest.raises(RpcError, match="Insufficient scope"):
                async with far.listen(tasks=[task.id]):
                    pass
        async with b.connect("bob") as far, far.listen(tasks=[task.id]) as events:
            assert events.granted.task_ids is None


async def test_fetched_results_make_room_for_new_tasks(pair):
    workers = pair(limits=Limits(max_tasks=4))
    async with serving(*workers) as (a, b), a.connect() as near, b.connect() as far:
        for _ in range(10):
            task = await near.start_tool("job")
            assert (await far.task(task.id).result()).content[0].text == "xxxx"


async def test_middleware_sees_a_task_method_once(pair):
    workers, seen = pair(), []

    async def record(request, call_next):
        result = await call_next(request)
        seen.append((request.method, type(result).__name__))
        return result

    for worker in set(workers):
        worker.server.middleware(record)
    async with serving(*workers) as (a, b), a.connect() as near, b.connect() as far:
        task = far.task((await near.start_tool("job", {"hold": True})).id)
        assert (await task.status()).status == "working"
        assert seen == [("tasks/get", "Task")]


async def test_a_rate_limit_counts_each_round_once_on_all_workers(pair):
    workers = pair(rate_limit=RateLimit(3, 3600), total_rate_limit=RateLimit(4, 3600))
    add = ("add", {"a": 1, "b": 2})
    async with serving(*workers) as (a, b), a.connect() as near, b.connect() as far:
        await far.request("tools/call", await park(near, "greet"))
        await far.call_tool(*add)
        for client in near, far:
            with pytest.raises(RpcError) as refused:
                await client.call_tool(*add)
            assert refused.value.data["limit"] == "caller"
            assert 1_100_000 < refused.value.data["retryAfterMs"] <= 1_200_000
        async with a.connect("bob") as bob:
            await bob.call_tool(*add)  # the refusals took nothing from the total
            with pytest.raises(RpcError) as refused:
                await bob.call_tool(*add)
            assert refused.value.data["limit"] == "total"


async def test_a_rate_limit_refills(pair):
    async with serving(*pair(rate_limit=RateLimit(10, burst=1))) as (a, _), a.connect() as client:
        for _ in range(3):
            assert await eventually(
                lambda: client.call_tool("add", {"a": 1, "b": 2}), ignoring=RpcError
            )


async def test_a_dpop_proof_is_accepted_once_on_all_workers(pair):
    key, url = ec.generate_private_key(ec.SECP256R1()), "https://mcp.example.com/mcp"
    thumbprint = sha256(json.dumps(public_jwk(key), sort_keys=True, separators=(",", ":")))

    async def verify(token):
        return Principal("ann", claims={"cnf": {"jkt": thumbprint}})

    async with serving(*pair(), auth=ResourceServer(verify, url=url, dpop=Dpop())) as workers:
        headers = [("authorization", "DPoP t"), ("dpop", proof(key, "POST", url, "t"))]
        replies = [await raw_call(worker.running.urls[0], headers, "add") for worker in workers]
    assert [reply.status for reply in replies] == [200, 401]
