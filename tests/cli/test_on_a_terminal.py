"""Tables and the progress bar, on a pseudo-terminal."""

import os
import subprocess

import pytest

from tests.cli.running import APP, MCP_TRIO, environment

pty = pytest.importorskip("pty")


def shown(*arguments):
    ours, theirs = pty.openpty()
    env = environment(TERM="xterm", COLUMNS="120")
    screen = b""
    with subprocess.Popen([*MCP_TRIO, *arguments], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        try:
            while data := os.read(ours, 4096):
                screen += data
        except OSError:
            pass  # how Linux says that the other end has closed
    os.close(ours)
    return screen.decode()


def test_a_table_shows_a_peers_text_as_text():
    screen = shown("list", APP, "tools")
    assert "Arguments" in screen
    assert r"a\x1b]0;title\x07\x9b2J\u202e[bold]b" in screen


def test_progress_is_a_bar_that_gives_way_to_the_result():
    screen = shown("call", APP, "work", "seconds=0")
    assert "━" in screen
    assert "step 4" in screen
    assert screen.endswith("[image: image/png, 3 bytes]\r\n")
