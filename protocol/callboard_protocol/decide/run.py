"""What a run does next: plan, start steps, end."""

from itertools import islice
from typing import Any

from .. import events as ev
from ..errors import Failure
from ..fold.calls import RECOVERED
from ..plan import Check
from ..state import Family, RunState
from ..transitions import RunStatus
from .actions import Action, Do, Record, move
from .step import unanswered

MAX_ACTIVE_STEPS = 256
MAX_STALLS = 3
STALLED = Failure(
    code="crash_loop",
    message=f"the run was recovered {MAX_STALLS} times without progress; fix what kills it, then resume it",
)


def next_for_run(family: Family, run: RunState, now: float) -> list[Action]:
    if run.end is not None:
        return []
    if run.stopping is not None:
        return [] if run.active else _fail(run, run.stopping)
    if run.deadline is None:
        return _proceed(family, run)
    if now >= run.deadline:
        late = Failure(code="timeout", message=f"the run passed its deadline of {run.start.timeout:g} s")
        return [Record(run, None, ev.Stop(reason=late))]
    return [Do("alarm", run, at=run.deadline), *_proceed(family, run)]


def _proceed(family: Family, run: RunState) -> list[Action]:
    if run.status != "running" or family.halt is not None:
        return []
    if not run.final and (run.setback is not None or not run.plans):
        return [] if run.active else _plan(run)
    if run.ready:
        steps = islice(run.ready.values(), max(0, MAX_ACTIVE_STEPS - len(run.active)))
        return [move(run, step, "step", "running") for step in steps]
    if run.active:
        return []
    if run.setback is not None and (not run.plans or any(step.status != "completed" for step in run.planned)):
        return _fail(run, run.setback)
    return [Do("judge", run)]


def _plan(run: RunState) -> list[Action]:
    draft = run.drafting
    if draft is None:
        return [Do("plan", run)]
    if draft.error is not None:
        return [Record(run, None, ev.Setback(reason=draft.error, final=True))]
    return [move(run, draft, "step", "running")]


def finish(run: RunState, output: Any, check: Check | None) -> list[Record]:
    """Every step has completed. End the run, unless it failed its check and can be replanned."""
    if check is None:
        check = run.planned[-1].check
    elif not check.passed and not run.final:
        failure = Failure(code="check_failed", message=f"the answer failed its check: {check.reason}")
        return [Record(run, None, ev.Setback(reason=failure))]
    if run.setback is not None and run.setback.code == "check_failed" and (check is None or check.passed):
        check = Check(passed=False, reason=run.setback.message)
    end = ev.RunEnd(status=RunStatus.COMPLETED, output=output, check=check)
    return [move(run, None, "run", "completed"), Record(run, None, end)]


def _fail(run: RunState, error: Failure) -> list[Action]:
    status = RunStatus.CANCELLED if run.stopping and error.code == "cancelled" else RunStatus.FAILED
    skips = [move(run, step, "step", "skipped") for step in run.planned if step.status == "pending"]
    return [
        *skips,
        move(run, None, "run", status.value),
        Record(run, None, ev.RunEnd(status=status, error=error)),
    ]


def restart_steps(run: RunState) -> list[Record]:
    """After a new plan or a retry, the steps that failed or were skipped get another go."""
    return [move(run, step, "step", "pending") for step in run.planned if step.status in ("failed", "skipped")]


def recover(family: Family, crashed: bool) -> list[Record]:
    """Account for the calls that the last owner started and never settled."""
    records = []
    if crashed and family.root.status == "running":
        records.append(Record(family.root, None, ev.Recovered()))
        if family.stalls >= MAX_STALLS and family.halt is None:
            records.append(Record(family.root, None, ev.Halt(reason=STALLED)))
    for call in family.calls.values():
        if call.status == "started" and call.child is None:
            run = family.runs[call.run_id]
            fact = unanswered(call, RECOVERED, "the process stopped while it was running", retry=True)
            records.append(Record(run, run.steps[call.step_id], fact))
    return records


def park(family: Family) -> list[Record]:
    """Nothing can move until someone acts, so pause every run that has not ended."""
    reason = family.halt or _waiting_for(family)
    live = (run for run in family.runs.values() if run.status in ("queued", "running"))
    return [move(run, None, "run", "paused", reason) for run in live]


def _waiting_for(family: Family) -> Failure:
    holds = [call.hold for call in family.calls.values() if call.status == "held" and call.hold]
    if not holds:
        return Failure(code="deferred", message="waiting for a deferred result")
    hold = next((hold for hold in holds if hold.reason != "approval"), holds[0])
    why = {
        "approval": "it is waiting for approval",
        "unknown_outcome": f"the outcome of {hold.after or 'an earlier call'} was unknown, so it needs approval",
        "tool_changed": "the tool's parameters changed after it was proposed, so it needs approval again",
        "tool_missing": "the agent no longer has that tool",
    }
    return Failure(code=hold.reason, message=f"call {hold.call_id} to {hold.name}: {why[hold.reason]}")
