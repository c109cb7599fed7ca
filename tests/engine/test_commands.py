"""Approvals, unknown outcomes, pausing, cancelling and retrying, from the owner and from elsewhere."""

import asyncio
import contextlib

import pytest

from callboard import (
    Agent,
    Conflict,
    Deferred,
    ModelError,
    NotFound,
    Plan,
    RunFailed,
    Runtime,
    Step,
    ToolContext,
    ToolError,
    tool,
)
from callboard.testing import call
from tests.support import Gate, agent_with, assert_valid, journal, of_type, raw_call, requests_of, results_seen, until

pytestmark = pytest.mark.databases


def payments(**options):
    ledger = []

    async def pay(amount: int) -> str:
        ledger.append(amount)
        if amount == 13:
            raise TimeoutError
        return f"paid {amount}"

    return tool(pay, **options), ledger


async def test_each_call_of_a_turn_is_decided_alone_across_restarts(store):
    pay, ledger = payments(approval=lambda arguments: arguments["amount"] > 100)
    agent = agent_with([call("pay", amount=amount) for amount in (5, "200", 300)], "done", tools=[pay])
    async with Runtime([agent], store=store) as runtime:
        paused = await runtime.run(agent, "go", run_id="r")
        assert (paused.status, paused.error, ledger) == ("paused", None, [5])
        assert [(call.name, call.arguments) for call in paused.pending] == [("pay", {"amount": n}) for n in (200, 300)]
        assert paused.usage.input_tokens > 0
        with pytest.raises(RunFailed, match="paused"):
            _ = paused.output
    first, second = paused.pending
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.get("r")
        await run.approve(first.id, by="ann")
        assert ((await run.result()).pending, ledger) == ([second], [5, 200])
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.get("r")
        await run.reject(second.id, "Over the limit.")
        assert (await run.result()).output == "done"
        assert [event.payload["by"] for event in await of_type(run, "decision")] == ["ann", None]
    assert ledger == [5, 200]
    assert results_seen(agent)[2] == "Over the limit."


async def test_a_rejection_with_no_reason_says_that_the_call_did_not_run():
    pay, _ = payments(approval=True)
    agent = agent_with(call("pay", amount=5), "done", tools=[pay])
    async with Runtime([agent], store=":memory:") as runtime:
        run = await runtime.start(agent, "Pay")
        await run.reject((await run.result()).pending[0].id)
        await run.result()
    assert results_seen(agent) == ["This call was rejected and did not run."]


async def test_a_tools_own_error_is_not_taken_for_a_rejection():
    def pay():
        raise ToolError("No funds.", code="rejected")

    agent = agent_with(call("pay"), "done", tools=[pay])
    async with Runtime([agent], store=":memory:") as runtime:
        await runtime.run(agent, "Pay")
    assert results_seen(agent) == ["Error: No funds."]


async def test_the_first_decision_wins_and_repeating_it_succeeds(store):
    pay, ledger = payments(approval=True)
    agent = agent_with(raw_call("pay", '{"amount": 1}', "c"), "done", tools=[pay])
    async with Runtime([agent], store=store) as one, Runtime(store=store, worker=False) as other:
        for number in range(6):
            here = await one.start(agent, "go")
            await here.result()
            there = await other.get(here.id)
            yes, no = (here, there) if number % 2 else (there, here)
            ledger.clear()
            verdicts = await asyncio.gather(yes.approve("c"), no.reject("c", "no"), return_exceptions=True)
            assert sorted(type(verdict).__name__ for verdict in verdicts) == ["Conflict", "NoneType"]
            assert (await there.result()).status == "completed"
            assert ledger == ([1] if verdicts[0] is None else [])
            await (there.approve("c") if verdicts[0] is None else there.reject("c", "again"))
        with pytest.raises(NotFound):
            await there.approve("nope")
        with pytest.raises(NotFound):
            await other.get("nope")


async def test_an_approval_can_be_given_while_the_run_is_still_busy(store):
    gate = Gate()
    pay, ledger = payments(approval=True)
    agent = agent_with([raw_call("pay", '{"amount": 1}', "c"), call("Gate")], "done", tools=[pay, gate])
    async with Runtime([agent], store=store) as runtime, Runtime(store=store, worker=False) as other:
        run = await runtime.start(agent, "go")
        await until(lambda: of_type(run, "tool_held"))
        await (await other.get(run.id)).approve("c")
        await until(lambda: ledger)
        gate.open()
        assert (await run.result()).output == "done"


