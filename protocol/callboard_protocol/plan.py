"""A plan is data: a DAG of steps that is checked before it runs."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema

from .base import Frozen
from .codec import clean, json_in, plain

MAX_PLAN_STEPS = 10_000
MAX_PROBLEMS = 20
RUN_INPUT = "input"
_STEP_ID = re.compile(r"[^\s.#$\x00][^.#\x00\n]{0,127}")

Plain = Annotated[Any, BeforeValidator(plain)]
Text = Annotated[str, BeforeValidator(lambda value: clean(value) if isinstance(value, str) else value)]
# Steps may be given the tool or agent itself, and keep its name.
Name = Annotated[Text, BeforeValidator(lambda value: getattr(value, "name", getattr(value, "__name__", value)))]


def check_name(check: str | Callable[[Any], Any]) -> str:
    if isinstance(check, str):
        return check
    return f"{check.__module__}:{getattr(check, '__qualname__', type(check).__qualname__)}"


class Check(Frozen):
    """A verdict on a result, kept apart from whether it was produced. True only if it passed."""

    passed: bool
    reason: Text = ""

    def __bool__(self) -> bool:
        return self.passed


class Step(Frozen):
    model_config = ConfigDict(extra="forbid")

    id: Text
    type: Literal["tool", "llm", "agent"]
    dependencies: list[Text] = Field(default_factory=list)
    tool: Name | None = None
    agent: Name | None = None
    input: Plain = None
    """A tool's arguments, or a prompt. A value `{"$ref": "step_id.field"}` reads a dependency's output."""
    retries: int = Field(default=0, ge=0, le=10)
    timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    check: (
        Annotated[str | Callable[[Any], Any], PlainSerializer(check_name), WithJsonSchema({"type": "string"})] | None
    ) = None
    """A function of the output. The Planner keeps it, and only its name is sent and stored."""


class Plan(Frozen):
    model_config = ConfigDict(extra="forbid")

    goal: Text = ""
    steps: list[Step]
    intent: Text | None = None
    entities: Annotated[dict[str, Any], BeforeValidator(plain)] = Field(default_factory=dict)


class PlanChanges(Frozen):
    """What became of each step id between two versions."""

    kept: tuple[str, ...] = ()
    replaced: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()


ANSWER = "answer"
ONE_STEP = Plan(steps=[Step(id=ANSWER, type="llm")])


def plan_problems(
    plan: Plan, tools: Collection[str] | None, agents: Collection[str] | None, completed: Collection[str] = ()
) -> list[str]:
    """Why `plan` cannot run; empty if it can. None for `tools` or `agents` accepts any name."""
    if not 0 < len(plan.steps) <= MAX_PLAN_STEPS:
        return [f"a plan has from 1 to {MAX_PLAN_STEPS} steps, and this one has {len(plan.steps)}"]
    counts = Counter(step.id for step in plan.steps)
    known = {*counts, *completed}
    problems = [f"duplicate step id {step_id!r}" for step_id, count in counts.items() if count > 1]
    for step in plan.steps:
        problems += (f"step {step.id!r} {fault}" for fault in _step_faults(step, known, tools, agents))
    try:
        TopologicalSorter({step.id: step.dependencies for step in plan.steps}).prepare()
    except CycleError as error:
        problems.append("the dependencies form a cycle: " + " -> ".join(error.args[1][:MAX_PROBLEMS]))
    return problems[:MAX_PROBLEMS]


def _step_faults(
    step: Step, known: Collection[str], tools: Collection[str] | None, agents: Collection[str] | None
) -> Iterator[str]:
    if not _STEP_ID.fullmatch(step.id):
        yield "needs an id of 1 to 128 characters, without '.' or '#' and not starting with '$'"
    yield from (f"depends on unknown step {name!r}" for name in step.dependencies if name not in known)
    for kind, name, names in (("tool", step.tool, tools), ("agent", step.agent, agents)):
        if step.type != kind:
            if name is not None:
                yield f"is of type {step.type!r}, which takes no {kind}"
        elif name is None:
            yield f"names no {kind}"
        elif names is not None and name not in names:
            yield f"names unknown {kind} {name!r} (it must be in tools=; known: {', '.join(sorted(names)) or 'none'})"
    if step.type == "tool" and not isinstance(step.input, dict | None):
        yield "needs an object of arguments as its input"
    sources = {*step.dependencies, *(() if RUN_INPUT in known else (RUN_INPUT,))}
    for reference in _references(step.input):
        if not isinstance(reference, str) or reference.partition(".")[0] not in sources:
            yield f"has $ref {reference!r}, which does not start with one of its dependencies"


def _references(value: Any) -> Iterator[Any]:
    if isinstance(value, dict) and value.keys() == {"$ref"}:
        yield value["$ref"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)


def resolve_references(value: Any, outputs: Mapping[str, Any]) -> Any:
    """`value` with each `$ref` replaced. Raises `LookupError` with the reference if its field is missing."""
    if isinstance(value, list):
        return [resolve_references(item, outputs) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"$ref"}:
        return {key: resolve_references(item, outputs) for key, item in value.items()}
    found: Any = outputs
    try:
        for field in value["$ref"].split("."):
            found = json_in(found) if isinstance(found, str) else found  # a model's answer is text
            found = found[int(field)] if isinstance(found, list) else found[field]
    except (LookupError, TypeError, ValueError):
        raise LookupError(value["$ref"]) from None
    return found
