"""Keeping each request inside its token budget.

A `Window` grows with its step, so counting costs only what is new. When it outgrows the budget, it is cut back
to half of the room there is: large, rare edits let a provider's prompt cache keep hitting in between.
"""

import logging
from collections.abc import Sequence

from callboard_protocol import events as ev
from callboard_protocol import wording
from callboard_protocol.chat import ChatMessage
from callboard_protocol.errors import Invalid
from callboard_protocol.fold.steps import prompt_of
from callboard_protocol.session import Session, window
from callboard_protocol.state import RunState, StepState
from callboard_protocol.tokens import MESSAGE_OVERHEAD, TOKEN, message_tokens, text_tokens, weight

from ..spec.compaction import Compaction, Strategy

log = logging.getLogger("callboard")

# Our count errs high, so a lower report is believed in part, and not at all if it must be a stub's.
UNBELIEVABLE, MIN_SCALE, MAX_SCALE = 0.4, 0.75, 4.0
AFTER_OVERFLOW = 0.7
READER_TOKENS = 200
"""About what offering `read_result` adds to a request."""


class Window:
    """The messages that a step would send now."""

    __slots__ = "_definition", "_revision", "_seen", "_session", "_weight", "messages", "positions"

    def __init__(self, session: Session, step: StepState, definition: str) -> None:
        self._session, self._definition, self._revision = session, definition, step.context and step.context.revision
        self._seen = len(step.messages)
        self.positions: tuple[int, ...]
        self.messages: tuple[ChatMessage, ...]
        self.positions, self.messages = zip(*window(session, step, definition), strict=True)
        self._weight = weight(self.messages)

    @property
    def tokens(self) -> int:
        return self._weight // TOKEN + 1

    @staticmethod
    def of(session: Session, step: StepState, definition: str) -> "Window":
        """The step's last one with what is new added, or another if anything earlier has changed."""
        view: Window | None = step.window
        if (
            view is None
            or view._session is not session
            or view._definition != definition
            or view._revision != (step.context and step.context.revision)
        ):
            view = step.window = Window(session, step, definition)
        elif new := tuple(step.messages[view._seen :]):
            base = len(session.messages)
            view.positions += tuple(range(base + view._seen, base + len(step.messages)))
            view.messages += new
            view._seen = len(step.messages)
            view._weight += weight(new)
        return view


def scale_of(session: Session, step: StepState) -> float:
    scale = step.scale or session.scale or 1
    return 1 if scale < UNBELIEVABLE else min(max(scale, MIN_SCALE), MAX_SCALE)


def corrected(session: Session, step: StepState, tokens: int) -> int:
    """Our count of a request in the provider's terms. Only the part that it has measured is scaled down."""
    scale, measured = scale_of(session, step), min(step.measured, tokens)
    return int(measured * scale + (tokens - measured) * max(scale, 1))


