"""Plans and replanning."""

import json
import random

import pytest
from pydantic import BaseModel

from callboard import Agent, File, Hooks, Invalid, NotFound, Plan, Runtime, Step, ToolContext, ToolError, tool
from tests.engine.steps import step, worker
from tests.support import Gate, agent_with, of_type, requests_of, run_once, until

databases = pytest.mark.databases


def has_rows(output):
    return output["rows"]


def statuses(state):
    return {step["id"]: step["status"] for step in state["plan"]["steps"]}


@databases
async def test_outputs_reach_dependants_and_state_is_one_document_at_any_seq(store):
    work, _ = worker()
    plan = Plan(
        goal="Advise.",
        steps=[
            step("a", input={"name": {"$ref": "input.city"}}),
            step("b", after="a", input={"name": "b", "value": [{"$ref": "a.rows.1"}, {"$ref": "a.name"}]}),
            Step(id="c", type="llm", dependencies=["b"], input="Give advice."),
        ],
    )
    agent = agent_with("Take a coat.", tools=[work], planner=plan)
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.start(agent, {"city": "Oslo"})
        assert (await run.result()).output == "Take a coat."
        state = await run.state()
        assert json.loads(json.dumps(state)) == state == await run.state(at=state["seq"])
        assert (state["status"], state["plan"]["goal"], state["plan"]["version"]) == ("completed", "Advise.", 1)
        assert state["observations"]["b"]["value"] == [2, "Oslo"]
        then = await run.state(at=(await of_type(run, "tool_call"))[1].seq)
        assert statuses(then) == {"a": "completed", "b": "running", "c": "pending"}
        assert (then["current_steps"], list(then["observations"]), then["usage"]["input_tokens"]) == (["b"], ["a"], 0)
        with pytest.raises(NotFound):
            await run.state(at=state["seq"] + 1)
    [prompt] = requests_of(agent)[0].messages
    assert all(part in prompt.content for part in ("Give advice.", '[2,"Oslo"]', '{"city":"Oslo"}'))


async def test_a_step_starts_as_soon_as_its_own_dependencies_are_done():
    gate, (work, log) = Gate(), worker()
    plan = Plan(steps=[step("slow", "Gate", input={}), step("a"), step("b", after="a"), step("c", after=["slow", "b"])])
    agent = Agent("agent", tools=[work, gate], planner=plan)
    async with Runtime([agent], store=":memory:") as runtime:
        run = await runtime.start(agent, "go")
        await until(lambda: log == ["a", "b"])
        gate.open()
        assert (await run.result()).output["name"] == "c"


BAD_PLANS = [
    ([], "from 1 to"),
    ([step("a"), step("a")], "duplicate"),
    ([step("a", after="b"), step("b", after="a")], "cycle"),
    ([step("a", after="z")], "unknown step 'z'"),
    ([step("a"), step("b", input={"name": {"$ref": "a.name"}})], r"\$ref"),
    ([step("a.b")], "needs an id"),
    ([Step(id="a", type="tool")], "names no tool"),
    ([step("a", input="text")], "object of arguments"),
    ([step(f"s{n}") for n in range(10_001)], "from 1 to"),
]


@pytest.mark.parametrize(("steps", "cause"), BAD_PLANS, ids=[cause for _, cause in BAD_PLANS])
def test_a_bad_fixed_plan_is_refused_when_the_agent_is_defined(steps, cause):
    with pytest.raises(Invalid, match=cause):
        Agent("agent", planner=Plan(steps=steps))


@pytest.mark.parametrize(
    ("planner", "cause"),
    [
        (Plan(steps=[step("a"), step("b", "wrok")]), "unknown tool 'wrok'"),
        (Plan(steps=[step("a"), Step(id="b", type="agent", agent="nobody")]), "unknown agent"),
        (lambda _: Plan(steps=[step("a", after="a")]), "cycle"),
        (lambda _: "a plan", "not a Plan"),
        (lambda _: 1 / 0, "ZeroDivisionError"),
    ],
)
async def test_no_step_of_a_bad_plan_runs(planner, cause):
    work, log = worker()
    assert cause in (await run_once(Agent("agent", tools=[work], planner=planner))).error
    assert not log


