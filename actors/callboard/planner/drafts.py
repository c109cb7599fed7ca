"""Having the model draft a plan: what it is asked, and how its answer is read."""

from typing import Any

from pydantic import ValidationError

from callboard_protocol.codec import as_text, dumps, json_in
from callboard_protocol.messages.planner import MakePlan, Proposal
from callboard_protocol.plan import MAX_PROBLEMS, Plan, plan_problems
from callboard_protocol.wording import READ_RESULT

from .checks import NOT_EMPTY

MAX_DRAFTED_STEPS = 200
OBSERVATION_CHARS = 2_000

FORMAT = f"""\
Plan how to do the task below. Do not do it yet. Answer with one JSON object and nothing else:

{{"goal": "...", "intent": "what the user wants, in a few words", "entities": {{"name": "value from the task"}},
 "steps": [{{"id": "...", "type": "tool", "tool": "...", "input": {{}}, "dependencies": []}}]}}

- A step's type is "tool" (give "tool", and its arguments as "input"), "agent" (give "agent", and its task as \
"input") or "llm" (you, with "input" as the prompt).
- "dependencies" lists the ids that must finish first. Steps that do not depend on each other run at once.
- "llm" and "agent" steps are shown their dependencies' outputs. In a tool's arguments, \
{{"$ref": "step_id.field"}} stands for a field of a dependency's output.
- Add "check": "{NOT_EMPTY}" to a step whose output is of no use when empty.
- The output of the last step listed is the answer. Use as few steps as will do."""

REVISION = """\
Write the whole next version. List a completed step unchanged to reuse its output: it will not run again. \
Change or leave out the step that went wrong. To do a completed step differently, give it a new id."""


def prompt(request: MakePlan) -> str:
    tools, agents = _offered(request)
    parts = [
        FORMAT,
        "Tools:\n" + _lines(tools),
        "Agents:\n" + _lines(agents),
        f"Task:\n{as_text(request.input)}",
    ]
    if request.previous is not None:
        outputs = {key: as_text(value)[:OBSERVATION_CHARS] for key, value in (request.observations or {}).items()}
        parts += [
            f"Your last plan:\n{request.previous.model_dump_json(exclude_defaults=True)}",
            f"Outputs of its completed steps:\n{dumps(outputs)}",
            f"What went wrong:\n{request.reason}",
            REVISION,
        ]
    return "\n\n".join(parts)


def read(request: MakePlan, final: bool) -> Proposal:
    try:
        plan = Plan.model_validate(json_in(request.draft or ""))
    except ValidationError as error:
        faults = error.errors()[:MAX_PROBLEMS]
        return Proposal(problems=tuple(f"{'.'.join(map(str, f['loc'])) or 'plan'}: {f['msg']}" for f in faults))
    except ValueError as error:
        return Proposal(problems=(f"it is not JSON: {error}",))
    if len(plan.steps) > MAX_DRAFTED_STEPS:
        return Proposal(problems=(f"a plan may have at most {MAX_DRAFTED_STEPS} steps",))
    # A model may use only what it was offered: not any agent of the runtime, nor any function as a check.
    problems = plan_problems(plan, *_offered(request), request.observations or ())
    own = {step.check for step in request.previous.steps} if request.previous else set()
    problems += (f"step {s.id!r} has an unknown check" for s in plan.steps if s.check not in {None, NOT_EMPTY, *own})
    return Proposal(problems=tuple(problems)) if problems else Proposal(plan=plan, final=final)


def _offered(request: MakePlan) -> tuple[dict[str, Any], dict[str, Any]]:
    tools: dict[str, Any] = {}
    agents: dict[str, Any] = {}
    for spec in request.tools:
        if spec.agent is None and spec.name != READ_RESULT:
            tools[spec.name] = {"description": spec.description, "parameters": spec.parameters}
        elif spec.agent is not None and not spec.handoff:
            agents[spec.agent] = {"description": spec.description}
    return tools, agents


def _lines(offered: dict[str, Any]) -> str:
    return "\n".join(dumps({"name": name, **details}) for name, details in offered.items()) or "none"
