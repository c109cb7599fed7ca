"""Folding the reason-act-observe loop of an `llm` step."""

from dataclasses import replace

from .. import events as ev
from .. import wording
from ..chat import ChatMessage, Reply, new_message, parse_arguments
from ..state import CallState, Context, Family, RunState, StepState

MAX_OVERFLOWS = 6
TELLING_SIZE = 800
"""In a smaller request, a server's fixed overhead would pass for a rate."""


def move(run: RunState, step: StepState, fact: ev.Transition) -> None:
    step.phase = fact.status
    if step.phase == "observing":
        _close_turn(run, step)
    elif step.phase == "executing_tools":
        step.reply = None
    elif step.phase == "error":
        step.reply = step.request = None
    elif fact.previous == "error" and step.messages[-1].role == "assistant":
        step.messages.pop()  # an answer that was never accepted; a request cannot end on it


def rewrite(step: StepState) -> Context:
    """Note that what the model has already seen is about to change."""
    context = step.context = step.context or Context()
    context.revision += 1
    step.measured = 0
    context.unbound = len(step.messages)
    return context


def context_edit(family: Family, run: RunState, step: StepState, fact: ev.ContextEdit, timestamp: float) -> None:
    context = rewrite(step)
    context.edits |= fact.edits
    if fact.edits and context.edits.pop(-1, None) is not None:
        context.summary = fact.edits[-1]
    if fact.dropped > context.dropped:
        context.summarised = context.summarised if fact.summarise else fact.dropped
        context.dropped = fact.dropped
    context.limit = fact.limit or context.limit
    context.shared &= fact.shared
    _share(run, context)
    run.cut |= fact.cut
    step.overflow = 0


def request(family: Family, run: RunState, step: StepState, fact: ev.ModelRequest, timestamp: float) -> None:
    step.request, step.request_seq = fact, run.seq
    step.doubts = {*fact.doubts, *family.doubts} if fact.doubts else family.doubts
    if not fact.summary:
        if step.definition not in (None, fact.definition):
            rewrite(step)
        step.definition = fact.definition
    for member in family.lineage(run):
        member.model_calls += 1


def response(family: Family, run: RunState, step: StepState, fact: ev.ModelResponse, timestamp: float) -> None:
    reply, asked = fact.reply, step.request
    assert asked is not None
    step.request, family.stalls = None, 0
    _count(family, run, reply)
    if asked.summary:
        _summarised(run, step, reply.text if reply.finish != "refusal" else "")
        return
    step.reply = reply
    run.replies += 1
    if reply.usage.input_tokens and asked.tokens >= TELLING_SIZE:
        step.scale, step.measured = reply.usage.input_tokens / asked.tokens, asked.tokens
    if step.version and reply.text:
        run.text = reply.text
    if not reply.calls and not reply.text.strip():
        step.mishaps += 1
        return
    step.mishaps = 0
    if reply.calls or reply.finish not in ("length", "refusal"):
        step.output = reply.text
        step.messages.append(
            new_message(
                role="assistant",
                content=reply.text,
                calls=reply.calls,
                reasoning=reply.reasoning,
                opaque=reply.opaque,
                model=reply.model,
            )
        )
        _open_turn(family, run, step, reply)


def failed(family: Family, run: RunState, step: StepState, fact: ev.ModelFailed, timestamp: float) -> None:
    asked, step.request = step.request, None
    if asked is not None and asked.summary:
        _summarised(run, step, "")
    elif asked is not None and fact.error.code == "context_overflow" and step.mishaps < MAX_OVERFLOWS:
        step.overflow = asked.tokens
        step.mishaps += 1
    else:
        step.error = fact.error


def feedback(family: Family, run: RunState, step: StepState, fact: ev.Feedback, timestamp: float) -> None:
    step.messages.append(ChatMessage(role="user", content=wording.feedback(fact.problem)))
    step.reply = None
    step.rejections += 1


def _count(family: Family, run: RunState, reply: Reply) -> None:
    usage = reply.usage
    for member in family.lineage(run):
        member.input_tokens += usage.input_tokens
        member.output_tokens += usage.output_tokens
        member.cached_tokens += usage.cached_tokens
        member.cache_write_tokens += usage.cache_write_tokens
        member.reasoning_tokens += usage.reasoning_tokens
        if usage.cost is not None:
            member.cost = (member.cost or 0) + usage.cost


def _share(run: RunState, context: Context) -> None:
    if context.shared and context.summarised == context.dropped:
        run.history = replace(context, edits=dict(context.edits), unbound=0)
        for other in run.active.values():
            if other.context is None and other.definition is None:
                other.context = replace(run.history, edits=dict(context.edits))


def _summarised(run: RunState, step: StepState, text: str) -> None:
    context = rewrite(step)
    context.summary = text.strip() or context.summary
    context.summarised = context.dropped
    _share(run, context)


def _open_turn(family: Family, run: RunState, step: StepState, reply: Reply) -> None:
    calls = []
    for proposed in reply.calls:
        arguments = parse_arguments(proposed.arguments)
        fault = wording.NOT_AN_OBJECT if arguments is None else None
        # The last call of a cut reply may look whole, even empty, and still lack arguments.
        if reply.finish == "length" and (not arguments or proposed is reply.calls[-1]):
            fault = wording.CUT_OFF
        call = CallState(proposed.id, proposed.name, arguments, run.id, step.id, proposed.id, fault)
        call.doubted = call.name in step.doubts
        family.calls[call.id] = call
        calls.append(call)
    step.calls, step.unsettled = calls, len(calls)


def _close_turn(run: RunState, step: StepState) -> None:
    """Results arrive in any order, and join the messages in call order."""
    turn: list[object] = []
    for call in step.calls:
        assert call.message is not None
        step.messages.append(call.message)
        turn += call.name, call.arguments, call.message.content
    step.repeats = step.repeats + 1 if turn == step.last_turn else 1
    step.calls, step.reply, step.last_turn = (), None, turn
    if run.limits.max_repeats is not None and step.repeats == max(2, run.limits.max_repeats // 2):
        step.messages.append(ChatMessage(role="user", content=wording.REPEATING))
    if step.handoff is not None:
        run.agent = step.agent = step.handoff
        step.handoff = None
