"""One model call: build the request, make it fit, journal it, ask, journal the reply."""

import asyncio
import re
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol import wording
from callboard_protocol.base import trusted
from callboard_protocol.chat import ChatMessage, Reply, ToolCall
from callboard_protocol.codec import as_text, digest
from callboard_protocol.decide import Do, calls_left
from callboard_protocol.errors import ActorDied, Blocked, CallboardError, Closed, Invalid
from callboard_protocol.messages.llm import Complete
from callboard_protocol.state import RunState, StepState
from callboard_protocol.tokens import MESSAGE_OVERHEAD, text_tokens

from ..spec.agent import Agent
from . import context, spending
from .briefing import brief
from .definitions import Offer, Toolset
from .effects import STORED, Work, in_task
from .live import Live
from .planning import typed_as

BACKSTOP = 4 * 3600.0
"""For a model actor that never answers. The built-in one keeps much shorter clocks of its own."""
SUMMARY_WAIT = 0.05
DOUBT = 1.5
"""A request this far over a budget that the user did not set is sent anyway, since our count errs high."""

_is_id = re.compile(r'[!"$-~]{1,128}').fullmatch  # visible ASCII but for "#", which marks the calls of plan steps
_request, _complete, _response = trusted(ev.ModelRequest), trusted(Complete), trusted(ev.ModelResponse)


async def ask_model(live: Live, action: Do) -> Work | None:
    run, step = action.run, action.step
    assert step is not None
    if live.inherited:
        await live.refresh_session()
    toolset = live.toolsets.get(step.agent) or await live.toolset(step.agent)
    agent, session, doubts = toolset.agent, live.history_for(run), tuple(live.inherited.values())
    if not agent.models:
        raise Invalid(f"agent {agent.name!r} has no model; give it model=...", code="no_model")
    if callable(agent.instructions):
        await brief(live, run, agent)
    offer = toolset.offer(bool(step.version), run.cut or session.cut, typed_as(live, run, step))
    if step.context is not None and step.context.summarised < step.context.dropped:
        return _summarise(live, run, step, toolset, offer)
    if (
        session.messages
        and step.definition is None
        and step.context is None
        and any(map(_is_summarising_history, run.active.values()))
    ):
        await in_task(asyncio.sleep(SUMMARY_WAIT))  # this step will start from that summary too
        return None
    instructions = wording.instructions(
        offer.definition, run.briefings.get(agent.name), live.session.pins, live.family.pins
    )
    definition = offer.hash
    if instructions is not offer.definition.instructions:
        definition = f"{definition}:{digest(instructions)[:8]}"
    view = context.Window.of(session, step, definition)
    if step.request is None and "before_model" in agent.hooks and await _screen_request(live, run, step, agent, view):
        view = context.Window.of(session, step, definition)
    fixed = (
        offer.tokens
        + MESSAGE_OVERHEAD
        + (offer.instruction_tokens if definition is offer.hash else text_tokens(instructions))
    )
    if step.request is None and _made_room(live, run, step, toolset, view, fixed):
        return None
    asked = _request(definition=definition, messages=len(view.messages), tokens=fixed + view.tokens, doubts=doubts)
    fields = {
        "instructions": instructions,
        "messages": view.messages,
        "tools": offer.definition.tools,
        "output_schema": offer.definition.output_schema,
        "stream": run.start.stream,
        "live": bool(step.version) and "after_model" not in agent.hooks,
    }
    return _call(live, run, step, agent, offer, asked, fields)


def _is_summarising_history(step: StepState) -> bool:
    return step.context is not None and step.context.shared and step.context.summarised < step.context.dropped


def _budget(live: Live, run: RunState, step: StepState, toolset: Toolset) -> int | None:
    model, tokens = (step.context and step.context.limit) or live.history_for(run).limit or ("", 0)
    learnt = tokens if model == toolset.agent.models[0].name else None
    stated = toolset.agent.max_context_tokens or toolset.window_budget
    return min(learnt, stated) if learnt and stated else learnt or stated


def _made_room(live: Live, run: RunState, step: StepState, toolset: Toolset, view: context.Window, fixed: int) -> bool:
    """Record an edit if the request is over its budget."""
    session = live.history_for(run)
    if fixed + view.tokens < toolset.sure_to_fit and not step.overflow and not step.context and not session.limit:
        return False
    budget = _budget(live, run, step, toolset)
    size = context.corrected(session, step, fixed + view.tokens)
    if step.overflow:
        budget = int(min(size, budget or size) * context.AFTER_OVERFLOW)
    if budget is None or size <= budget:
        return False
    edit = context.shorten_prompt(view, session, run, step, (budget - fixed) // 2) or context.compact(
        view, session, step, fixed, budget, toolset.agent.compaction
    )
    if edit is not None:
        facts = {
            "limit": (toolset.agent.models[0].name, budget) if step.overflow else None,
            "summarise": edit.summarise and calls_left(live.family, run) > 1,
            "shared": max([edit.dropped - 1, *edit.edits]) < len(session.messages),
        }
        live.record(run, step, edit.model_copy(update=facts))
        return True
    if step.overflow:
        message = f"the model refused a request of about {size} tokens as too long, and none of it can be dropped"
        raise Invalid(f"{message} ({fixed} are instructions, pins and tool schemas)", code="context_overflow")
    stated = toolset.agent.max_context_tokens
    if min(size, fixed + view.tokens) > (stated or DOUBT * (toolset.window_budget or size)):
        raise context.too_large(size, fixed, stated or budget)
    return False


