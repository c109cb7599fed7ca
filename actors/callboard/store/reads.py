"""Reading runs, journals and blobs."""

from collections.abc import Sequence
from typing import Any

from callboard_protocol.base import names
from callboard_protocol.errors import Invalid, NotFound
from callboard_protocol.messages import store as msg

from . import inbox
from .database import Job, Sql, over

PAGE_ENTRIES = 200
PAGE_CHARS = 1_000_000

_SEQ = "(SELECT max(seq) FROM journal WHERE journal.run_id = runs.id)"
_MAIL = "coalesce((SELECT min(inbox.id) FROM inbox WHERE inbox.root_id = runs.root_id), 0)"
_POSITION = "(SELECT position FROM runs WHERE id = ?)"
_ROW = names(msg.RunRow)
_FAMILY = f"""SELECT runs.id, root_id, (SELECT group_concat(events, '') FROM (
    SELECT events FROM runs kin JOIN journal ON run_id = kin.id
    WHERE kin.session_id = runs.session_id AND kin.root_id = runs.root_id ORDER BY kin.position, seq
) entries), {_MAIL}, EXISTS (
    SELECT 1 FROM runs earlier WHERE earlier.session_id = runs.session_id AND earlier.position < runs.position
) FROM batch JOIN runs ON runs.id = batch.id"""
# The last seq of a page: it takes appends one by one until it has enough of them, or enough text.
_PAGE_END = f"""WITH RECURSIVE page(last, chars, taken) AS (
    SELECT CAST(? AS bigint), CAST(0 AS bigint), 0
    UNION ALL SELECT seq, chars + length(events), taken + 1 FROM page JOIN journal ON run_id = ?
    AND seq = (SELECT min(seq) FROM journal later WHERE later.run_id = ? AND later.seq > last)
    WHERE chars < {PAGE_CHARS} AND taken < ?
) SELECT max(last) FROM page"""


def head(run_id: str) -> Job[msg.Head]:
    found = yield Sql(f"SELECT root_id, session_id, {_SEQ}, status, {_MAIL} FROM runs WHERE id = ?", (run_id,))
    if not found:
        raise inbox.no_such_run(run_id)
    [(root_id, session_id, seq, status, mail)] = found
    return msg.Head(run_id=run_id, root_id=root_id, session_id=session_id, seq=seq, status=status, mail=mail)


def news(message: msg.Poll, owner: str) -> Job[msg.News]:
    # CROSS JOIN keeps the inbox, which is nearly always empty, as the outer loop.
    mail = yield Sql(
        "SELECT DISTINCT runs.id FROM inbox CROSS JOIN runs WHERE runs.id = inbox.root_id AND owner = ?",
        (owner,),
    )
    changed = yield over(
        "id text, seq bigint, mail bigint",
        [(seen.run_id, seen.seq, seen.mail) for seen in message.watching],
        "SELECT id FROM batch WHERE NOT EXISTS"
        f" (SELECT 1 FROM runs WHERE runs.id = batch.id AND {_SEQ} = batch.seq AND {_MAIL} = batch.mail)",
    )
    return msg.News(mail=tuple(row[0] for row in mail), changed=tuple(row[0] for row in changed))


def events(message: msg.ReadEvents) -> Job[msg.Page]:
    run_id, after = message.run_id, message.after
    now = yield from head(run_id)
    query = f"SELECT events FROM journal WHERE run_id = ? AND seq > ? AND seq <= ({_PAGE_END}) ORDER BY seq"
    text = yield from _joined(query, run_id, after, after, run_id, run_id, message.entries)
    return msg.Page(head=now, events=text)


def families(messages: Sequence[msg.ReadFamily], owner: str, now: float) -> Job[list[Any]]:
    """Many at once, since a recovery asks for all the runs that it has claimed."""
    found = {}
    for run_id, root_id, text, mail, later in (yield over("id text", [(one.run_id,) for one in messages], _FAMILY)):
        letters = (yield from inbox.read(root_id)) if mail else ()
        found[run_id] = msg.Snapshot(events=text, mail=letters, first=not later)
    return [found.get(one.run_id) or inbox.no_such_run(one.run_id) for one in messages]


