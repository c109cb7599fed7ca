"""Messages told to the `feed` role, which serves this process's readers."""

from typing import Literal

from ..base import Message
from ..errors import Failure


class Delta(Message[None]):
    """A piece of a reply in progress. `reset` voids the pieces so far, because the call is being retried."""

    tag = "feed.delta"

    run_id: str
    step: str
    seq: int
    """The `llm_request` event that this piece answers."""
    kind: Literal["token", "reasoning", "reset"]
    text: str = ""


class Stalled(Message[None]):
    """The run cannot store its progress. It keeps trying, and whoever waits for it should hear why."""

    tag = "feed.stalled"

    run_id: str
    failure: Failure
