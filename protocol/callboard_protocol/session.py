"""What earlier runs leave to the next, and what a model sees of it."""

from dataclasses import dataclass, field, replace
from typing import Any

from . import wording
from .chat import ChatMessage
from .codec import as_text
from .state import Family, RunState, StepState


@dataclass(slots=True)
class Session:
    """The fold of a session's finished runs."""

    messages: list[ChatMessage] = field(default_factory=list)
    """The history as the model last saw it, so compacted."""
    pins: dict[str, Any] = field(default_factory=dict)
    results: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The run and `seq` of each call's result, by call id."""
    definition: str | None = None
    scale: float | None = None
    limit: tuple[str, int] | None = None
    cut: bool = False
    amended: bool = False
    unknown: dict[str, str] = field(default_factory=dict)
    """By call id, the tools whose outcome `messages` give as unknown."""

    def copy(self) -> "Session":
        return replace(
            self,
            messages=list(self.messages),
            pins=dict(self.pins),
            results=dict(self.results),
            unknown=dict(self.unknown),
        )

    def add(self, family: Family) -> None:
        run = family.root
        if run.end and run.end.error and run.end.error.code == "blocked" and not run.model_calls and not family.calls:
            return  # or the same message would block every later run
        step = conversation(run)
        if step is None and (shared := run.history) is not None:
            kept = enumerate(self.messages[shared.dropped :], shared.dropped)
            head = [ChatMessage(role="user", content=wording.summary(shared.summary))] if shared.dropped else []
            self.messages = head + [_revised(message, shared.edits.get(at), True) for at, message in kept]
            self.limit = shared.limit or self.limit
        if step is not None and (step.context or self.amended or self.definition not in (None, step.definition)):
            self.messages = [message for _, message in window(self, step, step.definition)]
        else:
            self.messages += transcript(run)
        if step is not None:
            self.definition = step.definition or self.definition
            self.scale = step.scale or self.scale
            self.limit = (step.context and step.context.limit) or self.limit
        self.pins |= family.pins
        self.cut |= run.cut
        self.unknown |= {call.id: call.name for call in family.unknown.values()}
        self.amended |= family.amended
        for call in family.calls.values():
            self.results[call.id] = (run.id, call.result_seq)
        for message in run.imported:
            self.results |= {call.id: (run.id, 0) for call in message.calls}


def conversation(run: RunState) -> StepState | None:
    """The step whose messages are the run's part of the session, if it is a plain run that got that far."""
    if run.plans and run.plans[-1].plain and (step := run.planned[0]).messages:
        return step
    return None


def transcript(run: RunState) -> list[ChatMessage]:
    """A run's part of its session, as it was said. Of a planned run, that is the task and the answer."""
    if run.imported:
        return list(run.imported)
    if step := conversation(run):
        return step.messages
    messages = [ChatMessage(role="user", content=as_text(run.start.input), files=run.start.files)]
    if run.end is not None and run.end.error is None and (answer := as_text(run.end.output)).strip():
        shown = answer if len(answer) <= wording.DEFAULT_SHOWN else answer[: wording.DEFAULT_SHOWN] + "\n[cut]"
        messages.append(ChatMessage(role="assistant", content=shown))
    return messages


def window(session: Session, step: StepState, definition: str | None) -> list[tuple[int, ChatMessage]]:
    """The messages to send under `definition`, each with its position. A summary has position -1."""
    base = len(session.messages)
    context = step.context
    dropped = context.dropped if context else 0
    numbered = [
        *enumerate(session.messages[dropped:], dropped),
        *enumerate(step.messages[max(0, dropped - base) :], max(base, dropped)),
    ]
    if context is not None and dropped:
        head = [(-1, ChatMessage(role="user", content=wording.summary(context.summary)))]
        if base + step.task < dropped:
            head.insert(0, (base + step.task, step.messages[step.task]))
        numbered = head + numbered
    if definition != (step.definition or definition):
        unbound = base + len(step.messages)
    elif context is not None:
        unbound = base + context.unbound
    elif session.amended or definition != (session.definition or definition):
        unbound = base
    else:
        return numbered
    edits = context.edits if context else {}
    return [(at, _revised(message, edits.get(at), at < unbound)) for at, message in numbered]


def _revised(message: ChatMessage, content: str | None, unbound: bool) -> ChatMessage:
    unbound = unbound and message.opaque is not None and not message.prefix_changed
    if content is None and not unbound:
        return message
    update: dict[str, Any] = {"prefix_changed": unbound or message.prefix_changed}
    if content is not None:
        update |= {"content": content, "files": () if message.role == "tool" else message.files}
    return message.model_copy(update=update)
