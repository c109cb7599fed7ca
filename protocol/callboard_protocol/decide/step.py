"""What a running step does next."""

from .. import events as ev
from .. import wording
from ..chat import Reply
from ..codec import dumps
from ..errors import Failure
from ..fold.calls import RECOVERED
from ..state import SETTLED, CallState, Family, RunState, StepState
from .actions import Action, Do, Record, move

MAX_PARALLEL_CALLS = 64
MAX_EMPTY_REPLIES = 3
FINAL_CODES = frozenset({"child_cancelled", "max_steps", "blocked", "rejected", "denied", "bad_reference"})
"""Failures that a step's own retries must not go round."""


def next_for_step(family: Family, run: RunState, step: StepState, now: float) -> list[Action]:
    if step.status != "running":
        return []
    if run.stopping is not None:
        return _abort(family, run, step, run.stopping)
    if step.deadline is None:
        return _proceed(family, run, step, now)
    if run.status == "paused":
        return _settle_calls(family, run, step, now)
    if now >= step.deadline and not step.observed:
        late = Failure(code="timeout", message=f"it took longer than {step.spec.timeout:g} s")
        return _abort(family, run, step, late)
    return [Do("alarm", run, step, at=step.deadline), *_proceed(family, run, step, now)]


def _proceed(family: Family, run: RunState, step: StepState, now: float) -> list[Action]:
    phase = step.phase
    if step.not_before > now:
        return [Do("sleep", run, step, at=step.not_before)]
    if step.error is not None:
        return _fail(run, step, step.error)
    if phase == "reasoning":
        return _answered(run, step, step.reply) if step.reply is not None else _ask(family, run, step)
    if step.unsettled:
        return _settle_calls(family, run, step, now)
    if phase == "executing_tools":
        return [move(run, step, "loop", "observing")]
    if step.observed:
        return [move(run, step, "step", "completed")]
    if step.spec.type == "llm":
        return [move(run, step, "loop", "reasoning")]
    fault = step.calls[0].fault
    return [Do("review", run, step)] if fault is None else _fail(run, step, fault)


def _ask(family: Family, run: RunState, step: StepState) -> list[Action]:
    if step.request is None:
        for member in family.lineage(run):
            if _allowance(member) < 1:
                spent = f"agent {member.start.agent!r} used all {member.limits.max_steps} of its model calls"
                return _fail(run, step, Failure(code="max_steps", message=spent))
        if run.limits.max_repeats is not None and step.repeats >= run.limits.max_repeats:
            stuck = f"the model repeated the same call, with the same result, {step.repeats} times"
            return _fail(run, step, Failure(code="repeating", message=stuck))
    return [Do("model", run, step)]


def calls_left(family: Family, run: RunState) -> int:
    return min(map(_allowance, family.lineage(run)))


def _allowance(run: RunState) -> int:
    return run.limits.max_steps + run.allowance_from - run.model_calls


def _answered(run: RunState, step: StepState, reply: Reply) -> list[Action]:
    if reply.calls:
        return [move(run, step, "loop", "executing_tools")]
    if step.observed:
        return [move(run, step, "loop", "done")]
    if reply.finish == "length":
        cut = "the answer was cut off by the model's output token limit (finish reason: length)"
        return _fail(run, step, Failure(code="output_limit", message=cut))
    if reply.finish == "refusal":
        refused = f"the model refused, or a content filter blocked it: {reply.refusal or 'no reason given'}"
        return _fail(run, step, Failure(code="refusal", message=refused))
    if not step.mishaps:
        return [Do("review", run, step)]
    empty = Failure(code="empty_reply", message="the model's reply had no text and no calls")
    if step.mishaps < MAX_EMPTY_REPLIES:
        return [move(run, step, "loop", "error", empty)]
    return _fail(run, step, empty)