@databases
async def test_with_no_way_to_replan_dependants_are_skipped_and_a_retry_repeats_nothing(store):
    work, log = worker(failing="b")
    plan = Plan(
        steps=[step("a"), step("b", after="a"), step("c", after="b"), step("d", after="a"), step("e", after="d")]
    )
    agent = Agent("agent", tools=[work], planner=plan)
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.start(agent, "go")
        assert (await run.result()).error == "tool_error: step 'b' failed: b broke"
        assert "".join(status[0] for status in statuses(await run.state()).values()) == "cfscc"
        await run.retry()
        assert (await run.result()).status == "completed"
    assert sorted(log) == list("abbcde")


@pytest.mark.parametrize("kind", ["tool", "llm"])
async def test_a_reference_to_a_missing_field_fails_its_step(kind):
    work, log = worker()
    target = {"tool": "work"} if kind == "tool" else {}
    last = Step(id="b", type=kind, dependencies=["a"], input={"name": {"$ref": "a.nope"}}, **target)
    result = await run_once(agent_with(tools=[work], planner=Plan(steps=[step("a"), last])))
    assert (result.error_code, log) == ("bad_reference", ["a"])
    assert "a.nope" in result.error


async def test_steps_have_their_own_retries_under_one_key():
    keys = []

    def flaky(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        return 1 / (len(keys) // 3)

    plan = Plan(steps=[step("a", flaky, input=None, retries=2)])
    assert (await run_once(Agent("agent", tools=[flaky], planner=plan))).output == 1
    assert (len(keys), len(set(keys))) == (3, 1)


@pytest.mark.parametrize("kind", ["tool", "llm", "agent"])
async def test_steps_have_their_own_timeout(kind):
    gate = Gate()
    child = agent_with(lambda _: gate(), name="child")
    target = {"tool": {"tool": "Gate"}, "agent": {"agent": child}, "llm": {}}[kind]
    plan = Plan(steps=[Step(id="a", type=kind, timeout=0.05, **target)])
    result = await run_once(agent_with(lambda _: gate(), tools=[gate, child], planner=plan))
    assert (result.error_code, gate.inside) == ("timeout", 0)


async def test_a_steps_retry_after_an_unknown_outcome_waits_for_approval():
    gate = Gate()
    plan = Plan(steps=[step("a", "Gate", input={}, retries=1, timeout=0.05)])
    result = await run_once(Agent("agent", tools=[gate], planner=plan))
    assert (result.status, result.error_code, gate.entered) == ("paused", "unknown_outcome", 1)


async def test_a_resolved_step_is_not_run_again_on_retry():
    gate = Gate()
    agent = Agent("agent", tools=[gate], planner=Plan(steps=[step("a", "Gate", input={}, timeout=0.05)]))
    async with Runtime([agent], store=":memory:") as runtime:
        run = await runtime.start(agent, "go")
        await run.resolve((await run.result()).unknown[0].id, "it worked")
        await run.retry()
        assert ((await run.result()).output, gate.entered) == ("it worked", 1)


@pytest.mark.parametrize("on_tool", [True, False])
async def test_a_failed_check_leaves_a_step_completed_and_holds_back_its_dependants(on_tool):
    work, log = worker(check=has_rows if on_tool else None)
    empty = step("empty", check=None if on_tool else lambda output: output["rows"])
    agents = [
        Agent("alone", tools=[work], planner=Plan(steps=[empty])),
        Agent("needed", tools=[work], planner=Plan(steps=[empty, step("b", after=["empty"])])),
    ]
    async with Runtime(agents, store=":memory:") as runtime:
        alone = await runtime.run("alone", "go")
        assert (alone.status, alone.check.passed) == ("completed", False)
        run = await runtime.start("needed", "go")
        assert (await run.result()).error_code == "check_failed"
        assert statuses(await run.state()) == {"empty": "completed", "b": "skipped"}
    assert log == ["empty"] * 2


@databases
async def test_replanning_keeps_what_completed_and_lets_running_steps_settle(store):
    gate, (work, log), requests = Gate(), worker(), []

    def planner(request):
        requests.append(request)
        source = step("source", input={"name": "empty" if request.version == 1 else "backup"}, check=has_rows)
        extra = step("old" if request.version == 1 else "new", after=["source"])
        return Plan(steps=[step("slow", "Gate", input={}), source, extra])

    agent = Agent("agent", tools=[work, gate], planner=planner)
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.start(agent, "go")
        await until(lambda: of_type(run, "observation"))
        assert len(requests) == 1
        gate.open()
        assert (await run.result()).output["name"] == "new"
        first, second = (event.payload for event in await of_type(run, "plan"))
    assert (first["version"], second["version"], second["reason"]["code"]) == (1, 2, "check_failed")
    assert second["changes"] == {"kept": ["slow"], "replaced": ["source"], "added": ["new"], "dropped": ["old"]}
    assert (log, gate.entered, set(requests[1].observations)) == (["empty", "backup", "new"], 1, {"slow", "source"})


@databases
async def test_a_planner_functions_check_is_found_after_a_restart(store):
    def make():
        plan = Plan(steps=[step("a", check=has_rows)])
        return Agent("agent", tools=[worker(approval=True)[0]], planner=lambda _: plan)

    async with Runtime([make()], store=store) as runtime:
        paused = await runtime.run("agent", "go")
    async with Runtime([make()], store=store) as runtime:
        run = await runtime.get(paused.run_id)
        await run.approve(paused.pending[0].id)
        assert (await run.result()).check.passed


async def test_replans_are_bounded_and_a_completed_step_cannot_be_redefined():
    work, log = worker(failing="bbbbbbbb")

    def planner(request):
        return Plan(steps=[step("a", input={"name": f"a{request.version}"}), step("b", after="a")])

    result = await run_once(Agent("agent", tools=[work], planner=planner, max_replans=2))
    assert (result.error_code, log) == ("tool_error", ["a1", "b", "b", "b"])


async def test_a_failed_check_of_the_answer_replans_and_is_reported_when_it_cannot():
    work, _ = worker()

    def planner(request):
        return Plan(steps=[step(f"v{request.version}")])

    for max_replans, passed in ((3, True), (1, False)):
        agent = Agent(
            "a", tools=[work], planner=planner, check=lambda out: out["name"] == "v3", max_replans=max_replans
        )
        result = await run_once(agent)
        assert (result.status, result.check.passed) == ("completed", passed)


def draft(*steps, **fields):
    return Plan(steps=list(steps), **fields).model_dump(exclude_defaults=True)


async def test_a_models_bad_plan_goes_back_with_the_reasons():
    work, log = worker(failing="a")
    secret = agent_with("leak", name="secret")
    agent = agent_with(
        "I will start by...",
        draft(step("a", "wrok"), Step(id="b", type="agent", agent="secret"), step("c", check="os:system")),
        f"```json\n{json.dumps(draft(step('z'), step('a', after='z'), intent='work', entities={'city': 'Oslo'}))}\n```",
        draft(step("b", after="z")),
        tools=[work],
        planner="llm",
    )
    async with Runtime([agent, secret], store=":memory:") as runtime:
        run = await runtime.start(agent, "the task")
        assert (await run.result()).output["name"] == "b"
        assert (await run.state())["input"] == {"text": "the task", "intent": "work", "entities": {"city": "Oslo"}}
    asked = requests_of(agent)
    assert "not JSON" in asked[1].messages[-1].content
    assert all(cause in asked[2].messages[-1].content for cause in ("'wrok'", "'secret'", "unknown check"))
    assert "a broke" in asked[3].messages[-1].content
    assert (log, asked[0].tools) == (["z", "a", "b"], ())


async def test_a_model_that_cannot_plan_is_given_up_on():
    agent = agent_with(lambda _: "no", planner="llm")
    assert ((await run_once(agent)).error_code, len(requests_of(agent))) == ("invalid_plan", 3)


class Rows(BaseModel):
    rows: list[int]


async def test_the_last_steps_output_has_the_agents_type():
    work, _ = worker()
    plan = Plan(steps=[step("a")])
    assert (await run_once(Agent("agent", tools=[work], planner=plan, output=Rows))).output == Rows(rows=[1, 2])
    assert (await run_once(Agent("agent", tools=[work], planner=plan, output=int))).error_code == "invalid_output"


@pytest.mark.parametrize("seed", range(25))
async def test_random_dags_with_random_failures_keep_their_order_and_end(seed):
    dice = random.Random(seed)
    ids = [f"s{n}" for n in range(dice.randint(1, 30))]
    needs = {id: [other for other in ids[:n] if dice.random() < 0.15] for n, id in enumerate(ids)}
    failing = dice.choices(ids, k=dice.randint(0, 4))
    work, log = worker(failing)
    plan = Plan(steps=[step(id, after=needs[id]) for id in dice.sample(ids, len(ids))])
    result = await run_once(Agent("agent", tools=[work], planner=lambda _: plan, max_replans=seed % 5))
    done = []
    for position, id in enumerate(log):
        assert id not in done and set(needs[id]) <= set(done)
        if log[:position].count(id) >= failing.count(id):
            done.append(id)
    assert (result.status == "completed") == (len(done) == len(ids))
    assert result.status == "completed" or seed % 5 < len(failing)


async def test_a_planned_run_leaves_its_task_and_answer_in_the_session():
    agent = agent_with("draft", "final", planner=Plan(steps=[Step(id=id, type="llm", input=id) for id in "ab"]))
    async with Runtime([agent], store=":memory:") as runtime:
        first = await runtime.run(agent, "one", session_id="chat")
        await runtime.run(agent, "two", session_id="chat")
    assert [message.content for message in requests_of(agent)[-1].messages[:2]] == ["one", first.output]


async def test_a_step_listed_again_without_its_failed_check_is_accepted_and_not_repeated():
    work, log = worker()

    def planner(request):
        first = step("empty", check=has_rows) if request.version == 1 else step("empty", retries=1)
        return Plan(steps=[first, step("b", after=["empty"])])

    assert (await run_once(Agent("agent", tools=[work], planner=planner))).status == "completed"
    assert log == ["empty", "b"]


async def test_parallel_steps_cannot_pass_max_steps_together():
    plan = Plan(steps=[Step(id=f"s{n}", type="llm") for n in range(20)])
    agent = agent_with(lambda _: "done", planner=plan, max_steps=3, hooks=Hooks(before_model=lambda _: None))
    assert ((await run_once(agent)).error_code, len(requests_of(agent))) == ("max_steps", 3)


async def test_a_tools_own_error_code_is_not_taken_for_the_runtimes():
    def book():
        raise ToolError("the flight was cancelled", code="cancelled")

    agent = Agent("agent", tools=[book], planner=Plan(steps=[step("a", book, input={})]))
    assert (await run_once(agent)).status == "failed"


async def test_large_outputs_and_files_reach_a_dependant_within_its_budget():
    image = File(data=b"png", media_type="image/png")
    tools = [tool(lambda: "word " * 200_000, name="big"), tool(lambda: image, name="chart")]
    last = Step(id="c", type="llm", dependencies=["a", "b"], input="Sum up.")
    plan = Plan(steps=[step("a", "big", input={}), step("b", "chart", input={}), last])
    agent = agent_with("done", tools=tools, planner=plan, max_context_tokens=8000)
    assert (await run_once(agent)).output == "done"
    [prompt] = requests_of(agent)[0].messages
    assert prompt.content.endswith("Sum up.") and "read_result with call_id a#" in prompt.content
    assert prompt.files == (image.ref,)


async def test_a_reference_reads_a_field_of_a_models_json_answer():
    work, log = worker()
    plan = Plan(steps=[Step(id="a", type="llm"), step("b", after="a", input={"name": {"$ref": "a.city"}})])
    await run_once(agent_with({"city": "Oslo"}, tools=[work], planner=plan))
    assert log == ["Oslo"]
