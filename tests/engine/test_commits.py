"""Runs that share commits."""

import asyncio
import gc
import time

import pytest

from callboard import Runtime
from callboard.store.sqlite import SqliteFile
from callboard.testing import call
from callboard_protocol.errors import StaleOwner
from callboard_protocol.messages.store import Append, Entry, Owned
from tests.support import agent_with


async def dawdle(turns: int) -> str:
    """Take this many turns of the event loop."""
    for _ in range(turns):
        await asyncio.sleep(0)
    return "done"


def dawdling(request):
    task = request.messages[0].content
    return task if request.turn == 10 else call("dawdle", turns=int(task) % 5)


async def run_crowd(store, count):
    agent = agent_with(dawdling, tools=[dawdle], max_repeats=None)
    tasks = list(map(str, range(count)))
    async with Runtime([agent], store=store) as runtime:
        results = await asyncio.gather(*(runtime.run(agent, task) for task in tasks))
    assert [result.output for result in results] == tasks


async def test_runs_whose_tools_end_a_moment_apart_take_about_the_commits_of_one(store, monkeypatch):
    commits, write = [], SqliteFile.write
    monkeypatch.setattr(SqliteFile, "write", lambda self, job: commits.append(job) or write(self, job))
    await run_crowd(store, 1)
    alone = len(commits)
    commits.clear()
    await run_crowd(store, 10)
    assert len(commits) < 1.3 * alone


async def test_a_busy_host_does_not_spend_its_turns_waiting_for_runs_that_have_ended():
    async def turns_to_start():
        starting, turns = asyncio.ensure_future(client.start(agent, "go")), 0
        while not starting.done():
            time.sleep(0.005)  # the host's own work
            await asyncio.sleep(0)
            turns += 1
        return turns

    agent = agent_with("done")
    async with Runtime([agent], store=":memory:", worker=False) as client:
        alone = await turns_to_start()
        await asyncio.gather(*(client.start(agent, "go") for _ in range(4)))
        assert await turns_to_start() <= alone + 1


@pytest.mark.parametrize("threshold", [-1, 0, 100, 50_000])
async def test_a_crowd_is_answered_however_the_host_has_set_its_collector(store, threshold):
    before = gc.get_threshold()
    gc.set_threshold(threshold)
    try:
        await run_crowd(store, 250)
        assert gc.get_threshold()[0] == threshold
    finally:
        gc.set_threshold(*before)


async def test_each_request_in_a_large_commit_gets_its_own_answer(store):
    texts = ['[2,0,null,"tool_call",{}]\n', "", "no journal line", '[2,0,null,"llm_request",{}]\n']
    entries = [(), *([Entry(run_id="any", seq=2, events=text)] for text in texts)]
    appends = [Append(run_id=f"r{number}", epoch=1, entries=entries[number % 5]) for number in range(300)]
    async with Runtime([], store=store) as runtime:
        *refusals, owned = await asyncio.gather(*map(runtime.engine.store, [*appends, Owned()]), return_exceptions=True)
    assert owned == ()
    assert [(type(error), str(error)) for error in refusals] == [
        (StaleOwner, f"run {append.run_id} has a new owner") for append in appends
    ]