async def test_an_approval_expires_even_while_nothing_holds_the_run(store):
    pay, ledger = payments(approval=True, approval_timeout=0.3)
    agent = agent_with(raw_call("pay", '{"amount": 1}', "c"), "done", tools=[pay])
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.start(agent, "go")
        assert [event async for event in run.events()][-1].payload["output"] == "done"
        with pytest.raises(Conflict, match="expired"):
            await run.approve("c")
    assert not ledger and "in time" in results_seen(agent)[0]


async def test_a_pending_call_whose_tool_has_gone_or_changed_pauses_with_the_reason(store):
    script = raw_call("pay", '{"amount": 1}', "c"), "done"
    async with Runtime([agent_with(*script, tools=[payments(approval=True)[0]])], store=store) as runtime:
        await runtime.run("agent", "go", run_id="r")

    def pay(amount: int, currency: str = "JPY"):
        return currency

    for tools, expected in (([], "tool_missing"), ([pay], "tool_changed"), ([pay], None)):
        async with Runtime([agent := agent_with(*script, tools=tools)], store=store) as runtime:
            run = await runtime.get("r")
            await run.approve("c")
            assert (await run.result()).error_code == expected
    assert results_seen(agent) == ["JPY"]


async def test_after_an_unknown_outcome_the_tool_needs_approval_until_it_is_resolved(store):
    pay, ledger = payments()

    def script(request):
        asked = request.messages[-1]
        return call("pay", amount=int(asked.content)) if asked.role == "user" else "done"

    agent = agent_with(script, tools=[pay])
    async with Runtime([agent], store=store) as runtime:
        first = await runtime.start(agent, "13", session_id="chat")
        [unknown] = (await first.result()).unknown
        assert "unknown" in results_seen(agent)[0]
        assert (await runtime.run(agent, "1", session_id="elsewhere")).status == "completed"
        for amount in (2, 3):  # approving one call does not settle the doubt
            run = await runtime.start(agent, str(amount), session_id="chat")
            held = await run.result()
            assert (held.error_code, ledger[-1]) == ("unknown_outcome", amount - 1)
            await run.approve(held.pending[0].id)
            await run.result()
        unattended = await runtime.run(agent, "4", session_id="chat", on_unknown="fail")
        assert (unattended.status, unattended.error_code) == ("failed", "unknown_outcome")
        assert await runtime.prune(0) == 1
        for _ in range(2):
            await first.resolve(unknown.id, "it went through", by="ann")
        with pytest.raises(Conflict):
            await first.resolve(unknown.id, "it did not")
        assert (await runtime.run(agent, "5", session_id="chat")).status == "completed"
        assert [event async for event in first.events()][-1].type == "run_end"
        assert (await journal(first))[-1].type == "tool_resolved"
    assert ledger == [13, 1, 2, 3, 5]
    assert results_seen(agent)[0] == "it went through"


async def test_resolving_an_unknown_does_not_release_the_repeat_that_it_held(store):
    pay, ledger = payments()
    agent = agent_with(call("pay", amount=13), call("pay", amount=13), "done", tools=[pay])
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.start(agent, "go")
        paused = await run.result()
        await run.resolve(paused.unknown[0].id, "paid after all")
        assert (await run.result()).pending == paused.pending
        await run.reject(paused.pending[0].id, "already paid")
        assert (await run.result()).output == "done"
    assert (ledger, results_seen(agent)[0]) == ([13], "paid after all")


async def test_a_sibling_waiting_for_its_permit_is_held_once_an_outcome_is_unknown(store):
    pay, ledger = payments(max_concurrency=1)
    agent = agent_with([call("pay", amount=13), call("pay", amount=1)], "done", tools=[pay])
    async with Runtime([agent], store=store) as runtime:
        assert (await runtime.run(agent, "go")).status == "paused"
    assert ledger == [13]


async def test_a_deferred_result_holds_nothing_and_comes_from_anywhere(store):
    def export(ctx: ToolContext):
        return Deferred({"job": ctx.call_id})

    agent = agent_with(call("export"), "done", tools=[export])
    async with Runtime([agent], store=store) as runtime, Runtime(store=store, worker=False) as other:
        paused = await runtime.run(agent, "go")
        assert [call.reason for call in paused.pending] == ["deferred"]
        run = await other.get(paused.run_id)
        await run.resolve(paused.pending[0].id, {"rows": 3})
        assert (await run.result()).output == "done"
    assert results_seen(agent) == ['{"rows":3}']


