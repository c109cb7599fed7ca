"""What a journal adds up to. Only `fold` writes these; `views` gives them a JSON form.

They are accumulators, changed in place so that an event costs the same however long the run is. They refer
upwards by id, never by reference, so a finished run is freed without the cycle collector.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal

from .chat import ChatMessage, FileRef, Reply, Usage
from .errors import Failure
from .events import Briefing, Limits, ModelRequest, PlanMade, RunEnd, RunStart, ToolHeld
from .plan import Check, Step
from .transitions import RunStatus

CallStatus = Literal["proposed", "held", "started", "deferred", "ok", "error", "unknown"]
NO_DOUBTS: frozenset[str] = frozenset()
SETTLED = frozenset({"ok", "error", "unknown"})
NOTHING: Mapping[Any, Any] = MappingProxyType({})
"""For a table that most runs never use. It is replaced, not changed, so they can all share this one."""


@dataclass(slots=True, eq=False)
class CallState:
    id: str
    name: str
    arguments: dict[str, Any] | None
    run_id: str
    step_id: str
    key: str
    """The same for every attempt at one piece of work."""
    fault: Failure | None = None
    """Why it must not run at all."""
    doubted: bool = False
    """Whether it was proposed by someone for whom an earlier call to its tool had an unknown outcome."""
    status: CallStatus = "proposed"
    screened: bool = False
    """Whether `arguments` have been through the hooks."""
    hold: ToolHeld | None = None
    approved: bool | None = None
    starts: int = 0
    retried: bool = False
    not_before: float = 0
    idempotent: bool = False
    child: str | None = None
    message: ChatMessage | None = None
    result_seq: int = 0
    resolution: str | None = None


@dataclass(slots=True, eq=False)
class Context:
    """How what the model sees differs from the step's messages. Positions are those of `ContextEdit`."""

    edits: dict[int, str] = field(default_factory=dict)
    dropped: int = 0
    summary: str | None = None
    summarised: int = 0
    """Messages from here to `dropped` are still to be summarised."""
    limit: tuple[str, int] | None = None
    shared: bool = True
    revision: int = 0
    unbound: int = 0
    """The step's messages before this one were made after a prefix that has since changed."""


@dataclass(slots=True, eq=False)
class StepState:
    id: str
    run_id: str
    spec: Step
    version: int
    """The plan version that gave it this definition; 0 for a step that drafts a plan."""
    agent: str
    status: str = "pending"
    blockers: int = 0
    attempts: int = 0
    not_before: float = 0
    deadline: float | None = None
    calls: Sequence[CallState] = ()
    """Those of the current turn; a tool or agent step has one."""
    unsettled: int = 0
    output: Any = None
    shown: int | None = None
    files: tuple[FileRef, ...] = ()
    """These two are those of its call's result, for the steps that depend on it."""
    observed: bool = False
    check: Check | None = None
    accepted: bool = False
    """Whether others may use its output although its check failed."""
    error: Failure | None = None
    # The loop of an llm step:
    phase: str = "idle"
    messages: list[ChatMessage] = field(default_factory=list)
    task: int = 0
    """Where the prompt stands among `messages`."""
    context: Context | None = None
    request: ModelRequest | None = None
    """The one awaiting its reply."""
    request_seq: int = 0
    doubts: Set[str] = NO_DOUBTS
    """The tools with an unknown outcome when that request was made."""
    definition: str | None = None
    scale: float | None = None
    """The provider's count of the last request's tokens, over ours."""
    measured: int = 0
    """Our count of that request, for as long as the next one begins with it."""
    reply: Reply | None = None
    overflow: int = 0
    """Our estimate of a request that the provider has just found too long."""
    mishaps: int = 0
    """Empty replies or overflows in a row."""
    rejections: int = 0
    last_turn: Any = None
    repeats: int = 0
    handoff: str | None = None
    window: Any = None
    """Where a driver keeps what it has worked out from `messages`. The fold never reads it."""


@dataclass(slots=True, eq=False)
class RunState:
    id: str
    start: RunStart
    started_at: float
    limits: Limits
    deadline: float | None
    depth: int
    agent: str
    """The one that now has the conversation."""
    seq: int = 1
    status: str = RunStatus.QUEUED
    plans: tuple[PlanMade, ...] = ()
    steps: dict[str, StepState] = field(default_factory=dict)
    """Those of every version, so that a completed one is never forgotten."""
    dependants: Mapping[str, list[StepState]] = field(default_factory=lambda: NOTHING)
    ready: dict[str, StepState] = field(default_factory=dict)
    active: dict[str, StepState] = field(default_factory=dict)
    drafting: StepState | None = None
    setback: Failure | None = None
    final: bool = False
    briefings: Mapping[str, Briefing] = field(default_factory=lambda: NOTHING)
    imported: tuple[ChatMessage, ...] = ()
    text: str = ""
    replies: int = 0
    cut: bool = False
    doubts: Set[str] = NO_DOUBTS
    """Tools whose unknown outcome a plan or a delegation was built on. A late result does not reach those."""
    history: Context | None = None
    """How one step compacted the session's history, for later steps and runs to start from."""
    stopping: Failure | None = None
    reason: Failure | None = None
    """Why it is paused."""
    end: RunEnd | None = None
    # These count descendants too:
    model_calls: int = 0
    allowance_from: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None

    @property
    def usage(self) -> Usage:
        return Usage(
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            cached_tokens=self.cached_tokens,
            cache_write_tokens=self.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens,
            cost=self.cost,
        )

    @property
    def planned(self) -> list[StepState]:
        """The steps of the current version, as listed."""
        return [self.steps[step.id] for step in self.plans[-1].plan.steps] if self.plans else []


@dataclass(slots=True, eq=False)
class Family:
    """A root run and its descendants."""

    root: RunState
    runs: dict[str, RunState]
    calls: dict[str, CallState] = field(default_factory=dict)
    unknown: dict[str, CallState] = field(default_factory=dict)
    pins: Mapping[str, Any] = field(default_factory=lambda: NOTHING)
    halt: Failure | None = None
    stalls: int = 0
    """Recoveries since the last reply or result."""
    amended: bool = False
    """Whether a result was changed after the root had ended."""

    @property
    def doubts(self) -> Set[str]:
        return {call.name for call in self.unknown.values()} if self.unknown else NO_DOUBTS

    def lineage(self, run: RunState) -> tuple[RunState, ...]:
        """`run`, then each of its ancestors."""
        parent_id = run.start.parent_id
        return (run,) if parent_id is None else (run, *self.lineage(self.runs[parent_id]))
