"""Observers, and the two that come in the package."""

import asyncio
import io
import json
import sys
from subprocess import PIPE

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from callboard import Actor, ModelError, Runtime, ToolError, handles, tool
from callboard.observe import JsonLogs, OpenTelemetry, redacted
from callboard.plugins import observers
from callboard.testing import call
from callboard_protocol.messages.observer import Observe
from tests.plugins.support import ROOT
from tests.support import Gate, agent_with, journal, run_once, until


class Collecting(Actor):
    role = "observer"

    def __init__(self, gate=None):
        self.events, self.gate = [], gate

    @handles
    async def observe(self, batch: Observe):
        if self.gate:
            await self.gate()
        self.events += batch.events


async def test_a_slow_observer_holds_up_nothing_and_catches_up_at_close():
    gate = Gate()
    slow, quick = Collecting(gate), Collecting()
    async with Runtime([agent_with("hi")], store=":memory:", actors=[slow, quick]) as runtime:
        runs = await asyncio.gather(*(runtime.start("agent", "go") for _ in range(150)))
        await asyncio.gather(*(run.result() for run in runs))
        stored = {run.id: await journal(run) for run in runs}
        await until(lambda: len(quick.events) == sum(map(len, stored.values())))
        assert slow.events == []
        gate.open()
    assert slow.events == quick.events
    assert {id: [event for event in slow.events if event.run_id == id] for id in stored} == stored


async def test_a_stalled_observer_does_not_keep_the_runtime_open(monkeypatch, caplog):
    monkeypatch.setattr(observers, "CLOSING_GRACE", 0.05)
    assert (await run_once(agent_with("hi"), runtime={"actors": [Collecting(Gate())]})).output == "hi"
    assert "Closing before observer#1 has seen every event" in caplog.text


async def test_an_observer_that_crashes_loses_only_that_batch():
    class Touchy(Collecting):
        crashes = 0

        @handles
        def observe(self, batch: Observe):
            if any(event.payload.get("input") == "poison" for event in batch.events):
                self.crashes += 1
                raise ValueError
            self.events += batch.events

    observer = Touchy()
    async with Runtime([agent_with("hi")], store=":memory:", actors=[observer]) as runtime:
        await runtime.run("agent", "poison")
        await until(lambda: observer.crashes)
        run = await runtime.start("agent", "fine")
        await run.result()
        stored = await journal(run)
        await until(lambda: stored[-1] in observer.events)
    assert ([event for event in observer.events if event.run_id == run.id], observer.crashes) == (stored, 1)


async def test_an_observer_sees_only_what_its_own_runtime_commits(store):
    observer, agent = Collecting(), agent_with("hi")
    async with Runtime(store=store, actors=[observer], worker=False), Runtime([agent], store=store) as other:
        await other.run(agent, "go")
    assert observer.events == []


def lookup(key: str) -> str:
    if key == "missing":
        raise ToolError("SECRET is missing")
    return "SECRET result"


def secretive():
    turn = [call("lookup", key="SECRET"), call("lookup", key="missing"), call("nothing")]
    return agent_with(turn, "SECRET answer", tools=[lookup])


def hide(text):
    return text.replace("SECRET", "HIDDEN")


def test_redaction_reaches_every_string():
    assert redacted({"SECRET": ["a SECRET", 1, None]}, hide) == {"HIDDEN": ["a HIDDEN", 1, None]}


@pytest.mark.parametrize("options", [{}, {"content": True, "redact": hide}])
async def test_json_logs_have_a_line_for_each_event_and_no_secret(options):
    stream = io.StringIO()
    await run_once(secretive(), "SECRET\n\x1b[2J", {"actors": [JsonLogs(stream, **options)]}, context="SECRET")
    records = [json.loads(line) for line in stream.getvalue().splitlines()]
    assert [record["seq"] for record in records] == list(range(1, len(records) + 1))
    assert (records[-1]["type"], records[-1]["payload"]["status"]) == ("run_end", "completed")
    assert "SECRET" not in stream.getvalue() and "\x1b" not in stream.getvalue()
    assert ("HIDDEN answer" in stream.getvalue()) == bool(options)


class Telemetry:
    def __init__(self):
        self.exporter, self.reader, self.provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meters = MeterProvider([self.reader])

    def observer(self, **options):
        return OpenTelemetry(tracer_provider=self.provider, meter_provider=self.meters, **options)

    def request(self):
        return self.provider.get_tracer("app").start_as_current_span("request")

    @property
    def spans(self):
        return sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time)

    def tree(self, parent=None):
        below = [span for span in self.spans if (span.parent and span.parent.span_id) == parent]
        return [{span.name: inner} if (inner := self.tree(span.context.span_id)) else span.name for span in below]

    def points(self, name):
        [resource] = self.reader.get_metrics_data().resource_metrics
        [metric] = [metric for metric in resource.scope_metrics[0].metrics if metric.name == name]
        return metric.data.data_points


