"""Folding one call's life: proposed, perhaps held, started, settled."""

from typing import Any

from .. import events as ev
from .. import wording
from ..chat import new_message
from ..codec import as_text, digest, dumps
from ..errors import Failure
from ..state import SETTLED, CallState, Family, RunState, StepState
from .loop import rewrite

RETRY_BACKOFF = 0.1
RECOVERED = "recovered"


def held(family: Family, run: RunState, step: StepState, fact: ev.ToolHeld, timestamp: float) -> None:
    call = family.calls[fact.call_id]
    call.status, call.hold, call.approved = "held", fact, None
    call.arguments, call.screened = fact.arguments, True


def decided(family: Family, run: RunState, step: StepState, fact: ev.Decided, timestamp: float) -> None:
    call = family.calls[fact.call_id]
    call.status, call.approved = "proposed", fact.approved


def started(family: Family, run: RunState, step: StepState, fact: ev.ToolStarted, timestamp: float) -> None:
    call = family.calls[fact.call_id]
    call.status, call.idempotent, call.child = "started", fact.idempotent, fact.child
    call.arguments, call.screened = fact.arguments, True
    call.starts += 1


def progress(family: Family, run: RunState, step: StepState, fact: ev.ToolProgress, timestamp: float) -> None:
    """Only readers care."""


def retry(family: Family, run: RunState, step: StepState, fact: ev.ToolRetry, timestamp: float) -> None:
    call = family.calls[fact.call_id]
    call.status = "proposed"
    if fact.code != RECOVERED:  # a crash is not the tool's fault, so it does not use up its one retry
        call.retried, call.not_before = True, timestamp + RETRY_BACKOFF


def deferred(family: Family, run: RunState, step: StepState, fact: ev.ToolDeferred, timestamp: float) -> None:
    family.calls[fact.call_id].status = "deferred"
    family.stalls = 0


def result(family: Family, run: RunState, step: StepState, fact: ev.ToolResult, timestamp: float) -> None:
    call = family.calls[fact.call_id]
    if call.status not in SETTLED:
        step.unsettled -= 1
    status = call.status = fact.status
    call.result_seq = run.seq
    if status == "unknown":
        family.unknown[call.id] = call
    else:
        family.unknown.pop(call.id, None)
        family.stalls = 0
    run.cut |= fact.shown is not None
    if call.child is not None:
        run.doubts |= family.doubts
    if fact.pins:
        family.pins = {**family.pins, **fact.pins}
    if "#" not in call.id:  # proposed by a model, not by a plan
        is_rejection = call.approved is False and fact.code == "rejected"  # a tool may use that code too
        call.message = new_message(
            role="tool",
            content=fact.output if is_rejection else wording.result_text(fact),
            files=fact.files,
            call_id=call.id,
            name=call.name,
            is_error=status != "ok",
        )
        step.handoff = fact.handoff or step.handoff
    elif call in step.calls:
        step.shown, step.files = fact.shown, fact.files
        step.output, step.check = (fact.output, fact.check) if fact.status == "ok" else (None, None)
        call.fault = None if fact.status == "ok" else Failure(code=fact.code or "error", message=as_text(fact.output))


def resolved(family: Family, run: RunState, step: StepState, fact: ev.ToolResolved, timestamp: float) -> None:
    call = family.calls[fact.call_id]
    if fact.status == "ok" and step.calls and step.status != "completed":
        _supersede(step, call)
    result(family, run, step, fact, timestamp)
    if not fact.late or fact.status == "error":
        for member in family.runs.values():
            member.doubts -= {call.name}
    call.resolution = resolution(fact.output, fact.status == "error")
    for position, message in enumerate(step.messages):
        if message.call_id == call.id and call.message is not None:
            rewrite(step)
            step.messages[position] = call.message
    family.amended |= family.root.end is not None


def _supersede(step: StepState, call: CallState) -> None:
    """A step's earlier attempt turns out to have worked, so a repeat that has not run never will."""
    repeat = step.calls[0]
    if repeat is not call and repeat.key == call.key and repeat.status in ("proposed", "held", "error"):
        repeat.status, repeat.approved = "error", False
        step.calls, step.unsettled = [call], 0


def resolution(output: Any, failed: bool) -> str:
    """Tells a repeated `resolve` from a different one."""
    return digest(dumps([output, failed]))
