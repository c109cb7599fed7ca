"""SQLite, in a file or in memory.

A thread that calls SQLite gives up the interpreter lock at every statement and every row, and must win it back
from a busy event loop. So a transaction is one trip to the thread, with few statements and few rows.
"""

import contextlib
import os
import secrets
import sqlite3
import time
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite

from callboard_protocol.errors import StoreError

from .database import TAKE_TURN, Job, Sql
from .owners import OwnerLocks
from .schema import FORMAT_VERSION, SQLITE_ONLY, TABLES
from .vectors import connect_with_vectors

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"CLBD")
SMALLEST_PAGE = 512
SLICE_ROWS = 64
LOCK_PATIENCE = 30.0
# SQLite's own back-off grows to 100 ms, at which busier processes starve this one. Starting it over is fairer.
LOCK_ATTEMPT = 0.01
_ADVICE = {
    "SQLITE_FULL": "the disk is full; free some space",
    "SQLITE_READONLY": "it is read-only; Callboard must be able to write to the file and its folder",
    "SQLITE_CANTOPEN": "it cannot be opened; check that it is a file in a folder that you can write to",
    "SQLITE_NOTADB": "it is not a Callboard store, or it is corrupt; choose another path",
    "SQLITE_CORRUPT": "it is corrupt; restore it from a backup",
    "SQLITE_IOERR": "the disk reported an I/O error; it may be full",
    "SQLITE_BUSY": f"another process has held its write lock for {LOCK_PATIENCE:g} s",
}


class SqliteFile:
    concurrent = False

    def __init__(self, path: str | os.PathLike[str], vectors: bool = False) -> None:
        self._vectors = vectors
        self.owner = secrets.token_hex(8)
        self.path = Path(path).expanduser().resolve()
        self._locks = OwnerLocks(self.path.with_name(self.path.name + "-owners"))

    async def open(self) -> None:
        async with contextlib.AsyncExitStack() as resources:
            try:
                self._create()
                self._writer = _Connection.to(self.path)
                await resources.enter_async_context(self._writer)
                await self._writer.call(_prepare, self.path)
                self._reader = _Connection.to(self.path, self._vectors)
                await resources.enter_async_context(self._reader)
                resources.enter_context(self._locks.hold(self.owner))
            except OSError as error:
                raise StoreError(f"cannot open the store {self.path}: {error.strerror}") from error
            except sqlite3.Error as error:
                raise _explained(error, self.path) from error
            self._resources = resources.pop_all()

    async def close(self) -> None:
        await self._resources.aclose()

    async def read(self, job: Callable[[], Job[T]]) -> T:
        return await self._reader.call(_transact, self.path, "BEGIN", job)

    async def write(self, job: Callable[[], Job[T]]) -> T:
        return await self._writer.call(_transact, self.path, "BEGIN IMMEDIATE", job)

    async def is_alive(self, owner: str) -> bool:
        return self._locks.is_held(owner)

    def is_shared(self) -> bool:
        return any(self._locks.is_held(owner) for owner in self._locks.names() if owner != self.owner)

    async def settled(self) -> None:
        pass

    async def scrub(self) -> None:
        await self.write(_rewrite_index)
        await self._writer.call(_empty_log)

    def _create(self) -> None:
        # Only a new file is opened here: closing a descriptor drops this process's SQLite locks on the file.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        if not self.path.is_file():
            raise StoreError(f"cannot use the store {self.path}: {_ADVICE['SQLITE_CANTOPEN']}")
        if 0 < self.path.stat().st_size < SMALLEST_PAGE:  # SQLite would take it for empty, and overwrite it
            raise StoreError(f"cannot use the store {self.path}: {_ADVICE['SQLITE_NOTADB']}")


class SqliteMemory:
    """With no disk to wait for, it needs no thread."""

    owner = "memory"
    concurrent = False

    def __init__(self, vectors: bool = False) -> None:
        self._vectors = vectors

    async def open(self) -> None:
        self._connection = _connect(":memory:", self._vectors)
        await self.write(lambda: _install(":memory:"))

    async def close(self) -> None:
        self._connection.close()

    async def write(self, job: Callable[[], Job[T]]) -> T:
        return _transact(self._connection, ":memory:", "BEGIN", job)

    read = write

    async def is_alive(self, owner: str) -> bool:
        return owner == self.owner

    async def settled(self) -> None:
        pass

    async def scrub(self) -> None:
        await self.write(_rewrite_index)


