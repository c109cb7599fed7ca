"""The one error tree. Every error has a stable `code`, which is how it is stored and crosses processes."""

from .base import Frozen


class Failure(Frozen):
    """An error as data."""

    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class CallboardError(Exception):
    code = "error"

    def __init__(self, message: str = "", *, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code

    @property
    def failure(self) -> Failure:
        return Failure(code=self.code, message=str(self))


class Invalid(CallboardError, ValueError):
    """An argument or a definition cannot be used as given."""

    code = "invalid"


class Overloaded(CallboardError):
    """A queue is full. Nothing was stored; try again later."""

    code = "overloaded"


class Conflict(CallboardError):
    """The request contradicts what is already stored."""

    code = "conflict"


class NotFound(CallboardError):
    """No such run, call or agent."""

    code = "not_found"


class SessionBusy(CallboardError):
    """The session has an unfinished run that this start will not wait behind."""

    code = "session_busy"


class Closed(CallboardError):
    """The runtime is not open."""

    code = "closed"


class RunFailed(CallboardError):
    """The run has no output. `code` names the cause."""

    code = "run_failed"


class ToolError(CallboardError):
    """Raise this in a tool for a definite failure whose text the model should read."""

    code = "tool_error"


class Blocked(CallboardError):
    """Raise this in a hook to stop what it was shown. The text is the reason."""

    code = "blocked"


class ModelError(CallboardError):
    """A model call failed for good. `code` names what the user must fix."""

    code = "model_error"


class StoreError(CallboardError):
    """The store cannot be read or written."""

    code = "store_error"


class StaleOwner(CallboardError):
    """Another runtime has claimed the run since this one did."""

    code = "stale_owner"


class ActorDied(CallboardError):
    """The actor crashed or stopped before it replied, so the message may or may not have been acted on."""

    code = "actor_died"


class DeadlineExceeded(CallboardError):
    """The actor did not reply in time, so the message may or may not have been acted on."""

    code = "deadline_exceeded"
