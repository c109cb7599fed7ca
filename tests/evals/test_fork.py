import pytest

from callboard import Blocked, Hooks, Invalid, NotFound, Runtime
from callboard.evals import fork, replay
from callboard.testing import ScriptedModel, call
from tests.evals.recorded import (
    SCENES,
    Approvals,
    Compacted,
    Hooked,
    Parallel,
    Scene,
    Unknown,
    WithFiles,
    events_of,
    family_of,
    seq_of,
)


@pytest.mark.parametrize("kind", SCENES)
async def test_a_fork_from_any_event_ends_with_no_side_effect_and_leaves_the_original(kind):
    scene = kind()
    agent = scene.build()
    async with Runtime([agent], store=":memory:") as runtime:
        result = await scene.drive(runtime, agent)
        members = await family_of(runtime, result.run_id)

        async def original():
            journals = [await events_of(runtime, member) for member in members]
            return journals, await runtime.messages(result.session_id), await runtime.runs(session_id=result.session_id)

        before, known = await original(), len(scene.ran)
        tools = {one.name for member in runtime.agents.values() for one in member.tools}
        stubs = dict.fromkeys(tools & {"send", "pay", "later"}, "stubbed")
        for member, journal in zip(members, before[0], strict=True):
            forks = {}
            for event in journal:
                # Forks from a run of transitions are one and the same.
                if event.type != "state_transition" or event is journal[-2]:
                    forked = await fork(runtime, member, event.seq, stubs=stubs)
                    assert (forked.obstacles, forked.result.outcome.output) == ([], "done"), event
                    forks[forked.kept] = forked.result
            for copy in list(forks.values())[::3]:
                assert (await (await runtime.get(copy.run_id)).result()).output == "done"
                assert copy.session_id != result.session_id
                assert (await replay(runtime, copy.run_id)).difference is None
        assert {name for name, *_ in scene.ran[known:]} <= {"look", "scan"}
        assert await original() == before


@pytest.fixture
async def recorded(request, store):
    scene = request.param()
    agent = scene.build()
    async with Runtime([agent], store=store) as runtime:
        result = await scene.drive(runtime, agent)
        scene.ran.clear()
        yield scene, runtime, result.run_id


def of(kind):
    return pytest.mark.parametrize("recorded", [kind], indirect=True)


@of(Parallel)
async def test_a_side_effect_needs_a_stub_or_approval(recorded):
    scene, runtime, run_id = recorded
    stopped = await fork(runtime, run_id, 1)
    assert stopped.result.status == "cancelled"
    assert len(stopped.obstacles) == 2 and "neither a stub nor approval" in stopped.obstacles[0]
    assert scene.ran == [("look", "k")]
    end = len(await events_of(runtime, stopped.result.run_id))
    assert (await fork(runtime, stopped.result.run_id, end, approve=["send"])).result.output == "done"
    assert scene.ran == [("look", "k"), ("send", "a"), ("send", "b"), ("look", "bad")]
    scene.ran.clear()
    refused = await fork(runtime, run_id, 1, approve=lambda held: held.arguments["to"] == "b")
    assert scene.ran == [("look", "k")] and ['"a"' in text for text in refused.obstacles] == [True]


@of(Parallel)
async def test_calls_under_way_in_the_middle_of_a_batch_keep_their_recorded_results(recorded):
    scene, runtime, run_id = recorded
    model = ScriptedModel(lambda request: [message.content for message in request.messages if message.role == "tool"])
    forked = await fork(runtime, run_id, await seq_of(runtime, run_id, "tool_result"), model=model)
    assert forked.result.output == r'["sent to a","{\"key\":\"k\",\"text\":\"\"}","sent to b"]'
    assert scene.ran == []


@of(Approvals)
async def test_an_approval_of_the_original_does_not_carry_over(recorded):
    scene, runtime, run_id = recorded
    forked = await fork(runtime, run_id, await seq_of(runtime, run_id, "tool_resolved"))
    assert scene.ran == [] and ['pay {"euros":1}' in text for text in forked.obstacles] == [True]


