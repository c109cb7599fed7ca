"""Guardrails: functions that see content before it is stored, streamed, sent or acted on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from callboard_protocol.codec import plain
from callboard_protocol.errors import Blocked, CallboardError, Invalid
from callboard_protocol.messages.tools import RunInfo

from . import usercode

Hook = Callable[..., Any]
POINTS = ("on_input", "before_model", "after_model", "before_tool", "after_tool")


@dataclass(frozen=True)
class RunContext:
    """The run that a hook, an instructions function or a `deps` factory is called for."""

    run_id: str
    session_id: str
    user_id: str | None
    agent: str
    context: Any
    tool: str | None = None
    """For the two tool hooks."""

    @classmethod
    def of(cls, run: RunInfo, tool: str | None = None) -> "RunContext":
        return cls(run.run_id, run.session_id, run.user_id, run.agent, plain(run.context), tool)


@dataclass(frozen=True)
class Hooks:
    """Each hook takes a value and, optionally, the `RunContext`. It returns None to pass the value, returns a
    replacement, or raises `Blocked`. Any other exception blocks too.

    Attributes:
        on_input: The run's input. Blocking it refuses the start, and nothing is stored.
        before_model: The messages about to be sent, as `{"role", "content"}` dicts. Only content may change.
        after_model: The reply's text. Tokens are not streamed for an agent with this hook.
        before_tool: A call's arguments, before they are validated. The model is told of a block.
        after_tool: A call's result or error text. The model is told of a block.
    """

    on_input: Hook | None = None
    before_model: Hook | None = None
    after_model: Hook | None = None
    before_tool: Hook | None = None
    after_tool: Hook | None = None


def collect(hooks: object) -> dict[str, list[Hook]]:
    """By point, the hooks of one or several `Hooks`, or of any objects with methods of those names."""
    found: dict[str, list[Hook]] = {}
    for holder in hooks if isinstance(hooks, Sequence) else () if hooks is None else (hooks,):
        if not any(hasattr(holder, point) for point in POINTS):
            raise Invalid(f"{holder!r} has no hook; give Hooks(...) or an object with any of {', '.join(POINTS)}")
        for point in POINTS:
            if hook := getattr(holder, point, None):
                found.setdefault(point, []).append(hook)
    return found


async def screen(point: str, hooks: Sequence[Hook], value: Any, context: RunContext) -> Any:
    """Pass a plain value through hooks in order. Raises `Blocked`."""
    for hook in hooks:
        try:
            replacement = await usercode.call(f"the {point} hook", hook, plain(value), context)
        except CallboardError as error:
            raise Blocked(plain(str(error))) from error
        if isinstance(replacement, bool):  # a guard that says False must not pass for a replacement
            if not replacement:
                raise Blocked(f"the {point} hook refused it")
        elif replacement is not None:
            value = plain(replacement)
    return value
