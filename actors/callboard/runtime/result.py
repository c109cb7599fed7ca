"""How a run stands when it has ended or paused."""

from functools import cached_property
from typing import Any, Generic

from pydantic import ValidationError
from typing_extensions import TypeVar

from callboard_protocol.codec import plain
from callboard_protocol.errors import RunFailed
from callboard_protocol.views import Outcome

from ..spec.agent import Agent

T = TypeVar("T", default=Any)


class Result(Generic[T]):
    """
    Attributes:
        status: Whether it ran to its end. Whether the answer is right is `check`.
        check: The verdict of the agent's or last step's check, or None if there is none.
        error: "code: message" if it failed, was cancelled, or paused for any reason but the usual ones.
        text: The model's last text, even if it was cut off.
        agent: The agent that has the conversation, which a handoff changes.
        usage: That of the run and its descendants.
        pending: Calls that wait for `approve`, `reject` or `resolve`.
        unknown: Calls that started and gave no answer, until someone resolves them.
    """

    def __init__(self, outcome: Outcome, agent: Agent[Any] | None) -> None:
        self.run_id = outcome.run_id
        self.session_id = outcome.session_id
        self.agent = outcome.agent
        self.status = outcome.status
        self.error = None if outcome.error is None else str(outcome.error)
        self.error_code = None if outcome.error is None else outcome.error.code
        self.check = outcome.check
        self.text = outcome.text
        self.usage = outcome.usage
        self.pending = list(outcome.pending)
        self.unknown = list(outcome.unknown)
        self.outcome = outcome
        self._typed_by = agent

    @cached_property
    def output(self) -> T:
        """Raises `RunFailed`, with the cause, unless the run completed."""
        if self.status != "completed":
            waiting = f"calls are waiting for a decision: {', '.join(call.id for call in self.pending)}"
            cause = self.error or (waiting if self.pending else "resume it to go on")
            raise RunFailed(f"run {self.run_id} is {self.status}: {cause}", code=self.error_code or self.status.value)
        try:
            output: T = (self._typed_by.typed if self._typed_by else plain)(self.outcome.output)
        except ValidationError as error:
            message = f"the output of run {self.run_id} does not fit its agent's present output type"
            raise RunFailed(message, code="invalid_output") from error
        return output

    def __repr__(self) -> str:
        detail = repr(self.outcome.output)[:80] if self.status == "completed" else self.error or self.pending
        return f"<Result {self.run_id} {self.status}: {detail}>"