async def test_a_deferred_result_may_come_before_the_tool_returns(store):
    async def export(ctx: ToolContext):
        await (await runtime.get(ctx.run_id)).resolve(ctx.call_id, "quick")
        return Deferred()

    agent = agent_with(call("export"), "done", tools=[export])
    async with Runtime([agent], store=store) as runtime:
        assert (await runtime.run(agent, "go")).output == "done"
    assert results_seen(agent) == ["quick"]


@pytest.mark.parametrize("remote", [False, True])
async def test_pause_lets_calls_under_way_finish_and_starts_no_other(store, remote):
    gate = Gate()
    agent = agent_with(call("Gate"), "done", tools=[gate])
    async with Runtime([agent], store=store) as runtime, Runtime(store=store, worker=False) as other:
        run = await runtime.start(agent, "go")
        run = await other.get(run.id) if remote else run
        await gate.reached()
        await run.pause()
        gate.open()
        paused = await run.result()
        assert (paused.status, paused.unknown, len(requests_of(agent))) == ("paused", [], 1)
        await run.resume()
        assert (await run.result()).output == "done"
        await run.resume(), await run.pause(), await run.cancel()
        assert (await run.result()).output == "done"
    assert gate.entered == 1


@pytest.mark.parametrize("remote", [False, True])
async def test_cancel_during_a_tool_ends_the_stream_and_leaves_the_session_usable(store, remote):
    gate = Gate()
    agent = agent_with(
        lambda request: [call("Gate"), call("Gate")] if len(request.messages) == 1 else "done",
        tools=[tool(gate, max_concurrency=1)],
    )
    async with Runtime([agent], store=store) as runtime, Runtime(store=store, worker=False) as other:
        run = await runtime.start(agent, "go", session_id="chat")
        run = await other.get(run.id) if remote else run
        await gate.reached()
        await run.cancel()
        assert [event async for event in run.events()][-1].payload["status"] == "cancelled"
        assert ((await run.result()).status, gate.inside, gate.entered) == ("cancelled", 0, 1)
        assert (await runtime.run(agent, "again", session_id="chat")).output == "done"
    assert_valid(requests_of(agent)[-1].messages)
    started, waiting = results_seen(agent)
    assert "unknown" in started and "Not run" in waiting


async def test_a_run_can_be_cancelled_with_no_worker_at_all(store):
    agent = agent_with("done")
    async with Runtime([agent], store=store, worker=False) as runtime:
        run = await runtime.start(agent, "go")
        await run.pause()
        assert (await run.result()).status == "paused"
        await run.resume()
        assert (await run.state())["status"] == "queued"
        await run.cancel()
        assert (await run.result()).status == "cancelled"
    assert not requests_of(agent)


async def test_cancelling_the_wait_does_not_cancel_the_run(store):
    gate = Gate()
    agent = agent_with(call("Gate"), "done", tools=[gate])
    async with Runtime([agent], store=store) as runtime:
        for name, ticks in (("at once", 1), ("later", 200)):
            waiting = asyncio.create_task(runtime.run(agent, "go", run_id=name))
            for _ in range(ticks):
                await asyncio.sleep(0)
            waiting.cancel()
        await gate.reached(2)
        gate.open()
        assert [(await (await runtime.get(name)).result()).output for name in ("at once", "later")] == ["done"] * 2


async def test_a_failed_run_goes_on_from_where_it_failed(store):
    pay, ledger = payments()
    outage = [ModelError("down", code="outage")] * 2
    agent = agent_with(call("pay", amount=1), lambda _: outage.pop() if outage else "done", tools=[pay])
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.start(agent, "go")
        assert (await run.result()).error_code == "outage"
        await run.retry()
        assert (await run.result()).error_code == "outage"
        await run.resume()
        assert (await run.result()).output == "done"
        assert [event async for event in run.events()] == await journal(run)
        with pytest.raises(Conflict, match="only a failed run"):
            await run.retry()
    assert ledger == [1]


async def test_a_run_that_its_session_has_left_behind_cannot_be_retried(store):
    agent = agent_with(ModelError("down"))
    async with Runtime([agent], store=store) as runtime:
        first = await runtime.start(agent, "one", session_id="chat")
        await runtime.run(agent, "two", session_id="chat")
        with pytest.raises(Conflict, match="gone on"):
            await first.retry()


@pytest.mark.parametrize("approval", [False, True])
async def test_a_deadline_ends_a_run_whether_it_is_working_or_paused(store, approval):
    agent = agent_with(call("Gate"), tools=[tool(Gate(), approval=approval)])
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.start(agent, "go", timeout=0.3)
        assert [event async for event in run.events()][-1].payload["error"]["code"] == "timeout"


