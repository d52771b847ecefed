"""The manual's SQLite server does what it says."""

import sqlite3
from contextlib import closing

import pytest

from docs.examples.database import server
from mcp_trio import ResourceNotFound, connect

ROWS = 2500
COUNT = {"sql": "select count(*) as n from tea"}


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE", str(tmp_path / "shop #1.db"))
    with closing(sqlite3.connect(tmp_path / "shop #1.db")) as connection, connection:
        connection.execute("create table tea(id)")
        connection.executemany("insert into tea values (?)", [(id,) for id in range(ROWS)])


async def test_a_query_reads_but_cannot_write(tmp_path):
    async with connect(server) as client:
        refused = await client.call_tool("query", {"sql": "delete from tea"})
        copied = await client.call_tool("query", {"sql": f"vacuum into '{tmp_path}/copy.db'"})
        counted = await client.call_tool("query", COUNT)
    assert refused.is_error
    assert "readonly" in refused.text
    assert copied.is_error
    assert not (tmp_path / "copy.db").exists()
    assert counted.structured_content == {"columns": ["n"], "rows": [[ROWS]]}


@pytest.mark.parametrize(("answer", "left"), [({}, 0), (None, ROWS)], ids=["agreed", "declined"])
async def test_a_write_needs_the_users_consent(answer, left):
    async with connect(server, on_elicit=lambda question: answer) as client:
        result = await client.call_tool("execute", {"sql": "delete from tea"})
        assert result.is_error == (answer is None)
        assert (await client.call_tool("query", COUNT)).structured_content["rows"] == [[left]]


async def test_an_export_reports_its_progress():
    reports = []
    async with connect(server) as client:
        result = await client.call_tool("export", {"table": "tea"}, on_progress=reports.append)
        assert (await client.call_tool("export", {"table": "sqlite_master"})).is_error
    assert result.text.split() == ["id", *map(str, range(ROWS))]
    assert [report.progress for report in reports] == [1000, 2000, ROWS]


async def test_tables_are_described_and_completed():
    async with connect(server) as client:
        read = await client.read_resource("schema://tables/tea")
        assert read.contents[0].text == "CREATE TABLE tea(id)"
        with pytest.raises(ResourceNotFound):
            await client.read_resource("schema://tables/coffee")
        assert (await client.complete("explore", "table", "t")).values == ["tea"]
        prompt = await client.get_prompt("explore", {"table": "tea"})
        assert "table tea" in prompt.messages[0].content.text
