import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from mcp_trio import (
    Command,
    ConnectionLost,
    InvalidResponse,
    Limits,
    RequestTimeout,
    connect,
)
from mcp_trio._nursery import open_nursery
from tests.client.scripted import leaves_no_task
from tests.serving import eventually

CHILD = [sys.executable, "-S", Path(__file__).with_name("child.py")]
HURRIED = Limits(shutdown_grace=0.2)
# Long enough that a test which had to wait for it would fail.
PATIENT = Limits(shutdown_grace=200)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


async def ask(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).structured_content


async def test_a_child_that_exits_on_end_of_input_is_reaped_without_a_wait():
    with leaves_no_task():
        async with connect(Command(CHILD), limits=PATIENT) as client:
            pid = (await ask(client, "describe"))["pid"]
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


async def test_the_steps_are_end_of_input_then_terminate_then_kill():
    stderr = io.StringIO()
    async with connect(Command(CHILD, stderr=stderr), limits=Limits(shutdown_grace=0.6)) as client:
        pid = (await ask(client, "describe"))["pid"]
        await ask(client, "linger", on_term="os.write(2, b'terminated')")
    assert stderr.getvalue() == "input ended\nterminated"
    assert not is_running(pid)


@pytest.mark.parametrize("stubborn", [False, True])
@pytest.mark.parametrize("own_session", [False, True])
async def test_a_grandchild_ends_though_the_child_exits_cleanly(stubborn, own_session):
    async with connect(Command(CHILD), limits=HURRIED if stubborn else PATIENT) as client:
        pid = (await ask(client, "spawn", stubborn=stubborn, own_session=own_session))["pid"]
        assert is_running(pid)
    assert not is_running(pid)


async def test_the_tree_ends_under_cancellation():
    with leaves_no_task(), trio.CancelScope() as scope:
        async with connect(Command(CHILD), limits=HURRIED) as client:
            child, grandchild = (
                await ask(client, "describe"),
                await ask(client, "spawn", stubborn=True),
            )
            await ask(client, "linger", on_term="")
            scope.cancel()
            await trio.sleep_forever()
    assert scope.cancelled_caught
    assert not is_running(child["pid"])
    assert not is_running(grandchild["pid"])


async def test_cancellation_at_any_point_of_the_start_leaves_no_child():
    for delay in 0, 0.0005, 0.001, 0.002, 0.005, 0.02:
        with trio.move_on_after(delay):
            async with connect(Command(CHILD)):
                await trio.sleep_forever()
    table = await trio.run_process(["ps", "-A", "-ww", "-o", "ppid=,args="], capture_stdout=True)
    rows = [row.split() for row in table.stdout.decode().splitlines()]
    assert [row for row in rows if row[0] == str(os.getpid()) and str(CHILD[-1]) in row] == []


async def test_a_child_that_dies_fails_its_calls_with_its_status_and_last_words(capsys):
    words = "".join(f"line {number}\n" for number in range(50_000)) + "fatal \x1b[2J"
    async with connect(Command(CHILD), limits=PATIENT) as client:
        grandchild = await ask(client, "spawn")
        for _ in range(2):
            with pytest.raises(ConnectionLost, match="exited with status 3") as caught:
                await ask(client, "run", code=f"sys.stderr.write({words!r}); sys.exit(3)")
    assert str(caught.value).endswith("line 49999\n  'fatal \\x1b[2J'")
    assert "line 49990" not in str(caught.value)
    assert capsys.readouterr().err == words
    assert not is_running(grandchild["pid"])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("os.kill(os.getpid(), 9)", "signal 9"),
        ("os.write(1, b'{\"jsonrpc\":'); os._exit(0)", "status 0"),
        ("os.close(1); time.sleep(60)", "closed its standard"),
    ],
)
async def test_other_endings_are_named(code, message):
    async with connect(Command(CHILD), limits=HURRIED) as client:
        with pytest.raises(ConnectionLost, match=message):
            await ask(client, "run", code=code)


async def test_what_a_child_wrote_before_it_exited_reaches_a_slow_caller():
    code = """
for step in range(20):
    write(method="notifications/progress", params={"progressToken": id, "progress": step})
    time.sleep(0.001)
write(id=id, result={"content": []})
os._exit(0)
"""
    seen = []

    async def slowly(report):
        await trio.sleep(0.01 if seen else 0.3)
        seen.append(report.progress)

    async with connect(Command(CHILD), limits=Limits(max_pending_events=2)) as client:
        await client.call_tool("run", {"code": code}, on_progress=slowly)
    assert seen == list(range(20))


async def test_junk_is_skipped_and_a_line_over_the_limit_fails_only_its_call(caplog):
    async with connect(Command(CHILD), limits=Limits(max_message_bytes=10_000)) as client:
        await ask(client, "run", code=r"os.write(1, b'Starting up\r\n\xff\n[]\n\n')")
        assert "Starting up" in caplog.text
        with pytest.raises(InvalidResponse, match="max_message_bytes"):
            await ask(client, "run", code="write(id=id, result={'x': 'x' * 20_000})")
        assert await ask(client, "describe")


