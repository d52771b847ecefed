import asyncio
import inspect
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from mcp_trio import (
    Client,
    Command,
    ConnectionLost,
    Declined,
    RequestTimeout,
    RpcError,
    Server,
    TaskHandle,
    portal,
    types,
)
from tests.embedding.sample import Sample
from tests.processes import ROOT
from tests.serving import text_of

ADDRESS = "http://127.0.0.1:0/mcp"


@pytest.fixture
def sample():
    yield Sample()
    assert not [thread for thread in threading.enumerate() if "portal" in thread.name]


def on_asyncio(test):
    def run(sample):
        asyncio.run(asyncio.wait_for(test(sample), 30))

    return run


def test_a_blocking_program_serves_and_calls(sample):
    with portal.serve_blocking(sample.server, ADDRESS) as serving:
        with portal.connect_blocking(serving.urls[0]) as client:
            assert text_of(client.call_tool("state")) == "ready"
            assert client.read_resource("notes://a").contents[0].text == "note a"
            assert client.page(types.ListPromptsResult).prompts[0].name == "review"
            with pytest.raises(RpcError, match="refused"):
                client.call_tool("fail", {"on_purpose": True})
            assert serving.statistics().connections == 1
    assert sample.lifespan_events == ["start", "stop"]
    with pytest.raises(ConnectionLost, match="closed"):
        client.list_tools()


def test_blocking_callbacks_run_in_the_calling_thread_and_may_use_the_client(sample):
    threads = []

    def note(_):
        threads.append(threading.current_thread())

    def on_elicit(question):
        note(question)
        return {"name": text_of(client.call_tool("echo", {"text": "Ada"}))}

    with portal.connect_blocking(sample.server, on_elicit=on_elicit, on_log=note) as client:
        client.call_tool("count", {"to": 2}, on_progress=note)
        assert text_of(client.call_tool("greet")) == "Hello, Ada"
    assert threads == [threading.current_thread()] * 4


def test_a_callbacks_exception_has_the_effect_that_it_has_on_trio(sample):
    def decline(_):
        raise Declined

    with portal.connect_blocking(sample.server, on_elicit=decline) as client:
        assert "declined" in text_of(client.call_tool("greet"))
        with pytest.raises(ZeroDivisionError):
            client.call_tool("count", {"to": 1}, on_progress=lambda _: 1 / 0)
        with pytest.raises(TypeError, match="is async"):
            client.call_tool("count", {"to": 1}, on_progress=asyncio.sleep)


def test_blocking_listen_streams_and_tasks(sample):
    with portal.serve_blocking(sample.server, ADDRESS) as serving:
        with portal.connect_blocking(serving.urls[0]) as client:
            task = client.start_tool("background")
            assert isinstance(task, portal.BlockingTask)
            assert text_of(client.task(task.id).result()) == "done"
            with client.listen(resources=["notes://a"]) as events:
                assert events.granted.resource_subscriptions == ["notes://a"]
                sample.server.notify_resource_updated("notes://a")
                serving.shutdown()
                assert list(events) == [types.ResourceUpdated("notes://a")]
        serving.wait()


def test_many_threads_share_a_client_and_many_clients_a_server(sample):
    def work(number):
        with portal.connect_blocking(sample.server) as own:
            return [text_of(c.call_tool("echo", {"text": str(number)})) for c in (own, shared)]

    with portal.connect_blocking(sample.server) as shared, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(20))) == [[str(n)] * 2 for n in range(20)]
    assert sample.lifespan_events == ["start", "stop"]


