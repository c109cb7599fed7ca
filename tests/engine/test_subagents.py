"""Sub-agents and handoffs."""

import asyncio

import pytest

from callboard import Agent, Hooks, NotFound, Plan, Runtime, Step
from callboard.testing import call
from tests.engine.steps import step, worker
from tests.support import Gate, agent_with, journal, of_type, requests_of, results_seen, run_once

databases = pytest.mark.databases


@databases
async def test_a_childs_approval_shows_in_its_root_and_survives_a_restart(store):
    work, log = worker(approval=True)
    child = agent_with(call("work", name="x"), "child done", tools=[work], name="child")
    root = agent_with([call("child", input="one"), call("child", input="two")], "done", tools=[child])
    async with Runtime([root], store=store) as runtime:
        paused = await runtime.run(root, "go", user_id="ann")
    first, second = paused.pending
    assert first.id != second.id
    async with Runtime([root], store=store) as runtime:
        run, of_child = await runtime.get(paused.run_id), await runtime.get(second.run_id)
        with pytest.raises(NotFound):
            await of_child.approve(first.id)
        await run.approve(first.id)
        await of_child.approve(second.id)
        result = await run.result()
        assert (await of_child.result()).output == "child done"
        assert [row.user_id for row in await runtime.runs(parent_id=run.id)] == ["ann", "ann"]
        assert [row.id for row in await runtime.runs()] == [run.id]
        assert (await run.state(at=3))["children"] == []
        assert (await of_child.state(at=1))["status"] == "queued"
        replies = [event for member in (run, of_child) for event in await of_type(member, "llm_response")]
    assert result.usage.input_tokens > sum(event.payload["reply"]["usage"]["input_tokens"] for event in replies)
    assert (log, results_seen(root)) == (["x", "x"], ["child done"] * 2)
    assert [request.messages[0].content for request in requests_of(child)[:2]] == ["one", "two"]


@databases
async def test_cancelling_a_root_cancels_its_children_and_a_child_can_be_cancelled_alone(store):
    gate = Gate()
    child = agent_with(call("Gate"), tools=[gate], name="child")
    root = agent_with([call("child", input="a"), call("child", input="b")], tools=[child])
    async with Runtime([root], store=store) as runtime:
        run = await runtime.start(root, "go")
        await gate.reached(2)
        children = [await runtime.get(id) for id in (await run.state())["children"]]
        await children[0].cancel()
        assert ((await children[0].result()).status, (await run.state())["status"]) == ("cancelled", "running")
        await run.cancel()
        assert [(await member.result()).status for member in (run, *children)] == ["cancelled"] * 3
        assert (await journal(children[1]))[-1].type == "run_end"
    assert gate.inside == 0


async def test_an_unknown_outcome_reaches_sub_agents():
    def pay():
        raise TimeoutError

    child = agent_with(call("pay"), tools=[pay], name="child")
    root = agent_with(call("pay"), call("child", input="pay for me"), tools=[pay, child])
    assert (await run_once(root)).error_code == "unknown_outcome"
    assert (await run_once(root, on_unknown="fail")).status == "failed"


async def test_descendants_share_max_steps_and_depth_is_bounded():
    child = agent_with(lambda request: call("nothing", n=request.turn), name="child")
    root = agent_with(call("child", input="x"), "done", tools=[child], max_steps=5)
    assert ((await run_once(root)).error_code, len(requests_of(child))) == ("max_steps", 4)
    endless = Agent("endless", planner=Plan(steps=[Step(id="again", type="agent", agent="endless")]))
    assert (await run_once(endless)).error_code == "max_depth"


async def test_a_retried_agent_step_goes_on_with_its_child_instead_of_repeating_it():
    work, log = worker(failing="b")
    child = Agent("child", tools=[work], planner=Plan(steps=[step("a"), step("b", after="a")]))
    root = Agent("root", tools=[child], planner=Plan(steps=[Step(id="s", type="agent", agent=child, retries=1)]))
    assert ((await run_once(root)).output["name"], log) == ("b", ["a", "b", "b"])


async def test_a_childs_input_goes_through_its_hook():
    child = agent_with("done", name="child", hooks=Hooks(on_input=str.upper))
    await run_once(agent_with(call("child", input="quiet"), "done", tools=[child]))
    assert requests_of(child)[0].messages[0].content == "QUIET"


async def test_a_thousand_parents_finish_in_ten_places():
    child = agent_with("child done", name="child")
    root = Agent("root", tools=[child], planner=Plan(steps=[Step(id="s", type="agent", agent="child")]))
    async with Runtime([root], store=":memory:", max_runs=10) as runtime:
        results = await asyncio.gather(*(runtime.run(root, "go") for _ in range(1000)))
    assert {result.output for result in results} == {"child done"}


async def test_a_handoff_gives_the_conversation_to_another_agent():
    work, log = worker()
    billing = agent_with(None, call("work", name="x"), "Refunded.", name="billing", instructions="Bill.", tools=[work])
    front = agent_with(call("transfer_to_billing"), handoffs=[billing])
    result = await run_once(front, "I want a refund")
    assert (result.output, result.agent, log) == ("Refunded.", "billing", ["x"])
    assert (requests_of(billing)[0].instructions, requests_of(billing)[0].messages[0].content) == (
        *("Bill.", "I want a refund"),
    )


async def test_a_cancelled_child_is_not_started_afresh():
    gate = Gate()
    child = agent_with(call("Gate"), tools=[gate], name="child")
    plan = Plan(steps=[Step(id="s", type="agent", agent=child, retries=2)])
    async with Runtime([root := Agent("root", tools=[child], planner=lambda _: plan)], store=":memory:") as runtime:
        run = await runtime.start(root, "go")
        await gate.reached()
        await (await runtime.get((await run.state())["children"][0])).cancel()
        assert ((await run.result()).error_code, gate.entered) == ("child_cancelled", 1)


async def test_a_parent_is_told_what_its_failed_child_had_already_done():
    work, _ = worker()
    child = agent_with(call("work", name="invoice"), tools=[work], name="child")
    await run_once(root := agent_with(call("child", input="x"), "done", tools=[child]))
    assert 'work {"name":"invoice"} (ok)' in results_seen(root)[0]
