"""A family's state, and the events that have been folded into it but not yet stored."""

import time
from functools import lru_cache

from pydantic_core import PydanticSerializationError

from callboard_protocol import events as ev
from callboard_protocol import fold
from callboard_protocol.codec import dumps, plain
from callboard_protocol.journal import encode_line
from callboard_protocol.messages.store import Append, Blob, Entry, Lease, RunRow, Unknown
from callboard_protocol.state import Family, RunState, StepState
from callboard_protocol.transitions import RunStatus

_quoted = lru_cache(1024)(dumps)


class Ledger:
    __slots__ = "_lines", "_stamp", "_statuses", "_unknown", "blobs", "family", "handled", "now"

    def __init__(self, family: Family) -> None:
        self.family = family
        self.blobs: list[Blob] = []
        self.handled: list[int] = []
        self._lines: dict[RunState, list[str]] = {}
        self._statuses = {run.id: run.status for run in family.runs.values()}
        self._unknown = dict(family.unknown)
        self.tick()

    def tick(self) -> None:
        """Read the clock. Everything recorded until the next tick happens at this moment."""
        self.now = time.time_ns() // 1000 / 1e6
        self._stamp = repr(self.now)

    def record(self, run: RunState, step: StepState | None, fact: ev.Fact) -> None:
        step_id = "null" if step is None else _quoted(step.id)
        try:
            line = encode_line(run.seq + 1, self._stamp, step_id, fact)
        except PydanticSerializationError:  # a plug-in's value that never went through the codec
            fact = type(fact).model_validate(plain(fact))
            line = encode_line(run.seq + 1, self._stamp, step_id, fact)
        fold.apply(self.family, run, step, fact, self.now)
        if run in self._lines:
            self._lines[run].append(line)
        else:
            self._lines[run] = [line]

    def begin_child(self, start: ev.RunStart) -> RunState:
        child = fold.begin(self.family, start, self.now).runs[start.run_id]
        self._lines[child] = [encode_line(1, self._stamp, "null", start)]
        return child

    @property
    def unstored(self) -> bool:
        return bool(self._lines or self.handled)

    def take(self, lease: Lease, release: bool = False, due: float | None = None) -> Append:
        """Everything recorded since the last time, as one append."""
        fields = {"entries": [self._entry(run, lines) for run, lines in self._lines.items()]}
        self._lines = {}
        extras: dict[str, object] = {}
        if self.blobs or self.handled:
            extras = {"blobs": self.blobs, "handled": self.handled}
            self.blobs, self.handled = [], []
        if self.family.unknown or self._unknown:
            before, now = self._unknown, dict(self.family.unknown)
            extras["unknown"] = self._as_unknown(now.keys() - before.keys())
            extras["resolved"] = self._as_unknown(before.keys() - now.keys())
            self._unknown = now
        if release:
            extras |= {"release": self.family.root.status, "due": due}
        return Append.model_validate({"run_id": lease.run_id, "epoch": lease.epoch, **fields, **extras})

    def _entry(self, run: RunState, lines: list[str]) -> Entry:
        stored = self._statuses.get(run.id)
        if stored == run.status:
            return Entry(run_id=run.id, seq=run.seq, events="".join(lines))
        self._statuses[run.id] = run.status
        row = None if stored else RunRow.of(run.start, self.family.root.id, run.started_at)
        return Entry(run_id=run.id, seq=run.seq, events="".join(lines), status=RunStatus(run.status), row=row)

    def _as_unknown(self, call_ids: set[str]) -> list[Unknown]:
        session_id = self.family.root.start.session_id
        calls = (self.family.calls[call_id] for call_id in call_ids)
        return [Unknown(session_id=session_id, run_id=c.run_id, call_id=c.id, tool=c.name) for c in calls]