@of(Unknown)
async def test_leave_given_in_advance_does_not_cover_an_unknown_outcome(recorded):
    scene, runtime, run_id = recorded
    forked = await fork(runtime, run_id, await seq_of(runtime, run_id, "tool_result"), approve=["send"])
    assert scene.ran == [] and "unknown outcome" in forked.obstacles[0]


@of(Compacted)
async def test_the_model_sees_what_it_saw_but_for_the_change(recorded):
    _, runtime, run_id = recorded
    events = await events_of(runtime, run_id)
    assert any(event.payload.get("summary") for event in events)
    for seq in [event.seq for event in events if event.type == "llm_request" and not event.payload["summary"]]:
        saw, model = await (await runtime.get(run_id)).request(seq), ScriptedModel(lambda _: "other")
        forked = await fork(runtime, run_id, seq, model=model, instructions="Be curt.")
        assert forked.result.output == "other"
        assert model.requests[0].messages == saw.messages
        assert model.requests[0].instructions == saw.instructions.replace("Be brief.", "Be curt.")


@of(Hooked)
async def test_a_new_input_is_screened_and_an_instructions_function_is_asked_again(recorded):
    _, runtime, run_id = recorded
    model, seq = ScriptedModel(lambda _: "ok"), await seq_of(runtime, run_id, "llm_request", 1)
    today = runtime.agents["clerk"].replace(instructions=lambda run: f"Serve {run.user_id}.")
    await fork(runtime, run_id, seq, agents=[today], model=model, input="stop")
    assert model.requests[0].messages[0].content == "stop!"
    assert model.requests[0].instructions.startswith("Serve ann.")
    with pytest.raises(Blocked):
        await fork(runtime, run_id, 1, agents=[today.replace(hooks=Hooks(on_input=lambda _: False))], input="stop")


@of(WithFiles)
async def test_a_fork_keeps_its_files_when_the_original_is_erased(recorded):
    _, runtime, run_id = recorded
    forked = (await fork(runtime, run_id, await seq_of(runtime, run_id, "tool_result"))).result
    await runtime.erase(session_id=(await events_of(runtime, run_id))[0].session_id)
    refs = [file for message in await runtime.messages(forked.session_id) for file in message.files]
    assert [await runtime.file(forked.session_id, ref.hash) for ref in refs] == [b"photo", b"scanned"]


@of(Parallel)
async def test_mistakes_are_named_and_store_nothing(recorded):
    _, runtime, run_id = recorded
    for at in (0, 999):
        with pytest.raises(NotFound, match=f"no event {at}"):
            await fork(runtime, run_id, at)
    with pytest.raises(Invalid, match="no tool 'sned'"):
        await fork(runtime, run_id, 1, stubs={"sned": "ok"})
    with pytest.raises(NotFound, match="needs the agent 'clerk'"):
        await fork(runtime, run_id, 1, agents=[])
    assert len(await runtime.runs()) == 1


async def test_a_fork_does_not_pick_up_the_stores_waiting_runs(store):
    scene = Scene()
    agent = scene.agent(call("send", to="a"), "done")
    async with Runtime([agent], store=store, worker=False) as runtime:
        waiting = await runtime.start(agent, "go")
        assert (await fork(runtime, waiting.id, 1, stubs={"send": "ok"})).result.output == "done"
        assert (await waiting.state())["status"] == "queued" and scene.ran == []


async def test_a_fork_reads_the_users_memories_and_does_not_change_them():
    scene = Scene()
    teacher = scene.agent(call("remember", text="Ann likes green tea"), "noted", memory=True, name="teacher")
    agent = scene.agent(call("recall", query="tea"), lambda request: request.messages[-1].content, memory=True)
    async with Runtime([teacher, agent], store=":memory:") as runtime:
        await runtime.run(teacher, "hello", user_id="ann")
        result = await runtime.run(agent, "which tea", user_id="ann")
        assert "green tea" in result.output
        assert (await replay(runtime, result.run_id)).difference is None
        assert (await fork(runtime, result.run_id, 1)).result.output == result.output
        await fork(runtime, result.run_id, 1, model=ScriptedModel(call("remember", text="Ann likes black tea"), "ok"))
        assert (await runtime.run(agent, "which tea", user_id="ann")).output == result.output
