"""What anyone may ask of a run. Commands wait in its inbox until its owner journals them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from .base import Frozen


class _Command(Frozen):
    by: str | None = None


class Approve(_Command):
    type: Literal["approve"] = "approve"
    call_id: str


class Reject(_Command):
    type: Literal["reject"] = "reject"
    call_id: str
    reason: str


class Resolve(_Command):
    type: Literal["resolve"] = "resolve"
    call_id: str
    output: Any = None
    failed: bool = False
    late: bool = False
    """From the abandoned tool itself, so it may only settle an unknown outcome."""


class Control(_Command):
    type: Literal["cancel", "pause", "retry", "wake"]
    """`wake` tells a run that what it was waiting for, its session or its budget, may be there now."""


class Resume(_Command):
    type: Literal["resume"] = "resume"
    max_tokens: int | None = None
    max_cost: float | None = None


Decision = Approve | Reject | Resolve
Command = Annotated[Approve | Reject | Resolve | Resume | Control, Field(discriminator="type")]
