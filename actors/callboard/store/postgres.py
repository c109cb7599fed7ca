"""PostgreSQL, over three connections: one writes, one reads, and one listens and looks at locks.

The writing connection holds the advisory lock that says this runtime is alive. So whatever takes the lock away
also stops the commits, and no call starts without one.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import asyncpg

from callboard_protocol.errors import ActorDied, StoreError

from .batches import UNREACHABLE
from .database import TAKE_TURN, Job, Sql
from .dialect import POSTGRES_ONLY, translate
from .schema import FORMAT_VERSION, TABLES

T = TypeVar("T")
Connection: TypeAlias = "asyncpg.Connection[Any]"
log = logging.getLogger("callboard")

PATIENCE = 30.0
"""How long a lost server is waited for before work fails."""
RECONNECT_INTERVAL = 0.2
RETURN_GRACE = 3.0
"""A server's restart frees every lock. For this long after it is back, no owner counts as dead."""
NOTIFY_INTERVAL = 0.025
"""Notifying takes a lock on the whole server, so a busy runtime leaves most of its commits to be polled for."""

# Advisory locks with two keys. Those with one key are the owners'.
_TURNS, _WRITING = int.from_bytes(b"CLB1"), int.from_bytes(b"CLB2")
_SETTINGS = (
    # A frozen process must not hold its turn, nor a dead machine its runs, for long.
    "SET idle_in_transaction_session_timeout = '10s'; SET idle_session_timeout = 0; SET tcp_user_timeout = '25s';"
    "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;"
    # Every statement has an index meant for it, and a plan made while the tables were empty must stay good.
    "SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET enable_hashjoin = off;"
    "SET enable_mergejoin = off; SET enable_material = off; SET jit = off; SET max_parallel_workers_per_gather = 0;"
    "SELECT set_config('search_path', concat_ws(', ', 'callboard', nullif(current_setting('search_path'), '')), false);"
    "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
)
_BEGIN_WRITING = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({_WRITING}, pg_backend_pid())"
# Whoever has the turn gives way to an append that holds its rows: the server takes a second to see a deadlock.
_TAKE_TURN = f"SELECT pg_advisory_xact_lock({_TURNS}, 0); SET LOCAL lock_timeout = '50ms'"
_LOCKS = (
    "pg_locks WHERE locktype = 'advisory' AND granted AND mode = 'ExclusiveLock'"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)
_HOLDER = f"{_LOCKS} AND objsubid = 1 AND (classid::bigint << 32 | objid::bigint) = $1"
# A position below the highest that is visible can only belong to a transaction that is still open.
_SETTLED = (
    "SELECT (SELECT coalesce(max(position), 0) FROM journal), count(*) FILTER (WHERE CASE"
    f" WHEN pg_advisory_lock_shared({_WRITING}, pid)::text = '' THEN pg_advisory_unlock_shared({_WRITING}, pid) END)"
    f" FROM {_LOCKS} AND objsubid = 2 AND classid = {_WRITING}"
)
_FAULTS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)


class _Lost(Exception):
    """The connection is gone, and nothing was committed."""


