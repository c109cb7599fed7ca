"""A family's state, and the events that have been folded into it but not yet stored."""

import time
from functools import lru_cache

from pydantic_core import PydanticSerializationError

from callboard_protocol import events as ev
from callboard_protocol.base import trusted
from callboard_protocol.codec import dumps, plain
from callboard_protocol.fold import APPLY, begin
from callboard_protocol.journal import encode_line
from callboard_protocol.messages.store import Append, Blob, Entry, Lease, RunRow, Unknown
from callboard_protocol.state import Family, RunState, StepState
from callboard_protocol.transitions import RunStatus

_quoted = lru_cache(1024)(dumps)
_append, _entry = trusted(Append), trusted(Entry)


class Ledger:
    __slots__ = "_lines", "_stamped", "_unknown", "blobs", "family", "handled", "now"

    def __init__(self, family: Family) -> None:
        self.family = family
        self.blobs: tuple[Blob, ...] = ()
        self.handled: tuple[int, ...] = ()
        self._lines: dict[RunState, list[str]] = {}
        """Each run's stored status, or "" if it is new, and then its unstored lines."""
        self._unknown = tuple(family.unknown)
        self.tick()

    def tick(self) -> None:
        """Read the clock. Everything recorded until the next tick happens at this moment."""
        self.now = time.time_ns() // 1000 / 1e6
        self._stamped: RunState | None = None
        """The run whose last unstored line already says what time it is."""

    def record(self, run: RunState, step: StepState | None, fact: ev.Fact) -> None:
        stamp = "null"
        if self._stamped is not run:
            stamp, self._stamped = dumps(self.now), run
            if run not in self._lines:
                self._lines[run] = [run.status]
        step_id = "null" if step is None else _quoted(step.id)
        run.seq += 1
        try:
            line = encode_line(run.seq, stamp, step_id, fact)
        except PydanticSerializationError:  # a plug-in's value that never went through the codec
            fact = type(fact).model_validate(plain(fact))
            line = encode_line(run.seq, stamp, step_id, fact)
        APPLY[type(fact)](self.family, run, step, fact, self.now)
        self._lines[run].append(line)

    def begin_child(self, start: ev.RunStart) -> RunState:
        child = begin(self.family, start, self.now).runs[start.run_id]
        self._lines[child] = ["", encode_line(1, dumps(self.now), "null", start)]
        return child

    @property
    def unstored(self) -> bool:
        return bool(self._lines or self.handled)

    def take(self, lease: Lease, release: bool = False, due: float | None = None) -> Append:
        """Everything recorded since the last time, as one append."""
        entries = tuple(map(self._entry, self._lines))
        self._lines.clear()
        self._stamped = None
        if not (release or self.blobs or self.handled or self.family.unknown or self._unknown):
            return _append(run_id=lease.run_id, epoch=lease.epoch, entries=entries)
        before, unknown = set(self._unknown), self.family.unknown.keys()
        self._unknown = tuple(unknown)
        append = _append(
            run_id=lease.run_id,
            epoch=lease.epoch,
            entries=entries,
            blobs=self.blobs,
            handled=self.handled,
            unknown=tuple(map(self._as_unknown, unknown - before)),
            resolved=tuple(map(self._as_unknown, before - unknown)),
            release=RunStatus(self.family.root.status) if release else None,
            due=due,
        )
        self.blobs, self.handled = (), ()
        return append

    def _entry(self, run: RunState) -> Entry:
        lines = self._lines[run]
        stored, events = lines[0], "".join(lines[1:])
        if stored == run.status:
            return _entry(run_id=run.id, seq=run.seq, events=events)
        row = None if stored else RunRow.of(run.start, self.family.root.id, run.started_at)
        return _entry(run_id=run.id, seq=run.seq, events=events, status=RunStatus(run.status), row=row)

    def _as_unknown(self, call_id: str) -> Unknown:
        call = self.family.calls[call_id]
        return Unknown(
            session_id=self.family.root.start.session_id, run_id=call.run_id, call_id=call_id, tool=call.name
        )