def summary_tokens(budget: int) -> int:
    return min(max(budget // 8, 32), 1024)


def compact(
    view: Window, session: Session, step: StepState, fixed: int, budget: int, strategies: Sequence[Strategy]
) -> ev.ContextEdit | None:
    """The edit that brings a request well under `budget`, or None if nothing more can go.

    `fixed` is our count of the instructions and schemas.
    """
    room = int(budget / max(scale_of(session, step), 1)) - fixed - READER_TOKENS
    task = len(session.messages) + step.task
    latest = _latest_turn(view, task, task - step.task)
    old = [index for index in range(latest) if view.positions[index] not in (task, -1)]
    room -= sum(message_tokens(view.messages[i]) for i in range(latest) if view.positions[i] in (task, -1))
    edits = _fit_results(view, latest, room)
    room -= sum(message_tokens(message) for message in view.messages[latest:])
    room += sum(text_tokens(view.messages[i].content) - text_tokens(text) for i, text in edits.items())
    has_summary = step.context is not None and step.context.summary is not None
    draft = Compaction([view.messages[index] for index in old], room / 2, 0 if has_summary else summary_tokens(budget))
    for strategy in strategies:
        if draft.excess > 0:
            _apply(strategy, draft)
    draft.drop()
    edits |= {old[index]: text for index, text in draft.edits.items() if index >= draft.dropped}
    edits = {index: text for index, text in edits.items() if text != view.messages[index].content}
    if not edits and not draft.dropped:
        return None
    return ev.ContextEdit(
        edits={view.positions[index]: text for index, text in edits.items()},
        dropped=view.positions[old[draft.dropped - 1]] + 1 if draft.dropped else 0,
        summarise=draft.summarise and draft.dropped > 0 and room > summary_tokens(budget),
        cut=any(view.messages[index].role == "tool" for index in edits),
    )


def shorten_prompt(view: Window, session: Session, run: RunState, step: StepState, room: int) -> ev.ContextEdit | None:
    """Cut the dependencies' outputs in a step's prompt, if it takes more than `room`."""
    task = len(session.messages) + step.task
    present = view.messages[view.positions.index(task)].content
    room = int(room / max(scale_of(session, step), 1))
    if not step.spec.dependencies or text_tokens(present) <= room:
        return None
    keep = 3 * room // len(step.spec.dependencies)
    while text_tokens(text := prompt_of(run, step, max(keep, 1))) > room and keep > 100:
        keep = keep * 3 // 4
    return ev.ContextEdit(edits={task: text}, cut=True) if len(text) < len(present) else None


def _latest_turn(view: Window, task: int, first_own: int) -> int:
    """Where the part that must stay begins: the last call and its results, or else the step's own messages."""
    for index in reversed(range(len(view.messages))):
        position = view.positions[index]
        if position > task and view.messages[index].role == "assistant":
            return index
        if position < first_own:
            return index + 1
    return 0


def _fit_results(view: Window, latest: int, room: int) -> dict[int, str]:
    """Cut the latest turn's largest results, if it cannot fit even alone."""
    sizes = {index: message_tokens(view.messages[index]) for index in range(latest, len(view.messages))}
    if sum(sizes.values()) <= room:
        return {}
    results = sorted((index for index in sizes if view.messages[index].role == "tool"), key=sizes.__getitem__)
    share = (room - sum(size for index, size in sizes.items() if view.messages[index].role != "tool")) * 2 // 3
    edits = {}
    for done, index in enumerate(results):
        allowed, message = share // (len(results) - done), view.messages[index]
        if sizes[index] > allowed:
            short = wording.cut(message.content, len(clip(message.content, allowed - 80)), message.call_id)
            if len(short) < len(message.content):
                edits[index] = short
        share -= min(sizes[index], allowed)
    return edits


def _apply(strategy: Strategy, draft: Compaction) -> None:
    try:
        strategy(draft)
    except Exception:  # dropping the oldest turns still makes room
        log.exception("A compaction strategy raised")


def clip(text: str, tokens: int) -> str:
    """The start of `text` that fits in `tokens`."""
    text = text[: max(0, 3 * tokens)]
    while text and (size := text_tokens(text)) > tokens:
        text = text[: len(text) * tokens // size]
    return text


def to_summarise(session: Session, step: StepState, budget: int) -> tuple[str, str]:
    """Instructions, and as one text the summary so far and the messages just dropped, the longest cut short."""
    instructions = wording.summary_instructions(summary_tokens(budget))
    tokens = budget - text_tokens(instructions) - 2 * MESSAGE_OVERHEAD - summary_tokens(budget)
    context = step.context
    assert context is not None
    messages = [*session.messages, *step.messages][context.summarised : context.dropped]
    lines = [f"Summary so far: {context.summary}"] if context.summary else []
    share = max(40, (tokens - sum(map(text_tokens, lines))) // max(1, len(messages)))
    for position, message in enumerate(messages, context.summarised):
        lines.append(_line(message, context.edits.get(position, message.content)))
    if sum(map(text_tokens, lines)) + len(lines) > tokens:
        first = 1 if context.summary else 0
        lines[first:] = [clip(line, share - 1) for line in lines[first:]]
    return instructions, clip("\n".join(lines), tokens)


def _line(message: ChatMessage, content: str) -> str:
    calls = "".join(f" [called {call.name} {call.arguments}]" for call in message.calls)
    return f"{message.role}: {content}{calls}"


def too_large(size: int, fixed: int, budget: int) -> Invalid:
    return Invalid(
        f"the request needs about {size} tokens, {fixed} of them for instructions, pins and tool schemas and "
        f"the rest for the task and the latest turn, but max_context_tokens allows {budget}",
        code="context_overflow",
    )
