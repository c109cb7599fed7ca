"""The seam between the store's logic and a database.

The logic is written once, as generators that yield statements and are sent their rows. A database runs one
such job as one transaction.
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


Job = Generator[Sql, list[Any], T]


class Database(Protocol):
    owner: str
    """This runtime's name. Other runtimes can tell that it is alive for as long as the database is open."""

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def read(self, job: Callable[[], Job[T]]) -> T:
        """Run a job on one snapshot. Fails with `StoreError`."""

    async def write(self, job: Callable[[], Job[T]]) -> T:
        """Run a job and commit it durably. Fails with `StoreError`."""

    async def is_alive(self, owner: str) -> bool: ...

    async def scrub(self) -> None:
        """Leave no copy of deleted rows behind, as far as this database allows."""
