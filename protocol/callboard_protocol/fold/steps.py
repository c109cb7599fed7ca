"""Folding plans and their steps."""

from dataclasses import replace
from typing import Any

from .. import events as ev
from .. import wording
from ..chat import FileRef, new_message
from ..codec import as_text
from ..errors import Failure
from ..plan import RUN_INPUT, Step, resolve_references
from ..state import NOTHING, CallState, Family, RunState, StepState

RETRY_BACKOFF = 0.1
MAX_RETRY_BACKOFF = 5.0


def prompt(family: Family, run: RunState, step: None, fact: ev.PlanPrompt, timestamp: float) -> None:
    spec = Step(id=f"$plan{run.seq}", type="llm")
    run.drafting = run.steps[spec.id] = StepState(spec.id, run.id, spec, 0, run.start.agent)
    _open_loop(run, run.drafting, fact.prompt)


def made(family: Family, run: RunState, step: None, fact: ev.PlanMade, timestamp: float) -> None:
    revised = bool(run.plans) and run.plans[-1].plan.steps != fact.plan.steps
    run.plans += (fact,)
    run.final, run.setback, run.drafting = fact.final, None, None
    for spec in fact.plan.steps:
        if not keeps(run, spec):
            run.steps[spec.id] = StepState(spec.id, run.id, spec, fact.version, run.start.agent)
        elif run.steps[spec.id].status != "completed":
            run.steps[spec.id].spec = spec
    for spec in fact.plan.steps if revised else ():
        for name in spec.dependencies:  # a planner that builds on a step whose check failed has accepted it
            run.steps[name].accepted |= run.steps[name].status == "completed"
    _schedule(run)


def keeps(run: RunState, spec: Step) -> bool:
    """Whether a new plan's step is one that the run already has, with whatever progress it has made."""
    old = run.steps.get(spec.id)
    if old is None:
        return False
    return _work_of(old.spec) == _work_of(spec) or (old.status == "completed" and (old.accepted or not setback_of(old)))


def _work_of(spec: Step) -> object:
    """What a step does, as opposed to how it is run and judged."""
    return spec.type, spec.tool, spec.agent, spec.input or None, spec.type == "tool" or set(spec.dependencies)


def setback(family: Family, run: RunState, step: None, fact: ev.Setback, timestamp: float) -> None:
    run.setback = run.setback or fact.reason
    run.final, run.drafting = fact.final, None


def setback_of(step: StepState) -> Failure | None:
    if step.status == "failed" and step.error is not None:
        if step.spec.input is None and step.spec.type == "llm" and not step.spec.dependencies:
            return step.error  # the step is the run's own task, so naming it would add nothing
        return Failure(code=step.error.code, message=f"step {step.id!r} failed: {step.error.message}")
    if step.status == "completed" and step.check is not None and not step.check.passed:
        return Failure(code="check_failed", message=f"step {step.id!r} failed its check: {step.check.reason}")
    return None


def retry(run: RunState) -> None:
    run.final = bool(run.plans) and run.plans[-1].final
    run.setback = None
    _schedule(run)


def observation(family: Family, run: RunState, step: StepState, fact: ev.Observation, timestamp: float) -> None:
    step.observed = True
    if fact.check is not None:
        step.check = fact.check
    if fact.parsed:
        step.output = fact.output


def failed(family: Family, run: RunState, step: StepState, fact: ev.StepFailed, timestamp: float) -> None:
    step.error = fact.error


def move(family: Family, run: RunState, step: StepState, fact: ev.Transition, timestamp: float) -> None:
    step.status, step.error = fact.status, fact.reason
    if fact.reason is not None:
        run.doubts |= family.doubts
    if run.ready.pop(step.id, None) and not run.ready:
        run.ready.clear()  # which frees its table
    run.active.pop(step.id, None)
    if step.status == "running":
        run.active[step.id] = step
        step.attempts += 1
        start_clock(step, timestamp)
        _open(family, run, step)
    elif step.status == "pending":
        if fact.previous == "running":
            step.not_before = timestamp + min(RETRY_BACKOFF * 2 ** (step.attempts - 1), MAX_RETRY_BACKOFF)
        else:
            step.attempts = 0
        step.mishaps = step.rejections = step.repeats = 0
        if not step.blockers:
            run.ready[step.id] = step
    elif step.version and (trouble := setback_of(step)):
        run.setback = run.setback or trouble
    elif step.status == "completed":
        for dependant in run.dependants.get(step.id, ()):
            dependant.blockers -= 1
            if not dependant.blockers and dependant.status == "pending":
                run.ready[dependant.id] = dependant


