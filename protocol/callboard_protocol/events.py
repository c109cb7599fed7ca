"""What a journal records. A `Fact` is an event's payload, and its tag is the event's type.

Fields left at their defaults are not stored, so changing a default changes the store format.
"""

from typing import Any, ClassVar, Literal

from pydantic import Field

from .base import Frozen, Slim
from .chat import ChatMessage, FileRef, Reply
from .errors import Failure
from .plan import Check, Plan, PlanChanges
from .transitions import RunStatus, Scope

EVENT_VERSION = 1
FACTS: dict[str, type["Fact"]] = {}


class Event(Frozen):
    """An event as readers get it. A live delta has no `seq` and is never stored."""

    run_id: str
    session_id: str
    seq: int | None
    step: str | None
    type: str
    timestamp: float
    """Seconds since the Unix epoch."""
    payload: dict[str, Any]


class Fact(Slim):
    tag: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "tag" in vars(cls):  # the twin that `trusted` makes only inherits one
            FACTS[cls.tag] = cls


class Limits(Slim):
    """Bounds on a run and its descendants together."""

    max_steps: int = 25
    max_repeats: int | None = 8
    max_tokens: int | None = None
    max_cost: float | None = None


class RunStart(Fact):
    tag = "run_start"

    run_id: str
    session_id: str
    agent: str
    input: Any = None
    files: tuple[FileRef, ...] = ()
    user_id: str | None = None
    context: Any = None
    stream: bool = False
    limits: Limits = Limits()
    budget: str | None = None
    timeout: float | None = None
    on_unknown: Literal["wait", "fail"] = "wait"
    parent_id: str | None = None
    parent_step: str | None = None
    fingerprint: str | None = None
    """A digest of the input as given, when a hook replaced it."""
    trace: dict[str, str] | None = None
    """The caller's W3C trace context."""
    rehearsal: bool = False
    """In a fork or an eval, a tool with side effects waits for approval."""


class History(Fact):
    """Messages brought into a session from elsewhere."""

    tag = "history"

    messages: tuple[ChatMessage, ...]


class Briefing(Fact):
    """What user code or memory gave an agent for this run, so that recovery need not ask again."""

    tag = "briefing"

    agent: str
    instructions: str | None = None
    recalled: str | None = None


class Transition(Fact):
    tag = "state_transition"

    scope: Scope
    previous: str
    status: str
    reason: Failure | None = None


class PlanPrompt(Fact):
    """Opens a step, outside the plan, in which the model drafts the next version."""

    tag = "plan_prompt"

    prompt: str


class PlanMade(Fact):
    tag = "plan"

    version: int
    plan: Plan
    final: bool = True
    """Whether a setback ends the run instead of leading to another version."""
    plain: bool = False
    """The one-step plan of an agent with no planner, whose whole exchange joins the session's history."""
    reason: Failure | None = None
    changes: PlanChanges | None = None


class Setback(Fact):
    """A reason to replan, or with `final` the reason why there will be no new plan."""

    tag = "setback"

    reason: Failure
    final: bool = False


class ContextEdit(Fact):
    """Changes what the model sees from now on. Positions count the session's history, then the step's."""

    tag = "context_edit"

    edits: dict[int, str] = Field(default_factory=dict)
    dropped: int = 0
    """Messages before this position are no longer sent, except the task."""
    summarise: bool = False
    cut: bool = False
    """Whether a tool's result was shortened, so that the model may want to read the original."""
    limit: tuple[str, int] | None = None
    """A model, and the token budget learnt from its refusal of a larger request."""
    shared: bool = False
    """Whether it touches only the session's history, and so holds for the run's other steps too."""


class ModelRequest(Fact):
    tag = "llm_request"

    definition: str
    """The hash under which the model's name, instructions, tools and output schema are stored."""
    messages: int
    """How many it sent of the messages that earlier events make up."""
    tokens: int
    """Our estimate, before correction."""
    doubts: tuple[str, ...] = ()
    """The tools for which the session's earlier runs had an unknown outcome."""
    summary: int | None = None
    """Set, to the token budget, when it asks for a summary of what was dropped."""


class ModelResponse(Fact):
    tag = "llm_response"

    reply: Reply


class ModelFailed(Fact):
    tag = "llm_error"

    error: Failure


class StepFailed(Fact):
    """Something other than a model or a tool, such as a hook or a budget, failed the step."""

    tag = "step_error"

    error: Failure


class Feedback(Fact):
    """An answer goes back to the model with the reasons why it cannot be used."""

    tag = "feedback"

    problem: Failure


class Observation(Fact):
    """A step's output is accepted. It is the step's last reply or result, unless `parsed`."""

    tag = "observation"

    check: Check | None = None
    parsed: bool = False
    output: Any = None


HoldReason = Literal["approval", "unknown_outcome", "tool_changed", "tool_missing"]


class ToolHeld(Fact):
    """A call waits for someone's decision."""

    tag = "tool_held"

    call_id: str
    name: str
    arguments: dict[str, Any]
    reason: HoldReason
    shape: str
    """A digest of the tool's parameters, so that an approval is not carried over to a different tool."""
    expires_at: float | None = None
    after: str | None = None
    """The call whose unknown outcome is the reason."""


class Decided(Fact):
    tag = "decision"

    call_id: str
    approved: bool
    by: str | None = None


class ToolStarted(Fact):
    """Stored before the tool runs."""

    tag = "tool_call"

    call_id: str
    name: str
    arguments: dict[str, Any]
    idempotent: bool = False
    child: str | None = None


class ToolProgress(Fact):
    tag = "tool_progress"

    call_id: str
    progress: Any


class ToolRetry(Fact):
    """An idempotent call will be started again under the same key."""

    tag = "tool_retry"

    call_id: str
    code: str


class ToolDeferred(Fact):
    """The tool has handed its work off, and `resolve` will bring the result."""

    tag = "tool_deferred"

    call_id: str
    note: Any = None


class ToolResult(Fact):
    tag = "tool_result"

    call_id: str
    status: Literal["ok", "error", "unknown"] = "ok"
    code: str | None = None
    """Why it is not `ok`."""
    output: Any = None
    shown: int | None = None
    """How many characters of the output the model gets, if not all."""
    files: tuple[FileRef, ...] = ()
    check: Check | None = None
    pins: dict[str, Any] | None = None
    handoff: str | None = None


class ToolResolved(ToolResult):
    """A result from outside: for an unknown, deferred or held call."""

    tag = "tool_resolved"

    late: bool = False
    """From the abandoned tool itself."""
    by: str | None = None


class Halt(Fact):
    """No new call starts, and the run pauses once those under way have settled."""

    tag = "halt"

    reason: Failure
    by: str | None = None


class Resumed(Fact):
    tag = "resumed"

    by: str | None = None
    max_tokens: int | None = None
    max_cost: float | None = None


class Retried(Fact):
    """A failed run goes on from where it failed, with its time and step allowances renewed."""

    tag = "retried"

    by: str | None = None


class Recovered(Fact):
    """The run's owner went away while driving it."""

    tag = "recovered"


class Stop(Fact):
    """The run is to end now: cancelled if that is the reason's code, otherwise failed."""

    tag = "stop"

    reason: Failure
    by: str | None = None


class RunEnd(Fact):
    tag = "run_end"

    status: RunStatus
    output: Any = None
    error: Failure | None = None
    check: Check | None = None