async def test_spans_nest_under_the_callers_trace_and_metrics_add_up():
    telemetry = Telemetry()
    helper = agent_with(call("lookup", key="k"), "found", name="helper", tools=[lookup])
    agent = agent_with(call("helper", input="find it"), "done", tools=[helper])
    with telemetry.request():
        result = await run_once(agent, runtime={"actors": [telemetry.observer()]})
    inner = {"invoke_agent helper": ["chat model", "execute_tool lookup", "chat model"]}
    outer = {"invoke_agent agent": ["chat model", {"execute_tool helper": [inner]}, "chat model"]}
    assert telemetry.tree() == [{"request": [outer]}]
    assert len({span.context.trace_id for span in telemetry.spans}) == 1
    chats = [span for span in telemetry.spans if span.kind == SpanKind.CLIENT]
    assert {span.attributes["gen_ai.provider.name"] for span in chats} == {"scripted"}
    assert sum(span.attributes["gen_ai.usage.input_tokens"] for span in chats) == result.usage.input_tokens
    tokens = {p.attributes["gen_ai.token.type"]: p.sum for p in telemetry.points("gen_ai.client.token.usage")}
    assert tokens == {"input": result.usage.input_tokens, "output": result.usage.output_tokens}
    durations = telemetry.points("gen_ai.client.operation.duration")
    counts = {point.attributes["gen_ai.operation.name"]: point.count for point in durations}
    assert counts == {"invoke_agent": 2, "chat": 4, "execute_tool": 2}


@pytest.mark.parametrize("options", [{}, {"content": True, "redact": hide}])
async def test_spans_name_failures_and_hold_no_secret(options):
    telemetry = Telemetry()
    await run_once(secretive(), "SECRET", {"actors": [telemetry.observer(**options)]})
    failed = {s.attributes["error.type"] for s in telemetry.spans if s.status.status_code == StatusCode.ERROR}
    assert failed == {"tool_error", "unknown_tool"}
    exported = "".join(span.to_json() for span in telemetry.spans)
    assert "SECRET" not in exported
    assert all((text in exported) == bool(options) for text in ("HIDDEN result", "HIDDEN answer", "HIDDEN is missing"))


async def test_the_tree_is_whole_when_another_runtime_resumes_the_run(store):
    telemetry = Telemetry()
    agent = agent_with(call("lookup", key="k"), "done", tools=[tool(lookup, approval=True)])
    async with Runtime([agent], store=store, actors=[telemetry.observer()]) as first:
        with telemetry.request():
            paused = await first.run(agent, "go")
    async with Runtime([agent], store=store, actors=[telemetry.observer()]) as second:
        run = await second.get(paused.run_id)
        await run.approve(paused.pending[0].id)
        await run.result()
    steps = ["chat model", "execute_tool lookup", "chat model"]
    assert telemetry.tree() == [{"request": [{"invoke_agent agent": steps}]}]


DOOMED = """
import asyncio, os, sys
from opentelemetry.sdk.trace import TracerProvider
from callboard import Runtime, tool
from tests.support import agent_with
from callboard.testing import call

async def main():
    agent = agent_with(call("lookup", key="k"), tools=[tool(lambda key: os._exit(9), name="lookup", idempotent=True)])
    async with Runtime([agent], store=sys.argv[1]) as runtime:
        with TracerProvider().get_tracer("app").start_as_current_span("request") as span:
            print(span.context.trace_id, span.context.span_id, flush=True)
            await runtime.run(agent, "go", run_id="run")

asyncio.run(main())
"""


async def test_the_tree_is_whole_after_the_first_process_dies(store):
    doomed = await asyncio.create_subprocess_exec(sys.executable, "-c", DOOMED, store, cwd=ROOT, stdout=PIPE)
    trace_id, span_id = map(int, (await doomed.communicate())[0].split())
    telemetry, agent = Telemetry(), agent_with("unused", "done", tools=[tool(lookup, idempotent=True)])
    async with Runtime([agent], store=store, actors=[telemetry.observer()]) as runtime:
        assert (await (await runtime.get("run")).result()).output == "done"
    steps = ["chat model", "execute_tool lookup", "execute_tool lookup", "chat model"]
    assert telemetry.tree(span_id) == [{"invoke_agent agent": steps}]
    assert {span.context.trace_id for span in telemetry.spans} == {trace_id}
    assert ["error.type" in span.attributes for span in telemetry.spans if "tool" in span.name] == [True, False]


async def test_a_retry_is_a_second_span_and_repeats_nothing():
    telemetry, replies = Telemetry(), iter([ModelError("down", code="outage"), "done"])
    agent = agent_with(call("lookup", key="k"), lambda _: next(replies), tools=[lookup])
    async with Runtime([agent], store=":memory:", actors=[telemetry.observer()]) as runtime:
        run = await runtime.start(agent, "go")
        await run.result()
        await run.retry()
        assert (await run.result()).output == "done"
    steps = ["chat model", "execute_tool lookup", "chat model"]
    assert telemetry.tree() == [{"invoke_agent agent": steps}, {"invoke_agent agent": ["chat model"]}]
    assert [span.attributes.get("error.type") for span in telemetry.spans if "chat" in span.name] == [
        None,
        "outage",
        None,
    ]
