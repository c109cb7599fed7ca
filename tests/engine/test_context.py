"""Keeping requests inside their token budget, and spending inside its limits."""

import asyncio
import json
from itertools import pairwise

import pytest

from callboard import (
    Agent,
    Hooks,
    KeepFields,
    KeepLast,
    ModelError,
    NotFound,
    Plan,
    Price,
    Runtime,
    Step,
    ToolContext,
    tool,
)
from callboard.testing import ScriptedModel, call, crash_everywhere
from callboard_protocol.chat import Reply, Usage
from tests.support import agent_with, assert_valid, of_type, raw_call, requests_of, results_seen, run_once


def size(request):
    """A stand-in for a provider's tokenizer: four characters of ASCII a token, and 1.5 for any other."""
    text = request.instructions + json.dumps([[spec.name, spec.description, spec.parameters] for spec in request.tools])
    text += "".join(m.content + "".join(c.name + c.arguments for c in m.calls) for m in request.messages)
    others = len(text) - len(text.encode("ascii", "ignore"))
    return int((len(text) - others) / 4 + 1.5 * others) + 4 * len(request.messages)


def is_summary(request):
    return request.instructions.startswith("Summarise")


def long_run(turns, summary="They fetched many pages.", text="lorem ipsum ", huge_every=0, **options):
    def fetch(ctx: ToolContext, page: int):
        if page == 0:
            ctx.pin("order", 4711)
        return f"page {page} " + text * (85_000 if huge_every and page % huge_every == 1 else 60)

    def reply(request):
        assert_valid(request.messages)
        if is_summary(request):
            return summary
        return call("fetch", page=request.turn) if request.turn < turns else "done"

    tools = [tool(fetch, idempotent=True)]
    return agent_with(reply, tools=tools, instructions="Be thorough.", max_steps=2 * turns, **options)


async def test_a_thousand_turns_stay_inside_the_budget_and_keep_the_task_and_pins():
    agent = long_run(1000, huge_every=100, max_context_tokens=8000)
    assert (await run_once(agent, "the task")).output == "done"
    requests = requests_of(agent)
    turns = [request for request in requests if not is_summary(request)]
    assert max(map(size, requests)) <= 8000
    assert all(request.messages[0].content == "the task" for request in turns)
    assert all(
        request.instructions.startswith("Be thorough.") and "4711" in request.instructions for request in turns[1:]
    )
    assert all(request.messages[-1].content.startswith(f"page {request.turn - 1} ") for request in turns[1:])
    assert "They fetched many pages." in turns[-1].messages[1].content
    rewrites = sum(b.messages[: len(a.messages)] != a.messages for a, b in pairwise(turns))
    assert 10 < rewrites < 150


async def test_old_results_shrink_before_anything_is_summarised():
    agent = long_run(14, text="lorem ipsum " * 5, max_context_tokens=10_000)
    await run_once(agent)
    assert not any(map(is_summary, requests_of(agent)))
    assert len(results_seen(agent)) == 14 and "[cut:" in results_seen(agent)[0]


@pytest.mark.parametrize("summary", [ModelError("down", code="bad_request"), "", "on and on " * 5000])
async def test_a_summary_that_fails_or_rambles_does_not_stop_the_run(summary):
    agent = long_run(60, summary, text="天气预报", max_context_tokens=2500)
    assert (await run_once(agent)).output == "done"
    assert any(map(is_summary, requests_of(agent)))
    assert max(map(size, requests_of(agent))) <= 2500


async def test_the_same_context_is_rebuilt_after_a_crash():
    def make():
        made.append(long_run(9, text="lorem ipsum dolor sit ", max_context_tokens=1400))
        return made[-1]

    def sent(agent):
        return {(r.instructions, *(m.content for m in r.messages)) for r in requests_of(agent)}

    made = []
    async with Runtime([make()], store=":memory:") as runtime:
        run = await runtime.start("agent", "go")
        await run.result()
        for request in requests_of(made[0]):
            rebuilt = await run.request(request.seq)
            assert (rebuilt.instructions, rebuilt.messages) == (request.instructions, request.messages)
    assert any(map(is_summary, requests_of(made[0])))
    async for _ in crash_everywhere(make, "go", faults=["before"]):
        assert sent(made[-1]) == sent(made[0])


async def test_a_long_session_is_summarised_once_for_all_later_runs_and_keeps_its_originals():
    agent = agent_with(lambda r: "A summary." if is_summary(r) else "reply " * 40, max_context_tokens=2000)
    async with Runtime([agent], store=":memory:") as runtime:
        for number in range(60):
            await runtime.run(agent, f"message {number} " * 10, session_id="chat")
            assert requests_of(agent)[-1].messages[-1].content.startswith(f"message {number} ")
        assert len(await runtime.messages("chat")) == 120
    assert max(map(size, requests_of(agent))) <= 2000
    assert 2 < sum(map(is_summary, requests_of(agent))) < 15
    assert "A summary." in requests_of(agent)[-1].messages[0].content


