"""Writing runs and their events. Each function takes every message of its kind in a commit at once."""

from collections.abc import Sequence
from typing import Any

from callboard_protocol.commands import Control
from callboard_protocol.errors import CallboardError, Conflict, Overloaded, SessionBusy, StaleOwner
from callboard_protocol.events import EVENT_VERSION
from callboard_protocol.messages.store import Append, Create, Entry, RunRow
from callboard_protocol.transitions import ENDED

from .database import TAKE_TURN, Job, Sql, over
from .inbox import deliver
from .schema import UNFINISHED, WAITING

_RUN = (
    "id text, agent text, session_id text, user_id text, parent_id text, root_id text, status text,"
    " created_at float8, owner text, due float8"
)
_UNKNOWN = "session_id text, run_id text, call_id text, tool text"
Sessions = dict[str, tuple[str | None, list[tuple[str, str]]]]
"""By session: its user, and the id and status of each unfinished root."""


def create(messages: Sequence[Create], owner: str, now: float) -> Job[list[Any]]:
    if not all(message.new_id and message.new_session and message.take for message in messages):
        yield TAKE_TURN
    known = yield over(
        "id text",
        [(message.row.id,) for message in messages if not message.new_id],
        "SELECT runs.id FROM batch JOIN runs ON runs.id = batch.id",
    )
    existing = {run_id for (run_id,) in known}
    sessions = yield from _sessions({m.row.session_id for m in messages if not m.new_session})
    waiting = None
    replies: list[Any] = []
    rows, stored, cancels = [], [], []
    for message in messages:
        row = message.row
        user, ahead = sessions.get(row.session_id, (row.user_id, []))
        refusal = _refusal(message, user, ahead)
        taken = message.take and not ahead
        if row.id in existing or refusal:
            replies.append("exists" if row.id in existing else refusal)
            continue
        if not taken and row.status not in ENDED:
            if waiting is None:
                [(waiting,)] = yield Sql(f"SELECT count(*) FROM runs WHERE {WAITING}")
            if waiting >= message.room:
                replies.append(Overloaded("the run queue is full (max_queued); try again later"))
                continue
            waiting += 1
        if message.on_busy == "cancel":
            cancels += [(run_id, run_id, Control(type="cancel")) for run_id, _ in ahead]
        existing.add(row.id)
        sessions[row.session_id] = (user, ahead if row.status in ENDED else [*ahead, (row.id, row.status)])
        due = None if taken or ahead or row.status in ENDED else now
        rows.append(_run_values(row, owner if taken else None, due))
        stored.append(message)
        replies.append("taken" if taken else "queued")
    yield from _insert(rows, [message.entry for message in stored], stored, owner)
    yield from deliver(cancels, now)
    return replies


def _sessions(ids: set[str]) -> Job[Sessions]:
    rows = yield over(
        "session_id text",
        [(session_id,) for session_id in ids],
        "SELECT runs.session_id, user_id, id, status FROM batch JOIN runs ON runs.session_id = batch.session_id"
        f" WHERE parent_id IS NULL AND ({UNFINISHED} OR position ="
        " (SELECT min(position) FROM runs earliest WHERE earliest.session_id = batch.session_id))"
        " /*pg FOR UPDATE OF runs*/",
    )
    sessions: Sessions = {}
    for session_id, user_id, run_id, status in rows:
        _, unfinished = sessions.setdefault(session_id, (user_id, []))
        if status not in ENDED:
            unfinished.append((run_id, status))
    return sessions


def _refusal(message: Create, user: str | None, ahead: list[tuple[str, str]]) -> CallboardError | None:
    session = message.row.session_id
    if user != message.row.user_id:
        return Conflict(f"session {session!r} belongs to another user", code="foreign_session")
    for run_id, status in ahead:
        if message.on_busy == "reject" or (message.on_busy is None and status == "paused"):
            return SessionBusy(
                f"session {session!r} is busy: its run {run_id} is {status}; "
                "finish that run, or pass on_busy='queue' or on_busy='cancel'"
            )
    return None


def append(messages: Sequence[Append], owner: str, now: float) -> Job[list[Any]]:
    fenced = yield over(
        "id text, epoch bigint",
        [(message.run_id, message.epoch) for message in messages],
        "SELECT id, epoch FROM batch WHERE NOT EXISTS"
        " (SELECT 1 FROM runs WHERE runs.id = batch.id AND runs.epoch = batch.epoch AND runs.owner = ?"
        " /*pg FOR UPDATE*/)",
        owner,
    )
    stale = {(run_id, epoch) for run_id, epoch in fenced}
    valid = [m for m in messages if (m.run_id, m.epoch) not in stale] if stale else messages
    entries = [entry for message in valid for entry in message.entries]
    children = [_run_values(entry.row, None, None) for entry in entries if entry.row is not None]
    yield from _insert(children, entries, valid, owner)
    yield from _index(valid, now)
    claimable = yield from _release([message for message in valid if message.release is not None], now)
    return [
        StaleOwner(f"run {m.run_id} has a new owner") if (m.run_id, m.epoch) in stale else m.run_id in claimable
        for m in messages
    ]


