"""Every ask ends, mailboxes are bounded, and restarts have a budget."""

import asyncio
import sys

import pytest

from callboard import Actor, CallboardError, NotFound, Overloaded, Runtime, handles
from callboard.kernel import Permits, Promise, System, system
from callboard_protocol.base import Message
from callboard_protocol.errors import ActorDied, DeadlineExceeded
from callboard_protocol.messages.lifecycle import Drain
from tests.support import Gate, agent_with


class Work(Message[str]):
    tag = "test.work"

    how: str


class Worker(Actor):
    role = "worker"
    concurrency, mailbox_size = 2, 3

    def __init__(self):
        self.gate, self.seen, self.starts = Gate(), [], 0

    async def start(self):
        self.starts += 1

    @handles
    async def work(self, message: Work):
        self.seen.append(message.how)
        if message.how == "wait":
            await self.gate()
        if message.how == "refuse":
            raise NotFound("no")
        return {"crash": lambda: 1 / 0, "exit": sys.exit}.get(message.how, lambda: message.how)()


@pytest.fixture
async def worker():
    actors = System(on_failure=pytest.fail)
    await actors.start(worker := Worker())
    worker.ask = lambda how, timeout=30: actors.ask("worker", Work(how=how), timeout)
    yield worker
    await actors.stop()


async def test_the_mailbox_is_bounded_and_in_order(worker):
    asks = [worker.ask(how) for how in ("wait", "wait", "a", "b", "c", "d")]
    with pytest.raises(Overloaded):
        await asks.pop()
    asks.pop(3).cancel()
    worker.gate.open()
    assert await asyncio.gather(*asks) == worker.seen == ["wait", "wait", "a", "c"]


async def test_a_deadline_or_a_cancel_stops_the_handler_and_frees_its_place(worker):
    with pytest.raises(DeadlineExceeded):
        await worker.ask("wait", 0.01)
    for _ in range(3):
        worker.ask("wait").cancel()
    assert (await worker.ask("a"), worker.gate.inside) == ("a", 0)


async def test_an_expected_error_goes_to_the_asker_alone(worker):
    with pytest.raises(NotFound):
        await worker.ask("refuse")
    with pytest.raises(CallboardError, match="does not handle drain"):
        await worker.system.ask("worker", Drain())
    assert worker.starts == 1


@pytest.mark.parametrize("how", ["crash", "exit"])
async def test_a_crash_fails_what_is_in_hand_keeps_the_mailbox_and_is_not_redelivered(worker, how):
    bystander = asyncio.ensure_future(worker.system.insist("worker", Work(how="wait")))
    poison, queued = worker.system.insist("worker", Work(how=how)), worker.ask("later")
    with pytest.raises(ActorDied, match="crashed"):
        await poison
    assert await queued == "later"
    worker.gate.open()
    assert (await bystander, worker.seen.count(how), worker.starts) == ("wait", 1, 2)


async def test_stopping_fails_every_ask(worker):
    asks = [worker.ask("wait") for _ in range(4)]
    await worker.system.stop()
    results = await asyncio.gather(*asks, worker.ask("late"), return_exceptions=True)
    assert {type(result) for result in results} == {ActorDied}


class Promising(Actor):
    role, concurrency = "promising", 1

    def __init__(self):
        self.promises = []

    @handles
    def work(self, message: Work):
        self.promises.append(Promise(self.system.loop))
        return self.promises[-1]


@pytest.mark.parametrize("ending", ["reply", "fail", "cancel", "deadline"])
async def test_a_promise_frees_its_place_however_it_ends(ending):
    actors = System(on_failure=pytest.fail)
    await actors.start(actor := Promising())
    first = actors.ask("promising", Work(how="a"), 0.01 if ending == "deadline" else 30)
    second, third = (actors.ask("promising", Work(how=how)) for how in "bc")
    [promise] = actor.promises
    endings = {
        "reply": lambda: promise.reply("A"),
        "fail": lambda: promise.fail(NotFound("no")),
        "cancel": first.cancel,
    }
    endings.get(ending, lambda: None)()
    [got] = await asyncio.gather(first, return_exceptions=True)
    await asyncio.sleep(0)
    expected = {"reply": str, "fail": NotFound, "cancel": asyncio.CancelledError, "deadline": DeadlineExceeded}
    assert (type(got), len(actor.promises)) == (expected[ending], 2)
    actor.promises[1].reply("B")
    assert await second == "B"
    await actors.stop()
    with pytest.raises(ActorDied):
        await third


async def test_a_task_factory_that_starts_tasks_on_the_spot_never_gets_an_actors_work(worker):
    started = []

    def factory(loop, coroutine, **options):
        started.append(coroutine)
        return asyncio.Task(coroutine, loop=loop, **options)

    asyncio.get_running_loop().set_task_factory(factory)
    try:
        worker.spawn(asyncio.sleep(0))
        with pytest.raises(ActorDied):
            await worker.ask("crash")
        assert (await worker.ask("a"), started) == ("a", [])
    finally:
        asyncio.get_running_loop().set_task_factory(None)


async def test_past_the_restart_budget_the_runtime_closes_with_the_error(monkeypatch):
    monkeypatch.setattr(system, "MAX_BACKOFF", 0)

    class Broken(Actor):
        role = "broken"

        async def start(self):
            self.spawn(self.fail())

        async def fail(self):
            await gate()
            raise OSError

    gate, stuck = Gate(), Gate()
    agent = agent_with(lambda _: stuck())
    with pytest.raises(ActorDied, match="keeps crashing") as leaving:
        async with Runtime([agent], store=":memory:", grace=0) as runtime:
            run = await runtime.start(agent, "go")
            await runtime.engine.system.start(Broken())
            gate.open()
            for attempt in (run.result(), runtime.start(agent, "go")):
                with pytest.raises(ActorDied):
                    await attempt
    assert isinstance(leaving.value.__cause__, OSError)


async def test_permits_go_in_order_and_none_is_lost_to_a_cancel():
    permits, order = Permits(1), []

    async def use(name):
        async with permits:
            order.append(name)

    await permits.acquire()
    tasks = [asyncio.create_task(use(name)) for name in "abcd"]
    await asyncio.sleep(0)
    tasks[1].cancel()
    permits.release()
    tasks[0].cancel()  # after it was given the permit, before it could take it
    await asyncio.gather(*tasks, return_exceptions=True)
    assert (order, permits.free) == (["c", "d"], 1)