def _summarise(live: Live, run: RunState, step: StepState, toolset: Toolset, offer: Offer) -> Work:
    session = live.history_for(run)
    budget = int((_budget(live, run, step, toolset) or 8_000) / max(context.scale_of(session, step), 1))
    size = context.summary_tokens(budget)
    instructions, text = context.to_summarise(session, step, budget)
    tokens = text_tokens(instructions) + text_tokens(text) + 2 * MESSAGE_OVERHEAD
    asked = ev.ModelRequest(definition=offer.hash, messages=1, tokens=tokens, summary=budget)
    fields = {
        "instructions": instructions,
        "messages": (ChatMessage(role="user", content=text),),
        "max_output_tokens": max(2 * size, budget // 8),  # reasoning counts against it too
    }
    return _call(live, run, step, toolset.agent, offer, asked, fields, longest=size)


async def _call(
    live: Live,
    run: RunState,
    step: StepState,
    agent: Agent[Any],
    offer: Offer,
    asked: ev.ModelRequest,
    fields: dict[str, Any],
    longest: int | None = None,
) -> None:
    reservation = None
    if spending.is_limited(live, run):
        size = context.corrected(live.history_for(run), step, asked.tokens)
        reservation = await spending.reserve(live, run, step, agent, size)
        if reservation is None:
            return
        fields["max_output_tokens"] = min(fields.get("max_output_tokens", 2**31), reservation.output_tokens)
    try:
        if step.request is None and calls_left(live.family, run) < 1:  # a parallel step took the last one meanwhile
            if reservation is not None:
                reservation.unused()
            return
        if step.request is None or step.request != asked:  # after a crash, the stored request still stands
            live.ledger.record(run, step, asked)
        if offer.blob is not None:
            live.ledger.blobs += (offer.blob,)
        await STORED
        offer.blob = None
        request = _complete(
            agent=agent.name,
            run_id=run.id,
            session_id=run.start.session_id,
            step=step.id,
            seq=step.request_seq,
            turn=run.replies,
            **fields,
        )
        del fields, asked  # not to be held through the wait
        try:
            ask = live.host.system.ask("llm", request, BACKSTOP)
            try:
                reply = await ask
            except ActorDied:  # `insist` would hold one more frame through every wait
                reply = await live.host.system.insist_on("llm", ask, BACKSTOP)
        except CallboardError as error:
            if reservation is not None:
                reservation.unused()
            if isinstance(error, Closed) and live.host.draining:
                raise
            live.record(run, step, ev.ModelFailed(error=error.failure))
            return
        if reservation is not None:
            reservation.used(reply.usage)
        if longest is not None:
            reply = Reply(
                text=context.clip(reply.text, longest),
                model=reply.model,
                usage=reply.usage,
                finish=reply.finish,
            )
        if "after_model" in agent.hooks:
            reply = await _screen_reply(live, run, step, agent, reply)
        live.ledger.record(run, step, _response(reply=_with_usable_calls(live, step, reply) if reply.calls else reply))
    finally:
        if reservation is not None:
            reservation.close()


async def _screen_reply(live: Live, run: RunState, step: StepState, agent: Agent[Any], reply: Reply) -> Reply:
    try:
        text = as_text(await live.screen(agent, "after_model", reply.text, run))
    except Blocked:  # it was paid for, so its usage is kept
        emptied = Reply(finish="refusal", model=reply.model, usage=reply.usage)
        if step.request is not None and step.request.summary:
            return emptied
        live.record(run, step, ev.ModelResponse(reply=emptied))
        raise
    # Reasoning and provider state may hold the old text too.
    return reply if text == reply.text else reply.model_copy(update={"text": text, "reasoning": None, "opaque": None})


def _with_usable_calls(live: Live, step: StepState, reply: Reply) -> Reply:
    """Providers omit and repeat ids. Ours are unique across the family and the session's history."""
    if reply.finish == "refusal" or not step.version:
        return reply.model_copy(update={"calls": ()})
    known, earlier = live.family.calls, live.session.results
    ids = {call.id for call in reply.calls}
    if (
        len(ids) == len(reply.calls)
        and known.keys().isdisjoint(ids)
        and earlier.keys().isdisjoint(ids)
        and all(map(_is_id, ids))
    ):
        return reply
    calls: dict[str, ToolCall] = {}
    number = len(known) + len(earlier)
    for call in reply.calls:
        call_id = call.id
        while call_id in known or call_id in earlier or call_id in calls or not _is_id(call_id):
            number += 1
            call_id = f"call_{number}_"
        calls[call_id] = call.model_copy(update={"id": call_id})
    return reply.model_copy(update={"calls": tuple(calls.values())})


async def _screen_request(live: Live, run: RunState, step: StepState, agent: Agent[Any], view: context.Window) -> bool:
    shown = [{"role": message.role, "content": message.content} for message in view.messages]
    screened = await live.screen(agent, "before_model", shown, run)
    try:
        pairs = zip(view.positions, shown, screened, strict=True)
        edits = {at: as_text(new["content"]) for at, old, new in pairs if new["content"] != old["content"]}
    except (ValueError, TypeError, KeyError):
        raise Blocked("the before_model hook must return the same messages, changing only their content") from None
    if edits:
        live.record(run, step, ev.ContextEdit(edits=edits))
    return bool(edits)
