"""What a command means for a run. The asker and the owner both use this, so they reach the same verdict."""

from .. import events as ev
from .. import wording
from ..commands import Approve, Command, Control, Decision, Reject, Resolve, Resume
from ..errors import Conflict, Failure, NotFound
from ..fold.calls import resolution
from ..state import CallState, Family, RunState
from .actions import Record, move
from .run import restart_steps

CANCELLED = Failure(code="cancelled", message="the run was cancelled")
PAUSED = Failure(code="paused", message="the run was paused on request")
BUDGET_SPENT = "budget_exhausted"


def obey(family: Family, run: RunState, command: Command, now: float) -> list[Record]:
    """The facts that carry out a command: none if it is already in effect. Raises if it cannot be."""
    if isinstance(command, Control):
        records = _control(family, run, command)
    elif isinstance(command, Resume):
        records = _resume(family, run, command)
    else:
        records = _decide(family, run, command, now)
    if records and command.type != "pause" and not (command.type == "cancel" and run is family.root):
        paused = (member for member in family.runs.values() if member.status == "paused")
        records += (move(member, None, "run", "queued") for member in paused)
    return records


def _control(family: Family, run: RunState, command: Control) -> list[Record]:
    root = family.root
    if command.type == "cancel" and run.end is None and (run.stopping is None):
        return [Record(run, None, ev.Stop(reason=CANCELLED, by=command.by))]
    if command.type == "pause" and root.end is None and (family.halt is None or family.halt.code == BUDGET_SPENT):
        return [Record(root, None, ev.Halt(reason=PAUSED, by=command.by))]
    if command.type == "wake" and root.end is None and family.halt and family.halt.code == BUDGET_SPENT:
        return [Record(root, None, ev.Resumed())]
    if command.type == "retry":
        if run is not root:
            raise Conflict(f"run {run.id} is a child; retry its root, {root.id}")
        if run.status in ("completed", "cancelled"):
            raise Conflict(f"run {run.id} is {run.status}, and only a failed run can be retried")
        if run.status == "failed":
            return retry(run, command.by)
    return []


def retry(run: RunState, by: str | None = None) -> list[Record]:
    return [Record(run, None, ev.Retried(by=by)), *restart_steps(run), move(run, None, "run", "queued")]


def _resume(family: Family, run: RunState, command: Resume) -> list[Record]:
    root = family.root
    raises_limit = command.max_tokens is not None or command.max_cost is not None
    if root.end is not None or not (raises_limit or family.halt or root.status == "paused"):
        return []
    resumed = ev.Resumed(by=command.by, max_tokens=command.max_tokens, max_cost=command.max_cost)
    records = [Record(run, None, resumed)]
    return records if run is root else [*records, Record(root, None, ev.Resumed(by=command.by))]


def _decide(family: Family, asked: RunState, command: Decision, now: float) -> list[Record]:
    call = family.calls.get(command.call_id)
    if call is None or asked not in family.lineage(family.runs[call.run_id]):
        raise NotFound(f"run {asked.id} has no call {command.call_id!r}")
    run = family.runs[call.run_id]
    step = run.steps[call.step_id]
    is_open = not any(member.stopping for member in family.lineage(run))
    if call.status == "held" and call.hold is not None and call.hold.expires_at is not None:
        is_open = is_open and now < call.hold.expires_at
    facts = _resolve(call, command, is_open) if isinstance(command, Resolve) else _vote(call, command, is_open)
    return [Record(run, step, fact) for fact in facts]


def _vote(call: CallState, command: Approve | Reject, is_open: bool) -> list[ev.Fact]:
    approved = isinstance(command, Approve)
    if call.approved is approved:
        return []
    if call.status != "held" or not is_open:
        raise Conflict(f"call {call.id} is not waiting for approval: {_fate(call)}")
    decided = ev.Decided(call_id=call.id, approved=approved, by=command.by)
    if isinstance(command, Approve):
        return [decided]
    text = command.reason if command.reason.strip() else wording.REJECTED
    return [decided, ev.ToolResult(call_id=call.id, status="error", code="rejected", output=text)]


def _resolve(call: CallState, command: Resolve, is_open: bool) -> list[ev.Fact]:
    if call.resolution == resolution(command.output, command.failed):
        return []
    # A deferred result can come back before the deferral is stored, so a started call takes one too.
    waiting = is_open and call.status in ("held", "started", "deferred") and call.child is None
    if call.status != "unknown" and (command.late or not waiting):
        raise Conflict(f"call {call.id} is not waiting for a result: {_fate(call)}")
    resolved = ev.ToolResolved(
        call_id=call.id,
        status="error" if command.failed else "ok",
        code="tool_error" if command.failed else None,
        output=command.output,
        shown=wording.shown_of(command.output),
        late=command.late,
        by=command.by,
    )
    return [resolved]


def _fate(call: CallState) -> str:
    if call.resolution is not None:
        return "it was already resolved"
    if call.approved is not None:
        return f"it was already {'approved' if call.approved else 'rejected'}"
    if call.hold is not None:
        return "it expired, or its run was stopped"
    return f"its status is {call.status}"
