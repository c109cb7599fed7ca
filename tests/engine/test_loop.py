"""The reason-act-observe loop, and what it makes of a model's replies."""

import asyncio
import json

import pytest
from pydantic import BaseModel

import callboard
from callboard import Agent, Check, File, ModelError, RunFailed, Runtime, tool
from callboard.testing import call
from callboard_protocol.chat import Reply, Usage
from callboard_protocol.transitions import TRANSITIONS
from tests.support import Gate, agent_with, assert_valid, journal, raw_call, requests_of, results_seen, run_once


async def echo(text: str = "nothing") -> str:
    """Say it back."""
    return text


async def test_a_plain_agent_gets_its_input_and_results_unchanged():
    agent = agent_with(call("echo", text=" a\nb "), "done", tools=[echo], instructions="Be brief.")
    result = await run_once(agent, "  the task\n")
    assert (result.status, result.output, result.error, result.check) == ("completed", "done", None, None)
    first, second = requests_of(agent)
    assert (first.instructions, [m.content for m in first.messages]) == ("Be brief.", ["  the task\n"])
    assert [spec.name for spec in first.tools] == ["echo"]
    assert second.messages[-1].content == " a\nb "


async def test_every_transition_is_in_the_events_and_legal(store):
    agent = agent_with(call("echo"), "done", tools=[echo])
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.start(agent, "go", session_id="chat")
        events = [event async for event in run.events()]
        assert events == await journal(run)
        assert [event.seq async for event in run.events(after=5)] == list(range(6, len(events) + 1))
        assert [event async for event in run.events(after=len(events))] == []
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert {(event.run_id, event.session_id) for event in events} == {(run.id, "chat")}
    assert [event.type for event in events if event.type != "state_transition"] == [
        *["run_start", "plan", "llm_request", "llm_response", "tool_call", "tool_result"],
        *["llm_request", "llm_response", "observation", "run_end"],
    ]
    moves = [event.payload for event in events if event.type == "state_transition"]
    assert all(move["status"] in TRANSITIONS[move["scope"]][move["previous"]] for move in moves)
    loop = [move["status"] for move in moves if move["scope"] == "loop"]
    assert loop == ["reasoning", "executing_tools", "observing", "reasoning", "done"]


async def test_results_go_back_in_call_order_whatever_order_they_finish_in():
    second_done = asyncio.Event()

    async def race(first: bool) -> str:
        await second_done.wait() if first else second_done.set()
        return f"first={first}"

    agent = agent_with([call("race", first=True), call("race", first=False)], "done", tools=[race])
    await run_once(agent)
    assert results_seen(agent) == ["first=True", "first=False"]


@pytest.mark.parametrize("ids", [("", ""), ("a", "a"), ("a", "b"), ("x#1", "\0"), ("call_1_", ""), ("z" * 999, "b")])
async def test_ids_are_made_unique_and_stay_so_across_turns_and_runs(ids):
    turn = [raw_call("echo", json.dumps({"text": str(n)}), id) for n, id in enumerate(ids)]
    agent = agent_with(turn, turn, "done", tools=[echo])
    async with Runtime([agent], store=":memory:") as runtime:
        for _ in range(2):
            await runtime.run(agent, "go", session_id="chat")
    requests = requests_of(agent)
    assert results_seen(agent) == ["0", "1"] * 4
    assert_valid(requests[-1].messages)
    assert all(request.messages == requests[-1].messages[: len(request.messages)] for request in requests)


@pytest.mark.parametrize("arguments", ["", "{}", '{"text": "hal', '{"text": "looks whole"}'])
async def test_a_cut_off_call_never_runs(arguments):
    calls = (raw_call("echo", '{"text": "whole"}'), raw_call("echo", arguments))
    agent = agent_with(Reply(calls=calls, finish="length"), "done", tools=[echo])
    assert (await run_once(agent)).output == "done"
    whole, cut = results_seen(agent)
    assert whole == "whole"
    assert "cut off" in cut


@pytest.mark.parametrize(("finish", "code"), [("length", "output_limit"), ("refusal", "refusal")])
async def test_an_unfinished_answer_fails_with_its_cause_and_stays_readable(finish, code):
    result = await run_once(agent_with(Reply(text="Half an ans", finish=finish, usage=Usage(output_tokens=3))))
    assert (result.status, result.error_code, result.text) == ("failed", code, "Half an ans")
    assert result.usage.output_tokens == 3
    with pytest.raises(RunFailed, match=code):
        _ = result.output


async def test_the_calls_of_a_refused_reply_do_not_run():
    ran = []
    agent = agent_with(Reply(calls=(call("note"),), finish="refusal"), tools=[tool(lambda: ran.append(1), name="note")])
    assert (await run_once(agent)).error_code == "refusal"
    assert not ran


async def test_empty_replies_are_retried_a_few_times_and_never_sent_back():
    agent = agent_with("", " \n", "done")
    assert (await run_once(agent)).output == "done"
    assert [len(request.messages) for request in requests_of(agent)] == [1, 1, 1]
    silent = agent_with(lambda _: "")
    assert (await run_once(silent)).error_code == "empty_reply"
    assert len(requests_of(silent)) == 3


async def test_max_steps_counts_model_calls():
    agent = agent_with(lambda request: call("echo", text=str(request.turn)), tools=[echo], max_steps=4)
    result = await run_once(agent)
    assert (result.error_code, len(requests_of(agent))) == ("max_steps", 4)


