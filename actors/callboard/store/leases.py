"""Who owns which family. A claim raises the epoch, so whoever held it before can append no more."""

from collections.abc import Sequence

from callboard_protocol.base import trusted
from callboard_protocol.errors import NotFound, StoreError
from callboard_protocol.events import EVENT_VERSION
from callboard_protocol.messages.sharing import Postpone, Seize, TakeDue
from callboard_protocol.messages.store import Claim, Disown, Lease

from .database import Job, Sql, over

_lease = trusted(Lease)


def _due(message: Claim | TakeDue, now: float) -> Sql:
    agents = ",".join("?" * len(message.agents)) or "NULL"
    return Sql(
        f"SELECT position FROM runs WHERE due <= ? AND agent IN ({agents})"
        f" AND event_version <= {EVENT_VERSION} ORDER BY due LIMIT ?",
        (now, *message.agents, message.limit),
    )


def any_due(message: Claim | TakeDue, now: float) -> Job[bool]:
    """Lets an idle runtime look for work without taking the write lock."""
    return bool((yield _due(message.model_copy(update={"limit": 1}), now)))


def claim(message: Claim, owner: str, now: float) -> Job[tuple[Lease, ...]]:
    if message.run_id is None:
        wanted = _due(message, now)
    else:
        wanted = Sql("SELECT position FROM runs WHERE id = ?", (message.run_id,))
        if (yield Sql(f"{wanted.text} AND event_version > {EVENT_VERSION}", wanted.parameters)):
            raise StoreError(f"run {message.run_id} was written by a newer Callboard; upgrade this one")
    rows = yield Sql(
        f"UPDATE runs SET owner = ?, epoch = epoch + 1, due = NULL WHERE position IN ({wanted.text})"
        " AND owner IS NULL RETURNING position, id, agent, epoch, crashed",
        (owner, *wanted.parameters),
    )
    return tuple(_lease(run_id=r[1], agent=r[2], epoch=r[3], crashed=bool(r[4])) for r in sorted(map(tuple, rows)))


def take_due(message: TakeDue, now: float) -> Job[tuple[str, ...]]:
    wanted = _due(message, now)
    rows = yield Sql(
        f"UPDATE runs SET due = ? WHERE position IN ({wanted.text}) AND owner IS NULL RETURNING position, id",
        (message.until, *wanted.parameters),
    )
    return tuple(run_id for _, run_id in sorted(map(tuple, rows)))


def postpone(message: Postpone) -> Job[None]:
    yield over(
        "id text",
        [(run_id,) for run_id in message.run_ids],
        "UPDATE runs SET due = ? WHERE id IN (SELECT id FROM batch) AND due = ?",
        message.until,
        message.due,
    )


def seize(message: Seize, owner: str) -> Job[Lease | None]:
    found = yield Sql("SELECT agent, event_version FROM runs WHERE id = ?", (message.run_id,))
    if not found or found[0][0] not in message.agents or found[0][1] > EVENT_VERSION:
        raise NotFound(f"run {message.run_id} is not in this worker's store, or needs another agent or version")
    rows = yield Sql(
        "UPDATE runs SET crashed = CASE WHEN owner IS NULL THEN crashed ELSE 1 END, owner = ?, epoch = epoch + 1,"
        " due = NULL WHERE id = ? AND (due IS NOT NULL OR (owner IS NOT NULL AND ? = 1)) RETURNING epoch, crashed",
        (owner, message.run_id, int(message.force)),
    )
    return Lease(run_id=message.run_id, agent=found[0][0], epoch=rows[0][0], crashed=rows[0][1]) if rows else None


def disown(message: Disown, owner: str, now: float) -> Job[None]:
    yield over(
        "id text",
        [(run_id,) for run_id in message.run_ids],
        "UPDATE runs SET owner = NULL, due = ?, crashed = crashed | ? WHERE id IN (SELECT id FROM batch) AND owner = ?",
        now + message.delay,
        int(message.crashed),
        owner,
    )


def owned(owner: str) -> Job[tuple[str, ...]]:
    return tuple(run_id for (run_id,) in (yield Sql("SELECT id FROM runs WHERE owner = ?", (owner,))))


def other_owners(owner: str) -> Job[list[str]]:
    """It steps through the index from owner to owner, where DISTINCT would read every run that each of them holds."""
    rows = yield Sql(
        "WITH RECURSIVE owners (name) AS (SELECT min(owner) FROM runs WHERE owner IS NOT NULL UNION ALL"
        " SELECT (SELECT min(owner) FROM runs WHERE owner > name) FROM owners WHERE name IS NOT NULL)"
        " SELECT name FROM owners WHERE name <> ?",
        (owner,),
    )
    return [name for (name,) in rows]


def orphan(dead: Sequence[str]) -> Job[None]:
    """Interrupted runs are due from when they were created, which puts them ahead of the queue."""
    yield over(
        "owner text",
        [(owner,) for owner in dead],
        "UPDATE runs SET owner = NULL, due = created_at, crashed = 1 WHERE owner IN (SELECT owner FROM batch)",
    )
