"""Generated runs, crashed at every journal boundary, must keep the guarantees.

CALLBOARD_CRASH_POINTS sets how many crashes to try; `make simulate` asks for 10,000.
"""

import asyncio
import logging
import os
import random
from collections import Counter

import pytest

from callboard import Agent, Deferred, Plan, Step, ToolContext, ToolError, tool
from callboard.executor import attempt
from callboard.testing import CRASHES, RESTARTS, ScriptedModel, call, crash_everywhere
from tests.support import assert_valid, journal

CRASH_POINTS = int(os.environ.get("CALLBOARD_CRASH_POINTS", 480))
SHARDS = 4
TOOLS = ["pay", "pay", "look", "refund", "broken", "lost", "slowly", "export"]


class World:
    """Agents made from a seed, and a record of all that their models and tools did."""

    def __init__(self, seed):
        self.seed = seed

    def make_agents(self):
        self.effects, self.approved, self.asked, self.finished = Counter(), set(), [], []
        self.random = random.Random(self.seed)
        self.tools = self.make_tools()
        helper = Agent("helper", self.make_model(TOOLS, 2), tools=self.tools)
        plans = [self.make_plan() for _ in range(2)]
        planner = self.random.choice([None, None, plans[0], lambda request: plans[min(request.version - 1, 1)]])
        model = self.make_model([*TOOLS, "helper"], 3)
        return Agent("root", model, tools=[*self.tools, helper], planner=planner, max_steps=99, max_replans=1)

    def make_tools(self):
        def act(name, then=lambda: "ok", ticks=0, **options):
            async def run(ctx: ToolContext, n: int = 0):
                self.effects[name, ctx.run_id, ctx.call_id] += 1
                for _ in range(ticks):
                    await asyncio.sleep(0)
                return then()

            return tool(run, name=name, **options)

        def fail(error):
            raise error

        return [
            act("pay"),
            act("slowly", ticks=12, max_concurrency=1),
            act("look", idempotent=True),
            act("refund", approval=True),
            act("broken", lambda: fail(ToolError("no"))),
            act("lost", lambda: fail(ConnectionResetError())),
            act("export", Deferred),
        ]

    def make_model(self, names, most_turns):
        def make_call(name):
            return call(name, input="help") if name == "helper" else call(name, n=self.random.randrange(1000))

        turns = [
            [make_call(self.random.choice(names)) for _ in range(self.random.randint(1, 3))]
            for _ in range(self.random.randint(0, most_turns))
        ]

        def reply(request):
            assert_valid(request.messages)
            self.asked.append(request)
            turn = sum(message.role == "assistant" for message in request.messages)
            return turns[turn] if turn < len(turns) else "done"

        return ScriptedModel(reply)

    def make_plan(self):
        steps = []
        for number in range(self.random.randint(1, 4)):
            kind = self.random.choice(["tool", "tool", "llm", "agent"])
            target = {"tool": {"tool": self.random.choice(TOOLS)}, "agent": {"agent": "helper"}, "llm": {}}[kind]
            dependencies = [step.id for step in steps if self.random.random() < 0.5]
            steps.append(Step(id=f"s{number}", type=kind, dependencies=dependencies, **target))
        return Plan(steps=steps)

    async def on_pause(self, run, result):
        pending = result.pending[0]
        if pending.reason == "deferred":
            await run.resolve(pending.id, "exported")
        elif pending.arguments.get("n", 1) % 4:
            self.approved.add(pending.id)
            await run.approve(pending.id)
        else:
            await run.reject(pending.id, "no")

    async def check(self, trial):
        assert trial.result.status == "completed" or trial.result.error_code in {
            *("tool_error", "transport", "recovered", "actor_died", "rejected")
        }, trial.result.error
        events, members = [], [trial.run.id]
        for member in members:
            run = await trial.runtime.get(member)
            own = await journal(run)
            assert [event.seq for event in own] == list(range(1, len(own) + 1))
            assert Counter(event.type for event in own)["run_end"] == 1
            members += (await run.state())["children"]
            events += own
        self.check_effects(events)
        self.check_plans(events)

    def check_effects(self, events):
        started = {event.payload["call_id"]: event for event in events if event.type == "tool_call"}
        for (name, _, call_id), count in self.effects.items():
            assert count == 1 or name == "look", f"{name} had its effect {count} times"
            assert call_id in started, "an effect has no stored start"
            assert name != "refund" or call_id in self.approved
        for result in (event for event in events if event.type == "tool_result"):
            if result.payload["status"] == "unknown":
                name = started[result.payload["call_id"]].payload["name"]
                resolved = [
                    e for e in events if e.type == "tool_resolved" and e.payload["call_id"] == result.payload["call_id"]
                ]
                later = [i for i, e in started.items() if e.payload["name"] == name and e.timestamp > result.timestamp]
                assert resolved or set(later) <= self.approved, "a call went ahead blindly after an unknown outcome"
        answers = Counter((event.run_id, event.step) for event in events if event.type == "llm_response")
        requests = Counter((event.run_id, event.step) for event in events if event.type == "llm_request")
        assert answers == requests, "a stored reply was fetched again"

    def check_plans(self, events):
        completed, specs = set(), {}
        for event in (event for event in events if event.run_id == "trial"):
            if event.type == "plan":
                specs = {step["id"]: step for step in event.payload["plan"]["steps"]}
            elif event.type == "state_transition" and event.payload["scope"] == "step":
                assert event.step not in completed, "a completed step moved again"
                if event.payload["status"] == "running":
                    assert set(specs[event.step]["dependencies"]) <= completed
                elif event.payload["status"] == "completed":
                    completed.add(event.step)


async def simulate(seeds, faults, points):
    for seed in seeds:
        world = World(seed)
        trials = crash_everywhere(world.make_agents, "go", faults=faults(seed), on_pause=world.on_pause)
        async for trial in trials:
            try:
                await world.check(trial)
            except AssertionError as error:
                error.add_note(f"seed {seed}, fault {trial.fault!r} at commit {trial.boundary}")
                await trials.aclose()
                raise
            points -= 1
        if points <= 0:
            return
    raise AssertionError("the seeds ran out")


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "callboard")


@pytest.mark.timeout(0)
@pytest.mark.parametrize("shard", range(SHARDS))
async def test_the_guarantees_hold_at_every_crash_point(shard):
    await simulate(range(shard, 10**6, SHARDS), lambda _: CRASHES, CRASH_POINTS // SHARDS)


@pytest.mark.timeout(0)
@pytest.mark.parametrize("role", RESTARTS)
async def test_the_guarantees_hold_when_an_actor_restarts(role):
    await simulate(range(100 * RESTARTS.index(role), 10**6), lambda _: [role], CRASH_POINTS // 20)


async def test_the_simulation_catches_a_runtime_that_does_not_store_the_start(monkeypatch):
    at_once = asyncio.Future()
    at_once.set_result(None)
    monkeypatch.setattr(attempt, "STORED", at_once)
    with pytest.raises(AssertionError, match="had its effect 2 times"):
        await simulate(range(20), lambda _: ["before"], 10**6)
