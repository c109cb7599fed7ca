"""What each role is shown of a run. Below the operator, only what is named here gets out."""

from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, Field

from callboard_protocol.chat import ChatMessage, FileRef, Usage
from callboard_protocol.codec import as_text
from callboard_protocol.errors import Failure
from callboard_protocol.events import Event
from callboard_protocol.plan import Check
from callboard_protocol.session import transcript
from callboard_protocol.state import RunState
from callboard_protocol.transitions import RunStatus

from ..observe.redact import Redact, redacted
from .access import Caller

WITHHELD = "the details are shown to operators only"
_STRUCTURE = frozenset(
    {"id", "run_id", "session_id", "parent_id", "root_id", "call_id", "child", "children"}
    | {"status", "previous", "scope", "role"}
)


class Waiting(BaseModel):
    """A call that needs someone. Its name and arguments are for approvers and operators."""

    id: str
    reason: str
    name: str | None = None
    arguments: dict[str, Any] | None = None
    expires_at: float | None = None


class RunView(BaseModel):
    run_id: str
    session_id: str
    status: RunStatus
    output: Any = None
    error: Failure | None = None
    check: Check | None = None
    usage: Usage | None = Field(default=None, description="For operators.")
    pending: list[Waiting] = []
    unknown: list[Waiting] = []


class RunSummary(BaseModel):
    run_id: str
    agent: str
    session_id: str
    user_id: str | None
    parent_id: str | None
    status: RunStatus
    created_at: float
    updated_at: float


class RunPage(BaseModel):
    runs: list[RunSummary]
    next: str | None = Field(description="Pass it as `before` for the next page.")


class WaitingRun(RunSummary):
    pending: list[Waiting]
    unknown: list[Waiting]


class Inbox(BaseModel):
    runs: list[WaitingRun]
    next: str | None


class Said(BaseModel):
    """For an operator it also has tool calls and their results."""

    run_id: str
    role: str
    content: str
    files: list[FileRef]


class SessionView(BaseModel):
    session_id: str
    messages: list[Said]


class Problem(BaseModel):
    error: Failure


def screened(document: Mapping[str, Any], redact: Redact | None) -> dict[str, Any]:
    """A document with its content redacted. Field names and ids stay, since later requests need them."""
    if redact is None:
        return dict(document)
    shown = {}
    for name, value in document.items():
        if name in ("pending", "unknown"):
            shown[name] = [screened(call, redact) for call in value]
        else:
            shown[name] = value if name in _STRUCTURE else redacted(value, redact)
    return shown


def run_view(run_id: str, state: Mapping[str, Any], caller: Caller) -> dict[str, Any]:
    """`state` is a run's document or its outcome."""
    view: dict[str, Any] = {name: run_id if name == "run_id" else state[name] for name in RunView.model_fields}
    if not caller.has("operator"):
        view |= _verdict(view) | {"usage": None}
    if not caller.has("approver"):
        for name in ("pending", "unknown"):
            view[name] = [_only(call, ("id", "reason", "expires_at")) for call in view[name]]
    return view


def said(run: RunState, caller: Caller) -> Iterator[ChatMessage]:
    """A run's part of its session. The runtime's own words to the model also have the role "user"."""
    messages = transcript(run)
    if caller.has("operator"):
        yield from messages
        return
    if not run.imported:
        yield ChatMessage(role="user", content=as_text(run.start.input), files=run.start.files)
    roles = ("user", "assistant") if run.imported else ("assistant",)
    yield from (
        ChatMessage(role=one.role, content=one.content) for one in messages if one.role in roles and one.content
    )


async def for_owner(events: AsyncIterator[Event], after: int) -> AsyncIterator[Event]:
    """The run's status and the text of the step that answers. `events` must start at the first, to know that step."""
    answering, summarising, seq = None, False, 0
    async for event in events:
        payload, seq = event.payload, event.seq or seq
        shown = None
        if event.type == "plan":
            answering = payload["plan"]["steps"][-1]["id"]
        elif event.type == "run_start":
            shown = _only(payload, ("agent", "input", "files"))
        elif event.type == "run_end":
            shown = _only(payload, ("status", "output")) | _verdict(payload)
        elif event.type == "state_transition" and payload["scope"] == "run":
            shown = _only(payload, ("scope", "previous", "status")) | {"reason": _withheld(payload["reason"])}
        elif event.step != answering:
            continue
        elif event.type == "llm_request":
            summarising = payload["summary"] is not None
        elif event.type == "llm_response" and not summarising:
            shown = {"reply": {"text": payload["reply"]["text"]}}
        elif event.type in ("token", "reset") and not summarising:
            shown = payload
        elif event.type == "llm_error":
            shown = {}
        if shown is not None and (seq > after or event.seq is None):
            yield event.model_copy(update={"step": None, "payload": shown})


def _verdict(end: Mapping[str, Any]) -> dict[str, Any]:
    """An error's message or a check's reason may quote a prompt, a tool or a provider."""
    return {"error": _withheld(end["error"]), "check": end["check"] and {"passed": end["check"]["passed"]}}


def _withheld(failure: Mapping[str, str] | None) -> dict[str, str] | None:
    return None if failure is None else {"code": failure["code"], "message": WITHHELD}


def _only(document: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: document[name] for name in names}
