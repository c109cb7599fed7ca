"""A conversation with a model, in no provider's dialect."""

import json
import re
from functools import cached_property
from typing import Any, ClassVar, Literal

from .base import Frozen, Slim, trusted
from .codec import MAX_DEPTH, clean, digest, loads, plain

_EXPONENT = re.compile(r"\d[eE]").search

Finish = Literal["stop", "tool_calls", "length", "refusal"]


class Usage(Slim):
    """`input_tokens` includes those read from or written to a cache; `output_tokens` includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None
    """US dollars, or None where no price is known."""


class FileRef(Frozen):
    """A file that is stored once, outside the events."""

    hash: str
    media_type: str
    size: int
    name: str | None = None


class File(Frozen):
    """An image, a PDF or other binary content, in a run's input or a tool's result."""

    data: bytes
    media_type: str = "application/octet-stream"
    name: str | None = None

    @cached_property
    def ref(self) -> FileRef:
        return FileRef(hash=digest(self.data), media_type=self.media_type, size=len(self.data), name=self.name)


class ToolCall(Slim):
    id: str = ""
    name: str
    arguments: str = ""
    """The text that the model wrote, which need not be valid JSON."""
    opaque: Any = None
    """Provider state that must go back with this call."""


class Reply(Slim):
    """What one model call gave."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish: Finish = "stop"
    refusal: str | None = None
    reasoning: str | None = None
    opaque: Any = None
    """Provider state that must go back with this message, such as signed reasoning."""
    model: str = ""
    """The model that answered, as `prefix:name`."""
    usage: Usage = Usage()


class _Encodable(Slim):
    """Whoever encodes the value may keep notes on it. These slots are unset at first, and in any copy."""

    __slots__ = "encoded", "encoded_by", "stale_for"
    encoded: ClassVar[bytes]


class ChatMessage(_Encodable):
    role: Literal["user", "assistant", "tool"]
    content: str = ""
    files: tuple[FileRef, ...] = ()
    # From the assistant:
    calls: tuple[ToolCall, ...] = ()
    reasoning: str | None = None
    opaque: Any = None
    model: str = ""
    prefix_changed: bool = False
    """What came before this message has been edited since, which voids any state signed over it."""
    # From a tool:
    call_id: str = ""
    name: str = ""
    is_error: bool = False


new_message = trusted(ChatMessage)


class ToolSpec(Slim):
    """What the model and the engine know of a tool."""

    name: str
    description: str = ""
    parameters: dict[str, Any]
    idempotent: bool = False
    timeout: float = 60
    max_concurrency: int = 10_000
    max_result_chars: int = 50_000
    agent: str | None = None
    """Set when a call starts a child run of this agent, or hands the conversation to it."""
    handoff: bool = False


class Definition(Frozen):
    """The part of a request that comes from the agent. It is stored once, by hash."""

    agent: str
    model: str
    instructions: str | None
    """None where a function gives them; its answer is in the run's `briefing` event."""
    tools: tuple[ToolSpec, ...]
    output_schema: dict[str, Any] | None


def parse_arguments(text: str) -> dict[str, Any] | None:
    """A call's arguments however the server spelt them, or None if they are no JSON object that can be kept whole."""
    try:
        value = loads(text)
        if type(value) is dict and len(text) < 2 * MAX_DEPTH and not _EXPONENT(text):
            return value  # too short to be nested too deeply, and with no number that could overflow
    except ValueError:
        try:  # this parser forgives a raw line break or half a surrogate pair in a string
            value = json.loads(text.strip() or "null", strict=False)
        except (ValueError, RecursionError):
            return None
    for _ in range(2):  # some servers encode them twice
        if not isinstance(value, str):
            break
        try:
            value = loads(clean(value)) if value.strip() else None
        except ValueError:
            return None
    if value is None or value == []:
        return {}
    return plain(value) if isinstance(value, dict) and _fits(value, MAX_DEPTH) else None


def _fits(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    return depth > 0 and all(_fits(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
