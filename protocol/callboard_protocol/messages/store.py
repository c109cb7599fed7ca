"""Messages to the `store` role.

A run and its descendants form a family, which is owned, fenced and commanded as one, under its root's id.
Events travel as the journal's own text (see `journal`), so a store need not understand them.
"""

from typing import Literal

from ..base import Frozen, Message, Slim, trusted
from ..commands import Command
from ..events import RunStart
from ..transitions import RunStatus

OnBusy = Literal["queue", "cancel", "reject"]


class RunRow(Slim):
    """A run's entry in the index."""

    id: str
    agent: str
    session_id: str
    user_id: str | None = None
    parent_id: str | None = None
    root_id: str
    status: RunStatus
    created_at: float
    updated_at: float

    @staticmethod
    def of(start: RunStart, root_id: str, now: float, status: RunStatus = RunStatus.QUEUED) -> "RunRow":
        return _row(
            id=start.run_id,
            agent=start.agent,
            session_id=start.session_id,
            user_id=start.user_id,
            parent_id=start.parent_id,
            root_id=root_id,
            status=status,
            created_at=now,
            updated_at=now,
        )


_row = trusted(RunRow)


class Blob(Frozen):
    """Content stored once by hash. It is erased with its session; session "" is shared by all."""

    session_id: str
    hash: str
    data: bytes


class Entry(Slim):
    """Consecutive events of one run."""

    run_id: str
    seq: int
    """That of the last event."""
    events: str
    status: RunStatus | None = None
    """The run's status, if these events changed it."""
    row: RunRow | None = None
    """Set when these events begin a child run."""


class Unknown(Frozen):
    """A started call with no definite answer."""

    session_id: str
    run_id: str
    call_id: str
    tool: str


class Lease(Slim):
    """The right to append to a family until someone else claims it."""

    run_id: str
    agent: str
    epoch: int
    crashed: bool = False
    """Whether the last owner went away without releasing it."""


class Mail(Frozen):
    id: int
    run_id: str
    command: Command


class Head(Frozen):
    """Enough of a run to tell that it has changed."""

    run_id: str
    root_id: str
    session_id: str
    seq: int
    status: RunStatus
    mail: int
    """The id of the oldest command that its family has yet to journal, or 0."""


class Create(Message[Literal["taken", "queued", "exists"]]):
    """Store a new root run. If it is `taken`, the asker owns it at epoch 1.

    Fails with `Conflict` if the session is another user's, `SessionBusy`, or `Overloaded`.
    """

    tag = "store.create"

    row: RunRow
    entry: Entry
    blobs: tuple[Blob, ...] = ()
    new_id: bool = False
    new_session: bool = False
    """These two say that the id was just generated, so there is nothing to look up."""
    take: bool
    on_busy: OnBusy | None = None
    room: int
    """How many runs may be waiting unowned before this one, if it has to wait too, is refused."""


class Append(Message[bool]):
    """Store a family's next events, all or none. Safe to repeat. Fails with `StaleOwner`.

    The reply says whether the append left some run ready to be claimed.
    """

    tag = "store.append"

    run_id: str
    epoch: int
    entries: tuple[Entry, ...]
    blobs: tuple[Blob, ...] = ()
    unknown: tuple[Unknown, ...] = ()
    resolved: tuple[Unknown, ...] = ()
    handled: tuple[int, ...] = ()
    """Mail to remove from the inbox."""
    release: RunStatus | None = None
    """Give the family up, leaving its root in this status."""
    due: float | None = None
    """When a released family should be claimed again, if no mail comes first."""


class Claim(Message[tuple[Lease, ...]]):
    """Take families that have no living owner: those due, oldest first, or just the one named."""

    tag = "store.claim"

    agents: tuple[str, ...] = ()
    limit: int = 1
    run_id: str | None = None


class Disown(Message[None]):
    """Give up families without an append, so that they are claimed again. Those not ours are left alone."""

    tag = "store.disown"

    run_ids: tuple[str, ...]
    crashed: bool = False
    delay: float = 0


class Owned(Message[tuple[str, ...]]):
    """The families that the store counts as ours, once every earlier write has settled."""

    tag = "store.owned"


class News(Frozen):
    mail: tuple[str, ...]
    """Families of ours with something in the inbox."""
    changed: tuple[str, ...]


class Poll(Message[News]):
    """Look for what other runtimes have done."""

    tag = "store.poll"

    watching: tuple[Head, ...] = ()


class Post(Message[int]):
    """Put a command in the inbox of a run's family, and reply with its id."""

    tag = "store.post"

    run_id: str
    command: Command


class ReadMail(Message[tuple[Mail, ...]]):
    tag = "store.read_mail"

    run_id: str


class ReadHead(Message[Head]):
    """Fails with `NotFound`."""

    tag = "store.read_head"

    run_id: str


class Page(Frozen):
    head: Head
    events: str


class ReadEvents(Message[Page]):
    """Some of a run's events, starting no later than `after + 1`."""

    tag = "store.read_events"

    run_id: str
    after: int = 0
    entries: int = 200
    """How many appends to read at most."""


class Snapshot(Frozen):
    events: str
    """Whole journals, one after another, oldest run first."""
    mail: tuple[Mail, ...] = ()
    first: bool = False
    """Whether a family is known to be the first of its session, which then has no history to read."""


class ReadFamily(Message[Snapshot]):
    """The journals and inbox of the family that a run belongs to. Fails with `NotFound`."""

    tag = "store.read_family"

    run_id: str


class ReadSession(Message[Snapshot]):
    """The journals of a session's root runs, from `since` up to but not including `before`."""

    tag = "store.read_session"

    session_id: str
    since: str | None = None
    before: str | None = None


class Committed(Frozen):
    position: int
    run_id: str
    session_id: str
    events: str


class Tail(Frozen):
    entries: tuple[Committed, ...]
    position: int
    """Where to read from next."""


class ReadTail(Message[Tail]):
    """The entries of all runs in commit order. With no `after`, just the present position."""

    tag = "store.read_tail"

    after: int | None = None
    ours: bool = True
    """Only those that this runtime wrote."""


class ReadUnknown(Message[tuple[Unknown, ...]]):
    tag = "store.read_unknown"

    session_id: str


class Content(Frozen):
    data: bytes


class ReadBlob(Message[Content]):
    """Fails with `NotFound`."""

    tag = "store.read_blob"

    session_id: str
    hash: str


class ListRuns(Message[tuple[RunRow, ...]]):
    """Runs, newest first. Children are listed only under their `parent_id`."""

    tag = "store.list_runs"

    agent: str | None = None
    status: RunStatus | None = None
    session_id: str | None = None
    user_id: str | None = None
    parent_id: str | None = None
    since: float | None = None
    until: float | None = None
    before: str | None = None
    """The last run of the previous page."""
    limit: int = 50


class Erase(Message[int]):
    """Delete whole sessions, and reply with the number of runs deleted. Exactly one field is set."""

    tag = "store.erase"

    session_id: str | None = None
    user_id: str | None = None
    idle_since: float | None = None
    """Sessions whose runs had all ended by then, with no unknown outcome left."""