async def test_a_model_that_repeats_itself_is_told_and_then_stopped():
    agent = agent_with(lambda _: [call("echo"), call("echo")], tools=[echo])
    assert (await run_once(agent)).error_code == "repeating"
    assert len(results_seen(agent)) == 2 * 7
    assert sum("same call" in message.content for message in requests_of(agent)[-1].messages) == 1


async def test_a_wide_turn_is_bounded_and_lets_other_runs_move():
    gate = Gate()

    async def slow(n: int) -> int:
        await gate()
        return n

    wide = agent_with([call("slow", n=n) for n in range(800)], "done", tools=[slow])
    other = agent_with("hello", name="other")
    async with Runtime([wide, other], store=":memory:") as runtime:
        run = await runtime.start(wide, "go")
        await gate.reached(64)
        assert (await runtime.run(other, "hi")).output == "hello"
        gate.open()
        await run.result()
    assert gate.peak == 64
    assert results_seen(wide) == [str(n) for n in range(800)]


async def test_a_failed_model_call_names_its_cause():
    result = await run_once(agent_with(ModelError("top up your account", code="out_of_money")))
    assert result.error == "out_of_money: top up your account"


async def test_tokens_are_live_only_and_come_before_their_reply(store):
    agent = agent_with("one two three")
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.start(agent, "go", stream=True)
        events = [event async for event in run.events()]
        assert "token" not in [event.type for event in await journal(run)]
    kinds = [event.type for event in events]
    tokens = events[kinds.index("llm_request") + 1 : kinds.index("llm_response")]
    assert [(event.seq, event.payload["text"]) for event in tokens] == [(None, "one "), (None, "two "), (None, "three")]


@pytest.mark.parametrize("word", [4, 500])
async def test_a_reader_far_behind_loses_no_stored_event_and_gets_all_of_a_replys_tokens_or_none(word):
    agent = agent_with(call("echo"), text := ("w" * word + " ") * 10_000, tools=[echo])
    async with Runtime([agent], store=":memory:") as runtime:
        run = await runtime.start(agent, "go", stream=True)
        stream = run.events()
        events = [await anext(stream)]
        await run.result()
        events += [event async for event in stream]
        assert [event for event in events if event.seq] == await journal(run)
    assert "".join(event.payload["text"] for event in events if not event.seq) == (text if word == 4 else "")


class City(BaseModel):
    name: str
    people: int


async def test_typed_output_is_validated_and_mistakes_go_back_to_the_model():
    agent = agent_with("Paris!", {"name": "Paris"}, '```json\n{"name": "Paris", "people": "2"}\n```', output=City)
    assert (await run_once(agent)).output == City(name="Paris", people=2)
    assert "people: Field required" in requests_of(agent)[-1].messages[-1].content
    assert (await run_once(agent_with("[1, 2]", output=list[int]))).output == [1, 2]
    hopeless = agent_with(lambda _: "no", output=City)
    assert (await run_once(hopeless)).error_code == "invalid_output"
    assert len(requests_of(hopeless)) == 3


@pytest.mark.parametrize(
    ("check", "passed", "reason"),
    [
        (lambda text: text == "done", True, ""),
        (lambda text: None, False, "did not accept"),
        (lambda text: Check(passed=False, reason="too short"), False, "too short"),
        (lambda text: 1 / 0, False, "ZeroDivisionError"),
    ],
)
async def test_finished_is_not_correct(check, passed, reason):
    result = await run_once(agent_with("done", check=check))
    assert (result.status, result.output, result.check.passed) == ("completed", "done", passed)
    assert reason in result.check.reason


async def test_files_are_stored_once_outside_the_events(store):
    image = File(data=b"\x89PNG" + bytes(5000), media_type="image/png")
    agent = agent_with(call("again"), "done", tools=[tool(lambda: ["Here.", image], name="again")])
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.start(agent, ["What is this?", image], session_id="chat")
        await run.result()
        assert await runtime.file("chat", image.ref.hash) == image.data
        assert max(len(event.model_dump_json()) for event in await journal(run)) < 1000
        with pytest.raises(callboard.Invalid, match="limit"):
            await runtime.start(agent, File(data=bytes(65 * 2**20)))
    asked, _, answered = requests_of(agent)[-1].messages
    assert (asked.content, asked.files, answered.content, answered.files) == (
        *("What is this?", (image.ref,), "Here.", (image.ref,)),
    )


async def test_a_stored_request_can_be_rebuilt_exactly():
    agent = agent_with(call("echo"), "done", tools=[echo], instructions=lambda run: f"For {run.user_id}.")
    async with Runtime([agent], store=":memory:") as runtime:
        await runtime.run(agent, "one", session_id="chat", user_id="ann")
        run = await runtime.start(agent, "two", session_id="chat", user_id="ann")
        await run.result()
        for sent in requests_of(agent)[2:]:
            assert (await run.request(sent.seq)).model_dump() == sent.model_dump()
    assert sent.instructions == "For ann."


async def test_an_agent_without_a_model_says_so():
    assert (await run_once(Agent("bare"))).error_code == "no_model"


def test_every_exported_error_is_in_the_one_tree():
    exported = [getattr(callboard, name) for name in callboard.__all__]
    errors = [kind for kind in exported if isinstance(kind, type) and issubclass(kind, Exception)]
    assert all(issubclass(kind, callboard.CallboardError) for kind in errors)
    fixed = "tool Tool MCP ToolContext Model Agent Plan Step Runtime Run Result"
    assert {*fixed.split(), "Overloaded", "Conflict", "NotFound", "SessionBusy", "ToolError"} <= set(callboard.__all__)
