"""What a tool can know and do beyond its arguments."""

import asyncio
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic

from typing_extensions import TypeVar

from callboard_protocol.codec import as_text, clean, digest, dumps, plain
from callboard_protocol.messages.executor import Progress
from callboard_protocol.messages.tools import CheckCall, RunTool

from ..kernel import System

Deps = TypeVar("Deps", default=Any)

MAX_NOTE_CHARS = 4_000
UNTHROTTLED_REPORTS = 100


class ToolContext(Generic[Deps]):
    """A parameter of this type is filled in by the runtime and hidden from the model."""

    def __init__(self, call: CheckCall | RunTool, deps: Deps, system: System) -> None:
        self.run_id = call.run.run_id
        self.session_id = call.run.session_id
        self.user_id = call.run.user_id
        self.call_id = call.call_id
        self.deps = deps
        self.call = call
        self.system = system
        self.pins: dict[str, Any] = {}
        self._loop = asyncio.get_running_loop()
        self._reports = 0
        self._reported_at = 0.0

    @cached_property
    def context(self) -> Any:
        """A copy of the JSON given to `start`."""
        return plain(self.call.run.context)

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at this call, in any process, and different for every other call."""
        return digest(dumps([self.session_id, self.run_id, self.call.key]))

    def pin(self, key: str, value: Any) -> None:
        """Keep a fact in front of the model for the rest of the session. It is stored with the result."""
        self.pins[clean(str(key))] = note(value)

    def progress(self, value: Any) -> None:
        """Journal a `tool_progress` event. After the first hundred, at most one a second is kept."""
        self._reports += 1
        if self._reports <= UNTHROTTLED_REPORTS or time.monotonic() >= self._reported_at + 1:
            self._reported_at = time.monotonic()
            message = Progress(root_id=self.call.run.root_id, call_id=self.call_id, progress=note(value))
            self._loop.call_soon_threadsafe(self.system.tell, "executor", message)


@dataclass(frozen=True)
class Deferred:
    """Return this from a tool that has handed its work off. The run waits, holding nothing, for `resolve`."""

    note: Any = None


def note(value: Any) -> Any:
    """Too long a value is cut, not refused: an exception here would hide that the tool has done its work."""
    text = as_text(value := plain(value))
    return value if len(text) <= MAX_NOTE_CHARS else f"{text[:MAX_NOTE_CHARS]} [cut]"