def test_ctrl_c_cancels_the_call_and_leaves_the_client_usable(sample, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # it may be ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupt():
        sample.hanging.wait(20)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with portal.connect_blocking(sample.server) as client, ThreadPoolExecutor(1) as pool:
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            client.call_tool("hang")
        assert sample.cancelled.wait(20)
        assert text_of(client.call_tool("state")) == "ready"


def test_errors_from_opening_and_from_the_block_come_out_unchanged(sample):
    with pytest.raises(ValueError, match="not an address"):
        with portal.connect_blocking("nonsense"):
            pass
    with pytest.raises(KeyboardInterrupt):
        with portal.serve_blocking(sample.server, ADDRESS):
            raise KeyboardInterrupt
    assert sample.lifespan_events == ["start", "stop"]


async def test_on_trio_the_portal_refuses():
    with pytest.raises(RuntimeError, match=r"use mcp_trio\.connect"):
        with portal.connect_blocking(Server("any")):
            pass


@pytest.mark.parametrize(
    ("original", "blocking"), [(Client, portal.BlockingClient), (TaskHandle, portal.BlockingTask)]
)
def test_every_method_has_a_type_when_it_blocks(original, blocking):
    source = inspect.getsource(blocking)
    public = {name for name in vars(original) if not name.startswith("_")} - {"aclose"}
    assert [n for n in public if f" {n} = " not in source and f"def {n}(" not in source] == []


@on_asyncio
async def test_asyncio_callbacks_run_in_the_calling_task(sample):
    tasks = []

    async def on_elicit(question):
        await asyncio.sleep(0)
        tasks.append(asyncio.current_task())
        return {"name": "Ada"}

    async with portal.serve(sample.server, ADDRESS) as serving:
        async with portal.connect(serving.urls[0], on_elicit=on_elicit) as client:
            assert text_of(await client.call_tool("greet")) == "Hello, Ada"
            await client.call_tool("count", {"to": 2}, on_progress=on_elicit)
            task = await client.start_tool("background")
            assert isinstance(task, TaskHandle)
            assert text_of(await task.result()) == "done"
    assert tasks == [asyncio.current_task()] * 3
    assert sample.lifespan_events == ["start", "stop"]


@on_asyncio
async def test_cancelling_an_asyncio_task_cancels_the_handler(sample):
    async with portal.connect(sample.server) as client:
        call = asyncio.create_task(client.call_tool("hang"))
        assert await asyncio.to_thread(sample.hanging.wait, 20)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert await asyncio.to_thread(sample.cancelled.wait, 20)


@on_asyncio
async def test_a_timeout_ends_a_callback_that_hangs(sample):
    async with portal.connect(sample.server) as client:
        with pytest.raises(RequestTimeout):
            await client.call_tool(
                "count", {"to": 1}, timeout=0.1, on_progress=lambda _: asyncio.sleep(60)
            )


@on_asyncio
async def test_a_wait_that_is_given_up_loses_no_event(sample):
    async with portal.connect(sample.server) as client:
        async with client.listen(resources=["notes://a"]) as events:
            for turns in range(1, 30):
                sample.server.notify_resource_updated("notes://a")
                wait = asyncio.ensure_future(anext(events))
                for _ in range(turns):
                    await asyncio.sleep(0)
                wait.cancel()
                await asyncio.wait([wait])
                event = await anext(events) if wait.cancelled() else wait.result()
                assert event.uri == "notes://a"


@on_asyncio
async def test_cancelling_the_block_stops_the_server_and_runs_its_teardown(sample):
    async def serve():
        async with portal.serve(sample.server, ADDRESS) as serving:
            started.set()
            await serving.wait()

    started = asyncio.Event()
    task = asyncio.create_task(serve())
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert sample.lifespan_events == ["start", "stop"]


@on_asyncio
async def test_a_handler_awaits_asyncio_code_and_cancels_it(sample):
    jobs, waiting, ended = asyncio.Queue(), asyncio.Event(), asyncio.Event()

    async def next_job():
        try:
            if jobs.empty():
                waiting.set()
            return await jobs.get()
        except asyncio.CancelledError:
            ended.set()
            raise

    @sample.server.tool
    async def take() -> str:
        return await portal.call_asyncio(next_job)

    async with portal.serve(sample.server, ADDRESS) as serving:
        async with portal.connect(serving.urls[0]) as client:
            jobs.put_nowait("first")
            assert text_of(await client.call_tool("take")) == "first"
            call = asyncio.create_task(client.call_tool("take"))
            await waiting.wait()
            call.cancel()
            await ended.wait()


def test_context_variables_cross(sample):
    user = ContextVar("user")
    sample.server.add_tool(lambda: user.get(), name="user")
    with portal.connect_blocking(sample.server) as client:
        user.set("ada")
        assert text_of(client.call_tool("user")) == "ada"


ASKS_FOR_ROOTS = Command([sys.executable, ROOT / "tests/cli/old_asker.py", "roots"])


def test_a_question_outside_any_call_is_answered_in_a_blocking_program():
    asked = threading.Event()
    with portal.connect_blocking(ASKS_FOR_ROOTS, on_roots=lambda: asked.set() or []) as client:
        client.discover()
        assert asked.wait(5)


@on_asyncio
async def test_a_question_outside_any_call_is_answered_on_the_loop(sample):
    asked = asyncio.Event()

    async def on_roots():
        asked.set()
        return []

    async with portal.connect(ASKS_FOR_ROOTS, on_roots=on_roots) as client:
        await client.discover()
        await asyncio.wait_for(asked.wait(), 5)


FORKING = """
import os, signal
from mcp_trio import Server, portal

with portal.connect_blocking(Server("parent")):
    if os.fork() == 0:
        signal.alarm(5)
        with portal.connect_blocking(Server("child")) as client:
            client.discover()
        os._exit(0)
    print(os.wait()[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
def test_a_forked_child_gets_a_trio_thread_of_its_own():
    assert subprocess.check_output([sys.executable, "-Wignore", "-c", FORKING]) == b"0\n"
