"""Moving a SQLite store to PostgreSQL, in one transaction."""

import contextlib
import re
import sqlite3
from array import array
from collections.abc import Iterator
from typing import Any

from callboard_protocol.errors import Conflict, Invalid

from . import leases
from .actor import database_at
from .database import TAKE_TURN, Job, Sql, over
from .schema import TABLES
from .sqlite import SqliteFile

PAGE_ROWS = 1_000
PAGE_BYTES = 8_000_000

_NAMES = re.findall(r"CREATE TABLE (\w+)", " ".join(TABLES))
_CARRIED_AS = {"TEXT": "text", "BLOB": "bytea", "DOUBLE PRECISION": "float8", "FLOAT_BLOB": "text"}


async def copy_store(source: str, target: str) -> dict[str, int]:
    """Gives the number of rows in each table."""
    old, new = database_at(source), database_at(target)
    if not isinstance(old, SqliteFile) or not new.concurrent:
        raise Invalid("give a SQLite file first, and then a postgresql:// URL")
    async with contextlib.AsyncExitStack() as stack:
        for database in (old, new):
            await database.open()
            stack.push_async_callback(database.close)
        if old.is_shared():
            raise Conflict(f"a runtime has {source} open; stop it first, or its runs would go on in both stores")
        return await new.write(lambda: _copy(old))


def _copy(old: SqliteFile) -> Job[dict[str, int]]:
    yield TAKE_TURN
    for table in _NAMES:
        if (yield Sql(f"SELECT 1 FROM {table} LIMIT 1")):
            raise Conflict(f"the PostgreSQL store already holds {table}; copy into an empty one")
    counts = dict.fromkeys(_NAMES, 0)
    with contextlib.closing(sqlite3.connect(old.path, isolation_level=None)) as source:
        source.execute("BEGIN IMMEDIATE")
        for table in _NAMES:
            types = dict(source.execute("SELECT name, type FROM pragma_table_info(?)", (table,)))
            columns = ", ".join(f"{name} {_CARRIED_AS.get(kind, 'bigint')}" for name, kind in types.items())
            values = ", ".join(f"{name}::real[]" if kind == "FLOAT_BLOB" else name for name, kind in types.items())
            for page in _pages(source.execute(f"SELECT * FROM {table}")):
                if table == "memories":
                    page = [(*row, vector and f"{{{str(list(array('f', vector)))[1:-1]}}}") for *row, vector in page]
                yield over(columns, page, f"INSERT INTO {table} SELECT {values} FROM batch")
                counts[table] += len(page)
        for table, last in source.execute("SELECT name, seq FROM sqlite_sequence WHERE seq > 0"):
            column = "id" if table == "inbox" else "position"
            yield Sql("SELECT setval(pg_get_serial_sequence(?, ?), ?)", (table, column, last))
    yield from leases.orphan((yield from leases.other_owners("")))
    return counts


def _pages(rows: Iterator[Any]) -> Iterator[list[Any]]:
    page, size = [], 0
    for row in rows:
        page.append(row)
        size += sum(len(value) for value in row if isinstance(value, str | bytes))
        if len(page) == PAGE_ROWS or size > PAGE_BYTES:
            yield page
            page, size = [], 0
    yield page