class _Line:
    """One connection, for one user at a time, opened again when it is lost."""

    def __init__(self, url: str, prepare: Callable[[Connection], Awaitable[None]] | None = None) -> None:
        self._url, self._prepare = url, prepare
        self._connection: Connection | None = None
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[Connection]:
        async with self._lock:
            if self._connection is None or self._connection.is_closed():
                self._connection = await self._connect()
            try:
                yield self._connection
            except BaseException as error:
                if not await self._rolled_back(self._connection, error) and isinstance(error, _FAULTS):
                    raise _Lost(f"the connection was lost ({type(error).__name__})") from None
                raise

    async def close(self) -> None:
        if self._connection is not None:
            with contextlib.suppress(*_FAULTS):
                await self._connection.close(timeout=2)

    async def _rolled_back(self, connection: Connection, error: BaseException) -> bool:
        if not isinstance(error, asyncio.CancelledError | TimeoutError):
            with contextlib.suppress(*_FAULTS):
                await connection.execute("ROLLBACK", timeout=5)
                return True
        connection.terminate()
        return False

    async def _connect(self) -> Connection:
        try:
            connection: Connection = await asyncpg.connect(
                self._url, timeout=10, command_timeout=60, statement_cache_size=512, max_cached_statement_lifetime=60
            )
        except (*_FAULTS, ValueError, OverflowError, IndexError) as error:
            raise _Lost(_reason(error)) from None
        try:
            await connection.execute(_SETTINGS)
            if self._prepare is not None:
                await self._prepare(connection)
        except BaseException as error:
            connection.terminate()
            if isinstance(error, _FAULTS):
                raise _Lost(str(error)) from None
            raise
        return connection


class Postgres:
    concurrent = True

    def __init__(self, url: str, vectors: bool, on_change: Callable[[], None]) -> None:
        self.owner = f"{secrets.randbits(63):016x}"
        self._vectors, self._on_change = vectors, on_change
        self._writer, self._reader, self._watcher = _Line(url, self._hold), _Line(url), _Line(url, self._listen)
        self._patience = 0.0
        self._notified = self._heard = self._returned = -math.inf
        self._keeper: asyncio.Task[None] | None = None

    async def open(self) -> None:
        try:
            await self.write(lambda: _install(self._vectors))
            await self.settled()
        except BaseException:
            await self.close()
            raise
        self._patience = PATIENCE
        self._keeper = asyncio.create_task(self._keep())

    async def close(self) -> None:
        if self._keeper is not None:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        await asyncio.gather(self._watcher.close(), self._reader.close(), self._writer.close())

    async def read(self, job: Callable[[], Job[T]]) -> T:
        async def attempt(connection: Connection) -> T:
            await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            result = await _run(connection, job(), writing=False)
            await connection.execute("COMMIT")
            return result

        return await self._insist(self._reader, attempt)

    async def write(self, job: Callable[[], Job[T]]) -> T:
        async def attempt(connection: Connection) -> T:
            await connection.execute(_BEGIN_WRITING)
            result = await _run(connection, job(), writing=True)
            commit = "COMMIT"
            if time.monotonic() > self._notified + NOTIFY_INTERVAL:
                self._notified, commit = time.monotonic(), f"NOTIFY callboard, '{self.owner}'; COMMIT"
            try:
                await connection.execute(commit)
            except _FAULTS:
                raise ActorDied("the store's connection failed in a commit, which may have taken effect") from None
            return result

        return await self._insist(self._writer, attempt)

    async def is_alive(self, owner: str) -> bool:
        query = f"SELECT count(*) FROM {_HOLDER}"
        held = await self._insist(self._watcher, lambda connection: connection.fetchval(query, int(owner, 16)))
        return bool(held) or time.monotonic() < self._returned + RETURN_GRACE

    async def settled(self) -> int:
        position: int = await self._insist(self._watcher, lambda connection: connection.fetchval(_SETTLED))
        return position

    async def scrub(self) -> None:
        """Deleted rows stay in the server's files until it vacuums them, which is its operator's to arrange."""

    async def _insist(self, line: _Line, attempt: Callable[[Connection], Awaitable[T]]) -> T:
        began = time.monotonic()
        while True:
            try:
                async with line.use() as connection:
                    return await attempt(connection)
            except (asyncpg.DeadlockDetectedError, asyncpg.LockNotAvailableError):
                if time.monotonic() < began + PATIENCE:
                    continue
                message = f"another client of the PostgreSQL store has held its locks for {PATIENCE:g} s"
                raise StoreError(message, code=UNREACHABLE) from None
            except _Lost as lost:
                if time.monotonic() >= began + self._patience:
                    raise StoreError(f"cannot reach the PostgreSQL store: {lost}", code=UNREACHABLE) from None
            except _FAULTS as error:
                raise StoreError(f"cannot use the PostgreSQL store: {getattr(error, 'message', '') or error}") from None
            await asyncio.sleep(RECONNECT_INTERVAL)

    async def _keep(self) -> None:
        """Take the lock back without waiting for the next write, which may be a long tool away."""
        while True:
            await asyncio.sleep(RECONNECT_INTERVAL)
            for line in (self._writer, self._watcher):
                with contextlib.suppress(_Lost):
                    async with line.use():
                        pass

    async def _hold(self, connection: Connection) -> None:
        key = int(self.owner, 16)
        if self._keeper is not None:
            log.warning("The connection to the PostgreSQL store was lost, and is back")
            # The server may not have noticed that our last connection is dead.
            await connection.execute(f"SELECT pg_terminate_backend(pid) FROM {_HOLDER}", key)
        await connection.execute("SELECT pg_advisory_lock($1)", key)

    async def _listen(self, connection: Connection) -> None:
        if self._keeper is not None:
            self._returned = time.monotonic()
        await connection.add_listener("callboard", self._hear)

    def _hear(self, connection: object, pid: int, channel: str, sender: object) -> None:
        if sender != self.owner and time.monotonic() > self._heard + NOTIFY_INTERVAL:
            self._heard = time.monotonic()
            self._on_change()


