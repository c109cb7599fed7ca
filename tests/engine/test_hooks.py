"""Guardrails: each passes, replaces or blocks, before anything is stored, and fails closed."""

import pytest

from callboard import Blocked, Conflict, Hooks, Invalid, Runtime, ToolError, tool
from callboard.testing import call
from tests.support import agent_with, journal, requests_of, results_seen, run_once


def mask(text):
    return text.replace("4111", "****")


def block(value):
    raise Blocked("not allowed")


def crash(value):
    raise ValueError("4111")


async def test_nothing_that_a_hook_replaces_is_stored_or_streamed(store):
    @tool(pin=["card"])
    def card(number: str):
        return {"card": f"{4000 + 111}"}

    def fails():
        raise ToolError(f"card {4000 + 111} declined")

    hooks = Hooks(
        on_input=mask,
        after_model=mask,
        after_tool=lambda result: mask(result) if isinstance(result, str) else {"card": mask(result["card"])},
    )
    agent = agent_with([call("card", number="x"), call("fails")], "It is 4111.", tools=[card, fails], hooks=hooks)
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.start(agent, "My card is 4111", stream=True, run_id="r", session_id="s")
        events = [event async for event in run.events()]
        assert (await run.result()).output == "It is ****."
        assert (await runtime.start(agent, "My card is 4111", run_id="r")).id == "r"
        with pytest.raises(Conflict):
            await runtime.start(agent, "My card is ****", run_id="r")
    assert "4111 " not in str([event.payload for event in events]).replace("'", " ").replace(".", " ")
    assert "token" not in [event.type for event in events]
    assert '{"card":"****"}' in requests_of(agent)[-1].instructions


async def test_hooks_run_in_order_and_know_their_run():
    class Tagger:
        async def before_tool(self, arguments, run):
            return {"text": f"{arguments['text']} {run.tool} {run.user_id} {run.context}"}

    hooks = [Tagger(), Hooks(before_tool=lambda arguments: {"text": arguments["text"].upper()}), Hooks(after_tool=bool)]
    agent = agent_with(call("echo", text="a"), "done", tools=[tool(lambda text: text, name="echo")], hooks=hooks)
    await run_once(agent, user_id="ann", context=1)
    assert results_seen(agent) == ["A ECHO ANN 1"]
    with pytest.raises(Invalid, match="has no hook"):
        agent_with(hooks=[mask])


async def test_before_model_edits_what_the_model_sees_and_may_not_break_the_history():
    def rewrite(messages):
        return [{**message, "content": mask(message["content"])} for message in messages]

    agent = agent_with(call("nothing"), "done", hooks=Hooks(before_model=rewrite))
    await run_once(agent, "4111")
    assert [request.messages[0].content for request in requests_of(agent)] == ["****"] * 2
    dropper = agent_with("done", hooks=Hooks(before_model=lambda messages: []))
    assert (await run_once(dropper)).error_code == "blocked"


@pytest.mark.parametrize("hook", [block, crash, lambda value: False])
@pytest.mark.parametrize("point", ["on_input", "before_model", "after_model", "before_tool", "after_tool"])
async def test_a_hook_that_blocks_or_breaks_stops_the_content(point, hook):
    ran = []
    subject = tool(lambda: ran.append(1) or "tool secret", name="subject")
    script = ["model secret"] if point == "after_model" else [call("subject"), "done"]
    agent = agent_with(*script, tools=[subject], hooks=Hooks(**{point: hook}))
    async with Runtime([agent], store=":memory:") as runtime:
        if point == "on_input":
            with pytest.raises(Blocked):
                await runtime.start(agent, "go")
            assert not await runtime.runs()
            return
        run = await runtime.start(agent, "go", run_id="r", session_id="s")
        result = await run.result()
        stored = str([event.payload for event in await journal(run)])
    assert "secret" not in stored and "4111" not in stored
    assert result.error_code == (None if "tool" in point else "blocked")
    assert (bool(ran), bool(result.usage.input_tokens)) == (point == "after_tool", point != "before_model")


async def test_a_restart_reruns_no_hook_and_no_instructions_function(store):
    calls = []
    names = ["on_input", "before_model", "after_model", "before_tool", "after_tool"]
    hooks = Hooks(**{name: lambda value, name=name: calls.append(name) for name in names})
    look = tool(lambda: "seen", name="look", approval=True)
    agent = agent_with(call("look"), "done", tools=[look], hooks=hooks, instructions=lambda _: calls.append("text"))
    async with Runtime([agent], store=store) as runtime:
        paused = await runtime.run(agent, "go")
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.get(paused.run_id)
        await run.approve(paused.pending[0].id)
        assert (await run.result()).output == "done"
    assert calls == ["on_input", "text", *names[1:], "before_model", "after_model"]


async def test_a_blocked_message_does_not_block_the_rest_of_its_session():
    agent = agent_with("done", hooks=Hooks(before_model=lambda messages: "bad" not in str(messages)))
    async with Runtime([agent], store=":memory:") as runtime:
        results = [await runtime.run(agent, text, session_id="chat") for text in ("hi", "bad", "hi")]
    assert [result.error_code for result in results] == [None, "blocked", None]