async def test_an_overflow_compacts_retries_and_is_remembered():
    refused = []

    def reply(request):
        if size(request) > 1500:
            refused.append(request)
            return ModelError("too long", code="context_overflow")
        return "A summary." if is_summary(request) else "reply " * 80

    agent = agent_with(reply)
    async with Runtime([agent], store=":memory:") as runtime:
        for _ in range(40):
            assert (await runtime.run(agent, "again", session_id="chat")).status == "completed"
        hopeless = await runtime.run(agent, "word " * 5000, session_id="chat")
        assert hopeless.error_code == "context_overflow"
        assert (await runtime.run(agent, "again", session_id="chat")).status == "completed"
    assert len([request for request in refused if len(request.messages[-1].content) < 100]) == 1


async def test_the_budget_defaults_to_the_models_window_and_counts_are_corrected_upwards():
    def reply(request):
        counted.append(3 * size(request))
        text = "A summary." if is_summary(request) else "reply " * 60
        return Reply(text=text, usage=Usage(input_tokens=counted[-1], output_tokens=1))

    counted = []
    agent = Agent("agent", ScriptedModel(reply, context_window=4000))
    async with Runtime([agent], store=":memory:") as runtime:
        for _ in range(40):
            await runtime.run(agent, "again", session_id="chat")
    assert 2000 < max(counted) <= 3000


@pytest.mark.parametrize("part", ["schemas", "task"])
async def test_what_cannot_fit_fails_with_the_sizes_and_is_never_sent(part):
    tools = [tool(lambda: 1, name=f"t{n}", description="word " * 100) for n in range(20 if part == "schemas" else 0)]
    agent = agent_with("done", tools=tools, max_context_tokens=1000)
    result = await run_once(agent, "word " * 2000 if part == "task" else "go")
    assert (result.error_code, requests_of(agent)) == ("context_overflow", [])
    assert "1000" in result.error and "tool schemas" in result.error


async def test_strategies_combine_and_can_be_replaced():
    def fetch(n: int):
        return {"id": n, "body": "word " * 300}

    def broken(compaction):
        raise RuntimeError

    def script(request):
        return call("fetch", n=request.turn) if request.turn < 12 else "done"

    fields = agent_with(script, tools=[fetch], max_context_tokens=3000, compaction=[broken, KeepFields(["id"])])
    await run_once(fields)
    assert results_seen(fields)[:2] == ['{"id":0}', '{"id":1}']
    last = agent_with(script, tools=[fetch], max_context_tokens=3000, compaction=[KeepLast(0)])
    await run_once(last)
    assert min(len(request.messages) for request in requests_of(last)[6:]) == 4
    assert not any(map(is_summary, requests_of(last)))


async def test_a_cut_result_can_be_paged_in_a_later_run_of_its_session_only():
    def script(request):
        task = request.messages[-1]
        if task.role != "user":
            return "done"
        return raw_call("get", id="big") if task.content == "get" else call("read_result", call_id="big", offset=95)

    agent = agent_with(script, tools=[tool(lambda: "x" * 95 + "tail!", name="get", max_result_chars=10)])
    async with Runtime([agent], store=":memory:") as runtime:
        await runtime.run(agent, "get", session_id="chat")
        await runtime.run(agent, "page", session_id="chat")
        assert results_seen(agent)[-1] == "[characters 95 to 100 of 100]\ntail!"
        await runtime.run(agent, "page", session_id="other")
        assert "no stored result" in results_seen(agent)[-1]


async def test_pins_reach_later_runs_and_sub_agents():
    find = tool(lambda: {"order": 7, "noise": 1}, name="find", pin=["order"])
    child = agent_with(call("find"), "found", tools=[find], name="child")
    agent = agent_with(call("child", input="look"), "done", tools=[child])
    async with Runtime([agent], store=":memory:") as runtime:
        for _ in range(2):
            await runtime.run(agent, "go", session_id="chat")
    for request in (requests_of(agent)[2], requests_of(child)[2]):
        assert request.instructions.endswith('{"order":7}')