async def _run(connection: Connection, steps: Job[T], writing: bool) -> T:
    found: Any = None
    while True:
        try:
            statement = steps.send(found)
        except StopIteration as finished:
            result: T = finished.value
            return result
        text, parameters, columns, rows = statement
        if statement is TAKE_TURN:
            found = await connection.execute(_TAKE_TURN) if writing else []
        elif columns and not rows:
            found = []
        else:
            found = await connection.fetch(translate(text, columns), *zip(*rows, strict=True), *parameters)


def _install(vectors: bool) -> Job[None]:
    yield TAKE_TURN
    [(encoding, schemas, tables, marked)] = yield Sql(
        "SELECT current_setting('server_encoding'), (SELECT count(*) FROM pg_namespace WHERE nspname = 'callboard'),"
        " count(*), bool_or(tablename = 'format') FROM pg_tables WHERE schemaname = 'callboard'"
    )
    if encoding != "UTF8":
        raise StoreError(f"the PostgreSQL store's database must be encoded as UTF8, not {encoding}")
    if tables and not marked:
        raise StoreError("the schema 'callboard' of this database is not a Callboard store; choose another database")
    if not schemas:
        yield Sql("CREATE SCHEMA callboard")
    if not tables:
        yield Sql("SET LOCAL search_path = callboard")
        for statement in (*TABLES, *POSTGRES_ONLY, f"INSERT INTO format VALUES ({FORMAT_VERSION})"):
            yield Sql(statement)
    [(version,)] = yield Sql("SELECT version FROM callboard.format")
    if version > FORMAT_VERSION:
        raise StoreError(
            f"the PostgreSQL store has format {version}, newer than this Callboard's {FORMAT_VERSION};"
            " upgrade Callboard"
        )
    if vectors:
        yield Sql("CREATE EXTENSION IF NOT EXISTS vector SCHEMA callboard")


def _reason(error: Exception) -> str:
    """Why connecting failed, in words of our own: a mistyped URL can put its password in any part of a message."""
    if isinstance(error, asyncpg.InvalidAuthorizationSpecificationError):
        return "the server refused the user or the password"
    if isinstance(error, asyncpg.InvalidCatalogNameError):
        return "the database does not exist; create it first"
    if isinstance(error, asyncpg.PostgresError | OSError):
        return f"{type(error).__name__}; check the address, and that the server is up and has connections to spare"
    return "the URL cannot be used; write postgresql://user:password@host:port/database, with escapes such as %40"
