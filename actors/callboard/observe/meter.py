"""What one run's journal says of its time, calls and cost."""

from dataclasses import dataclass
from typing import Literal

from callboard_protocol import events as ev
from callboard_protocol.base import Frozen, names
from callboard_protocol.chat import Usage
from callboard_protocol.journal import Line, decode_lines
from callboard_protocol.messages.store import ReadEvents, ReadHead

from ..runtime import Runtime

UNKNOWN_TOOL = "(unknown tool)"
CALLED_OFF = frozenset({"rejected", "cancelled", "expired"})
NOTHING = Usage()


@dataclass(slots=True)
class Sample:
    """A model call, a tool call or a run that has come to its end."""

    kind: Literal["agent", "model", "tool"]
    name: str
    ended_at: float
    seconds: float | None
    """None for a call that was refused before it started."""
    outcome: str
    """The code of what went wrong, or else "ok"."""
    usage: Usage = NOTHING
    definition: str = ""
    """A failed model call has no name, and its model is in the definition with this hash."""
    failed_check: bool = False


class Meter:
    """Turns the events of one run, in order, into samples."""

    def __init__(self, start: ev.RunStart, timestamp: float) -> None:
        # Without its content, since the meter of a paused run may be kept for long.
        self.start = start.model_copy(update={"input": None, "context": None})
        self.started_at = timestamp
        self.end: Sample | None = None
        self._requests: dict[str | None, tuple[float, str]] = {}
        self._step_tools: dict[str | None, str | None] = {}
        self._calls: dict[str, tuple[str, float | None]] = {}

    def feed(self, line: Line) -> Sample | None:
        now = line.timestamp
        match fact := line.fact:
            case ev.Transition():
                pass
            case ev.ToolStarted() | ev.ToolHeld():
                self._calls[fact.call_id] = (fact.name, now if isinstance(fact, ev.ToolStarted) else None)
            case ev.ToolResult():
                return self._settled(fact, line)
            case ev.ModelRequest():
                self._requests[line.step] = (now, fact.definition.partition(":")[0])
            case ev.ModelResponse(reply=reply):
                self._calls |= {call.id: (call.name, None) for call in reply.calls}
                began, definition = self._requests.pop(line.step)
                return Sample("model", reply.model, now, now - began, "ok", reply.usage, definition)
            case ev.ModelFailed() if line.step in self._requests:
                began, definition = self._requests.pop(line.step)
                return Sample("model", "", now, now - began, fact.error.code, definition=definition)
            case ev.PlanMade():
                self._step_tools |= {step.id: step.tool or step.agent for step in fact.plan.steps}
            case ev.Retried():
                self.end = None
            case ev.RunEnd():
                outcome = fact.error.code if fact.error else "ok"
                failed_check = fact.check is not None and not fact.check.passed
                seconds = now - self.started_at
                self.end = Sample("agent", self.start.agent, now, seconds, outcome, failed_check=failed_check)
                return self.end
        return None

    def _settled(self, result: ev.ToolResult, line: Line) -> Sample | None:
        name, began = self._calls.pop(result.call_id, (self._step_tools.get(line.step), None))
        # What a person did with a call that never ran says nothing of the tool.
        if name is None or (began is None and (result.code in CALLED_OFF or isinstance(result, ev.ToolResolved))):
            return None
        name = UNKNOWN_TOOL if result.code == "unknown_tool" else name  # a model can invent any number of these
        outcome = "ok" if result.status == "ok" else result.code or result.status
        return Sample("tool", name, line.timestamp, None if began is None else line.timestamp - began, outcome)


class RunMetrics(Frozen):
    """Calls, tokens and cost are those of the run and its descendants."""

    run_id: str
    status: str
    ended: str | None
    """Why it ended: "ok" or an error's code. None while it has not."""
    seconds: float
    """From its start to its end or its latest event, time spent queued or paused included."""
    model_calls: int
    model_seconds: float
    tool_calls: int
    tool_failures: int
    tool_seconds: float
    usage: Usage


async def start_of(runtime: Runtime, run_id: str) -> ev.RunStart:
    """Raises `NotFound`."""
    page = await runtime.engine.store(ReadEvents(run_id=run_id, entries=1))
    start = next(decode_lines(page.events)).fact
    assert isinstance(start, ev.RunStart)
    return start


async def replay(runtime: Runtime, run_id: str) -> list[Line]:
    """A run's stored events. Raises `NotFound`."""
    lines: list[Line] = []
    while True:
        page = await runtime.engine.store(ReadEvents(run_id=run_id, after=len(lines)))
        lines += decode_lines(page.events)
        if len(lines) >= page.head.seq:
            return lines


def meter_for(first: Line) -> Meter:
    assert isinstance(first.fact, ev.RunStart)
    return Meter(first.fact, first.timestamp)


async def measure(runtime: Runtime, run_id: str) -> RunMetrics:
    """The metrics of one run. Raises `NotFound`."""
    head = await runtime.engine.store(ReadHead(run_id=(await runtime.get(run_id)).id))
    samples: list[Sample] = []
    members = [run_id]
    for member in members:
        lines = await replay(runtime, member)
        meter = meter_for(lines[0])
        samples += filter(None, map(meter.feed, lines))
        children = (line.fact.child for line in lines if isinstance(line.fact, ev.ToolStarted))
        members += dict.fromkeys(filter(None, children))
        if member == run_id:
            end, seconds = meter.end, lines[-1].timestamp - meter.started_at
    models, tools = ([one for one in samples if one.kind == kind] for kind in ("model", "tool"))
    usages = [one.usage.model_dump(exclude_none=True) for one in models]
    spent = {name: [usage[name] for usage in usages if name in usage] for name in names(Usage)}
    return RunMetrics(
        run_id=run_id,
        status=head.status,
        ended=end.outcome if end else None,
        seconds=(end.seconds or 0) if end else seconds,
        model_calls=len(models),
        model_seconds=sum(one.seconds or 0 for one in models),
        tool_calls=len(tools),
        tool_failures=sum(one.outcome != "ok" for one in tools),
        tool_seconds=sum(one.seconds or 0 for one in tools),
        usage=Usage.model_validate({name: sum(amounts) for name, amounts in spent.items() if amounts}),
    )
