"""The product as pip installs it, with no extras, away from the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

from tests.processes import ROOT

EVERY_TRANSPORT = """
import importlib.resources, sys, trio
from calc import server
from mcp_trio import Command, connect
import mcp_trio.asgi, mcp_trio.auth, mcp_trio.portal, mcp_trio.testing

async def add(target):
    async with connect(target) as client:
        print((await client.call_tool("add", {"a": 2, "b": 3})).content[0].text)

async def main():
    await add(Command([sys.executable, "calc.py"]))
    for scheme in "http", "ws", "grpc":
        async with trio.open_nursery() as nursery:
            running = await nursery.start(server.serve, f"{scheme}://127.0.0.1:0")
            await add(running.urls[0])
            nursery.cancel_scope.cancel()

package = importlib.resources.files("mcp_trio")
assert str(package).startswith(sys.prefix)
assert (package / "py.typed").is_file() and (package / "_transports/grpc/tunnel.proto").is_file()
trio.run(main)
"""


def run(*argv, cwd):
    return subprocess.run(argv, cwd=cwd, check=True, text=True, stdout=subprocess.PIPE).stdout


def sources(*paths):
    listing = run("git", "ls-files", "--cached", "--others", "--exclude-standard", *paths, cwd=ROOT)
    return {name for name in listing.splitlines() if (ROOT / name).exists()}


def install_and_use(folder, *requirements):
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-compile", *requirements, cwd=folder)
    shutil.copy(ROOT / "docs/examples/calc.py", folder)
    assert run(python, "-c", EVERY_TRANSPORT, cwd=folder).split() == ["5"] * 4
    command = python.with_name("mcp-trio")
    assert run(command, "call", "calc.py", "add", "a=2", "b=3", cwd=folder) == "5\n"


def test_the_wheel_holds_just_the_package_and_works_on_the_lowest_dependencies(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=ROOT)  # the wheel from the sdist
    (sdist,), (wheel,) = tmp_path.glob("*.tar.gz"), tmp_path.glob("*.whl")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    beside = {"CHANGELOG.md", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml", ".gitignore"}
    assert names == sources("mcp_trio", "docs") | beside
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == sources("mcp_trio")
    install_and_use(tmp_path, wheel, *os.environ["FLOORS"].split())


def test_a_git_url_works(tmp_path):
    install_and_use(tmp_path, f"git+{ROOT.as_uri()}")
