import subprocess
import sys

from callboard import Agent, Runtime, tool
from callboard.testing import ScriptedModel, call


def copy(source, target):
    command = [sys.executable, "-m", "callboard", "store", "copy", source, target]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


async def test_a_copied_store_goes_on_where_it_was(store, postgres):
    embedded = []

    def embed(texts):
        embedded.extend(texts)
        return [[len(text), 10.5] for text in texts]

    agent = Agent("a", ScriptedModel(call("pay"), "paid"), tools=[tool(lambda: "\0", name="pay", approval=True)])
    target = postgres.new_database()
    async with Runtime(agent, store=store, embeddings=embed) as old:
        await old.set_budget("all", max_tokens=100_000)
        paused = await old.run(agent, "first", session_id="s", user_id="ann", budget="all")
        queued = await old.start(agent, "second", session_id="s", user_id="ann", on_busy="queue")
        kept = [await old.memory.remember(text, user_id="ann") for text in ("tea", "lives \0 in Lyon since 2020")]
        before = await old.runs(), await old.budget("all"), await (await old.get(paused.run_id)).state()
        status, said = copy(store, target)
        assert status == 1 and "stop it first" in said
    assert copy(store, target) == (0, "Copied 2 runs, 2 memories and 1 budgets.\n")
    assert "already holds" in copy(store, target)[1]
    async with Runtime(agent, store=target, embeddings=embed) as new:
        run = await new.get(paused.run_id)
        assert (await new.runs(), await new.budget("all"), await run.state()) == before
        assert await new.memory.recall("Lyon", user_id="ann") == kept[::-1]
        assert await new.memory.recall("rum", user_id="ann") == kept
        assert embedded.count("tea") == 1
        await run.approve(paused.pending[0].id)
        assert (await run.result()).output == "paid"
        assert (await (await new.get(queued.id)).result()).pending
        assert (await new.run(agent, "third")).pending
