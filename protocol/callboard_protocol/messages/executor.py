"""Messages to the `executor` role."""

from typing import Any

from ..base import Message, Slim
from ..events import RunStart
from ..views import Outcome
from .store import Lease


class Parked(Slim):
    outcome: Outcome | None = None
    """Set if the root has ended."""
    claimable: bool = False
    """Whether the store now has a run ready to be claimed."""


class Drive(Message[Parked]):
    """Drive a claimed family until it ends or can go no further, then release it."""

    tag = "executor.drive"

    lease: Lease
    clerk: bool = False
    """Only journal its mail: call no model and no tool."""
    unread: bool = False
    """Whether mail has come since `start` was stored."""
    start: RunStart | None = None
    """Its only event, for a run just stored in a new session. This saves reading it back."""
    started_at: float = 0
    """The time of that event."""


class Nudge(Message[None]):
    """The family has mail."""

    tag = "executor.nudge"

    run_id: str


class Abandon(Message[None]):
    """Draining has taken long enough: give up on the calls under way, and release every run."""

    tag = "executor.abandon"


class Progress(Message[None]):
    tag = "executor.progress"

    root_id: str
    call_id: str
    progress: Any
