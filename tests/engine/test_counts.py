"""A count must be a whole number that a store can hold."""

import math

import pytest

from callboard import Invalid, Runtime, tool
from tests.support import agent_with


async def look() -> str:
    """Look."""
    return "seen"


@pytest.mark.parametrize("bad", [-2, 1.5, math.nan, 2**70, "1"])
async def test_a_bad_count_is_refused_by_name(bad):
    agent = agent_with("done")
    async with Runtime([agent], store=":memory:") as runtime:
        run = await runtime.start(agent, "go")
        for name, attempt in [
            ("after", lambda: run.events(after=bad)),
            ("seq", lambda: run.state(at=bad)),
            ("seq", lambda: run.request(bad)),
            ("max_tokens", lambda: run.resume(max_tokens=bad)),
            ("max_tokens", lambda: runtime.start(agent, "go", max_tokens=bad)),
            ("max_tokens", lambda: runtime.set_budget("team", max_tokens=bad)),
            ("limit", lambda: runtime.runs(limit=bad)),
            ("concurrency", lambda: runtime.map(agent, ["go"], concurrency=bad)),
            ("max_runs", lambda: Runtime(store=":memory:", max_runs=bad)),
            ("max_queued", lambda: Runtime(store=":memory:", max_queued=bad)),
            ("max_steps", lambda: agent_with(max_steps=bad)),
            ("max_context_tokens", lambda: agent_with(max_context_tokens=bad)),
            ("max_concurrency", lambda: tool(look, max_concurrency=bad)),
        ]:
            with pytest.raises(Invalid, match=f"{name} .*must be a whole number"):
                await attempt()


async def test_a_whole_number_may_be_written_as_a_float():
    agent = agent_with("done", max_tokens=1e6)
    async with Runtime([agent], store=":memory:", max_queued=1e5) as runtime:
        await runtime.set_budget("team", max_tokens=1e9)
        assert (await runtime.run(agent, "go", max_tokens=2e6, budget="team")).output == "done"
        assert (await runtime.budget("team")).max_tokens == 1_000_000_000
