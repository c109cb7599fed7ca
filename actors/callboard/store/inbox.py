"""Commands on their way to a family's owner."""

from collections.abc import Sequence
from functools import cache

from pydantic import TypeAdapter

from callboard_protocol.commands import Command
from callboard_protocol.errors import Conflict, NotFound, Overloaded
from callboard_protocol.messages.store import Mail, Post

from .database import Job, Sql, over

MAX_MAIL = 10_000


def post(message: Post, now: float) -> Job[int]:
    found = yield Sql(
        "SELECT root_id, status, (SELECT count(*) FROM inbox WHERE inbox.root_id = runs.root_id),"
        " EXISTS (SELECT 1 FROM runs later WHERE later.session_id = runs.session_id"
        " AND later.position > runs.position AND later.parent_id IS NULL) FROM runs WHERE id = ?"
        " /*pg FOR UPDATE*/",
        (message.run_id,),
    )
    if not found:
        raise no_such_run(message.run_id)
    [(root_id, status, waiting, superseded)] = found
    if waiting >= MAX_MAIL:
        raise Overloaded(f"run {root_id} has {waiting} commands that its owner has yet to read")
    if message.command.type == "retry" and status == "failed" and root_id == message.run_id:
        if superseded:
            raise Conflict(f"run {root_id} cannot be retried, because its session has gone on without it")
        # From this commit on, the session is busy again.
        yield Sql("UPDATE runs SET status = 'queued' WHERE id = ?", (root_id,))
    [mail_id] = yield from deliver([(root_id, message.run_id, message.command)], now)
    return mail_id


def deliver(letters: Sequence[tuple[str, str, Command]], now: float) -> Job[list[int]]:
    """Each letter is a root, the run addressed and the command. A family with mail is due at once."""
    # An owned row is written too, and first: then its release either sees this mail or is seen here.
    yield over(
        "id text",
        [letter[:1] for letter in letters],
        "UPDATE runs SET due = CASE WHEN owner IS NULL THEN ? ELSE due END WHERE id IN (SELECT id FROM batch)",
        now,
    )
    ids = yield over(
        "root_id text, run_id text, command text",
        [(root_id, run_id, command.model_dump_json()) for root_id, run_id, command in letters],
        "INSERT INTO inbox (root_id, run_id, command) SELECT * FROM batch RETURNING id",
    )
    return [mail_id for (mail_id,) in ids]


def read(root_id: str) -> Job[tuple[Mail, ...]]:
    rows = yield Sql("SELECT id, run_id, command FROM inbox WHERE root_id = ? ORDER BY id", (root_id,))
    return tuple(Mail(id=row[0], run_id=row[1], command=_commands().validate_json(row[2])) for row in rows)


def no_such_run(run_id: str) -> NotFound:
    return NotFound(f"there is no run {run_id!r}")


@cache
def _commands() -> TypeAdapter[Command]:
    return TypeAdapter(Command)
