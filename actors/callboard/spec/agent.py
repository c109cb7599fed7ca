"""Defining agents."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, Literal

from pydantic import PydanticUserError, TypeAdapter
from typing_extensions import TypeVar

from callboard_protocol.codec import clean, dumps, plain
from callboard_protocol.errors import Invalid
from callboard_protocol.events import Limits
from callboard_protocol.messages.planner import MakePlan
from callboard_protocol.plan import Plan, plan_problems

from . import hooks as hook_points
from .checks import checked_name, require_caps, require_whole
from .compaction import ShrinkResults, Strategy, Summarise
from .hooks import RunContext
from .model import Model
from .signature import Untitled
from .tool import Tool, tool

T = TypeVar("T", default=str)
Planner = Plan | Callable[[MakePlan], Any] | Literal["llm"]


class ToolSource:
    """Something in `tools=` whose tools are known only once a runtime is open."""


class Agent(Generic[T]):
    """A model with instructions and tools. It holds no state, so one agent serves any number of runs.

    Args:
        model: A model, or several to fall back through in order. An agent that only runs tools needs none.
        instructions: The system prompt, or a function of the `RunContext` that is called once a run.
        description: What another agent is told this one is for.
        tools: Functions, `Tool`s, tool sources, and agents to call as child runs.
        handoffs: Agents that this one may hand the conversation to.
        output: A type that the answer must fit.
        check: A function of the output, whose verdict is `Result.check`.
        planner: A fixed `Plan`, a function of the request for one, or "llm".
        hooks: `Hooks`, or a list of them.
        memory: Recall the user's memories at the start of a run, and offer the tools to keep them.
        max_steps: Model calls in a run and its descendants.
        max_replans: Plan versions after the first.
        max_repeats: Turns in a row with the same calls and results. The model is warned half-way.
        max_context_tokens: The most that one request may hold; by default the model's window less its reply.
        compaction: How to make room, in order. Dropping the oldest turns always comes last.
        max_tokens: A run pauses before a call that could take it and its descendants past this.
        max_cost: The same, in US dollars.
    """

    def __init__(
        self,
        name: str,
        model: str | Model | Sequence[str | Model] = (),
        *,
        instructions: str | Callable[[RunContext], Any] = "",
        description: str = "",
        tools: Iterable["Tool | Agent[Any] | ToolSource | Callable[..., Any]"] = (),
        handoffs: Iterable["Agent[Any] | str"] = (),
        output: type[T] | None = None,
        check: Callable[[T], Any] | None = None,
        planner: Planner | None = None,
        hooks: object = None,
        memory: bool = False,
        max_steps: int = 25,
        max_replans: int = 3,
        max_repeats: int | None = 8,
        max_context_tokens: int | None = None,
        compaction: Sequence[Strategy] = (ShrinkResults(), Summarise()),
        max_tokens: int | None = None,
        max_cost: float | None = None,
    ) -> None:
        self.name = checked_name(name, "an agent's name")
        owner = f"agent {name!r}"
        require_whole(owner, max_steps=max_steps)
        require_whole(owner, optional=True, max_repeats=max_repeats, max_context_tokens=max_context_tokens)
        require_caps(owner, max_tokens, max_cost)
        self.limits = Limits(max_steps=max_steps, max_repeats=max_repeats, max_tokens=max_tokens, max_cost=max_cost)
        models = [model] if isinstance(model, str | Model) else model or ()
        self.models = tuple(Model(one) if isinstance(one, str) else one for one in models)
        self.instructions = instructions if callable(instructions) else clean(instructions or "")
        self.description = clean(description)
        self.tools = [one if isinstance(one, Tool | Agent | ToolSource) else tool(one) for one in tools]
        self.handoffs = list(handoffs)
        self.output: Any = None if output is str else output
        self.check: Callable[[Any], Any] | None = check
        self.planner, self.memory = planner, memory
        self.hooks = hook_points.collect(hooks)
        self.max_replans, self.max_context_tokens = max_replans, max_context_tokens
        self.compaction = tuple(compaction)
        self._validate()

    @cached_property
    def output_adapter(self) -> TypeAdapter[T]:
        return TypeAdapter(self.output)

    @cached_property
    def output_schema(self) -> dict[str, Any] | None:
        return None if self.output is None else self.output_adapter.json_schema(schema_generator=Untitled)

    def typed(self, output: Any) -> T:
        """A stored output as the caller's own copy, of the agent's type."""
        copy: T = plain(output) if self.output is None else self.output_adapter.validate_json(dumps(output))
        return copy

    def replace(self, **changes: Any) -> "Agent[T]":
        """A copy with some of the constructor's arguments changed."""
        same = "name instructions description tools handoffs output check planner memory max_replans"
        arguments = {name: getattr(self, name) for name in [*same.split(), "max_context_tokens", "compaction"]}
        hooks = [hook_points.Hooks(**{point: hook}) for point, some in self.hooks.items() for hook in some]
        return Agent(**{**arguments, **dict(self.limits), "model": self.models, "hooks": hooks, **changes})

    def _validate(self) -> None:
        if not (self.planner in (None, "llm") or isinstance(self.planner, Plan) or callable(self.planner)):
            raise Invalid(f"the planner of agent {self.name!r} must be a Plan, a function or 'llm'")
        if isinstance(self.planner, Plan) and (problems := plan_problems(self.planner, None, None)):
            raise Invalid(f"the plan of agent {self.name!r} cannot run: {'; '.join(problems)}")
        try:
            _ = self.output_schema
        except PydanticUserError as error:
            raise Invalid(f"the output of agent {self.name!r} is a type that JSON cannot express") from error

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"


def gather(agents: Iterable[Agent[Any]]) -> Mapping[str, Agent[Any]]:
    """By name, these agents and every other that they can call or hand off to."""
    found: dict[str, Agent[Any]] = {}
    waiting = list(agents)
    for agent in waiting:
        if not isinstance(agent, Agent):
            raise Invalid(f"{agent!r:.60} is not an Agent")
        if agent.name not in found:
            found[agent.name] = agent
            waiting += (other for other in (*agent.tools, *agent.handoffs) if isinstance(other, Agent))
        elif found[agent.name] is not agent:
            raise Invalid(f"two different agents are named {agent.name!r}")
    return found
