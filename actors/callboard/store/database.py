"""The seam between the store's logic and a database.

The logic is written once, as generators that yield statements and are sent their rows. A database runs one
such job as one transaction. Statements are in SQLite's dialect, and `/*pg ...*/` holds what only PostgreSQL reads.

SQLite has one writer at a time. On PostgreSQL, appends and the starts of new sessions run side by side, each
holding the rows of its own runs. Every other write first yields `TAKE_TURN`, and locks any run that it must not
see released under it.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")


class Sql(NamedTuple):
    text: str
    parameters: Sequence[Any] = ()
    columns: str = ""
    """With `rows`, the typed columns of a table named `batch` that the statement may read."""
    rows: Sequence[Sequence[Any]] = ()


def over(columns: str, rows: Sequence[Sequence[Any]], text: str, *parameters: Any) -> Sql:
    """One statement for many rows. It may be run in slices, so each row must stand alone."""
    return Sql(text, parameters, columns, rows)


TAKE_TURN = Sql("")
"""Wait for the writers that yielded this before, and keep later ones waiting until the commit."""

Job = Generator[Sql, list[Any], T]


class Database(Protocol):
    owner: str
    """This runtime's name. Other runtimes can tell that it is alive for as long as the database is open."""
    concurrent: bool
    """Whether other processes commit while this one is writing."""

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def read(self, job: Callable[[], Job[T]]) -> T:
        """Run a job on one snapshot. Fails with `StoreError`."""

    async def write(self, job: Callable[[], Job[T]]) -> T:
        """Run a job and commit it durably. Fails with `StoreError`."""

    async def is_alive(self, owner: str) -> bool: ...

    async def settled(self) -> int | None:
        """A journal position up to which no entry is still to appear, or None if entries appear in order."""

    async def scrub(self) -> None:
        """Leave no copy of deleted rows behind, as far as this database allows."""