@pytest.mark.parametrize("code", ["time.sleep(60)", "while True: os.write(1, b'x' * 65536)"])
async def test_a_child_that_stalls_or_never_ends_its_line_gives_a_timeout(code):
    async with connect(Command(CHILD), limits=HURRIED) as client:
        pid = (await ask(client, "describe"))["pid"]
        for padding in "", " " * 3_000_000:  # the second is more than a pipe takes
            with pytest.raises(RequestTimeout):
                await client.call_tool("run", {"code": code + padding}, timeout=0.1)
    assert not is_running(pid)


async def test_a_stderr_that_cannot_be_written_to_is_still_drained(monkeypatch):
    closed = io.StringIO()
    closed.close()
    for stderr in closed, None:
        monkeypatch.setattr(sys, "stderr", stderr)
        async with connect(Command(CHILD)) as client:
            with pytest.raises(ConnectionLost, match="the end"):
                await ask(client, "run", code="sys.exit('x' * 10**6 + 'the end')")


async def test_the_environment_is_laid_over_a_few_safe_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("API_SECRET", "ours")
    async with connect(Command(CHILD, env={"GIVEN": "1", "HOME": "/h"}, cwd=tmp_path)) as client:
        child = await ask(client, "describe")
    assert child["env"].items() >= {("GIVEN", "1"), ("HOME", "/h"), ("PATH", os.environ["PATH"])}
    assert "API_SECRET" not in child["env"]
    assert tmp_path.samefile(child["cwd"])


async def test_a_command_that_cannot_start_is_named(tmp_path):
    for command, message in [
        (Command(["no-such-program"], max_restarts=3), "Cannot start 'no-such-program'"),
        (Command(CHILD, cwd=tmp_path / "missing"), "No such file.*missing"),
    ]:
        with pytest.raises(ConnectionLost, match=message):
            async with connect(command):
                pass
    with pytest.raises(TypeError, match="takes a list"):
        Command("python app.py")


async def test_a_crashed_server_is_restarted_with_backoff_so_many_times():
    pids = set()
    async with connect(Command(CHILD, max_restarts=3)) as client:
        crashed = trio.current_time()
        for backoff in 0, 0.1, 0.2, 0.4:
            pids.add((await ask(client, "describe"))["pid"])
            assert trio.current_time() - crashed >= backoff
            crashed = trio.current_time()
            with pytest.raises(ConnectionLost, match="status 1"):  # and the call is not repeated
                await ask(client, "run", code="sys.exit(1)")
        with pytest.raises(ConnectionLost, match="status 1"):
            await ask(client, "describe")
    assert len(pids) == 4


async def test_a_restart_that_fails_leaves_the_remaining_ones(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    async with connect(Command(CHILD, cwd=home, max_restarts=2)) as client:
        with pytest.raises(ConnectionLost, match="status 1"):
            await ask(client, "run", code="os.rmdir(os.getcwd()); sys.exit(1)")
        with pytest.raises(ConnectionLost, match="Cannot start"):
            await ask(client, "describe")
        home.mkdir()
        assert await ask(client, "describe")


async def test_a_listen_stream_is_reopened_after_a_restart():
    async with connect(Command(CHILD, max_restarts=1)) as client:
        async with client.listen(resources=["notes://a"]) as events:
            with pytest.raises(ConnectionLost):
                await ask(client, "run", code="sys.exit(1)")
            assert (await anext(events)).uri == "notes://a"  # it may have changed meanwhile
            await ask(client, "publish", uri="notes://a/b")
            assert (await anext(events)).uri == "notes://a/b"
            with pytest.raises(ConnectionLost):
                await ask(client, "run", code="sys.exit(2)")
            with pytest.raises(ConnectionLost, match="status 2"):
                await anext(events)


async def test_a_listen_stream_outlasts_a_restart_that_fails(tmp_path, caplog):
    async def mend():
        await eventually(lambda: "Cannot start" in caplog.text)
        home.mkdir()

    home = tmp_path / "home"
    home.mkdir()
    async with connect(Command(CHILD, cwd=home, max_restarts=9)) as client:
        async with client.listen(resources=["notes://a"]) as events:
            with pytest.raises(ConnectionLost):
                await ask(client, "run", code="os.rmdir(os.getcwd()); sys.exit(1)")
            async with open_nursery() as nursery:
                nursery.start_soon(mend)
                assert (await anext(events)).uri == "notes://a"


async def test_a_grandchild_in_a_group_of_its_own_ends_after_the_child_has_died():
    code = "sys.exit(str(subprocess.Popen(['sleep', '30'], process_group=0).pid))"
    async with connect(Command(CHILD), limits=PATIENT) as client:
        with pytest.raises(ConnectionLost) as caught:
            await ask(client, "run", code=code)
    assert not is_running(int(str(caught.value).split()[-1]))
