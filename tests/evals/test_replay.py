import asyncio
import sys

import pytest

from callboard import MCP, Agent, Conflict, Hooks, Model, NotFound, Plan, Runtime, tool
from callboard.evals import replay
from callboard.testing import call
from callboard.tools import Toolset
from tests.evals.recorded import (
    SCENES,
    Approvals,
    Compacted,
    Family,
    Guarded,
    Hooked,
    Parallel,
    Replanned,
    Scene,
    SettledAndRetried,
    events_of,
    looking,
    seq_of,
)


@pytest.mark.parametrize("kind", [*SCENES, Guarded, SettledAndRetried])
async def test_an_unchanged_agent_replays_without_a_tool_a_model_or_a_write(kind, store):
    scene = kind()
    agent = scene.build()
    async with Runtime([agent], store=store, deps=lambda: scene.ran.append("deps")) as runtime:
        result = await scene.drive(runtime, agent)
        assert result.output == "done"

        async def traces():
            asked = [len(model.requests) for one in runtime.agents.values() for model in one.models]
            return list(scene.ran), asked, await runtime.runs(), await events_of(runtime, result.run_id)

        before = await traces()
        replayed = await replay(runtime, result.run_id)
        assert (replayed.difference, replayed.whole) == (None, True)
        assert replayed.matched >= 9
        assert await traces() == before


async def differing(kind, change):
    scene = kind()
    agent = scene.build()
    async with Runtime([agent], store=":memory:") as runtime:
        result = await scene.drive(runtime, agent)
        ran = list(scene.ran)
        difference = (await replay(runtime, result.run_id, agents=[change(scene, agent)])).difference
        assert scene.ran == ran
        return difference, (await events_of(runtime, difference.run_id))[difference.seq - 1]


def reworded(scene, agent):
    return agent.replace(tools=[tool(scene.look.handler, idempotent=True, description="New."), scene.send, scene.pay])


def unguarded(scene, agent):
    return agent.replace(tools=[scene.look, scene.send, tool(scene.pay.handler)])


@pytest.mark.parametrize(
    ("kind", "change", "what", "event", "today"),
    [
        (Parallel, {"instructions": "Ramble."}, "model request: instructions", "llm_request", "Ramble."),
        (Hooked, {"instructions": lambda run: "Hi."}, "model request: instructions", "llm_request", "Hi."),
        (Parallel, {"tools": []}, "model request: tools", "llm_request", []),
        (Parallel, reworded, "model request: description of look", "llm_request", "New."),
        (Parallel, {"model": Model("openai:other")}, "model request: model", "llm_request", "openai:other"),
        (Parallel, {"output": int}, "model request: output schema", "llm_request", {"type": "integer"}),
        (Parallel, {"check": str.isupper}, "run end: check", "run_end", {"passed": False}),
        (Parallel, {"max_steps": 2}, "next event", "llm_request", {"event": "step end", "status": "failed"}),
        (Approvals, unguarded, "tool call: needs approval", "tool_held", False),
        (Hooked, {"hooks": Hooks()}, "tool call: arguments", "tool_call", {"key": "k"}),
        (Replanned, {"planner": Plan(steps=[looking("a", "b")])}, "plan: steps", "plan", None),
        (Replanned, {"max_replans": 0}, "next event", "plan", None),
        (Compacted, {"max_context_tokens": 90_000}, "next event", "context_edit", {"event": "model request"}),
    ],
)
async def test_the_first_difference_is_named_with_its_event(kind, change, what, event, today):
    difference, recorded = await differing(kind, change if callable(change) else lambda _, a: a.replace(**change))
    assert (difference.what, recorded.type) == (what, event)
    if isinstance(today, dict):
        assert today.items() <= difference.today.items()
    elif today is not None:
        assert difference.today == today


async def test_a_change_in_a_sub_agent_is_found_in_the_child_run():
    def change(scene, agent):
        return agent.replace(tools=[agent.tools[0].replace(instructions="Ramble.")])

    difference, recorded = await differing(Family, change)
    assert (difference.recorded, difference.today, recorded.type) == ("Be brief.", "Ramble.", "llm_request")


async def test_paused_and_cancelled_runs_replay_as_far_as_they_go():
    scene = Scene()
    agent = scene.agent(call("look", key="k"), [call("pay", euros=1), call("look", key="j")], "done")
    async with Runtime([agent], store=":memory:") as runtime:
        run = await runtime.start(agent, "go", session_id="s")
        await run.result()
        queued = await runtime.start(agent, "next", session_id="s", on_busy="queue")
        with pytest.raises(Conflict, match="has not begun"):
            await replay(runtime, queued.id)
        await queued.cancel()
        for then in (run.cancel, run.state):
            replayed = await replay(runtime, run.id)
            assert (replayed.difference, replayed.whole) == (None, False)
            changed = await replay(runtime, run.id, agents=[agent.replace(max_steps=1)])
            assert changed.difference.seq == await seq_of(runtime, run.id, "llm_request", 1)
            await then()
        assert scene.ran == [("look", "k"), ("look", "j")]
        with pytest.raises(NotFound, match="needs the agent 'clerk'"):
            await replay(runtime, run.id, agents=[Agent("other")])


async def test_a_run_that_was_interrupted_and_recovered_replays(store):
    scene = Scene()
    agent = scene.agent([call("look", key="k", delay=0.3), call("send", to="a", delay=30)], "done")
    async with Runtime([agent], store=store, grace=0) as runtime:
        run = await runtime.start(agent, "go")
        while len(scene.ran) < 2:
            await asyncio.sleep(0.001)
    async with Runtime([agent], store=store) as runtime:
        assert len((await (await runtime.get(run.id)).result()).unknown) == 1
        assert (await replay(runtime, run.id)).difference is None


async def test_outside_tools_are_known_from_the_recording_and_never_started(tmp_path):
    scene, started = Scene(), tmp_path / "started"
    agent, plugins = scene.agent(call("send", to="a"), "done", tools=[]), [Toolset([scene.send])]
    async with Runtime([agent], store=":memory:", actors=plugins) as runtime:
        result = await runtime.run(agent, "go")
        served = agent.replace(tools=[MCP(command=[sys.executable, "-c", f"open({str(started)!r}, 'w')"])])
        assert (await replay(runtime, result.run_id, agents=[served])).difference is None
        assert (await replay(runtime, result.run_id, actors=plugins)).difference is None
        assert (await replay(runtime, result.run_id)).difference.what == "model request: tools"
    assert scene.ran == [("send", "a")] and not started.exists()
