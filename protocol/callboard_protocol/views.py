"""A run's state as its users see it."""

from typing import Any

from .base import Frozen, Slim, trusted
from .chat import Usage
from .errors import Failure
from .plan import Check, PlanChanges
from .state import CallState, Family, RunState
from .transitions import RunStatus

ORDINARY_PAUSES = frozenset({"approval", "deferred", "paused"})


class OpenCall(Frozen):
    """A call that needs someone: to decide on it, or to say what came of it."""

    id: str
    name: str
    arguments: dict[str, Any]
    reason: str
    run_id: str
    """The run that made it, which may be a child of the one asked."""
    expires_at: float | None = None
    after: str | None = None
    """The id of the unknown call that it may be repeating."""


class Outcome(Slim):
    run_id: str
    session_id: str
    agent: str
    """The agent that had the conversation last."""
    started_with: str
    status: RunStatus
    output: Any = None
    text: str = ""
    error: Failure | None = None
    check: Check | None = None
    usage: Usage
    pending: tuple[OpenCall, ...] = ()
    unknown: tuple[OpenCall, ...] = ()


_outcome = trusted(Outcome)


class InputView(Frozen):
    text: Any
    intent: str | None
    entities: dict[str, Any]


class StepView(Frozen):
    id: str
    type: str
    dependencies: list[str]
    tool: str | None
    agent: str | None
    input: Any
    status: str
    phase: str | None
    attempts: int
    check: Check | None
    error: Failure | None


class PlanView(Frozen):
    goal: str
    version: int
    reason: Failure | None
    changes: PlanChanges | None
    steps: list[StepView]


class RunDocument(Frozen):
    """The whole run at one `seq`."""

    id: str
    session_id: str
    user_id: str | None
    parent_id: str | None
    agent: str
    seq: int
    status: RunStatus
    input: InputView
    plan: PlanView | None
    current_steps: list[str]
    observations: dict[str, Any]
    output: Any
    error: Failure | None
    check: Check | None
    usage: Usage
    pending: tuple[OpenCall, ...]
    unknown: tuple[OpenCall, ...]
    children: list[str]


def outcome(family: Family, run: RunState) -> Outcome:
    pending: list[OpenCall] = []
    unknown: list[OpenCall] = []
    for call in family.calls.values():
        if call.status in ("held", "deferred", "unknown") and run in family.lineage(family.runs[call.run_id]):
            (unknown if call.status == "unknown" else pending).append(_open_call(call))
    end = run.end
    unusual = run.reason if run.reason is not None and run.reason.code not in ORDINARY_PAUSES else None
    return _outcome(
        run_id=run.id,
        session_id=run.start.session_id,
        agent=run.agent,
        started_with=run.start.agent,
        status=RunStatus(run.status),
        output=end.output if end else None,
        text=run.text,
        error=end.error if end else unusual,
        check=end.check if end else None,
        usage=run.usage,
        pending=tuple(pending),
        unknown=tuple(unknown),
    )


def document(family: Family, run: RunState) -> RunDocument:
    summary = outcome(family, run)
    plans = [made.plan for made in reversed(run.plans)]
    return RunDocument(
        id=run.id,
        user_id=run.start.user_id,
        parent_id=run.start.parent_id,
        seq=run.seq,
        input=InputView(
            text=run.start.input,
            intent=next((plan.intent for plan in plans if plan.intent), None),
            entities=next((plan.entities for plan in plans if plan.entities), {}),
        ),
        plan=_plan_view(run) if plans else None,
        current_steps=[step.id for step in run.active.values() if step.version],
        observations={step.id: step.output for step in run.steps.values() if step.version and step.observed},
        children=[member.id for member in family.runs.values() if member.start.parent_id == run.id],
        **{name: value for name, value in summary if name in RunDocument.model_fields},
    )


def _plan_view(run: RunState) -> PlanView:
    made = run.plans[-1]
    steps = [
        StepView(
            **step.spec.model_dump(include={"id", "type", "dependencies", "tool", "agent", "input"}),
            status=step.status,
            phase=step.phase if step.spec.type == "llm" else None,
            attempts=step.attempts,
            check=step.check,
            error=step.error,
        )
        for step in run.planned
    ]
    return PlanView(goal=made.plan.goal, version=made.version, reason=made.reason, changes=made.changes, steps=steps)


def _open_call(call: CallState) -> OpenCall:
    hold = call.hold if call.status == "held" else None
    return OpenCall(
        id=call.id,
        name=call.name,
        arguments=call.arguments or {},
        reason=hold.reason if hold else call.status,
        run_id=call.run_id,
        expires_at=hold.expires_at if hold else None,
        after=hold.after if hold else None,
    )
