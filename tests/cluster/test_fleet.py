import asyncio

import pytest
from temporalio.client import Client

from callboard import Agent, CallboardError, Invalid, Runtime, tool
from callboard.cluster import Temporal as Settings
from callboard.testing import ScriptedModel, call
from tests.cluster.chaos import Fleet, ordeal
from tests.llm.llama import free_port
from tests.servers import Temporal


@pytest.fixture(scope="module")
def temporal():
    with Temporal() as server:
        yield server


@pytest.fixture
def fleet(temporal, tmp_path):
    return Settings(temporal.address, task_queue=tmp_path.name, heartbeat_timeout=2)


async def test_a_paused_run_holds_no_worker_and_temporal_sees_only_ids(postgres, fleet):
    pay = tool(lambda: "secret result", name="pay", approval=True)
    agent = Agent("a", ScriptedModel(call("pay"), "secret answer"), tools=[pay])
    store = postgres.new_database()
    async with Runtime(agent, store=store, temporal=fleet, worker=False) as front:
        run = await front.start(agent, "secret task")  # no worker is up, so Temporal has not heard of it
        async with Runtime(agent, store=store, temporal=fleet):
            [pending] = (await run.result()).pending
            workflow = (await Client.connect(fleet.address)).get_workflow_handle(f"{fleet.task_queue}/{run.id}")
            await workflow.result()
            await run.approve(pending.id)
            assert (await run.result()).output == "secret answer"
            await workflow.result()
    history = b"".join(event.SerializeToString() for event in (await workflow.fetch_history()).events)
    assert run.id.encode() in history and b"secret" not in history


async def test_a_tool_that_outlasts_the_heartbeat_timeout_keeps_its_worker(postgres, fleet):
    async def slow() -> str:
        await asyncio.sleep(2.5 * fleet.heartbeat_timeout)
        return "done"

    agent = Agent("a", ScriptedModel(call("slow"), lambda request: request.messages[-1].content), tools=[slow])
    store = postgres.new_database()
    async with Runtime(agent, store=store, temporal=fleet) as one, Runtime(agent, store=store, temporal=fleet):
        assert (await one.run(agent, "go")).output == "done"


async def test_a_closing_worker_hands_its_runs_on(postgres, fleet):
    calls, started = [], asyncio.Event()

    async def step() -> str:
        calls.append(1)
        started.set()
        await asyncio.sleep(0.3)
        return "done"

    agent = Agent("a", ScriptedModel(call("step"), lambda request: request.messages[-1].content), tools=[step])
    store = postgres.new_database()
    async with Runtime(agent, store=store, temporal=fleet) as old:
        run = await old.start(agent, "go")
        await started.wait()
    async with Runtime(agent, store=store, temporal=fleet) as new:
        assert (await (await new.get(run.id)).result()).output == "done"
    assert calls == [1]


async def test_a_wrong_address_or_namespace_is_named(temporal):
    with pytest.raises(Invalid, match="address"):
        Runtime(store=":memory:", temporal="http://user:password@host")
    for settings, cause in (
        (f"127.0.0.1:{free_port()}", "cannot reach Temporal"),
        (Settings(temporal.address, namespace="nowhere"), "nowhere"),
    ):
        with pytest.raises(CallboardError, match=cause):
            async with Runtime(store=":memory:", temporal=settings):
                pass


async def test_no_effect_happens_twice_when_workers_freeze_and_die(postgres, temporal, tmp_path):
    with Fleet(postgres.new_database(), postgres, temporal, tmp_path, heartbeat=2) as workers:
        _, unknown = await ordeal(workers, 18, faults=("freeze", "kill"))
    assert unknown > 0
