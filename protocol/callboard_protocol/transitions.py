"""The legal moves of a run, a step and an `llm` step's loop. The fold rejects every other."""

from enum import StrEnum
from typing import Literal


class RunStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


ENDED = frozenset({RunStatus.COMPLETED, RunStatus.FAILED, RunStatus.CANCELLED})

Scope = Literal["run", "step", "loop"]

TRANSITIONS: dict[Scope, dict[str, tuple[str, ...]]] = {
    "run": {
        "queued": ("running", "paused", "failed", "cancelled"),
        "running": ("paused", "completed", "failed", "cancelled"),
        "paused": ("queued", "failed", "cancelled"),
        "completed": (),
        "failed": ("queued",),
        "cancelled": (),
    },
    "step": {
        "pending": ("running", "skipped"),
        "running": ("pending", "completed", "failed", "cancelled"),
        "completed": (),
        "failed": ("pending",),
        "skipped": ("pending",),
        "cancelled": (),
    },
    "loop": {
        "idle": ("reasoning",),
        "reasoning": ("executing_tools", "observing", "done", "error"),
        "executing_tools": ("observing",),
        "observing": ("reasoning", "done", "error"),
        "error": ("reasoning",),
        "done": (),
    },
}
