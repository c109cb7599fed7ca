"""A journal as a tree of spans, in OpenTelemetry's GenAI vocabulary."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol.chat import Reply, parse_arguments
from callboard_protocol.codec import as_text
from callboard_protocol.errors import Failure
from callboard_protocol.events import Event
from callboard_protocol.journal import Line

PROVIDERS = {
    "openai-responses": "openai",
    "azure": "azure.ai.openai",
    "azure-responses": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
}
INTERRUPTED = Failure(code="interrupted", message="it ended without an answer")


@dataclass
class Span:
    operation: str
    subject: str
    start: float
    attributes: dict[str, Any]
    content: dict[str, Any] = field(default_factory=dict)
    end: float = 0
    error: Failure | None = None
    children: list["Span"] = field(default_factory=list)


class Tree:
    """The spans of one attempt at a run. A failed run that is retried makes another."""

    def __init__(self, journals: dict[str, list[Line]], models: dict[str, str]) -> None:
        self._journals, self._models = journals, models

    def root(self, end: Event) -> Span:
        attempts = list(_attempts(self._journals[end.run_id]))
        at = next(at for at, lines in enumerate(attempts) if lines[-1].seq == end.seq)
        self._since, self._until = attempts[at - 1][-1].timestamp if at else 0, end.timestamp
        return self._run(end.run_id, attempts[at])

    def _run(self, run_id: str, lines: list[Line]) -> Span:
        first, last = self._journals[run_id][0].fact, lines[-1].fact
        assert isinstance(first, ev.RunStart) and isinstance(last, ev.RunEnd)
        attributes = {
            "gen_ai.agent.name": first.agent,
            "gen_ai.conversation.id": first.session_id,
            "callboard.run.id": run_id,
            "callboard.run.status": last.status.value,
            "callboard.run.check": last.check.passed if last.check is not None else None,
        }
        content = {"gen_ai.input.messages": [{"role": "user", "parts": [_text(first.input)]}]}
        if last.output is not None:
            content["gen_ai.output.messages"] = [_answer([_text(last.output)], "stop")]
        error = last.error if last.status == "failed" else None
        span = Span("invoke_agent", first.agent, lines[0].timestamp, attributes, content, lines[-1].timestamp, error)
        span.children = [*self._model_calls(lines, first.session_id), *self._tool_calls(lines)]
        return span

    def _model_calls(self, lines: list[Line], session_id: str) -> Iterator[Span]:
        under_way: dict[str | None, Span] = {}
        for _, now, step, fact in lines:
            if isinstance(fact, ev.ModelRequest | ev.ModelResponse | ev.ModelFailed) and step in under_way:
                span = under_way.pop(step)
                span.end = now
                if isinstance(fact, ev.ModelResponse):
                    _note_reply(span, fact.reply)
                elif isinstance(fact, ev.ModelFailed):
                    span.error = fact.error
                yield span
            if isinstance(fact, ev.ModelRequest):
                provider, model = _split(self._models[definition_hash(fact)])
                attributes = {
                    "gen_ai.provider.name": provider,
                    "gen_ai.request.model": model,
                    "gen_ai.conversation.id": session_id,
                }
                under_way[step] = Span("chat", model, now, attributes, end=lines[-1].timestamp, error=INTERRUPTED)
        yield from under_way.values()

    def _tool_calls(self, lines: list[Line]) -> Iterator[Span]:
        under_way: dict[str, Span] = {}
        unstarted: dict[str, str] = {}
        for _, now, _, fact in lines:
            if isinstance(fact, ev.ModelResponse):
                unstarted |= {call.id: call.name[:256] for call in fact.reply.calls}
            elif isinstance(fact, ev.ToolHeld):
                unstarted[fact.call_id] = fact.name
            elif isinstance(fact, ev.ToolStarted):
                unstarted.pop(fact.call_id, None)
                if span := under_way.pop(fact.call_id, None):
                    span.end = now
                    yield span
                span = under_way[fact.call_id] = _tool_span(fact.call_id, fact.name, now, lines[-1].timestamp)
                span.content["gen_ai.tool.call.arguments"] = fact.arguments
                span.children = self._child(fact.child)
            elif isinstance(fact, ev.ToolResult | ev.ToolRetry):
                if name := unstarted.pop(fact.call_id, None):  # refused, so it took no time
                    under_way[fact.call_id] = _tool_span(fact.call_id, name, now, now)
                if span := under_way.pop(fact.call_id, None):
                    span.end = now
                    _note_result(span, fact)
                    yield span
        yield from under_way.values()

    def _child(self, run_id: str | None) -> list[Span]:
        if run_id is None or run_id not in self._journals:
            return []
        attempts = _attempts(self._journals[run_id])
        spans = [self._run(run_id, lines) for lines in attempts if self._since < lines[-1].timestamp <= self._until]
        del self._journals[run_id]  # a retried step names the same child again
        return spans


def _attempts(journal: list[Line]) -> Iterator[list[Line]]:
    lines: list[Line] = []
    for line in journal:
        if lines or isinstance(line.fact, ev.RunStart | ev.Retried):
            lines.append(line)
        if lines and isinstance(line.fact, ev.RunEnd):
            yield lines
            lines = []


def _tool_span(call_id: str, name: str, start: float, end: float) -> Span:
    attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
    return Span("execute_tool", name, start, attributes, end=end, error=INTERRUPTED)


def _note_result(span: Span, fact: ev.ToolResult | ev.ToolRetry) -> None:
    if isinstance(fact, ev.ToolRetry):
        span.error = Failure(code=fact.code, message="it was tried again")
    elif fact.status == "ok":
        span.error, span.content["gen_ai.tool.call.result"] = None, fact.output
    else:
        span.error = Failure(code=fact.code or fact.status, message=as_text(fact.output))


def _note_reply(span: Span, reply: Reply) -> None:
    usage, span.error = reply.usage, None
    if reply.model:  # it may be a fallback
        span.attributes["gen_ai.provider.name"], span.attributes["gen_ai.response.model"] = _split(reply.model)
    span.attributes |= {
        "gen_ai.response.finish_reasons": [reply.finish],
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "callboard.usage.cost": usage.cost,
    }
    parts = [_text(reply.text)] if reply.text else []
    for call in reply.calls:  # parsed, since an escape in the text could hide a secret from `redact`
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": parse_arguments(call.arguments)}
        )
    span.content["gen_ai.output.messages"] = [_answer(parts, reply.finish)]


def _text(value: Any) -> dict[str, Any]:
    return {"type": "text", "content": as_text(value)}


def _answer(parts: list[dict[str, Any]], finish: str) -> dict[str, Any]:
    return {"role": "assistant", "parts": parts, "finish_reason": finish}


def definition_hash(request: ev.ModelRequest) -> str:
    return request.definition.partition(":")[0]


def _split(model: str) -> tuple[str, str]:
    prefix, _, name = model.partition(":")
    return PROVIDERS.get(prefix, prefix), name or prefix
