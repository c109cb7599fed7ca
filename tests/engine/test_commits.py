"""Runs that share commits."""

import asyncio
import gc

import pytest

from callboard import Runtime
from callboard.store.sqlite import SqliteFile
from callboard.testing import call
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


@pytest.mark.parametrize("threshold", [0, 100, 50_000])
async def test_a_crowd_is_answered_however_the_host_has_set_its_collector(store, threshold):
    before = gc.get_threshold()
    gc.set_threshold(threshold)
    try:
        await run_crowd(store, 250)
        assert gc.get_threshold()[0] == threshold
    finally:
        gc.set_threshold(*before)
