"""Reading whole journals out of one store and writing them into another."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol.codec import dumps, loads
from callboard_protocol.errors import Conflict
from callboard_protocol.fold import fold
from callboard_protocol.journal import Line, decode_lines, encode_line
from callboard_protocol.messages.store import Append, Blob, Create, Entry, ReadBlob, ReadFamily, ReadSession, RunRow
from callboard_protocol.session import Session
from callboard_protocol.state import Family
from callboard_protocol.transitions import ENDED, RunStatus

from ..runtime.engine import Engine

Journal = list[Line]
"""One run's events. A family is a list of these, parents before their children."""


def start_of(journal: Journal) -> ev.RunStart:
    start = journal[0].fact
    assert isinstance(start, ev.RunStart)
    return start


def folded(journals: Iterable[Journal]) -> Family:
    [family] = fold(chain.from_iterable(journals))
    return family


def session_of(earlier: Iterable[Journal]) -> Session:
    session = Session()
    for journal in earlier:
        session.add(folded([journal]))
    return session


def memories_in(recalled: str | None) -> list[dict[str, Any]]:
    """The id, kind and text of each memory in a briefing."""
    return loads(recalled.partition("\n")[2]) if recalled else []


async def read_family(engine: Engine, run_id: str) -> list[Journal]:
    return _split((await engine.store(ReadFamily(run_id=run_id))).events)


async def read_earlier(engine: Engine, root: ev.RunStart) -> list[Journal]:
    """The root runs that came before this one in its session."""
    earlier = _split((await engine.store(ReadSession(session_id=root.session_id, before=root.run_id))).events)
    if any(_status(journal) not in ENDED for journal in earlier):
        raise Conflict(f"run {root.run_id} has not begun: an earlier run of its session is unfinished")
    return earlier


async def read_blobs(engine: Engine, journals: Iterable[Journal]) -> list[Blob]:
    """The files and definitions that these journals refer to."""
    keys = dict.fromkeys(key for journal in journals for key in _blob_keys(journal))
    return [
        Blob(
            session_id=session_id, hash=hash, data=(await engine.store(ReadBlob(session_id=session_id, hash=hash))).data
        )
        for session_id, hash in keys
    ]


async def write_family(engine: Engine, journals: Sequence[Journal], blobs: Sequence[Blob] = ()) -> None:
    """Store a family as it stands. One that has not ended is left for the runtime to claim."""
    root_id = start_of(journals[0]).run_id
    entries = [_entry(journal, root_id) for journal in journals]
    root = entries[0].row
    assert root is not None
    whole = root.status in ENDED and len(entries) == 1
    first = entries[0].model_copy(update={"row": None})
    await engine.store(Create(row=root, entry=first, blobs=tuple(blobs), take=not whole, on_busy="queue", room=1))
    if not whole:
        due = None if root.status in ENDED else time.time()
        await engine.store(Append(run_id=root_id, epoch=1, entries=tuple(entries[1:]), release=root.status, due=due))
        engine.supervisor.poke()


def _split(text: str) -> list[Journal]:
    journals: list[Journal] = []
    for line in decode_lines(text):
        if line.seq == 1:
            journals.append([])
        journals[-1].append(line)
    return journals


def _blob_keys(journal: Journal) -> Iterator[tuple[str, str]]:
    session_id = start_of(journal).session_id
    for line in journal:
        if type(line.fact) is ev.ModelRequest:
            yield "", line.fact.definition.partition(":")[0]
        elif isinstance(line.fact, ev.RunStart | ev.ToolResult):
            yield from ((session_id, file.hash) for file in line.fact.files)


def _status(journal: Journal) -> RunStatus:
    moves = (line.fact for line in reversed(journal) if type(line.fact) is ev.Transition)
    return RunStatus(next((move.status for move in moves if move.scope == "run"), "queued"))


def _entry(journal: Journal, root_id: str) -> Entry:
    row = RunRow.of(start_of(journal), root_id, journal[0].timestamp, _status(journal))
    text = "".join(encode_line(seq, repr(at), dumps(step), fact) for seq, at, step, fact in journal)
    return Entry(run_id=row.id, seq=len(journal), events=text, row=row)
