from contextlib import suppress

import pytest

from mcp_trio import ConnectionLost, connect
from tests.cli.old_host import HELLO, old_host
from tests.cli.running import MCP_TRIO
from tests.processes import listening
from tests.serving import eventually

RUN = [*MCP_TRIO, "run"]
APP = """
from mcp_trio import Server
from words import WORD

server = Server("app")
server.add_tool(lambda: WORD, name="word")
"""


@pytest.fixture
def app(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "words.py").write_text("WORD = 'one'")
    return tmp_path / "app.py"


async def test_a_stdio_host_stays_connected_through_an_edit_and_a_syntax_error(app):
    async def word():
        return await host.ask("tools/call", name="word")

    async def error():
        reply = await word()
        return "SyntaxError" in reply.get("error", {}).get("message", "")

    async with old_host(*RUN, str(app), "--reload") as host:
        await host.ask("initialize", **HELLO)
        assert (await word())["result"]["content"][0]["text"] == "one"

        app.with_name("words.py").write_text("WORD = 'two'")
        assert (await host.receive())["method"] == "notifications/tools/list_changed"
        assert (await word())["result"]["content"][0]["text"] == "two"

        app.write_text(APP + "def (")
        await eventually(error)

        app.write_text(APP + "server.add_tool(lambda: 1, name='new')")
        assert (await host.receive())["method"] == "notifications/tools/list_changed"
        tools = (await host.ask("tools/list"))["result"]["tools"]
        assert [tool["name"] for tool in tools] == ["word", "new"]


@pytest.mark.parametrize("ending", ["terminate", "kill"])
async def test_a_network_server_is_replaced_and_leaves_no_orphan(app, ending):
    async def word(url):
        with suppress(ConnectionLost):
            async with connect(url) as client:
                return (await client.call_tool("word")).content[0].text

    socket = app.with_name("s")
    with listening(*RUN, app, "--reload", "--listen", f"unix://{socket}") as process:
        assert await word(process.url) == "one"
        app.with_name("words.py").write_text("WORD = 'two'")
        assert await eventually(lambda: process.urls()[1:]) == [process.url]
        assert await word(process.url) == "two"
        getattr(process, ending)()
        await eventually(lambda: not socket.exists())
        assert process.wait(20) == (0 if ending == "terminate" else -9)


async def test_a_free_port_is_chosen_once(app):
    with listening(*RUN, app, "--reload", "--listen=http://127.0.0.1:0/mcp") as process:
        app.with_name("words.py").write_text("WORD = 'two'")
        assert await eventually(lambda: process.urls()[1:]) == [process.url]
