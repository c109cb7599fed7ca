"""Metrics by day, agent, model and tool, folded from the journal and kept only in memory.

Memory grows with days, names and unfinished runs, not with the number of runs.
"""

import asyncio
import contextlib
import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime

from callboard_protocol import events as ev
from callboard_protocol.base import Frozen
from callboard_protocol.chat import Definition
from callboard_protocol.errors import NotFound
from callboard_protocol.journal import Line, decode_lines
from callboard_protocol.messages.store import Committed, ReadBlob, ReadTail

from ..runtime import Runtime
from ..spec.checks import require_whole
from .meter import Meter, Sample, meter_for, replay, start_of

DAY = 86_400


class Row(Frozen):
    """The runs that ended on a day or for an agent, or the calls to a model or a tool."""

    name: str
    count: int
    failures: int
    success_rate: float | None
    failed_checks: int
    p50: float | None
    p99: float | None
    """Seconds, to three significant digits."""
    outcomes: dict[str, int]
    model_calls: int
    tool_calls: int
    tool_failure_rate: float | None
    input_tokens: int
    output_tokens: int
    cost: float | None
    """US dollars, for the calls whose price is known."""


class Report(Frozen):
    progress: float
    """The share of the journal that has been read."""
    total: Row
    days: list[Row]
    agents: list[Row]
    models: list[Row]
    tools: list[Row]


@dataclass(slots=True)
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    durations: Counter[float] = field(default_factory=Counter)
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def count(self, sample: Sample, weight: int = 1) -> None:
        self.outcomes[sample.outcome] += weight
        self.sums["failed_checks"] += weight * sample.failed_check
        if sample.seconds is not None:
            self.durations[float(f"{max(sample.seconds, 0):.3g}")] += weight

    def spend(self, call: Sample) -> None:
        self.sums[f"{call.kind}_calls"] += 1
        self.sums[f"{call.kind}_failures"] += call.outcome != "ok"
        usage = call.usage
        self.sums["input_tokens"] += usage.input_tokens
        self.sums["output_tokens"] += usage.output_tokens
        if usage.cost is not None:
            self.sums["cost"] += usage.cost

    def add(self, other: "Tally") -> None:
        self.outcomes += other.outcomes
        self.durations += other.durations
        for name, amount in other.sums.items():
            self.sums[name] += amount

    def row(self, name: str) -> Row:
        count, sums = self.outcomes.total(), self.sums
        whole = ("failed_checks", "model_calls", "tool_calls", "input_tokens", "output_tokens")
        return Row(
            name=name,
            count=count,
            failures=count - self.outcomes["ok"],
            success_rate=self.outcomes["ok"] / count if count else None,
            p50=self._percentile(50),
            p99=self._percentile(99),
            outcomes=dict(self.outcomes.most_common()),
            tool_failure_rate=sums["tool_failures"] / sums["tool_calls"] if sums["tool_calls"] else None,
            cost=sums.get("cost"),
            **{name: int(sums[name]) for name in whole},
        )

    def _percentile(self, percent: int) -> float | None:
        """By nearest rank."""
        rank = math.ceil(self.durations.total() * percent / 100)
        for seconds in sorted(self.durations):
            if (rank := rank - self.durations[seconds]) <= 0:
                return seconds
        return None


class Stats:
    """Each report reads only what the store has gained since the last one."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._position = 0
        self._open: dict[str, tuple[Meter, bool]] = {}
        self._models: dict[str, str] = {}
        self._tallies: defaultdict[tuple[int, str, str], Tally] = defaultdict(Tally)
        """By day, kind and name."""
        self._turn = asyncio.Lock()

    async def report(self, days: int = 30, patience: float = math.inf) -> Report:
        """The last `days` days in UTC, today included. After `patience` seconds it reports what it has read."""
        require_whole("a report", days=days)
        # Shielded, since an entry that is folded by half would be counted twice.
        progress = await asyncio.shield(self._catch_up(time.monotonic() + patience))
        first = time.time() // DAY - days + 1
        total = Tally()
        groups: defaultdict[str, defaultdict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
        for (day, kind, name), tally in self._tallies.items():
            if day >= first:
                groups[kind][name or datetime.fromtimestamp(day * DAY, UTC).date().isoformat()].add(tally)
        for tally in groups["day"].values():
            total.add(tally)
        rows = {
            f"{kind}s": [tally.row(name) for name, tally in sorted(groups[kind].items())]
            for kind in ("day", "agent", "model", "tool")
        }
        return Report(progress=progress, total=total.row("total"), **rows)

    async def _catch_up(self, deadline: float) -> float:
        store = self._runtime.engine.store
        async with self._turn:
            end = (await store(ReadTail(ours=False))).position
            while self._position < end:
                tail = await store(ReadTail(after=self._position, ours=False))
                for entry in tail.entries:
                    with contextlib.suppress(NotFound):  # erased since it was read
                        await self._fold(entry)
                    self._position = entry.position
                stuck, self._position = not tail.entries, tail.position
                if stuck or time.monotonic() > deadline:
                    break
        return min(1, self._position / end) if end else 1

    async def _fold(self, entry: Committed) -> None:
        lines = list(decode_lines(entry.events))
        known = self._open.pop(entry.run_id, None)
        meter, counted = known or await self._take_up(entry.run_id, lines[0])
        for line in lines:
            if counted and type(line.fact) is ev.Retried and meter.end is not None:
                self._count(meter, meter.end, -1)  # a run counts once, by how it ended last
            if (sample := meter.feed(line)) and counted:
                sample.name = sample.name or await self._model(sample.definition)
                self._count(meter, sample)
        if meter.end is None:
            self._open[entry.run_id] = meter, counted

    async def _take_up(self, run_id: str, first: Line) -> tuple[Meter, bool]:
        """The meter of a new run, or of one that goes on after its end, and whether the run is to be counted."""
        earlier = [first] if first.seq == 1 else (await replay(self._runtime, run_id))[: first.seq - 1]
        meter = meter_for(earlier[0])
        for line in earlier[1:]:
            meter.feed(line)
        start = meter.start
        while start.parent_id is not None:
            if start.parent_id in self._open:
                return meter, self._open[start.parent_id][1]
            start = await start_of(self._runtime, start.parent_id)
        # A fork holds copies of calls that were counted already, and an eval is no real traffic.
        return meter, not (start.rehearsal or start.agent.startswith("("))

    def _count(self, meter: Meter, sample: Sample, weight: int = 1) -> None:
        day = int(sample.ended_at // DAY)
        own, daily = self._tallies[day, sample.kind, sample.name], self._tallies[day, "day", ""]
        own.count(sample, weight)
        if sample.kind != "agent":
            for tally in (own, daily, self._tallies[day, "agent", meter.start.agent]):
                tally.spend(sample)
        elif meter.start.parent_id is None:
            daily.count(sample, weight)

    async def _model(self, definition: str) -> str:
        if not definition:
            return "(unnamed)"
        if definition not in self._models:
            blob = await self._runtime.engine.store(ReadBlob(session_id="", hash=definition))
            self._models[definition] = Definition.model_validate_json(blob.data).model
        return self._models[definition]