def _settle_calls(family: Family, run: RunState, step: StepState, now: float) -> list[Action]:
    actions: list[Action] = []
    busy = 0
    for call in step.calls:
        if call.status == "proposed":
            if call.fault is not None:
                actions.append(Record(run, step, _error(call, call.fault.code, call.fault.message)))
            elif call.not_before > now:
                actions.append(Do("sleep", run, step, call, call.not_before))
            else:
                actions.append(Do("call", run, step, call))
            busy += 1
        elif call.status == "started":
            if call.child is not None and (child := family.runs[call.child]).end is not None:
                actions.append(Record(run, step, _child_result(family, call, child.end)))
            busy += 1
        elif call.status == "held" and call.hold is not None and call.hold.expires_at is not None:
            if now < call.hold.expires_at:
                actions.append(Do("alarm", run, step, call, call.hold.expires_at))
            else:
                expired = _error(call, "expired", "Nobody approved this call in time, so it did not run.")
                actions.append(Record(run, step, expired))
        if busy == MAX_PARALLEL_CALLS:
            break
    return actions


def _child_result(family: Family, call: CallState, end: ev.RunEnd) -> ev.ToolResult:
    pins = dict(family.pins) or None  # the session learns them from the root's journal alone
    if end.error is not None:
        code = "child_cancelled" if end.status == "cancelled" else end.error.code
        failed = f"agent {call.name!r} did not finish: {end.error.message}{_effects_of(family, call)}"
        return ev.ToolResult(call_id=call.id, status="error", code=code, output=failed, pins=pins)
    shown = wording.shown_of(end.output)
    return ev.ToolResult(call_id=call.id, output=end.output, shown=shown, check=end.check, pins=pins)


def _effects_of(family: Family, call: CallState) -> str:
    """What a child that failed had already done, so that nobody has it done again unawares."""
    child = family.runs[call.child or ""]
    done = [
        f"{one.name} {dumps(one.arguments)[:200]} ({one.status})"
        for one in family.calls.values()
        if one.status in ("ok", "unknown") and not (one.idempotent or one.child)
        if child in family.lineage(family.runs[one.run_id])
    ]
    return f". It had already made these calls, which must not be repeated: {'; '.join(done[-50:])}" if done else ""


def _abort(family: Family, run: RunState, step: StepState, reason: Failure) -> list[Action]:
    """Give every open call a result, so that the history stays valid, and then end the step."""
    if step.observed:
        return _proceed(family, run, step, step.not_before)
    if step.phase == "reasoning" and step.reply is not None and step.reply.calls:
        return [move(run, step, "loop", "executing_tools")]
    if not step.unsettled:
        if step.phase == "executing_tools":
            return [move(run, step, "loop", "observing")]
        return _fail(run, step, reason)
    actions: list[Action] = []
    for call in step.calls:
        if call.status in SETTLED:
            continue
        child = family.runs[call.child] if call.child is not None and call.status == "started" else None
        if child is None and call.status in ("started", "deferred"):
            actions.append(Record(run, step, unanswered(call, reason.code, reason.message, retry=False)))
        elif child is None:
            actions.append(Record(run, step, _error(call, reason.code, f"Not run: {reason.message}.")))
        elif child.end is not None:
            actions.append(Record(run, step, _child_result(family, call, child.end)))
        elif child.stopping is None:
            actions.append(Record(child, None, ev.Stop(reason=reason)))
    return actions


def _fail(run: RunState, step: StepState, error: Failure) -> list[Action]:
    if run.stopping is not None and run.stopping.code == "cancelled":
        status = "cancelled"
    elif step.attempts <= step.spec.retries and run.stopping is None and error.code not in FINAL_CODES:
        status = "pending"
    else:
        status = "failed"
    ending = move(run, step, "step", status, error)
    return [move(run, step, "loop", "error"), ending] if step.phase in ("reasoning", "observing") else [ending]


def unanswered(call: CallState, code: str, cause: str, retry: bool) -> ev.Fact:
    """The fact for a started call that gave no definite answer. This is where no side effect is repeated."""
    if not call.idempotent:
        return ev.ToolResult(call_id=call.id, status="unknown", code=code, output=wording.unknown_outcome(cause))
    if retry and (code == RECOVERED or not call.retried):
        return ev.ToolRetry(call_id=call.id, code=code)
    return _error(call, code, f"The call gave no answer: {cause}.")


def _error(call: CallState, code: str, text: str) -> ev.ToolResult:
    return ev.ToolResult(call_id=call.id, status="error", code=code, output=text)
