"""Running today's agent against a recording, up to the first point where the two differ.

The real engine drives the run, in memory. Each recorded reply and result is handed over only once everything
that came before it has happened again, so parallel steps meet in the order in which they first did.
"""

import asyncio
import contextlib
import math
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol.chat import Definition, ToolSpec
from callboard_protocol.codec import as_text
from callboard_protocol.errors import Conflict, NotFound
from callboard_protocol.journal import Line, decode_lines
from callboard_protocol.messages.store import ReadBlob, ReadTail

from ..kernel import Actor
from ..runtime import Runtime
from ..spec import usercode
from ..spec.agent import Agent
from .journals import Journal, folded, read_blobs, read_earlier, read_family, start_of, write_family
from .marks import RUN, Lane, Mark, Marker
from .understudies import Cues, RecordedMemory, RecordedModels, RecordedTools, disarm

POLL = 0.002
ORDER_PATIENCE = 0.5
"""Seconds after which an answer is given out of turn, for a race that will not fall the same way again."""
PATIENCE = usercode.TIMEOUT + 10


@dataclass(frozen=True)
class Difference:
    """Where today's agent left the recording. `run_id` and `seq` name the recorded event."""

    run_id: str
    seq: int
    step: str | None
    what: str
    recorded: Any
    today: Any


@dataclass(frozen=True)
class Replay:
    """
    Attributes:
        run_id: The root of the recording. A child is replayed with its whole family.
        matched: How many requests, replies, calls, results and verdicts were the same.
        whole: False if the recording is unfinished or was stopped from outside, and so was replayed only that far.
    """

    run_id: str
    matched: int
    whole: bool
    difference: Difference | None


async def replay(
    runtime: Runtime, run_id: str, *, agents: Iterable[Agent[Any]] | None = None, actors: Sequence[Actor] = ()
) -> Replay:
    """Replay a stored run with `agents`, by default the runtime's. No tool or model is called, and nothing stored.

    Of the plug-ins in `actors`, only a planner is started.
    """
    journals = await read_family(runtime.engine, (await runtime.get(run_id)).id)
    start = start_of(journals[0])
    earlier = await read_earlier(runtime.engine, start)
    blobs = await read_blobs(runtime.engine, journals)
    definitions = {blob.hash: Definition.model_validate_json(blob.data) for blob in blobs if not blob.session_id}
    given = runtime.agents.values() if agents is None else agents
    plugged = any(actor.role in ("toolset", "tools") for actor in actors)
    cast, opaque = disarm(given, _recorded_tools(journals, definitions.values()), plugged)
    if start.agent not in cast:
        raise NotFound(f"the run needs the agent {start.agent!r} (given: {', '.join(cast) or 'none'})")
    recalled = {
        as_text(run.start.input): briefing.recalled
        for run in folded(journals).runs.values()
        for briefing in run.briefings.values()
        if briefing.recalled
    }
    cues = Cues()
    understudies = [
        RecordedModels(cues),
        RecordedTools(cast, cues, {blob.hash: blob.data for blob in blobs}),
        RecordedMemory(recalled),
        *(actor for actor in actors if actor.role == "planner"),
    ]
    changes = {"limits": cast[start.agent].limits, "on_unknown": "wait", "rehearsal": False, "stream": False}
    again = start.model_copy(update=changes | dict.fromkeys(["budget", "timeout", "trace"]))
    async with Runtime(cast.values(), store=":memory:", actors=understudies, grace=0) as scratch:
        for journal in earlier:
            await write_family(scratch.engine, [journal])
        prompter = Prompter(scratch, cues, journals, definitions, opaque)
        difference = await prompter.follow(again)
    return Replay(start.run_id, prompter.matched, prompter.whole, difference)


def _recorded_tools(journals: list[Journal], definitions: Iterable[Definition]) -> dict[str, dict[str, ToolSpec]]:
    """By agent, the tools that it was seen to have. One that only a plan named has no stored schema."""
    tools: dict[str, dict[str, ToolSpec]] = defaultdict(dict)
    for run in folded(journals).runs.values():
        for name in {step.tool for made in run.plans for step in made.plan.steps if step.tool}:
            tools[run.start.agent][name] = ToolSpec(name=name, parameters={})
    for definition in definitions:
        tools[definition.agent] |= {spec.name: spec for spec in definition.tools}
    return tools


