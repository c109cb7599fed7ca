"""Messages to the `planner` role."""

from typing import Any

from ..base import Message, Slim
from ..chat import ToolSpec
from ..errors import Failure
from ..plan import Check, Plan
from .tools import RunInfo


class Proposal(Slim):
    """A plan, or a prompt for the model to draft one from, or why the last draft will not do."""

    plan: Plan | None = None
    final: bool = True
    """Whether there is no use in asking for another version."""
    plain: bool = False
    """Run the agent as one `llm` step, whatever `plan` says."""
    prompt: str | None = None
    problems: tuple[str, ...] = ()


class MakePlan(Message[Proposal]):
    """Ask for a plan: the first, or the next after a setback. A planner function receives this."""

    tag = "planner.make_plan"

    run: RunInfo
    input: Any
    tools: tuple[ToolSpec, ...] = ()
    version: int = 1
    previous: Plan | None = None
    reason: Failure | None = None
    observations: dict[str, Any] | None = None
    """The output of each completed step, by id."""
    draft: str | None = None
    """The model's answer to the last proposal's prompt."""


class Judge(Message[Check]):
    """Apply the check that a plan names to a step's output."""

    tag = "planner.judge"

    run: RunInfo
    check: str
    output: Any
