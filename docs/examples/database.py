"""A SQLite database as a server: queries, confirmed writes, an export, schemas and a prompt.

Try it with `DATABASE=shop.db mcp-trio call database.py execute sql='create table tea(name)'`.
"""

import csv
import io
import os
import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from mcp_trio import Context, ResourceNotFound, Server, ToolError
from mcp_trio.types import ToolAnnotations

READ_ONLY = ToolAnnotations(read_only_hint=True)


@dataclass
class Database:
    path: Path

    @contextmanager
    def open(self, mode: str = "ro") -> Iterator[sqlite3.Connection]:
        """A connection for one call, since each `def` handler may run in a different thread."""
        uri = f"{self.path.as_uri()}?mode={mode}"
        with closing(sqlite3.connect(uri, uri=True)) as connection, connection:
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # SQL reaches no other file
            yield connection

    def tables(self) -> dict[str, str]:
        """The statement that created each table, by name."""
        with self.open() as connection:
            return dict(
                connection.execute("select name, sql from sqlite_master where type='table'")
            )


@dataclass
class Rows:
    columns: list[str]
    rows: list[tuple[Any, ...]]


@asynccontextmanager
async def lifespan() -> AsyncIterator[Database]:
    database = Database(Path.cwd() / os.environ.get("DATABASE", "example.db"))
    with database.open("rwc"):  # creates the file, or fails before any client is served
        yield database


# SQLite's messages are what a model needs to correct its SQL. Other errors stay hidden.
server = Server("database", version="1.0", lifespan=lifespan, show_errors=[sqlite3.Error])


@server.tool(annotations=READ_ONLY)
def query(sql: str, ctx: Context[Database], limit: Annotated[int, Meta(ge=1)] = 100) -> Rows:
    """Read from the database.

    Args:
        sql: One SELECT statement.
        limit: The most rows to return.
    """
    with ctx.state.open() as connection:
        cursor = connection.execute(sql)
        return Rows([column[0] for column in cursor.description or ()], cursor.fetchmany(limit))


@server.tool
def execute(sql: str, ctx: Context[Database]) -> int:
    """Change the database, if the user agrees. Returns the number of rows changed."""
    ctx.from_thread(ctx.elicit, f"Run this statement?\n{sql}")  # a refusal raises Declined
    with ctx.state.open("rw") as connection:
        connection.execute(sql)
        return connection.total_changes


@server.tool(annotations=READ_ONLY)
def export(table: str, ctx: Context[Database]) -> str:
    """Export a table as CSV."""
    if table not in ctx.state.tables():
        raise ToolError(f"There is no table {table!r}")
    identifier = '"' + table.replace('"', '""') + '"'
    output = io.StringIO()
    writer = csv.writer(output)
    with ctx.state.open() as connection:
        (total,) = connection.execute(f"select count(*) from {identifier}").fetchone()
        cursor = connection.execute(f"select * from {identifier}")
        writer.writerow(column[0] for column in cursor.description)
        done = 0
        while rows := cursor.fetchmany(1000):
            writer.writerows(rows)
            done += len(rows)
            ctx.from_thread(ctx.progress, done, total)  # a cancelled export stops here
    return output.getvalue()


@server.resource("schema://tables/{table}", mime_type="application/sql")
def schema(table: str, ctx: Context[Database]) -> str:
    """The statement that created a table."""
    if statement := ctx.state.tables().get(table):
        return statement
    raise ResourceNotFound


@server.prompt
def explore(table: str) -> str:
    """Find out what a table holds."""
    return f"Query the table {table}, and describe what it holds."


@server.completion(argument="table")
def table_names(value: str, ctx: Context[Database]) -> list[str]:
    return [name for name in ctx.state.tables() if name.startswith(value)]


if __name__ == "__main__":
    server.run()
