"""`list`, `call`, `read`, `prompt` and `listen`, in a script."""

import json
import shlex
import signal
import sys

import pytest

from mcp_trio import Server
from tests.cli.running import APP, cli, read_until, start


async def test_stdout_has_the_result_and_none_of_what_the_server_prints():
    done = await cli("call", APP, "add", "a=2", "b=3")
    assert (done.status, done.out) == (0, "5\n")
    assert "stray output from a tool" in done.err


async def test_a_command_line_is_started_as_a_child():
    done = await cli("call", shlex.join([sys.executable, APP]), "add", "a=2", "b=3")
    assert (done.status, done.out) == (0, "5\n")


@pytest.mark.parametrize(
    ("pairs", "values"),
    [
        (["text=[1]=2", "ids=1,2", "on=true", "anything=5"], ["[1]=2", [1, 2], True, 5]),
        (["text=7", "ids=1", "ids=2", 'anything:="5"'], ["7", [1, 2], False, "5"]),
    ],
)
async def test_values_are_read_by_the_tools_schema(pairs, values):
    done = await cli("call", APP, "echo", *pairs, "--json")
    assert list(json.loads(done.out)["structuredContent"].values()) == values


async def test_list_has_a_line_for_each_item():
    lines = (await cli("list", APP)).out.splitlines()
    assert "tool\tadd\ta: integer, b: integer\tAdd two integers." in lines
    assert "template\tnotes://{name}\tnote\tA note." in lines
    assert "prompt\treview\tcode, tone?\t" in lines


async def test_list_as_json_has_the_kinds_that_were_named():
    listing = json.loads((await cli("list", APP, "resources", "--json")).out)
    assert listing == {"resources": [{"uri": "files://logo", "name": "logo"}]}


async def test_a_pipe_gets_a_resources_exact_bytes():
    assert (await cli("read", APP, "files://logo")).data == b"\x89PNG\x00"


async def test_a_prompt_is_printed_with_its_roles():
    assert (await cli("prompt", APP, "review", "code=x")).out == "user: Review x kindly\n"


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ([APP, "add", "a=2", "b=x"], 1, "`b`: expected integer"),
        ([APP, "ad"], 1, "Did you mean 'add'?"),
        ([APP, "work", "seconds=60", "--timeout", "0.2"], 1, "--timeout"),
        (["no-such-program", "add"], 1, "Cannot start 'no-such-program'"),
        ([APP, "add", "2"], 2, "key=value"),
        (["missing.py", "add"], 2, "no file missing.py"),
        ([f"{APP}:other", "add"], 2, "app.py:server"),
        (["ftp://127.0.0.1", "add"], 2, "is not an address"),
    ],
)
async def test_an_expected_failure_is_one_line(arguments, status, said):
    done = await cli("call", *arguments)
    assert (done.status, done.out) == (status, "")
    assert said in done.complaint


async def test_a_protocol_error_is_json_too():
    done = await cli("read", APP, "files://nothing", "--json")
    assert (done.status, json.loads(done.out)["error"]["code"]) == (1, -32602)


async def test_control_characters_are_escaped_but_json_keeps_the_value():
    done = await cli("call", APP, "hostile", "fail=true", "--json")
    assert done.status == 1
    assert json.loads(done.out)["content"][0]["text"].startswith("a\x1b]0;title\x07\x9b2J\u202e")
    assert done.err.count(r"a\x1b]0;title\x07\x9b2J\u202e") == 2  # the log line and the error
    assert (done.out + done.err).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("typed", "outcome"),
    [
        (b"big\r\nsmall\r\ny\r\n0\r\n\r\n", "Order(size='small', sure=True, count=1)"),
        (b"!decline\n", "decline"),
        (b"small\n", "cancel"),
    ],
)
async def test_questions_are_asked_until_the_answers_fit(typed, outcome):
    done = await cli("call", APP, "order", stdin=typed)
    assert done.out == f"{outcome}\n"
    assert "What will it be?" in done.err


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
async def test_listen_prints_each_change_at_once_until_it_is_interrupted(nursery):
    server = Server("test")
    server.add_resource("notes://a", lambda: "a", name="a")
    running = await nursery.start(server.serve, "http://127.0.0.1:0/mcp")
    process = await start(nursery, "listen", running.urls[0], "notes://a")
    await read_until(process.stderr, "listening for changes to notes://a\n")
    server.notify_resource_updated("notes://a")
    assert await read_until(process.stdout, "\n") == "resources/updated notes://a\n"
    process.send_signal(signal.SIGINT)
    assert await process.wait() == 130
    assert await process.stderr.receive_some() == b""


@pytest.mark.parametrize(
    ("url", "typed", "result"),
    [
        ("https://forms.example.test/1", b"y\n\n", "signed"),
        ("https://forms.example.test/1", b"\n", "decline"),
        ("file:///etc/motd", b"y\n\n", "decline"),
    ],
)
async def test_a_link_is_opened_only_if_it_is_on_the_web_and_the_person_agrees(url, typed, result):
    done = await cli("call", APP, "visit", f"url={url}", stdin=typed, BROWSER="echo opened %s")
    assert (done.out, url in done.err) == (f"{result}\n", True)
    assert (f"opened {url}" in done.err) == (result == "signed")


async def test_a_file_of_ones_own_can_be_called_with_any_scope():
    assert (await cli("call", APP, "erase", "--scope", "write")).out == "erased\n"