def start_clock(step: StepState, timestamp: float) -> None:
    # A tool step's timeout is its call's, which starts only once the call has its permit.
    timeout = None if step.spec.type == "tool" else step.spec.timeout
    step.deadline = timeout and max(timestamp, step.not_before) + timeout


def _schedule(run: RunState) -> None:
    """Work out who waits for whom."""
    dependants: dict[str, list[StepState]] = {}
    run.ready.clear()
    for step in run.planned:
        step.blockers = 0
        for name in step.spec.dependencies:
            needed = run.steps[name]
            if needed.status != "completed":
                step.blockers += 1
                dependants.setdefault(name, []).append(step)
            elif not needed.accepted and (doubt := setback_of(needed)):
                step.blockers += 1
                run.setback = run.setback or doubt
        if step.status == "pending" and not step.blockers:
            run.ready[step.id] = step
    run.dependants = dependants or NOTHING


def prompt_of(run: RunState, step: StepState, keep: int | None = None) -> str:
    """The first message of an `llm` or `agent` step, with at most `keep` characters of each dependency's output."""
    shown = {}
    for name in step.spec.dependencies:
        needed = run.steps[name]
        text = as_text(needed.output)
        limit = min(keep or len(text), needed.shown or len(text))
        shown[name] = wording.cut(text, limit, needed.calls[0].id if needed.spec.type != "llm" else None)
    return wording.step_prompt(run.start.input, _input_of(run, step), shown)


def files_of(run: RunState, step: StepState) -> tuple[FileRef, ...]:
    return (*run.start.files, *(file for name in step.spec.dependencies for file in run.steps[name].files))


def _input_of(run: RunState, step: StepState) -> Any:
    outputs = {name: run.steps[name].output for name in step.spec.dependencies}
    return resolve_references(step.spec.input, {RUN_INPUT: run.start.input, **outputs})


def _open(family: Family, run: RunState, step: StepState) -> None:
    """Give a step that starts its first message or its call. One that starts again keeps what it has."""
    spec = step.spec
    if step.messages or (step.calls and step.calls[0].status == "ok"):
        return
    try:
        given = _input_of(run, step) if spec.type == "tool" else prompt_of(run, step)
    except LookupError as missing:
        step.error = Failure(code="bad_reference", message=f"$ref {missing} names a field that is not there")
        return
    if spec.type == "llm":
        _open_loop(run, step, given)
    elif spec.type == "agent":
        _open_call(family, run, step, spec.agent or "", {"input": given})
    elif isinstance(given, dict | None):
        _open_call(family, run, step, spec.tool or "", given or {})
    else:
        step.error = wording.NOT_AN_OBJECT


def _open_loop(run: RunState, step: StepState, text: str) -> None:
    if run.history is not None:
        step.context = replace(run.history, edits=dict(run.history.edits))
    briefing = run.briefings.get(step.agent)
    if briefing is not None and briefing.recalled:
        step.messages.append(new_message(role="user", content=briefing.recalled))
        step.task = 1
    step.messages.append(new_message(role="user", content=text, files=files_of(run, step)))


def _open_call(family: Family, run: RunState, step: StepState, name: str, arguments: dict[str, Any]) -> None:
    # Ids from models never hold "#", so these cannot clash with them.
    call_id = f"{step.id}#{run.seq}" if run is family.root else f"{step.id}#{run.seq}#{run.id}"
    call = CallState(call_id, name, arguments, run.id, step.id, f"{step.id}#{step.version}")
    if step.calls:
        call.child = step.calls[0].child  # a failed child goes on from where it failed
    family.calls[call_id] = call
    step.calls, step.unsettled = [call], 1
