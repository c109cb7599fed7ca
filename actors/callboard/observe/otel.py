"""OpenTelemetry GenAI spans and metrics.

A run's spans are made from its journal when it ends, with the times that were recorded. So nothing is held for a
paused run, and the tree is whole however many processes drove it.
"""

import asyncio
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol.chat import Definition
from callboard_protocol.codec import as_text
from callboard_protocol.errors import NotFound
from callboard_protocol.events import Event
from callboard_protocol.journal import Line, decode_lines
from callboard_protocol.messages.observer import Observe
from callboard_protocol.messages.store import ReadBlob, ReadFamily, ReadHead

from ..kernel import Actor, handles
from ..spec.extras import require
from .redact import Redact, redacted
from .spans import Span, Tree, definition_hash
from .threads import in_thread

METRIC_ATTRIBUTES = ("gen_ai.operation.name", "gen_ai.provider.name", "gen_ai.request.model", "gen_ai.response.model")
SECONDS_BUCKETS = [0.01 * 2**power for power in range(14)]
TOKEN_BUCKETS = [4**power for power in range(14)]


class OpenTelemetry(Actor):
    """An observer that reports each run under the span that was current when it was started.

    Args:
        tracer_provider: With `meter_provider`, defaults to the global one.
        content: Include inputs, replies, tools' arguments and results, and the text of errors.
        redact: Applied to every string before it is exported.
    """

    role = "observer"

    def __init__(
        self,
        *,
        tracer_provider: Any = None,
        meter_provider: Any = None,
        content: bool = False,
        redact: Redact | None = None,
    ) -> None:
        self._api = require("opentelemetry.trace", "otel")
        self._propagator = require("opentelemetry.trace.propagation.tracecontext", "otel")
        self._tracer = self._api.get_tracer("callboard", tracer_provider=tracer_provider)
        histogram = require("opentelemetry.metrics", "otel").get_meter("callboard", "", meter_provider).create_histogram
        self._duration = histogram(
            "gen_ai.client.operation.duration", "s", explicit_bucket_boundaries_advisory=SECONDS_BUCKETS
        )
        self._tokens = histogram(
            "gen_ai.client.token.usage", "{token}", explicit_bucket_boundaries_advisory=TOKEN_BUCKETS
        )
        self._content, self._redact = content, redact
        self._models: dict[str, str] = {}
        """By the hash of a definition."""

    @handles
    async def observe(self, batch: Observe) -> None:
        ends = [event for event in batch.events if event.type == ev.RunEnd.tag]
        for end, journals in zip(ends, await asyncio.gather(*map(self._read, ends)), strict=True):
            if journals is not None:
                await in_thread(self._report, end, journals)

    async def _read(self, end: Event) -> dict[str, list[Line]] | None:
        """The family's journals by run, if this is the end of its root and it has not been erased since."""
        ask = self.system.insist
        try:
            if (await ask("store", ReadHead(run_id=end.run_id))).root_id != end.run_id:
                return None
            journals: dict[str, list[Line]] = {}
            for line in decode_lines((await ask("store", ReadFamily(run_id=end.run_id))).events):
                if isinstance(line.fact, ev.RunStart):
                    lines = journals[line.fact.run_id] = []
                elif isinstance(line.fact, ev.ModelRequest) and (key := definition_hash(line.fact)) not in self._models:
                    stored = await ask("store", ReadBlob(session_id="", hash=key))
                    self._models[key] = Definition.model_validate_json(stored.data).model
                lines.append(line)
        except NotFound:
            return None
        return journals

    def _report(self, end: Event, journals: dict[str, list[Line]]) -> None:
        first = journals[end.run_id][0].fact
        assert isinstance(first, ev.RunStart)
        caller = self._propagator.TraceContextTextMapPropagator().extract(first.trace or {})
        self._export(Tree(journals, self._models).root(end), caller)

    def _export(self, span: Span, context: Any) -> None:
        attributes = {"gen_ai.operation.name": span.operation, **span.attributes}
        if span.error is not None:
            attributes["error.type"] = span.error.code
        attributes = {name: redacted(value, self._redact) for name, value in attributes.items() if value is not None}
        content = span.content.items() if self._content else ()
        made = self._tracer.start_span(
            f"{span.operation} {redacted(span.subject, self._redact)}",
            context,
            self._api.SpanKind.CLIENT if span.operation == "chat" else self._api.SpanKind.INTERNAL,
            attributes | {name: as_text(redacted(value, self._redact)) for name, value in content},
            start_time=int(span.start * 1e9),
        )
        if span.error is not None:
            why = span.error.message if self._content else span.error.code
            made.set_status(self._api.StatusCode.ERROR, redacted(why, self._redact))
        inside = self._api.set_span_in_context(made)
        for child in span.children:
            self._export(child, inside)
        made.end(int(max(span.start, span.end) * 1e9))
        labels = {name: attributes[name] for name in (*METRIC_ATTRIBUTES, "error.type") if name in attributes}
        self._duration.record(max(span.end - span.start, 0), labels, inside)
        for kind in ("input", "output"):
            if (count := attributes.get(f"gen_ai.usage.{kind}_tokens")) is not None:
                self._tokens.record(count, labels | {"gen_ai.token.type": kind}, inside)
