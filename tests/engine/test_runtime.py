"""Starting runs, sessions, admission, closing, and the rest of the runtime's methods."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from callboard import (
    Blocked,
    BlockingRuntime,
    Closed,
    Conflict,
    Hooks,
    Invalid,
    NotFound,
    Overloaded,
    Runtime,
    SessionBusy,
    tool,
)
from callboard.testing import call
from tests.support import Gate, agent_with, assert_valid, of_type, requests_of, results_seen, until

databases = pytest.mark.databases


def parrot(**options):
    return agent_with(lambda request: "/".join(m.content for m in request.messages if m.role == "user"), **options)


@databases
async def test_a_start_is_repeatable_from_anywhere(store):
    agent, other = parrot(), parrot(name="other")
    async with Runtime([agent, other], store=store) as one, Runtime([agent], store=store) as two:
        starts = [runtime.run(agent, {"a": 1, "b": 2}, run_id="r", user_id="ann") for runtime in (one, two) * 5]
        assert {result.output for result in await asyncio.gather(*starts)} == {'{"a":1,"b":2}'}
        await one.start("agent", {"b": 2, "a": 1}, run_id="r", user_id="ann")
        for who, text, user in ((other, {"a": 1, "b": 2}, "ann"), (agent, "x", "ann"), (agent, {"a": 1, "b": 2}, None)):
            with pytest.raises(Conflict):
                await one.start(who, text, run_id="r", user_id=user)
    assert len(requests_of(agent)) == 1


@databases
async def test_a_session_carries_history_and_belongs_to_one_user(store):
    agent = parrot()
    async with Runtime([agent], store=store) as runtime:
        for number in range(12):
            result = await runtime.run(agent, str(number), session_id="chat", user_id="ann")
        assert result.output == "/".join(map(str, range(12)))
        for user in ("bob", None):
            with pytest.raises(Conflict, match="another user"):
                await runtime.start(agent, "mine", session_id="chat", user_id=user)
        assert [message.role for message in await runtime.messages("chat")] == ["user", "assistant"] * 12
        await runtime.erase(session_id="chat")
        assert (await runtime.run(agent, "fresh", session_id="chat", user_id="bob")).output == "fresh"
        alone = await runtime.run(agent, "one")
        assert (await runtime.run(agent, "two", session_id=alone.session_id)).output == "one/two"


@databases
async def test_two_writers_of_one_session_both_stay_in_order(store):
    agent = parrot()
    async with Runtime([agent], store=store) as one, Runtime([agent], store=store) as two:
        starts = [(one, two)[n % 2].run(agent, str(n), session_id="chat") for n in range(8)]
        outputs = sorted((result.output for result in await asyncio.gather(*starts)), key=len)
    assert sorted(outputs[-1].split("/")) == [str(n) for n in range(8)]
    assert all(outputs[-1].startswith(output) for output in outputs)


@databases
async def test_on_busy(store):
    agent = agent_with(
        lambda request: call("pay") if request.messages[-1].content == "pay" else "done",
        tools=[tool(lambda: "paid", name="pay", approval=True)],
    )
    async with Runtime([agent], store=store) as runtime:
        first = await runtime.start(agent, "pay", session_id="chat")
        await first.result()
        for on_busy in (None, "reject"):
            with pytest.raises(SessionBusy, match=first.id):
                await runtime.start(agent, "hi", session_id="chat", on_busy=on_busy)
        queued = await runtime.start(agent, "hi", session_id="chat", on_busy="queue")
        await queued.pause(), await queued.resume()
        assert ((await queued.state())["status"], len(requests_of(agent))) == ("queued", 1)
        assert (await runtime.run(agent, "stop", session_id="chat", on_busy="cancel")).output == "done"
        assert [(await run.result()).status for run in (first, queued)] == ["cancelled"] * 2
    assert_valid(requests_of(agent)[-1].messages)


@databases
async def test_past_max_queued_a_start_is_refused_and_nothing_is_stored(store):
    gate = Gate()
    agent = agent_with(call("Gate"), "done", tools=[gate])
    async with Runtime([agent], store=store, max_runs=2, max_queued=3) as runtime:
        starts = await asyncio.gather(*(runtime.start(agent, "go", run_id=n) for n in range(9)), return_exceptions=True)
        runs = [run for run in starts if not isinstance(run, Overloaded)]
        assert len(runs) == len(await runtime.runs()) == 5
        assert (await runtime.start(agent, "go", run_id=runs[0].id)).id == runs[0].id
        await gate.reached(2)
        await runs[4].cancel()
        assert (await runs[4].result()).status == "cancelled"
        gate.open()
        assert [(await run.result()).output for run in runs[:4]] == ["done"] * 4
    assert (gate.peak, gate.entered) == (2, 4)


@databases
async def test_a_runtime_that_is_no_worker_has_a_bounded_queue_that_workers_take_from(store):
    agent = parrot()
    async with Runtime([agent], store=store, worker=False, max_queued=2) as front:
        runs = [await front.start(agent, text) for text in "ab"]
        with pytest.raises(Overloaded):
            await front.start(agent, "c")
        async with Runtime([parrot(name="stranger")], store=store), Runtime([agent], store=store, max_runs=1):
            assert [(await run.result()).output for run in runs] == ["a", "b"]
            assert [event.type async for event in (await front.start(agent, "c")).events()][-1] == "run_end"


@databases
async def test_closing_stores_calls_under_way_starts_no_other_and_cancels_nothing(store):
    gate = Gate()
    agent = agent_with(call("Gate"), "done", tools=[gate])
    async with Runtime([agent], store=store, max_runs=1) as runtime:
        runs = [await runtime.start(agent, "go") for _ in range(2)]
        waiting = asyncio.create_task(runs[0].result())
        await gate.reached()
        asyncio.get_running_loop().call_later(0.1, gate.open)
    assert (len(requests_of(agent)), gate.entered) == (1, 1)
    for attempt in (waiting, runtime.start(agent, "go"), runs[1].state()):
        with pytest.raises(Closed):
            await attempt
    async with runtime:
        for run in runs:
            run = await runtime.get(run.id)
            assert ((await run.result()).output, await of_type(run, "recovered")) == ("done", [])
    assert (results_seen(agent), gate.entered) == (["null"], 2)


@databases
async def test_a_tool_that_outlasts_the_grace_is_unknown_and_not_repeated(store):
    gate = Gate()
    agent = agent_with(call("Gate"), "done", tools=[gate])
    with anyio.CancelScope() as scope:
        async with Runtime([agent], store=store, grace=0.05) as runtime:
            await runtime.start(agent, "go", run_id="r")
            await gate.reached()
            scope.cancel()
            await asyncio.Event().wait()
    async with Runtime([agent], store=store) as runtime:
        assert len((await (await runtime.get("r")).result()).unknown) == gate.entered == 1


@databases
async def test_a_living_owners_run_is_never_taken(store):
    gate = Gate()
    agent = agent_with(call("Gate"), "done", tools=[tool(gate, idempotent=True)])
    async with Runtime([agent], store=store) as owner:
        run = await owner.start(agent, "go")
        await gate.reached()
        async with Runtime([agent], store=store) as other:
            await other.run(agent := other.agents["agent"], "go", timeout=0.6)
            gate.open()
            assert (await (await other.get(run.id)).result()).output == "done"
        assert len(await of_type(run, "tool_call")) == 1


@databases
async def test_runs_are_listed_with_filters_and_pages(store):
    agent, other = parrot(), agent_with(name="failing")
    async with Runtime([agent, other], store=store) as runtime:
        for n in range(7):
            await runtime.run(other if n == 3 else agent, "go", run_id=n, user_id=f"u{n % 2}", session_id=f"s{n % 2}")

        async def ids(**filters):
            return "".join(row.id for row in await runtime.runs(**filters))

        assert [await ids(limit=3), await ids(limit=3, before="4"), await ids(before="0")] == ["654", "321", ""]
        assert [await ids(status="failed"), await ids(agent=other), await ids(user_id="u1")] == ["3", "3", "531"]
        assert await ids(session_id="s1", status="completed") == "51"
        assert await ids(since=(await runtime.runs())[1].created_at) == "65"
        assert await ids(user_id="' OR 1=1 --") == ""
        with pytest.raises(Invalid, match="status"):
            await runtime.runs(status="done")


@databases
async def test_imported_history_is_made_valid(store):
    agent = parrot()
    asked = [{"id": "x", "function": {"name": "look", "arguments": "{}"}}] * 2
    history = [
        {"role": "system", "content": "Old instructions."},
        {"role": "user", "content": [{"type": "text", "text": "old"}]},
        {"role": "assistant", "content": None, "tool_calls": asked},
        {"role": "tool", "tool_call_id": "x", "content": "seen"},
        {"role": "assistant", "content": ""},
    ]
    async with Runtime([agent], store=store) as runtime:
        await runtime.import_messages("chat", history, user_id="ann")
        assert (await runtime.run(agent, "new", session_id="chat", user_id="ann")).output == "old/new"
        for bad, cause in (([{"role": "wizard"}], "message 1"), (history[3:], "not waiting"), ([], "no messages")):
            with pytest.raises(Invalid, match=cause):
                await runtime.import_messages("other", bad)
    assert_valid(requests_of(agent)[0].messages)
    assert results_seen(agent) == ["seen", "The result of this call was not recorded."]


@databases
async def test_map_has_back_pressure_and_per_item_failures_and_redoes_nothing(store):
    def refuse_seven(value):
        if value == 7:
            raise Blocked("unlucky")

    agent = agent_with(lambda request: str(10 // (int(request.messages[0].content) - 3)), hooks=Hooks(refuse_seven))
    read = []

    def inputs():
        for number in range(40):
            read.append(number)
            yield number

    async with Runtime([agent], store=store) as runtime:
        async for _ in runtime.map(agent, inputs(), batch_id="b", concurrency=5):
            break
        assert len(read) <= 6
    async with Runtime([agent], store=store, max_runs=2, max_queued=1) as runtime:
        items = [item async for item in runtime.map(agent, range(40), batch_id="b", concurrency=5)]
    assert sorted(item.position for item in items) == list(range(40))
    assert sorted(item.input for item in items if item.result.status == "failed") == [3, 7]
    assert len(requests_of(agent)) == 39


@databases
async def test_erasure_and_pruning(store):
    gate = Gate()
    agent = agent_with(lambda request: call("Gate") if request.messages[0].content == "wait" else "ok", tools=[gate])
    async with Runtime([agent], store=store) as runtime:
        done = await runtime.run(agent, "hi", user_id="ann")
        await runtime.start(agent, "wait", user_id="ann")
        kept = await runtime.start(agent, "wait", user_id="bob")
        await runtime.run(agent, "hi", user_id="bob")
        await gate.reached(2)
        assert await runtime.erase(user_id="ann") == 2
        await until(lambda: gate.inside == 1)
        for attempt in (runtime.get(done.run_id), runtime.messages(done.session_id)):
            with pytest.raises(NotFound):
                await attempt
        assert [await runtime.prune(3600), await runtime.prune(0)] == [0, 1]
        assert [row.id for row in await runtime.runs()] == [kept.id]
        gate.open()


@pytest.mark.parametrize(
    "options",
    [{"run_id": ""}, {"session_id": "a\0"}, {"user_id": "\ud800"}, {"on_busy": "wait"}, {"timeout": -1}],
    ids=lambda options: next(iter(options)),
)
async def test_a_bad_option_is_refused_by_name(options):
    async with Runtime([parrot()], store=":memory:") as runtime:
        with pytest.raises(Invalid, match=next(iter(options))):
            await runtime.start("agent", "go", **options)
        with pytest.raises(NotFound, match="it has: agent"):
            await runtime.start("agnet", "go")
        assert not await runtime.runs()


CALLER = contextvars.ContextVar("caller")


def test_the_blocking_wrapper_serves_many_threads(store):
    agent = agent_with(
        call("who"), lambda r: r.messages[-1].content, tools=[tool(lambda: CALLER.get(), name="who", approval=True)]
    )

    def view(name):
        CALLER.set(name)
        run = runtime.start(agent, "go")
        run.approve(run.result().pending[0].id)
        assert list(run.events())[-1].type == "run_end"
        return run.result().output

    with BlockingRuntime([agent], store=store) as runtime, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(view, "abcdef")) == list("abcdef")
        assert len(runtime.runs()) == 6
        assert runtime.memory.recall(user_id="ann") in ([], ())
    with pytest.raises(Closed):
        runtime.run(agent, "go")
