"""The docs' examples run, and their links lead somewhere."""

import re
import subprocess
import sys
from dataclasses import fields

import pytest

from mcp_trio import Limits
from tests.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.name


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name_of)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(BLOCK.findall(page.read_text())))
    command = [sys.executable, "-W", "error", "-c", "import example"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # The contract suite makes a handler crash on purpose.
    assert done.stderr.count("Traceback") == (page.name == "testing.md"), done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_in(target), f"{path}#{anchor}"


def test_the_readmes_server_is_the_example_that_it_calls():
    (shown,) = BLOCK.findall((ROOT / "README.md").read_text())
    assert shown.split() == (ROOT / "docs/examples/calc.py").read_text().split()


def test_every_limit_is_documented():
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    assert documented == [field.name for field in fields(Limits)]


def test_the_documented_defaults_are_the_real_ones():
    units = {"": 1, "KiB": 2**10, "MiB": 2**20, "s": 1, "min": 60, "h": 3600}
    text = (ROOT / "docs/limits.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+) ?(\w*) \|", text, re.MULTILINE)
    documented = {name: int(number.replace(",", "")) * units[unit] for name, number, unit in rows}
    assert documented == {field.name: field.default for field in fields(Limits)}
