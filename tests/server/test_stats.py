"""Metrics, checked against runs whose every call is known."""

import json
import subprocess
import sys
import time

import pytest

from callboard import Agent, ModelError, Plan, Runtime, Step, ToolError, Usage, tool
from callboard.observe.meter import Sample, measure
from callboard.observe.stats import DAY, Stats, Tally
from callboard.testing import ScriptedModel, call
from callboard_protocol.chat import Reply

USAGE = Usage(input_tokens=100, output_tokens=10, cost=0.25)


async def divide(by: int):
    if not by:
        raise ToolError("by zero")
    return 6 / by


def worker():
    helper = Agent("helper", ScriptedModel(Reply(text="ok", usage=USAGE), name="small"))
    calls = (
        call("divide", by=2),
        call("divide", by=0),
        call("divide", by="x"),
        call("invented"),
        call("helper", input=""),
    )
    script = Reply(calls=calls, finish="tool_calls", usage=USAGE), Reply(text="done", usage=USAGE)
    return Agent("worker", ScriptedModel(*script, name="big"), tools=[divide, helper], check=lambda output: False)


def by_name(rows, *fields):
    return {row.name: tuple(getattr(row, field) for field in fields) for row in rows}


@pytest.mark.databases
async def test_a_run_and_the_store_add_up(store):
    down = Agent("down", ScriptedModel(ModelError("no", code="auth"), name="big"))
    async with Runtime([worker(), down], store=store) as runtime:
        stats = Stats(runtime)
        run = await measure(runtime, (await runtime.run("worker", "go")).run_id)
        assert (await stats.report()).total.count == 1
        await runtime.run("worker", "go")
        await runtime.run("down", "go")
        await runtime.run("worker", "go", rehearsal=True)
        await runtime.import_messages("old", [{"role": "user", "content": "hi"}])
        report = await stats.report()
        assert report == await Stats(runtime).report()
    assert (run.ended, run.model_calls, run.tool_calls, run.tool_failures, run.usage.cost) == ("ok", 3, 5, 3, 0.75)
    total = report.total
    assert (total.outcomes, total.failed_checks, total.input_tokens, total.cost) == ({"ok": 2, "auth": 1}, 2, 600, 1.5)
    assert (total.success_rate, total.tool_failure_rate) == (pytest.approx(2 / 3), 0.6)
    assert by_name(report.agents, "count", "failures", "cost") == {
        "down": (1, 1, None),
        "helper": (2, 0, 0.5),
        "worker": (2, 0, 1.0),
    }
    assert by_name(report.models, "count", "failures") == {"scripted:big": (5, 1), "scripted:small": (2, 0)}
    assert by_name(report.tools, "count", "failures") == {"divide": (6, 4), "(unknown tool)": (2, 2), "helper": (2, 0)}


@pytest.mark.parametrize("fate", ["cancel", "expire", "resolve"])
async def test_a_held_call_that_never_ran_is_not_counted(store, fate):
    @tool(approval=True, approval_timeout=0.01 if fate == "expire" else None)
    async def pay():
        return "paid"

    async with Runtime([Agent("payer", ScriptedModel(call("pay"), "no"), tools=[pay])], store=store) as runtime:
        run = await runtime.start("payer", "go")
        async for event in run.events():
            if event.type == "tool_held" and fate != "expire":
                await (run.cancel() if fate == "cancel" else run.resolve(event.payload["call_id"], "by hand"))
        report = await Stats(runtime).report()
    assert (report.total.count, report.tools) == (1, [])


async def test_a_retried_run_counts_once_and_a_rejection_is_no_tool_failure(store):
    divisors = [1, 0]

    @tool(approval=True)
    async def pay():
        return "paid"

    async def flaky():
        return await divide(divisors.pop())

    planned = Agent("planned", tools=[flaky], planner=Plan(steps=[Step(id="a", type="tool", tool="flaky")]))
    payer = Agent("payer", ScriptedModel(call("pay"), "no"), tools=[pay])
    async with Runtime([planned, payer], store=store) as runtime:
        stats = Stats(runtime)
        run, held = await runtime.start(planned, "go"), await runtime.start(payer, "go")
        await run.result()
        [pending] = (await held.result()).pending
        assert (await stats.report()).total.outcomes == {"tool_error": 1}
        await run.retry()
        await held.reject(pending.id)
        await run.result(), await held.result()
        report = await stats.report()
    assert report.total.outcomes == {"ok": 2}
    assert by_name(report.tools, "count", "failures") == {"flaky": (2, 1)}


async def test_days_and_patience(store, monkeypatch):
    async with Runtime([worker()], store=store) as runtime:
        for _ in range(60):
            await runtime.run("worker", "go")
        stats = Stats(runtime)
        partial = await stats.report(patience=0)
        assert 0 < partial.progress < 1 and partial.total.count < 60
        later = time.time() + 3 * DAY
        monkeypatch.setattr(time, "time", lambda: later)
        assert [(await stats.report(days)).total.count for days in (3, 5)] == [0, 60]


def test_percentiles_are_by_nearest_rank():
    tally = Tally()
    for number in range(1, 201):
        tally.count(Sample("tool", "t", 0, number / 100 + 0.0000001, "ok"))
    assert (tally.row("t").p50, tally.row("t").p99) == (1.0, 1.98)


async def test_the_command_prints_names_as_text(store):
    async with Runtime([Agent("[red]x\x1b[2J", ScriptedModel("hi"))], store=store) as runtime:
        result = await runtime.run("[red]x\x1b[2J", "go")

    def stats(*arguments):
        return subprocess.check_output([sys.executable, "-m", "callboard", "stats", *arguments], text=True)

    assert "[red]x\\x1b[2J" in stats("--store", store)
    assert json.loads(stats(store, "--json"))["total"]["success_rate"] == 1
    assert json.loads(stats(store, "--run", result.run_id))["model_calls"] == 1
