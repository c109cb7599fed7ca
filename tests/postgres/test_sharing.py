"""Several runtimes on one store. Each has its own connections, so on PostgreSQL they write at the same time."""

import asyncio
import contextlib

import asyncpg
import pytest

from callboard import Agent, Runtime, SessionBusy, tool
from callboard.store.actor import database_at
from callboard.store.database import Sql
from callboard.testing import ScriptedModel, call
from callboard_protocol.commands import Control
from callboard_protocol.errors import ModelError
from callboard_protocol.messages.store import Append, Claim, Post, ReadEvents, ReadMail, ReadTail
from tests.support import Gate, agent_with, of_type

both = pytest.mark.databases
counter = Agent("counter", ScriptedModel(lambda request: str(sum(m.role == "user" for m in request.messages))))


@contextlib.asynccontextmanager
async def several(agent, store, count=3):
    async with contextlib.AsyncExitStack() as stack:
        yield await asyncio.gather(*(stack.enter_async_context(Runtime(agent, store=store)) for _ in range(count)))


@both
async def test_runtimes_that_start_together_keep_each_session_in_order(store):
    async def talk(runtime, session):
        return [int((await runtime.run(counter, "hi", session_id=session)).output) for _ in range(5)]

    async with several(counter, store, 4) as runtimes:
        turns = [asyncio.gather(*(talk(runtime, session) for runtime in runtimes)) for session in range(6)]
        for seen in await asyncio.gather(*turns):
            assert sorted(number for numbers in seen for number in numbers) == list(range(1, 21))


@both
async def test_the_runs_of_dead_owners_are_adopted_and_those_of_living_ones_are_not(store):
    def die_holding(runs):
        # Names from both ends of the range, so that the living lie between them.
        for run, owner in zip(runs, (1, 1, 2, 2**63 - 2, 2**63 - 1), strict=True):
            yield Sql("UPDATE runs SET owner = ?, due = NULL WHERE id = ?", (f"{owner:016x}", run.id))

    gate = Gate()
    waiter = agent_with(call("Gate"), "done", tools=[gate])
    async with several([waiter], store, 2) as living, Runtime([counter], store=store, worker=False) as client:
        held = [await runtime.start(waiter, "go") for runtime in living]
        await gate.reached(2)
        orphans = [await client.start(counter, "hi") for _ in range(5)]
        database = database_at(store)
        await database.open()
        await database.write(lambda: die_holding(orphans))
        await database.close()
        async with Runtime([counter], store=store), asyncio.timeout(30):
            assert [(await run.result()).output for run in orphans] == ["1"] * 5
        gate.open()
        for run in held:
            assert (await run.result()).output == "done"
            assert not await of_type(run, "recovered")


@both
async def test_one_start_and_one_effect_however_many_ask(store):
    effects = []
    pay = tool(lambda: effects.append(1), name="pay", approval=True)
    agent = Agent("a", ScriptedModel(call("pay"), "paid"), tools=[pay])

    async def start_and_approve(runtime, run_id):
        run = await runtime.start(agent, "go", run_id=run_id)
        for pending in (await run.result()).pending:
            await run.approve(pending.id)
        return (await run.result()).output

    async with several(agent, store) as runtimes:
        outputs = await asyncio.gather(*(start_and_approve(one, n) for n in range(30) for one in runtimes))
    assert set(outputs) == {"paid"} and len(effects) == 30


@both
async def test_a_shared_budget_holds(store):
    agent = Agent("a", ScriptedModel("word " * 70, max_output_tokens=100))
    async with several(agent, store) as runtimes:
        await runtimes[0].set_budget("all", max_tokens=2000)
        results = await asyncio.gather(*(one.run(agent, "go", budget="all") for one in runtimes * 20))
        spent = sum(result.usage.input_tokens + result.usage.output_tokens for result in results)
        assert 1500 < spent == (await runtimes[0].budget("all")).tokens <= 2000


