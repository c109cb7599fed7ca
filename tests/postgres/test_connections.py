import asyncio
import traceback

import pytest

from callboard import Agent, Runtime, StoreError
from callboard.testing import ScriptedModel, call
from tests.llm.llama import free_port


class Work:
    """An agent whose first call waits to be let go."""

    def __init__(self):
        self.calls, self.started, self.go = [], asyncio.Event(), asyncio.Event()

        async def step(number: int) -> str:
            self.calls.append(number)
            if number == 1:
                self.started.set()
                await self.go.wait()
            return "ok"

        def report(request):
            return str([message.content for message in request.messages].count("ok"))

        self.agent = Agent("a", ScriptedModel(call("step", number=1), call("step", number=2), report), tools=[step])


async def test_a_run_outlives_the_servers_crash_beside_another_runtime(postgres):
    work, store = Work(), postgres.new_database()
    async with Runtime(work.agent, store=store) as runtime, Runtime(work.agent, store=store):
        run = await runtime.start(work.agent, "go")
        await work.started.wait()
        await asyncio.to_thread(postgres.stop)
        work.go.set()
        await asyncio.sleep(0.3)
        assert work.calls == [1]
        await asyncio.to_thread(postgres.start)
        assert (await run.result()).output == "2" and work.calls == [1, 2]


async def test_a_runtime_that_is_cut_off_loses_its_run_and_starts_no_call(postgres):
    cut, heir, store = Work(), Work(), postgres.new_database()
    postgres.sql("CREATE ROLE cut LOGIN SUPERUSER")
    async with Runtime(cut.agent, store=store.replace("callboard@", "cut@")) as first:
        run = await first.start(cut.agent, "go")
        await cut.started.wait()
        postgres.sql("ALTER ROLE cut NOLOGIN")
        postgres.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'cut'")
        cut.go.set()
        async with Runtime(heir.agent, store=store) as second:
            [held] = (await (await second.get(run.id)).result()).pending
        postgres.sql("ALTER ROLE cut LOGIN")
        assert list((await run.result()).pending) == [held]
        assert (cut.calls, heir.calls) == ([1], [])
        await run.approve(held.id)
        assert (await run.result()).output == "1" and cut.calls == [1, 2]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://callboard:hunter2@127.0.0.1:{closed}/db", "server is up"),
        ("postgresql://callboard:hunter2@{server}/missing", "does not exist"),
        ("postgresql://hunter2:hunter2@{server}/postgres", "user or the password"),
        ("postgresql://127.0.0.1:hunter2/db", "URL"),
        ("postgresql://callboard@{server}/postgres?hunter2", "URL"),
    ],
)
async def test_a_failure_to_connect_is_named_without_the_password(postgres, url, cause, caplog):
    with pytest.raises(StoreError, match=cause) as caught:
        async with Runtime(store=url.format(server=postgres.address, closed=free_port())):
            pass
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [("UPDATE callboard.format SET version = 99", "newer"), ("DROP TABLE callboard.format", "not a Callboard store")],
)
async def test_a_schema_that_is_not_ours_to_use_is_refused(postgres, change, cause):
    store = postgres.new_database()
    postgres.sql("CREATE TABLE runs (of_the_app text)", store)
    async with Runtime(store=store) as runtime:
        assert await runtime.runs() == []
    postgres.sql(change, store)
    with pytest.raises(StoreError, match=cause):
        async with Runtime(store=store):
            pass