async def test_signed_reasoning_is_marked_once_its_prefix_has_changed():
    def reply(request):
        calls = (call("fetch", page=request.turn),) if request.turn < 8 else ()
        return Reply(text="thinking", calls=calls, opaque={"signature": request.turn})

    agent = agent_with(reply, tools=[tool(lambda page: "word " * 300, name="fetch")], max_context_tokens=3500)
    await run_once(agent)
    marks = [[m.prefix_changed for m in r.messages if m.role == "assistant"] for r in requests_of(agent)]
    edited = next(turn for turn, some in enumerate(marks) if any(some))
    assert all(marks[edited]) and marks[edited + 1] == [*marks[edited], False]


def spender(turns=20, priced=True, **options):
    def reply(request):
        assert request.max_output_tokens <= 100
        calls = (call("nothing", n=request.turn),) if request.turn < turns else ()
        return Reply(text="done", calls=calls, usage=Usage(input_tokens=10, output_tokens=90))

    price = Price(input=1, output=1000) if priced else None
    return Agent("agent", ScriptedModel(reply, max_output_tokens=100, price=price), **options)


@pytest.mark.databases
@pytest.mark.parametrize(("limit", "low", "high"), [("max_tokens", 1500, 10_000), ("max_cost", 0.5, 10)])
async def test_a_run_pauses_at_its_limit_descendants_included_and_resumes_once_it_is_raised(store, limit, low, high):
    child = spender()
    model = ScriptedModel([call("agent", input="a")] * 3, "done", max_output_tokens=9, price=Price(input=0, output=0))
    root = Agent("root", model, tools=[child], max_steps=99, **{limit: low})
    async with Runtime([root], store=store) as runtime:
        run = await runtime.start(root, "go")
        for _ in range(2):
            paused = await run.result()
            used = paused.usage.cost if limit == "max_cost" else paused.usage.input_tokens + paused.usage.output_tokens
            assert (paused.status, paused.error_code) == ("paused", "budget_exhausted")
            assert low / 2 < used <= low
            await run.resume()
        await run.resume(**{limit: high})
        assert (await run.result()).output == "done"


async def test_a_dollar_cap_needs_a_price():
    agent = spender(priced=False)
    async with Runtime([agent], store=":memory:") as runtime:
        await runtime.set_budget("team", max_cost=5)
        for options in ({"max_cost": 5}, {"budget": "team"}):
            assert (await runtime.run(agent, "go", **options)).error_code == "no_price"
        with pytest.raises(NotFound, match="set_budget"):
            await runtime.start(agent, "go", budget="taem")
    assert not requests_of(agent)


@pytest.mark.databases
async def test_a_thousand_runs_in_two_runtimes_never_pass_one_dollar_cap(store):
    agent = spender(turns=0)
    async with Runtime([agent], store=store) as one, Runtime([agent], store=store) as two:
        await one.set_budget("team", max_cost=45)
        runs = await asyncio.gather(*((one, two)[n % 2].start(agent, "go", budget="team") for n in range(1000)))
        results = await asyncio.gather(*(run.result() for run in runs))
        spent = sum(result.usage.cost or 0 for result in results)
        assert 44.8 < spent <= 45
        assert (await two.budget("team")).cost == pytest.approx(spent)
        assert {result.error_code for result in results} == {None, "budget_exhausted"}
        await two.set_budget("team", max_cost=100)
        assert {result.status for result in await asyncio.gather(*(run.result() for run in runs))} == {"completed"}
        assert len(await of_type(runs[-1], "llm_request")) == 1


async def test_a_servers_fixed_overhead_is_not_taken_for_a_rate():
    agent = agent_with(lambda r: Reply(text="ok", usage=Usage(input_tokens=300 + size(r))), max_context_tokens=8000)
    async with Runtime([agent], store=":memory:") as runtime:
        for text in ("hi", "word " * 2000, "word " * 500):
            assert (await runtime.run(agent, text, session_id="chat")).status == "completed"
    assert len(requests_of(agent)[-1].messages) == 5


async def test_the_steps_and_runs_of_a_planned_session_share_one_summary():
    plan = Plan(steps=[Step(id=f"s{n}", type="llm", dependencies=[f"s{n - 1}"] if n > 9 else []) for n in range(13)])
    agent = agent_with(
        lambda r: "A summary." if is_summary(r) else "reply " * 100, planner=plan, max_context_tokens=2500
    )
    async with Runtime([agent], store=":memory:") as runtime:
        for _ in range(20):
            assert (await runtime.run(agent, "task " * 60, session_id="chat")).status == "completed"
    assert 0 < sum(map(is_summary, requests_of(agent))) < 8
    assert max(map(size, requests_of(agent))) <= 2500


async def test_a_blocked_summary_does_not_stop_the_run():
    agent = long_run(60, max_context_tokens=2500, hooks=Hooks(after_model=lambda text: "fetched" not in text))
    assert (await run_once(agent)).output == "done"
    assert any(map(is_summary, requests_of(agent)))
