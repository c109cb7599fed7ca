"""The two kinds of action."""

from dataclasses import dataclass
from typing import Literal

from ..errors import Failure
from ..events import Fact, Transition
from ..journal import transition
from ..state import CallState, RunState, StepState
from ..transitions import Scope


@dataclass(slots=True)
class Record:
    run: RunState
    step: StepState | None
    fact: Fact


@dataclass(slots=True)
class Do:
    what: Literal["open", "plan", "model", "call", "review", "judge", "sleep", "alarm"]
    """`sleep` is a short wait that keeps the run live; an `alarm` lets it pause."""
    run: RunState
    step: StepState | None = None
    call: CallState | None = None
    at: float = 0


Action = Record | Do


def move(run: RunState, step: StepState | None, scope: Scope, status: str, reason: Failure | None = None) -> Record:
    previous = run.status if step is None else step.phase if scope == "loop" else step.status
    if reason is None:
        return Record(run, step, transition(scope, previous, status))
    return Record(run, step, Transition(scope=scope, previous=previous, status=status, reason=reason))