def _run_values(row: RunRow, owner: str | None, due: float | None) -> tuple[Any, ...]:
    ids = row.id, row.agent, row.session_id, row.user_id, row.parent_id, row.root_id
    return *ids, row.status.value, row.created_at, owner, due


def _insert(
    runs: list[tuple[Any, ...]], entries: list[Entry], messages: Sequence[Create | Append], owner: str
) -> Job[None]:
    # Within an epoch there is one writer, so a row that is already there is this same append, repeated.
    yield over(
        _RUN,
        runs,
        "INSERT INTO runs (id, agent, session_id, user_id, parent_id, root_id, status, created_at, owner, due,"
        f" updated_at, event_version, epoch) SELECT *, created_at, {EVENT_VERSION}, 1 FROM batch"
        " WHERE true ON CONFLICT DO NOTHING",
    )
    yield over(
        "run_id text, seq bigint, events text",
        [(entry.run_id, entry.seq, entry.events) for entry in entries],
        "INSERT INTO journal (run_id, seq, events, writer) SELECT *, ? FROM batch WHERE true ON CONFLICT DO NOTHING",
        owner,
    )
    yield over(
        "session_id text, hash text, data bytea",
        [(blob.session_id, blob.hash, blob.data) for message in messages for blob in message.blobs],
        "INSERT INTO blobs SELECT * FROM batch WHERE true ON CONFLICT DO NOTHING",
    )


def _index(messages: Sequence[Append], now: float) -> Job[None]:
    yield over(
        "id text, status text",
        [
            (entry.run_id, entry.status.value)
            for message in messages
            for entry in message.entries
            if entry.status is not None and (message.release is None or entry.run_id != message.run_id)
        ],
        "UPDATE runs SET status = batch.status, updated_at = ? FROM batch WHERE runs.id = batch.id",
        now,
    )
    yield over(
        _UNKNOWN,
        [tuple(call.model_dump().values()) for message in messages for call in message.unknown],
        "INSERT INTO unknowns SELECT * FROM batch WHERE true ON CONFLICT DO NOTHING",
    )
    yield over(
        _UNKNOWN,
        [tuple(call.model_dump().values()) for message in messages for call in message.resolved],
        "DELETE FROM unknowns WHERE (session_id, run_id, call_id, tool) IN (SELECT * FROM batch)",
    )
    yield over(
        "id bigint",
        [(mail,) for message in messages for mail in message.handled],
        "DELETE FROM inbox WHERE id IN (SELECT id FROM batch)",
    )


def _release(messages: list[Append], now: float) -> Job[set[str]]:
    """Give families up and wake the next run of each freed session. Returns those that left work to claim."""
    has_mail = "EXISTS (SELECT 1 FROM inbox WHERE inbox.root_id = runs.id)"
    # A retry that was posted while another holder had the failed run keeps the session busy until it is read.
    retried = f"batch.status = 'failed' AND runs.status = 'queued' AND {has_mail}"
    yield over(
        "id text, status text, due float8",
        [(message.run_id, str(message.release), message.due) for message in messages],
        "UPDATE runs SET owner = NULL, crashed = 0, updated_at = ?,"
        f" status = CASE WHEN {retried} THEN runs.status ELSE batch.status END,"
        f" due = CASE WHEN {has_mail} THEN ? ELSE batch.due END FROM batch WHERE runs.id = batch.id",
        now,
        now,
    )
    yield over(
        "id text",
        [(message.run_id,) for message in messages if message.release in ("failed", "cancelled")],
        "DELETE FROM budget_waiters WHERE root_id IN (SELECT id FROM batch)",
    )
    rows = yield over(
        "id text",
        [(message.run_id,) for message in messages],
        "SELECT * FROM (SELECT runs.id, due, (SELECT later.id FROM runs later"
        f" WHERE NOT runs.{UNFINISHED} AND later.session_id = runs.session_id"
        f" AND later.position > runs.position AND later.parent_id IS NULL AND later.{UNFINISHED}"
        " ORDER BY later.position LIMIT 1) AS follower FROM batch JOIN runs ON runs.id = batch.id) released"
        " WHERE due <= ? OR follower IS NOT NULL",
        now,
    )
    yield from deliver([(row[2], row[2], Control(type="wake")) for row in rows if row[2] is not None], now)
    return {row[0] for row in rows}
