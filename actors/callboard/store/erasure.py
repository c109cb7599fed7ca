"""Deleting sessions. They go whole, because each run's history rests on the runs before it."""

from callboard_protocol.messages.store import Erase

from . import memories
from .database import Job, Sql, over
from .schema import UNFINISHED

SESSIONS_PER_COMMIT = 500


def erase_memories(message: Erase) -> Job[int]:
    """Delete some of the memories that no session's deletion took along. Repeat until it returns 0."""
    if message.session_id is not None:
        return (yield from memories.drop_where("session_id = ?", message.session_id))
    if message.user_id is not None:
        return (yield from memories.drop_where("user_id = ?", message.user_id))
    runless = "session_id IS NOT NULL AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.session_id = memories.session_id)"
    return (yield from memories.drop_where(f"{runless} AND updated_at < ?", message.idle_since))


def erase(message: Erase) -> Job[int]:
    """Delete some of the sessions that match. Repeat until it returns 0."""
    value: object
    if message.session_id is not None:
        where, value = "session_id = ?", message.session_id
    elif message.user_id is not None:
        where, value = "user_id = ?", message.user_id
    else:
        value = message.idle_since
        where = (
            "NOT EXISTS (SELECT 1 FROM runs other WHERE other.session_id = runs.session_id"
            f" AND (other.updated_at >= ? OR other.{UNFINISHED} OR other.owner IS NOT NULL))"
            " AND NOT EXISTS (SELECT 1 FROM unknowns WHERE unknowns.session_id = runs.session_id)"
        )
    found = yield Sql(f"SELECT session_id FROM runs WHERE {where} LIMIT {SESSIONS_PER_COMMIT}", (value,))
    sessions = list({tuple(row) for row in found})
    chosen = "session_id IN (SELECT session_id FROM batch)"
    locked = f"SELECT 1 FROM runs WHERE {chosen} /*pg FOR UPDATE*/"
    counts = yield over("session_id text", sessions, f"SELECT count(*) FROM ({locked}) locked")
    for table, column in (("journal", "run_id"), ("inbox", "root_id"), ("budget_waiters", "root_id")):
        of_chosen = f"{column} IN (SELECT id FROM runs WHERE {chosen})"
        yield over("session_id text", sessions, f"DELETE FROM {table} WHERE {of_chosen}")
    for table in ("unknowns", "blobs", "memories", "runs"):
        yield over("session_id text", sessions, f"DELETE FROM {table} WHERE {chosen}")
    return sum(count for (count,) in counts)