class _Connection(aiosqlite.Connection):
    @classmethod
    def to(cls, path: Path, vectors: bool = False) -> "_Connection":
        return cls(partial(_connect, path, vectors), 1)

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` with the connection, on its thread."""
        result: T = await self._execute(function, self._conn, *arguments)  # type: ignore[no-untyped-call]
        return result


def _connect(path: Path | str, vectors: bool) -> sqlite3.Connection:
    connect = partial(sqlite3.connect, path, timeout=LOCK_ATTEMPT, isolation_level=None, cached_statements=512)
    return connect_with_vectors(connect) if vectors else connect()


def _prepare(connection: sqlite3.Connection, path: Path) -> None:
    # Nothing is written until the file is known to be ours or empty.
    if _transact(connection, path, "BEGIN", lambda: _is_empty(path)):
        path.chmod(0o600)
    # Small pages, since most tables stay nearly empty and a commit writes whole pages.
    for pragma in (
        "page_size = 2048",
        "journal_mode = WAL",
        "synchronous = FULL",
        "fullfsync = ON",
        "secure_delete = ON",
    ):
        _patiently(partial(connection.execute, f"PRAGMA {pragma}")).close()
    _transact(connection, path, "BEGIN IMMEDIATE", lambda: _install(path))


def _is_empty(path: object) -> Job[bool]:
    [(application, version, tables)] = yield Sql(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    )
    if application != APPLICATION_ID and (application or tables):
        raise StoreError(f"{path} is another program's database, not a Callboard store; choose another path")
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} has store format {version}, newer than this Callboard's {FORMAT_VERSION}; upgrade Callboard"
        )
    return not tables


def _install(path: object) -> Job[None]:
    if (yield from _is_empty(path)):
        for statement in (*TABLES, *SQLITE_ONLY):
            yield Sql(statement)
        yield Sql(f"PRAGMA application_id = {APPLICATION_ID}")
        yield Sql(f"PRAGMA user_version = {FORMAT_VERSION}")
    yield Sql("DELETE FROM inbox WHERE id < 0")  # a read-only file fails here, not at the first run


def _rewrite_index() -> Job[None]:
    if (yield Sql("DELETE FROM unscrubbed RETURNING mark")):
        yield Sql("INSERT INTO memory_index (memory_index) VALUES ('optimize')")


def _empty_log(connection: sqlite3.Connection) -> None:
    deadline = time.monotonic() + 2
    while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0] and time.monotonic() < deadline:
        time.sleep(LOCK_ATTEMPT)


def _transact(connection: sqlite3.Connection, path: object, begin: str, job: Callable[[], Job[T]]) -> T:
    try:
        return _patiently(partial(_attempt, connection, begin, job))
    except (sqlite3.Error, OverflowError, UnicodeError) as error:
        raise _explained(error, path) from error


def _patiently(function: Callable[[], T]) -> T:
    deadline = time.monotonic() + LOCK_PATIENCE
    while True:
        try:
            return function()
        except sqlite3.OperationalError as error:
            if _kind(error) != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
            time.sleep(0.001)


def _attempt(connection: sqlite3.Connection, begin: str, job: Callable[[], Job[T]]) -> T:
    connection.execute(begin)
    with connection:
        steps = job()
        try:
            statement = next(steps)
            while True:
                statement = steps.send(_run(connection, statement))
        except StopIteration as finished:
            result: T = finished.value
    return result


def _run(connection: sqlite3.Connection, statement: Sql) -> list[Any]:
    text, parameters, columns, rows = statement
    if not columns:
        return [] if statement is TAKE_TURN else connection.execute(text, parameters).fetchall()
    found = []
    for start in range(0, len(rows), SLICE_ROWS):
        part = rows[start : start + SLICE_ROWS]
        values = [*chain.from_iterable(part), *parameters]
        found += connection.execute(_with_batch(columns, len(part), text), values).fetchall()
    return found


@lru_cache(1024)
def _with_batch(columns: str, count: int, text: str) -> str:
    names = [column.split()[0] for column in columns.split(",")]
    row = f"({','.join('?' * len(names))})"
    return f"WITH batch ({','.join(names)}) AS (VALUES {','.join([row] * count)}) {text}"


def _kind(error: Exception) -> str:
    return "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])


def _explained(error: Exception, path: object) -> StoreError:
    return StoreError(f"cannot use the store {path}: {_ADVICE.get(_kind(error), error)}")
