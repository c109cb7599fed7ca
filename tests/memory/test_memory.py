import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from callboard import Agent, Conflict, Invalid, NotFound, Runtime
from callboard.testing import ScriptedModel, call

both = pytest.mark.databases


@pytest.fixture
async def memory(store):
    async with Runtime(store=store) as runtime:
        yield runtime.memory


async def texts(memory, query="", user_id="ann", **options):
    return [one.text for one in await memory.recall(query, user_id=user_id, **options)]


async def keep(memory, *notes, **options):
    await asyncio.gather(*(memory.remember(note, **{"user_id": "ann", **options}) for note in notes))


@both
async def test_a_task_in_plain_words_finds_what_bears_on_it(memory):
    notes = {
        "Could you plan the runs for my training week?": "She is running a marathon in May",
        "Which CAFE was it?": "Her favourite café is on Elm Street",
        "给我的猫起个名字": "家里养了一只猫",
        "帮我推荐北京的餐厅": "我住在北京朝阳区",
        "过敏": "对花生过敏",
        "ｐｙｔｈｏｎ怎么学": "正在用Python写爬虫",
        "コーヒー": "毎朝コーヒーを飲む",
        "Где москва?": "Москва — родной город",
        "the who": "The Who",
    }
    await keep(memory, *notes.values(), "It is what it is, for the most part")
    for task, note in notes.items():
        assert (await texts(memory, task))[0] == note
    assert await texts(memory, "What is the capital of Peru?") == []


@both
async def test_an_old_memory_is_found_by_common_words_that_only_it_has_together(memory):
    await keep(memory, "the blue bicycle", "a tortoise")
    await keep(memory, *(f"{word} number {n}" for n in range(800) for word in ("blue", "bicycle")))
    assert (await texts(memory, "blue bicycle"))[0] == "the blue bicycle"
    assert (await texts(memory, "blue tortoise"))[0] == "a tortoise"


@both
async def test_text_stays_text(memory):
    odd = 'say "hi" \0 NEAR(a b) 100% \' OR 1=1 --'
    await keep(memory, odd, "other \ud800")
    for query in ('"', "*", "terms:", "(", "a AND", "NOT", "\0", "\udfff", "?", "$2 & !", "^x-"):
        assert await texts(memory, query) == []
    assert await texts(memory, odd) == [odd]
    assert await texts(memory, "other") == ["other \ufffd"]


@both
async def test_kinds_update_and_forget(memory):
    goal = await memory.remember("learn piano", user_id=7, kind="goal")
    await keep(memory, "owns a piano", user_id="7")
    assert await texts(memory, "", 7) == ["owns a piano", "learn piano"]
    for query in ("", "piano"):
        assert await texts(memory, query, 7, kinds=["goal", "artefact"]) == ["learn piano"]
    changed = await memory.update(goal.id, "learn cello", user_id=7)
    assert (changed.id, changed.kind, changed.long_term) == (goal.id, "goal", True)
    assert await texts(memory, "piano", 7) == ["owns a piano"]
    assert [await memory.forget(goal.id, user_id=7) for _ in range(2)] == [True, False]
    assert await texts(memory, "cello", 7) == []
    with pytest.raises(NotFound):
        await memory.update(goal.id, "back again", user_id=7)


@both
async def test_no_user_reaches_anothers(memory):
    await keep(memory, "ann's code", id="same")
    await keep(memory, "ann's draft code", session_id="s")
    assert await texts(memory, "code", "bob", session_id="s") == await texts(memory, "", None, session_id="ann") == []
    assert not await memory.forget("same", user_id="bob")
    assert await memory.clear(user_id="bob", session_id="s") == 0
    await keep(memory, "bob's code", id="same", user_id="bob")
    assert await texts(memory, "code") == ["ann's code"]
    assert await texts(memory, "code", session_id="s") == ["ann's code", "ann's draft code"]


async def test_bad_input_is_named(memory):
    for attempt, cause in (
        (memory.remember("x"), "user_id"),
        (memory.remember(" ", user_id="u"), "blank"),
        (memory.remember("x" * 2001, user_id="u"), "2000"),
        (memory.remember(None, user_id="u"), "text"),
        (memory.remember("x", user_id="u", kind="wish"), "preference"),
        (memory.remember("x", user_id="u", id="\0"), "id"),
        (memory.recall("x", user_id=""), "user_id"),
        (memory.recall("x" * 10_001, user_id="u"), "10000"),
        (memory.recall(user_id="u", limit=0), "limit"),
        (memory.forget(None, user_id="u"), "clear"),
        (memory.clear(), "user_id"),
    ):
        with pytest.raises(Invalid, match=cause):
            await attempt


@both
async def test_a_run_gets_its_users_preferences_as_data(store):
    model = ScriptedModel(lambda request: "ok")
    writer = ScriptedModel(call("remember", text="Is vegetarian", kind="preference", id="diet"), "noted")
    agents = [Agent("reader", model=model, memory=True), Agent("writer", model=writer, memory=True)]
    async with Runtime(agents, store=store) as runtime:
        await runtime.run("writer", "No meat for me", user_id="ann", session_id="s")
        await keep(runtime.memory, "Drives a van")
        for user in ("ann", "bob"):
            await runtime.run("reader", "Plan dinner", user_id=user)
        with pytest.raises(Conflict):
            await keep(runtime.memory, "planted", user_id="bob", session_id="s")
    ann, bob = (str(request.messages) for request in model.requests)
    assert "vegetarian" in ann and "Drives" not in ann and "vegetarian" not in bob
    assert "vegetarian" not in model.requests[0].instructions


@both
async def test_erasing_and_pruning_take_memories_along(store):
    async with Runtime(Agent("a", model=ScriptedModel("ok")), store=store) as runtime:
        memory = runtime.memory
        await keep(memory, "lasting")
        for session in ("erased", "pruned"):
            await runtime.run("a", "hi", user_id="ann", session_id=session)
        for session in ("erased", "pruned", "runless"):
            await keep(memory, "passing", session_id=session)
        await runtime.erase(session_id="erased")
        assert await texts(memory, session_id="erased") == ["lasting"]
        await runtime.prune(60)
        assert await texts(memory, session_id="runless") == ["passing", "lasting"]
        await runtime.prune(0)
        assert await texts(memory, session_id="pruned") == await texts(memory, session_id="runless") == ["lasting"]
        await runtime.erase(user_id="ann")
        assert await texts(memory) == []


async def test_erasing_leaves_no_trace_in_the_files(store):
    def stored():
        return b"".join(Path(store + end).read_bytes() for end in ("", "-wal") if Path(store + end).exists())

    async with Runtime(store=store) as runtime:
        await keep(runtime.memory, *(f"filler {n}" for n in range(200)), user_id="bob")
        await keep(runtime.memory, "zanzibar hideout", "forgotten quokka", user_id="ann-smith")
        with closing(sqlite3.connect(store)) as connection:
            rows = connection.execute("SELECT id, terms FROM memories WHERE user_id = 'ann-smith'").fetchall()
        # The index shares the first characters of neighbouring terms.
        traces = [b"zanzibar", b"quokka", b"ann-smith", *(t[4:].encode() for _, terms in rows for t in terms.split())]
        await runtime.memory.forget(rows[1][0], user_id="ann-smith")
        assert all(trace in stored() for trace in traces)
        await runtime.erase(user_id="ann-smith")
        assert await texts(runtime.memory, "filler 7", "bob", limit=1) == ["filler 7"]
    assert [trace for trace in traces if trace in stored()] == []
