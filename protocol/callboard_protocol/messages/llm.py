"""Messages to the `llm` role."""

from typing import Any

from ..base import Message
from ..chat import ChatMessage, Reply, ToolSpec


class Complete(Message[Reply]):
    """Call the agent's model. Fails with `ModelError` once retries and fallbacks are spent."""

    tag = "llm.complete"

    agent: str
    run_id: str
    session_id: str
    step: str
    seq: int
    """The `llm_request` event that this call belongs to."""
    turn: int = 0
    """How many replies the run has had before this one, summaries apart."""
    instructions: str = ""
    messages: tuple[ChatMessage, ...]
    tools: tuple[ToolSpec, ...] = ()
    output_schema: dict[str, Any] | None = None
    """When set, a final reply's `text` should be JSON that fits it."""
    max_output_tokens: int | None = None
    """A ceiling for this call, used where it is below the model's own setting."""
    stream: bool = False
    live: bool = True
    """Whether a streamed call tells the feed its deltas."""
