"""Getting plans, and accepting what steps and runs produce."""

from typing import Any

from pydantic import ValidationError

from callboard_protocol import decide
from callboard_protocol import events as ev
from callboard_protocol.base import trusted
from callboard_protocol.codec import dumps, json_in, plain
from callboard_protocol.decide import Do
from callboard_protocol.errors import Failure, Invalid
from callboard_protocol.fold.steps import keeps, setback_of
from callboard_protocol.journal import PLAIN_PLAN, constant
from callboard_protocol.messages.planner import Judge, MakePlan, Proposal
from callboard_protocol.plan import MAX_PROBLEMS, Plan, PlanChanges, plan_problems
from callboard_protocol.respell import respell
from callboard_protocol.state import RunState, StepState
from callboard_protocol.wording import READ_RESULT

from ..spec import usercode
from ..spec.agent import Agent
from .briefing import brief
from .effects import in_task
from .live import Live

MAX_REJECTIONS = 3
MAX_VERSIONS = 100
ACCEPTED = constant(ev.Observation())
_make_plan = trusted(MakePlan)


async def plan(live: Live, action: Do) -> None:
    run = action.run
    await brief(live, run, live.host.agent(run.start.agent))
    proposal = await _propose(live, run, None)
    if proposal.plain and not run.plans:
        live.record(run, None, PLAIN_PLAN)
    elif proposal.prompt is not None:
        live.record(run, None, ev.PlanPrompt(prompt=proposal.prompt))
    elif proposal.plan is None:
        raise Invalid("; ".join(proposal.problems) or "the planner gave no plan", code="invalid_plan")
    else:
        _adopt(live, run, proposal.plan, proposal)


async def review(live: Live, action: Do) -> None:
    run, step = action.run, action.step
    assert step is not None
    if not step.version:
        await _review_draft(live, run, step)
        return
    fields: dict[str, Any] = {}
    if (agent := typed_as(live, run, step)) is not None:
        try:
            fields = {"parsed": True, "output": _fitted(agent, step.output, step.spec.type != "tool")}
        except Invalid as error:
            if step.spec.type != "llm":
                raise
            _reject(live, run, step, error.failure)
            return
    if isinstance(step.spec.check, str) and (step.check is None or step.check.passed):
        judged = Judge(run=live.info(run), check=step.spec.check, output=plain(fields.get("output", step.output)))
        fields["check"] = await live.host.ask("planner", judged)
    live.record(run, step, ev.Observation(**fields) if fields else ACCEPTED)


async def judge(live: Live, action: Do) -> None:
    run = action.run
    agent, output, check = (
        live.host.agent(run.start.agent),
        run.steps[run.plans[-1].plan.steps[-1].id].output,
        None,
    )
    if agent.output is not None and run.plans[1:]:  # the last step may have completed before it was last
        output = _fitted(agent, output, isinstance(output, str))
    if agent.check is not None:
        check = await in_task(usercode.judge(agent.check, agent.typed(output)))
    if run.stopping is None:
        live.record_all(decide.finish(run, output, check))


def typed_as(live: Live, run: RunState, step: StepState) -> Agent[Any] | None:
    """The agent whose output type this step's output must fit, if any."""
    agent = live.host.agent(run.start.agent)
    return agent if agent.output is not None and step.version and step.id == run.plans[-1].plan.steps[-1].id else None


def _fitted(agent: Agent[Any], output: Any, from_model: bool) -> Any:
    """`output` as JSON that is known to fit the agent's type."""
    if from_model and isinstance(output, str):
        try:
            output = json_in(output)
        except ValueError as error:
            if (agent.output_schema or {}).get("type") != "string":
                raise Invalid(f"it is not valid JSON: {error}", code="invalid_output") from None
    output = respell(output, agent.output_schema)
    try:
        agent.output_adapter.validate_json(dumps(output))
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, f['loc'])) or 'output'}: {f['msg']}" for f in error.errors()[:MAX_PROBLEMS])
        raise Invalid("; ".join(faults), code="invalid_output") from None
    except Exception as error:
        usercode.log.exception("A validator of agent %r's output raised", agent.name)
        raise Invalid(f"its validation raised {type(error).__name__}", code="invalid_output") from None
    return output


async def _review_draft(live: Live, run: RunState, step: StepState) -> None:
    proposal = await _propose(live, run, step.output)
    if proposal.plan is None:
        _reject(live, run, step, Failure(code="invalid_plan", message="; ".join(proposal.problems)))
    else:
        live.record(run, step, ACCEPTED)
        _adopt(live, run, proposal.plan, proposal)


def _reject(live: Live, run: RunState, step: StepState, problem: Failure) -> None:
    live.record(run, step, ev.Feedback(problem=problem))
    if step.rejections >= MAX_REJECTIONS:
        message = f"the model's answer was unusable {step.rejections} times, last because {problem.message}"
        raise Invalid(message, code=problem.code)


async def _propose(live: Live, run: RunState, draft: str | None) -> Proposal:
    """Ask the planner. Whichever it is, a plan comes back from here only if it can run."""
    toolset = await live.toolset(run.start.agent)
    previous = run.plans[-1].plan if run.plans else None
    completed = {step.id: step.output for step in run.steps.values() if step.version and step.status == "completed"}
    request = _make_plan(
        run=live.info(run),
        input=run.start.input,
        tools=toolset.specs,
        version=len(run.plans) + 1,
        previous=previous,
        reason=run.setback,
        observations=completed if previous else None,
        draft=draft,
    )
    proposal = await live.host.ask("planner", request)
    if proposal.plan is None or (proposal.plain and previous is None):
        return proposal
    tools = [spec.name for spec in toolset.specs if not spec.handoff and spec.name != READ_RESULT]
    problems = plan_problems(proposal.plan, tools, live.host.agent_names, completed)
    if previous and proposal.plan.steps == previous.steps and all(step.status != "failed" for step in run.planned):
        problems.append("it is the same plan again, and a completed step never runs twice")
    elif previous and not problems and _has_nothing_new(run, proposal.plan, previous):
        problems.append("every step has completed already; to do one differently, give it a new id")
    return Proposal(problems=tuple(problems)) if problems else proposal


def _has_nothing_new(run: RunState, plan: Plan, previous: Plan) -> bool:
    done = all(keeps(run, step) and run.steps[step.id].status == "completed" for step in plan.steps)
    return done and plan.steps[-1].id == previous.steps[-1].id and not any(map(setback_of, run.planned))


def _adopt(live: Live, run: RunState, plan: Plan, proposal: Proposal) -> None:
    version = len(run.plans) + 1
    made = ev.PlanMade(
        version=version,
        plan=plan,
        final=proposal.final or version >= MAX_VERSIONS,
        reason=run.setback,
        changes=_changes(run, plan) if run.plans else None,
    )
    live.record(run, None, made)
    if version > 1:
        live.record_all(decide.restart_steps(run))


def _changes(run: RunState, plan: Plan) -> PlanChanges:
    ids = {step.id for step in plan.steps}
    return PlanChanges(
        kept=tuple(step.id for step in plan.steps if keeps(run, step)),
        replaced=tuple(step.id for step in plan.steps if step.id in run.steps and not keeps(run, step)),
        added=tuple(step.id for step in plan.steps if step.id not in run.steps),
        dropped=tuple(step.id for step in run.planned if step.id not in ids),
    )