@both
async def test_a_retry_keeps_its_session_busy_when_another_holder_lets_the_failed_run_go(store):
    failures = [ModelError("down")]

    def fail_once(request):
        if failures:
            raise failures.pop()
        return "done"

    agent = Agent("a", ScriptedModel(fail_once))
    async with Runtime(agent, store=store) as runtime:
        assert (await runtime.run(agent, "go", run_id="r", session_id="s")).status == "failed"
    async with Runtime(agent, store=store, worker=False) as runtime:
        [lease] = await runtime.engine.store(Claim(run_id="r"))
        await runtime.engine.store(Post(run_id="r", command=Control(type="retry")))
        await runtime.engine.store(Append(run_id="r", epoch=lease.epoch, entries=(), release="failed"))
        with pytest.raises(SessionBusy):
            await runtime.start(agent, "next", session_id="s", on_busy="reject")
    async with Runtime(agent, store=store) as runtime:
        assert (await (await runtime.get("r")).result()).output == "done"


@both
async def test_a_run_that_ends_while_it_waits_for_a_budget_is_not_woken(store):
    async with Runtime(counter, store=store) as runtime:
        await runtime.set_budget("all", max_tokens=1)
        run = await runtime.start(counter, "go", budget="all")
        assert (await run.result()).status == "paused"
        await run.cancel()
        assert (await run.result()).status == "cancelled"
    async with Runtime(store=store, worker=False) as runtime:
        await runtime.set_budget("all", max_tokens=1000)
        assert await runtime.engine.store(ReadMail(run_id=run.id)) == ()


@both
async def test_a_tail_skips_nothing(store):
    async def work(runtime):
        for _ in range(25):
            await runtime.run(counter, "hi")

    async def read(after):
        tail = await runtimes[0].engine.store(ReadTail(after=after, ours=False))
        return tail.entries, tail.position

    async with several(counter, store, 4) as runtimes:
        busy, followed, whole, at = asyncio.gather(*map(work, runtimes)), [], [], 0
        while not busy.done():
            entries, at = await read(at)
            followed += entries
        await busy
        for seen, after in ((followed, at), (whole, 0)):
            while (page := await read(after))[0]:
                seen += page[0]
                after = page[1]
    assert followed == whole and len({entry.run_id for entry in whole}) == 100


async def test_a_frozen_writer_does_not_stop_new_runs(postgres):
    store = postgres.new_database()
    async with Runtime(counter, store=store) as runtime:
        frozen = await asyncpg.connect(store)
        await frozen.execute(f"BEGIN; SELECT pg_advisory_xact_lock({int.from_bytes(b'CLB1')}, 0)")
        assert (await runtime.run(counter, "hi")).output == "1"
        named = asyncio.ensure_future(runtime.run(counter, "hi", session_id="s"))
        assert not (await asyncio.wait([named], timeout=0.2))[0]
        await frozen.close()
        assert (await named).output == "1"


async def test_a_tail_waits_for_an_earlier_position_that_commits_later(postgres):
    store = postgres.new_database()
    async with Runtime(counter, store=store) as runtime:
        slow = await asyncpg.connect(store)
        await slow.execute(f"BEGIN; SELECT pg_advisory_xact_lock({int.from_bytes(b'CLB2')}, pg_backend_pid())")
        await slow.execute("INSERT INTO callboard.journal (run_id, seq, writer, events) VALUES ('late', 99, '', '')")
        await runtime.run(counter, "hi", run_id="late")
        tail = asyncio.ensure_future(runtime.engine.store(ReadTail(after=0, ours=False)))
        await asyncio.wait([tail], timeout=0.2)
        await slow.execute("COMMIT")
        await slow.close()
        assert (await tail).entries[0].position == 1


async def test_a_commit_is_announced_to_the_others(postgres):
    store, heard = postgres.new_database(), asyncio.Event()
    listener = database_at(store, on_change=heard.set)
    await listener.open()
    assert not heard.is_set()
    async with Runtime(store=store):
        await asyncio.wait_for(heard.wait(), 10)
    await listener.close()


@both
async def test_a_page_of_events_is_bounded_in_size(store):
    agent = Agent("a", ScriptedModel(*[call("big")] * 2, "done"), tools=[tool(lambda: "x" * 1_100_000, name="big")])
    async with Runtime(agent, store=store) as runtime:
        run = await runtime.start(agent, "go")
        await run.result()
        assert 1_000_000 < len((await runtime.engine.store(ReadEvents(run_id=run.id))).events) < 2_000_000
        assert [event.type async for event in run.events()].count("tool_result") == 2
