"""Messages to the `tools` role, and to any actor that offers tools."""

from typing import Any, Literal

from ..base import Message, Slim
from ..chat import File, ToolSpec
from ..commands import Resolve
from ..errors import Failure
from ..plan import Check


class RunInfo(Slim):
    """The run on whose behalf user code is called."""

    run_id: str
    root_id: str
    epoch: int
    session_id: str
    user_id: str | None = None
    agent: str
    context: Any = None


class OpenRun(Message[None]):
    """This runtime has taken a root run. Enter whatever its tools depend on."""

    tag = "tools.open_run"

    run: RunInfo


class CloseRun(Message[None]):
    tag = "tools.close_run"

    run: RunInfo


class ListTools(Message[tuple[ToolSpec, ...]]):
    tag = "tools.list"

    agent: str


class Verdict(Slim):
    """Whether a call may run, and with which arguments."""

    refusal: Failure | None = None
    arguments: dict[str, Any] | None = None
    """Set if they had to be read differently from how they were spelt."""
    needs_approval: bool = False
    approval_timeout: float | None = None
    answer: Resolve | None = None
    """Settles the call at once if it is held, as a stub does."""


class CheckCall(Message[Verdict]):
    """Does the tool exist, are the arguments valid, is this run allowed? It must have no side effect."""

    tag = "tools.check"

    run: RunInfo
    agent: str
    call_id: str
    key: str
    name: str
    arguments: dict[str, Any]
    approved: bool = False


class ToolOutcome(Slim):
    status: Literal["ok", "error", "unknown", "deferred"] = "ok"
    """`error` is a definite failure. `unknown` is a call that may have had its effect and gave no answer."""
    output: Any = None
    """The result; or, for the model to read, what went wrong."""
    code: str | None = None
    files: tuple[File, ...] = ()
    check: Check | None = None
    pins: dict[str, Any] | None = None


class RunTool(Message[ToolOutcome]):
    """Run a call whose start is stored. If it is cancelled and finishes all the same, reply all the same."""

    tag = "tools.run"

    run: RunInfo
    agent: str
    call_id: str
    key: str
    """The same for every attempt at this call, and unique within its run."""
    name: str
    arguments: dict[str, Any]
    source: tuple[str, int] | None = None
    """For `read_result`: the run and `seq` of the result that it names, if this session has one."""