def session(message: msg.ReadSession) -> Job[msg.Snapshot]:
    where, values = "session_id = ? AND parent_id IS NULL", [message.session_id]
    for run_id, comparison in ((message.since, ">="), (message.before, "<")):
        if run_id is not None:
            where += f" AND runs.position {comparison} {_POSITION}"
            values.append(run_id)
    query = f"SELECT events FROM runs JOIN journal ON run_id = id WHERE {where} ORDER BY runs.position, seq"
    return msg.Snapshot(events=(yield from _joined(query, *values)))


def _joined(query: str, *values: object) -> Job[str]:
    [(text,)] = yield Sql(f"SELECT group_concat(events, '') FROM ({query}) entries", values)
    return text or ""


def tail(message: msg.ReadTail, owner: str, end: int | None) -> Job[msg.Tail]:
    if end is None:
        end = (yield Sql("SELECT coalesce(max(position), 0) FROM journal"))[0][0]
    if message.after is None:
        return msg.Tail(entries=(), position=end)
    rows = yield Sql(
        "SELECT journal.position, run_id, session_id, events FROM journal JOIN runs ON run_id = id"
        " WHERE journal.position > ? AND journal.position <= ? AND (writer = ? OR ? = 0)"
        " ORDER BY journal.position LIMIT ?",
        (message.after, end, owner, int(message.ours), PAGE_ENTRIES),
    )
    entries = tuple(msg.Committed(**dict(zip(msg.Committed.model_fields, row, strict=True))) for row in rows)
    return msg.Tail(entries=entries, position=rows[-1][0] if len(rows) == PAGE_ENTRIES else max(end, message.after))


def unknown(message: msg.ReadUnknown) -> Job[tuple[msg.Unknown, ...]]:
    rows = yield Sql("SELECT run_id, call_id, tool FROM unknowns WHERE session_id = ?", (message.session_id,))
    return tuple(msg.Unknown(session_id=message.session_id, run_id=r[0], call_id=r[1], tool=r[2]) for r in rows)


def blob(message: msg.ReadBlob) -> Job[msg.Content]:
    found = yield Sql("SELECT data FROM blobs WHERE session_id = ? AND hash = ?", (message.session_id, message.hash))
    if not found:
        raise NotFound(f"there is no stored content {message.hash!r}")
    return msg.Content(data=found[0][0])


def runs(message: msg.ListRuns) -> Job[tuple[msg.RunRow, ...]]:
    if message.before is not None and not (yield Sql(_POSITION[1:-1], (message.before,))):
        raise Invalid(f"cannot page from {message.before!r}: there is no such run")
    filters = {
        "agent = ?": message.agent,
        "status = ?": message.status and message.status.value,
        "session_id = ?": message.session_id,
        "user_id = ?": message.user_id,
        "parent_id = ?": message.parent_id,
        "session_id = (SELECT session_id FROM runs WHERE id = ?)": message.parent_id,
        "created_at >= ?": message.since,
        "created_at < ?": message.until,
        f"position < {_POSITION}": message.before,
    }
    given = {clause: value for clause, value in filters.items() if value is not None}
    clauses = list(given) if message.parent_id else [*given, "parent_id IS NULL"]
    if message.status not in (None, "completed"):
        clauses.append("status <> 'completed'")  # spelt out so that the partial index applies
    rows = yield Sql(
        f"SELECT {', '.join(_ROW)} FROM runs WHERE {' AND '.join(clauses)} ORDER BY position DESC LIMIT ?",
        (*given.values(), message.limit),
    )
    return tuple(msg.RunRow(**dict(zip(_ROW, row, strict=True))) for row in rows)
