"""From events to state. It reads no clock and calls no user code, so it gives the same state everywhere."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .. import events as ev
from ..errors import StoreError
from ..journal import Line
from ..state import Family, RunState, StepState
from ..transitions import TRANSITIONS
from . import calls, loop, steps


def begin(family: Family | None, start: ev.RunStart, timestamp: float) -> Family:
    """Apply a `run_start`: a new family for a root, or one more member of `family` for a child."""
    depth = family.runs[start.parent_id].depth + 1 if family and start.parent_id else 0
    deadline = None if start.timeout is None else timestamp + start.timeout
    run = RunState(start.run_id, start, timestamp, start.limits, deadline, depth, start.agent)
    if family is None or not depth:
        return Family(run, {run.id: run})
    family.runs[run.id] = run
    parent = family.runs[start.parent_id or ""]
    run.doubts = parent.doubts | parent.steps[start.parent_step or ""].doubts
    return family


def apply(family: Family, run: RunState, step: StepState | None, fact: ev.Fact, timestamp: float) -> None:
    """Apply any later event."""
    run.seq += 1
    APPLY[type(fact)](family, run, step, fact, timestamp)


def fold(lines: Iterable[Line]) -> Iterator[Family]:
    """The families that whole journals describe. A child's journal comes after its parent's."""
    family: Family | None = None
    for seq, timestamp, step_id, fact in lines:
        if type(fact) is ev.RunStart:
            if family is not None and fact.parent_id is None:
                yield family
            family = begin(family, fact, timestamp)
            run = family.runs[fact.run_id]
        elif family is None or seq != run.seq + 1:
            raise StoreError(f"a journal has a gap before event {seq}", code="unreadable_journal")
        else:
            apply(family, run, None if step_id is None else run.steps[step_id], fact, timestamp)
    if family is not None:
        yield family


def _transition(family: Family, run: RunState, step: StepState, fact: ev.Transition, timestamp: float) -> None:
    scope = fact.scope
    current = step.phase if scope == "loop" else step.status if scope == "step" else run.status
    if fact.previous != current or fact.status not in TRANSITIONS[scope][current]:
        raise StoreError(f"a {scope} cannot go from {current} to {fact.status}", code="unreadable_journal")
    if scope == "loop":
        loop.move(run, step, fact)
    elif scope == "step":
        steps.move(family, run, step, fact, timestamp)
    else:
        if run.status == "paused":  # time spent waiting for a person is not the step's
            for active in run.active.values():
                steps.start_clock(active, timestamp)
        run.status, run.reason = fact.status, fact.reason


def _history(family: Family, run: RunState, step: None, fact: ev.History, timestamp: float) -> None:
    run.imported = fact.messages


def _briefing(family: Family, run: RunState, step: None, fact: ev.Briefing, timestamp: float) -> None:
    run.briefings = {**run.briefings, fact.agent: fact}


def _halt(family: Family, run: RunState, step: None, fact: ev.Halt, timestamp: float) -> None:
    family.halt = fact.reason


def _resumed(family: Family, run: RunState, step: None, fact: ev.Resumed, timestamp: float) -> None:
    if run is family.root:
        family.halt, family.stalls = None, 0
    run.limits = run.limits.model_copy(update=fact.model_dump(exclude={"by"}, exclude_none=True))


def _retried(family: Family, run: RunState, step: None, fact: ev.Retried, timestamp: float) -> None:
    if run is family.root:
        family.halt, family.stalls = None, 0
    run.end = run.stopping = run.drafting = None
    run.allowance_from = run.model_calls
    if run is family.root:  # someone has looked at it
        run.doubts = family.doubts
    if run.start.timeout is not None:
        run.deadline = timestamp + run.start.timeout
    steps.retry(run)


def _recovered(family: Family, run: RunState, step: None, fact: ev.Recovered, timestamp: float) -> None:
    family.stalls += 1


def _stop(family: Family, run: RunState, step: None, fact: ev.Stop, timestamp: float) -> None:
    run.stopping = fact.reason


def _end(family: Family, run: RunState, step: None, fact: ev.RunEnd, timestamp: float) -> None:
    run.end = fact


APPLY: dict[type[ev.Fact], Callable[[Family, RunState, Any, Any, float], None]] = {
    ev.Transition: _transition,
    ev.History: _history,
    ev.Briefing: _briefing,
    ev.Halt: _halt,
    ev.Resumed: _resumed,
    ev.Retried: _retried,
    ev.Recovered: _recovered,
    ev.Stop: _stop,
    ev.RunEnd: _end,
    ev.PlanPrompt: steps.prompt,
    ev.PlanMade: steps.made,
    ev.Setback: steps.setback,
    ev.StepFailed: steps.failed,
    ev.Observation: steps.observation,
    ev.ContextEdit: loop.context_edit,
    ev.ModelRequest: loop.request,
    ev.ModelResponse: loop.response,
    ev.ModelFailed: loop.failed,
    ev.Feedback: loop.feedback,
    ev.ToolHeld: calls.held,
    ev.Decided: calls.decided,
    ev.ToolStarted: calls.started,
    ev.ToolProgress: calls.progress,
    ev.ToolRetry: calls.retry,
    ev.ToolDeferred: calls.deferred,
    ev.ToolResult: calls.result,
    ev.ToolResolved: calls.resolved,
}
