"""A server's file may be part of a package."""

import pytest

from tests.cli.running import cli

FILES = {
    "__init__.py": "",
    "prices.py": "TEA = 3",
    "api/__init__.py": "from .app import server",
    "api/app.py": "from mcp_trio import Server\nserver = Server('shop')\nfrom . import tools",
    "api/tools.py": "from ..prices import TEA\nfrom shop.api.app import server\n"
    "server.add_tool(lambda: TEA, name='price')",
    "broken.py": "from . import missing",
}


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop/api").mkdir(parents=True)
    for name, text in FILES.items():
        (tmp_path / "shop" / name).write_text(text)
    return tmp_path / "shop"


@pytest.mark.parametrize("file", ["api/app.py", "api/__init__.py"])
async def test_relative_and_absolute_imports_reach_the_same_modules(shop, file):
    done = await cli("call", shop / file, "price")
    assert (done.status, done.out) == (0, "3\n"), done.err


async def test_a_failed_import_shows_only_the_authors_frames(shop):
    done = await cli("list", shop / "broken.py")
    assert done.status == 1
    (frame,) = [line for line in done.err.splitlines() if line.startswith("  File")]
    assert "broken.py" in frame