def _recorded_marks(journal: Journal, marker: Marker, until: float) -> list[Mark]:
    marks: dict[Mark, None] = {}
    latest: dict[Lane, Mark] = {}
    for line in journal:
        if line.timestamp < until and (mark := marker.mark(line)):
            previous = latest.get(mark.lane)
            cause = line.fact.reason.code if isinstance(line.fact, ev.Transition) and line.fact.reason else None
            blocked = cause == "blocked" and previous is not None and previous.kind == "model reply"
            asked_again = mark.kind.endswith("request") and previous is not None and previous.kind == mark.kind
            if previous is not None and (blocked or (asked_again and mark.lane != RUN)):
                del marks[previous]
            mark.imposed = blocked or cause == "timeout"
            marks[mark], latest[mark.lane] = None, mark
    return list(marks)


class Prompter:
    """Follows the replay's journal, compares it with the recording, and gives each answer on its cue."""

    def __init__(
        self,
        scratch: Runtime,
        cues: Cues,
        journals: list[Journal],
        definitions: dict[str, Definition],
        opaque: Collection[str],
    ) -> None:
        self.matched = 0
        self._scratch, self._cues, self._definitions, self._opaque = scratch, cues, definitions, opaque
        root = start_of(journals[0])
        stops = (line.timestamp for journal in journals for line in journal if type(line.fact) is ev.Stop)
        until = min(stops, default=math.inf)
        self.whole = until == math.inf and folded(journals).root.end is not None
        self._last = {start_of(journal).run_id: journal[-1] for journal in journals}
        self._ahead: dict[str, deque[Mark]] = {}
        """By recorded run, its marks from the first that has not been matched."""
        self._lanes: dict[tuple[str, Lane], deque[Mark]] = defaultdict(deque)
        for journal in journals:
            for mark in _recorded_marks(journal, Marker(start_of(journal), root.rehearsal, definitions, opaque), until):
                self._ahead.setdefault(mark.run_id, deque()).append(mark)
                self._lanes[mark.run_id, mark.lane].append(mark)
        self._resolutions = {
            (start_of(journal).run_id, _own_id(line.fact.call_id)): (line.timestamp, line.fact)
            for journal in journals
            for line in journal
            if type(line.fact) is ev.ToolResolved
        }
        self._recorded_id = {root.run_id: root.run_id}
        self._markers: dict[str, Marker] = {}

    async def follow(self, start: ev.RunStart) -> Difference | None:
        engine = self._scratch.engine
        position = (await engine.store(ReadTail())).position
        await write_family(engine, [[Line(1, time.time(), None, start)]])
        moved = time.monotonic()
        while self._ahead:
            self._cues.asked.clear()
            tail = await engine.store(ReadTail(after=position))
            position = tail.position
            for entry in tail.entries:
                for line in decode_lines(entry.events):
                    if difference := await self._hear(entry.run_id, line):
                        return difference
            idle = time.monotonic() - moved
            if self._prompt(out_of_turn=idle > ORDER_PATIENCE) or tail.entries:
                moved = time.monotonic()
            elif idle > PATIENCE:
                return self._missing()
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._cues.asked.wait(), POLL)
        return None

    async def _hear(self, run_id: str, line: Line) -> Difference | None:
        fact = line.fact
        if isinstance(fact, ev.RunStart):
            self._markers[run_id] = Marker(fact, False, self._definitions, self._opaque)
        elif isinstance(fact, ev.ModelRequest) and (key := fact.definition.partition(":")[0]) not in self._definitions:
            stored = await self._scratch.engine.store(ReadBlob(session_id="", hash=key))
            self._definitions[key] = Definition.model_validate_json(stored.data)
        mark = self._markers[run_id].mark(line)
        if mark and run_id in self._recorded_id:
            lane = self._lanes[self._recorded_id[run_id], mark.lane]
            # A step's repeat is dropped once its first attempt turns out to have worked.
            repeat = isinstance(fact, ev.ToolHeld) and fact.after is not None
            if repeat and lane and lane[0].kind != "tool call" and await self._resolve(run_id, lane[0]):
                return None
            if difference := self._compare(self._recorded_id[run_id], mark):
                return difference
            if repeat and lane and lane[0].kind != "tool result" and await self._resolve(run_id, lane[0]):
                return None
        if isinstance(fact, ev.ToolHeld):  # whatever was decided, the recorded result says it
            with contextlib.suppress(Conflict):
                await (await self._scratch.get(run_id)).approve(fact.call_id)
        elif isinstance(fact, ev.RunEnd) and self._recorded_id.get(run_id) == run_id and self._ahead:
            if fact.status != "failed" or run_id not in self._ahead:
                return self._missing()
            await self._resolve(run_id, self._ahead[run_id][0])
            await (await self._scratch.get(run_id)).retry()
        return None

    async def _resolve(self, run_id: str, before: Mark) -> bool:
        """Settle the unknown outcomes that the recording had settled by then, and say if any call had worked."""
        run, worked = await self._scratch.get(run_id), False
        for call in (await run.state())["unknown"]:
            at, fact = self._resolutions.get((self._recorded_id[call["run_id"]], _own_id(call["id"])), (0, None))
            if fact is not None and at <= before.line.timestamp:
                await run.resolve(call["id"], fact.output, failed=fact.status == "error")
                worked |= fact.status == "ok"
        return worked

    def _compare(self, run_id: str, got: Mark) -> Difference | None:
        lane = self._lanes[run_id, got.lane]
        if not lane:
            seq = self._ahead[run_id][0].line.seq if run_id in self._ahead else self._last[run_id].seq
            return Difference(run_id, seq, got.line.step, "next event", None, _told(got)) if self.whole else None
        wanted = lane[0]
        where = run_id, wanted.line.seq, wanted.line.step
        if wanted.kind != got.kind:
            denied = getattr(wanted.line.fact, "code", None) == "denied" and got.fields.get("tool") in self._opaque
            return None if wanted.imposed or denied else Difference(*where, "next event", _told(wanted), _told(got))
        for name, value in wanted.fields.items():
            if got.fields.get(name, value) != value:
                return Difference(*where, f"{got.kind}: {name}", value, got.fields[name])
        if child := getattr(got.line.fact, "child", None):
            if not (recorded_child := getattr(wanted.line.fact, "child", None)):
                return Difference(*where, "tool call: callee", "a tool", "an agent")
            self._recorded_id[child] = recorded_child
        lane.popleft().matched = True
        self.matched += 1
        ahead = self._ahead[run_id]
        while ahead and ahead[0].matched:
            ahead.popleft()
        if not ahead:
            del self._ahead[run_id]
        return None

    def _prompt(self, out_of_turn: bool) -> bool:
        """Give the earliest answer that is asked for, if its turn has come."""
        asked = [
            (lane[0], key)
            for key in self._cues.waiting
            if (lane := self._lanes.get((self._recorded_id.get(key[0], ""), key[1])))
            and (lane[0].kind in ("model reply", "tool result") or lane[0].imposed)
        ]
        if not asked:
            return False
        now = min(ahead[0].line.timestamp for ahead in self._ahead.values())
        due = [(mark, key) for mark, key in asked if mark is self._ahead[mark.run_id][0] and mark.line.timestamp <= now]
        if not due and not out_of_turn:
            return False
        mark, key = min(due or asked, key=lambda pair: pair[0].line.timestamp)
        if not (future := self._cues.waiting.pop(key)).done():
            future.set_result(mark.line.fact)
        return True

    def _missing(self) -> Difference:
        mark = min((ahead[0] for ahead in self._ahead.values()), key=lambda mark: mark.line.timestamp)
        return Difference(mark.run_id, mark.line.seq, mark.line.step, "next event", _told(mark), None)


def _own_id(call_id: str) -> str:
    """The id of a call in a child's plan ends in the child's, which a replay does not keep."""
    return "#".join(call_id.split("#")[:2])


def _told(mark: Mark) -> dict[str, Any]:
    return {"event": mark.kind} | ({} if isinstance(mark.line.fact, ev.ModelRequest) else mark.fields)