@pytest.mark.parametrize("session", ["same", "other"])
async def test_a_deadline_ends_a_run_that_is_still_queued(store, session):
    gate = Gate()
    agent = agent_with(lambda _: gate())
    async with Runtime([agent], store=store, max_runs=2 if session == "same" else 1, grace=0) as runtime:
        await runtime.start(agent, "go", session_id="same")
        assert (await runtime.run(agent, "go", session_id=session, timeout=0.1)).error_code == "timeout"


async def test_a_start_cancels_a_paused_run_whose_agent_this_runtime_lacks(store):
    old = agent_with(call("pay", amount=1), tools=[payments(approval=True)[0]], name="old")
    async with Runtime([old], store=store) as runtime:
        await runtime.run(old, "go", session_id="chat")
    async with Runtime([new := agent_with("done")], store=store) as runtime:
        assert (await runtime.run(new, "go", session_id="chat", on_busy="cancel")).output == "done"


def slow_payments(**options):
    """Each call outlives its clock, and answers once `finish` is set."""
    ledger, finish = [], asyncio.Event()

    async def pay() -> str:
        ledger.append(1)
        with contextlib.suppress(asyncio.CancelledError):
            await finish.wait()
        await finish.wait()
        return "paid"

    return tool(pay, **options), ledger, finish


@pytest.mark.parametrize("repeat", [call("pay"), call("helper", input="pay")])
async def test_a_late_result_does_not_clear_a_repeat_that_was_proposed_blindly(store, repeat):
    pay, ledger, finish = slow_payments(timeout=0.05)

    async def after_the_late_result(request):
        finish.set()
        await until(lambda: of_type(run, "tool_resolved"))
        return repeat

    helper = agent_with(call("pay"), tools=[pay], name="helper")
    agent = agent_with(call("pay"), after_the_late_result, tools=[pay, helper])
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.start(agent, "go")
        assert ((await run.result()).error_code, ledger) == ("unknown_outcome", [1])


async def test_a_run_learns_of_an_earlier_runs_late_result_before_its_gate_opens(store):
    pay, ledger, finish = slow_payments()

    async def reply(request):
        if request.run_id == "second" and not request.turn:
            finish.set()
            await until(lambda: of_type(first, "tool_resolved"))
        return call("pay") if request.turn < 2 else "done"

    agent = agent_with(reply, tools=[pay])
    async with Runtime([agent], store=store) as runtime:
        first = await runtime.start(agent, "go", session_id="chat")
        await until(lambda: ledger)
        second = await runtime.start(agent, "go", session_id="chat", run_id="second", on_busy="cancel")
        [blind] = (await second.result()).pending
        assert ledger == [1]
        await second.reject(blind.id, "wait")
        assert (await second.result()).output == "done"
    assert (results_seen(agent)[0], ledger) == ("paid", [1, 1])


async def test_a_held_run_names_and_resolves_the_earlier_runs_unknown_call(store):
    pay, _ = payments()
    agent = agent_with(call("pay", amount=13), "done", tools=[pay])
    async with Runtime([agent], store=store) as runtime:
        first, second = [await runtime.start(agent, "go", session_id="chat") for _ in range(2)]
        await second.resolve((await second.result()).pending[0].after, "paid")
        assert (await first.result()).unknown == []


@pytest.mark.parametrize("again", ["retries", "replan"])
async def test_a_late_result_completes_its_step_instead_of_the_repeat(store, again):
    pay, ledger, finish = slow_payments()

    def planner(request):
        retries = 1 if again == "retries" else 0
        return Plan(steps=[Step(id="a", type="tool", tool="pay", timeout=0.05 * request.version, retries=retries)])

    async with Runtime([agent := Agent("agent", tools=[pay], planner=planner)], store=store) as runtime:
        run = await runtime.start(agent, "go")
        assert (await run.result()).error_code == "unknown_outcome"
        finish.set()
        assert [event async for event in run.events()][-1].payload["output"] == "paid"
        assert ((await run.result()).pending, ledger) == ([], [1])


async def test_a_run_can_be_cancelled_while_it_waits_for_its_deps(store):
    gate = Gate()
    async with Runtime([agent := agent_with("done")], store=store, deps=gate) as runtime:
        run = await runtime.start(agent, "go")
        await gate.reached()
        await run.cancel()
        assert ((await run.result()).status, gate.inside) == ("cancelled", 0)
