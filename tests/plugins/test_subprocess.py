"""Plug-ins in processes of their own, well behaved and not."""

import asyncio
import os
import signal

import pytest

from callboard import Agent, Invalid, Runtime, Subprocess, Toolset, tool
from callboard.cli.demo import TASK, demo_agent
from callboard.kernel import system
from callboard.testing import ScriptedModel, call
from callboard_protocol.errors import ActorDied
from callboard_protocol.messages.memory import Recall, Remember, Scope
from callboard_protocol.roles import REPLACEABLE
from tests.plugins.hosted import working_agent
from tests.plugins.support import EXAMPLES, caller, hosted, is_alive, node, outcome_of, start_call, unruly, use
from tests.support import Gate, agent_with, journal, of_type, run_once, until


def with_plugin(plugin, **options):
    return Runtime([caller(**options)], store=":memory:", actors=[plugin])


async def run_demo(store, actors):
    async with Runtime([demo_agent(empty_source=True)], store=store, actors=actors) as runtime:
        run = await runtime.start("travel", TASK, run_id="run", session_id="session", user_id="ada")
        result = await run.result()
        events = [(event.seq, event.step, event.type, event.payload) for event in await journal(run)]
        ada = Scope(user_id="ada")
        await runtime.engine.ask("memory", Remember(scope=ada, text="Likes trains"))
        [memory] = await runtime.engine.ask("memory", Recall(scope=ada, query="trains"))
        return result.output, events, memory.text


@pytest.mark.parametrize("roles", [*([role] for role in REPLACEABLE), REPLACEABLE], ids="+".join)
async def test_the_demo_is_the_same_with_roles_out_of_process(roles, store):
    expected = await run_demo(":memory:", [])
    assert "umbrella" in expected[0]
    assert await run_demo(":memory:", [hosted("demo", role, store, role=role) for role in roles]) == expected


async def test_a_wrapper_in_a_child_asks_the_actor_that_it_wraps():
    actors = [hosted("Shouting", role="llm", wraps=True)]
    assert (await run_once(agent_with("quiet"), runtime={"actors": actors})).output == "QUIET"


async def test_a_registry_in_a_child_finds_the_toolsets():
    actors = [hosted("worker", "tools", role="tools"), Toolset([tool(lambda: "found", name="extra")])]
    agent = agent_with(call("extra"), lambda request: request.messages[-1].content, name="worker")
    assert (await run_once(agent, runtime={"actors": actors})).output == "found"


async def test_a_subprocess_serves_one_open_runtime_at_a_time():
    plugin = unruly()
    for _ in range(2):
        async with with_plugin(plugin) as runtime:
            with pytest.raises(Invalid, match="in use"):
                await with_plugin(plugin).__aenter__()
            assert (await use(runtime, "act", how="ask", value={"to": "store", "tag": "store.owned"}))["output"][
                "value"
            ]


async def test_tokens_from_a_child_reach_the_reader_before_the_reply():
    gate, agent = Gate(), working_agent()
    agent = agent.replace(tools=[tool(lambda text: gate(), name="work")])
    async with Runtime([agent], store=":memory:", actors=[hosted("worker", "llm", role="llm")]) as runtime:
        run, seen = await runtime.start(agent, "go", stream=True), []
        async for event in run.events():
            if event.type == "tool_call":
                gate.open()
            seen.append(event.payload["text"] if event.type == "token" else event.type)
    assert seen[seen.index("one ") :][:4] == ["one ", "two ", "three", "llm_response"]


@pytest.mark.parametrize(("role", "status"), [("executor", "unknown"), ("store", "unknown"), ("llm", "ok")])
async def test_a_run_survives_the_death_of_a_roles_child_and_repeats_no_call(role, status, store, tmp_path):
    gate, pid_file = Gate(), tmp_path / "pid"

    async def work(text: str) -> str:
        await gate()
        return text

    agent = working_agent().replace(tools=[work])
    child = hosted("worker", role, store, role=role, env={"PID_FILE": str(pid_file)})
    async with Runtime([agent], store=":memory:", actors=[child]) as runtime:
        run = await runtime.start(agent, "go")
        await until(lambda: gate.entered)
        os.kill(int(pid_file.read_text()), signal.SIGKILL)
        if status == "unknown":
            await until(lambda: of_type(run, "tool_result"))
        gate.open()
        assert (await (await runtime.get(run.id)).result()).output == "one two three"
        assert [event.payload["status"] for event in await of_type(run, "tool_result")] == [status]
    assert gate.entered == 1


async def test_closing_drains_an_executor_in_a_child_and_the_next_runtime_goes_on(store):
    gate = Gate()
    agent = working_agent().replace(tools=[tool(lambda text: gate(), name="work")])
    async with Runtime([agent], store=store, actors=[hosted("worker", "executor", role="executor")]) as runtime:
        runs = await asyncio.gather(*(runtime.start(agent, "go") for _ in range(30)))
        await gate.reached(30)
        asyncio.get_running_loop().call_soon(gate.open)
    async with Runtime([agent], store=store) as runtime:
        results = [await (await runtime.get(run.id)).result() for run in runs]
    assert [(result.output, result.unknown) for result in results] == [("one two three", [])] * 30
    assert gate.entered == 30


async def test_python_tools_in_a_child_keep_their_rules_files_and_progress():
    async with with_plugin(hosted("tools", role="toolset")) as runtime:
        assert (await use(runtime, "pay", amount=-1))["output"] == "The amount is below 0."
        run = await start_call(runtime, "pay", session_id="s", amount=500)
        await run.approve((await run.result()).pending[0].id)
        outcome = await outcome_of(run)
        assert outcome["output"] == "paid 500"
        assert await runtime.file("s", outcome["files"][0]["hash"]) == bytes(range(256))
        assert [event.payload["progress"] for event in await of_type(run, "tool_progress")] == ["half"]
        pid = (await use(runtime, "pid"))["output"]
    assert not is_alive(pid)


async def test_a_child_gets_only_the_variables_that_it_is_given(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    async with with_plugin(hosted("tools", role="toolset", env={"GIVEN": "yes"})) as runtime:
        found = [(await use(runtime, "variable", name=name))["output"] for name in ("OPENAI_API_KEY", "GIVEN", "PATH")]
    assert found == ["unset", "yes", os.environ["PATH"]]


async def test_a_tool_that_will_not_stop_is_killed():
    async with with_plugin(hosted("tools", role="toolset", kill_after=0.1)) as runtime:
        pid = (await use(runtime, "pid"))["output"]
        assert (await use(runtime, "spin"))["status"] == "unknown"
        await until(lambda: not is_alive(pid))
        assert (await use(runtime, "pid"))["status"] == "ok"


async def test_a_late_answer_resolves_the_unknown_outcome(tmp_path):
    async with with_plugin(hosted("tools", role="toolset", kill_after=30)) as runtime:
        run = await start_call(runtime, "slow", flag=str(tmp_path / "flag"))
        assert (await outcome_of(run))["status"] == "unknown"
        (tmp_path / "flag").touch()
        await until(lambda: of_type(run, "tool_resolved"))
        assert (await of_type(run, "tool_resolved"))[0].payload["output"] == "late"


async def test_a_message_over_the_limit_costs_only_its_own_call():
    async with with_plugin(hosted("tools", role="toolset", max_line=100_000)) as runtime:
        pid = (await use(runtime, "pid"))["output"]
        unsent = await use(runtime, "big", size=1, padding="x" * 100_000)
        unanswered = await use(runtime, "big", size=100_000)
        assert (unsent["status"], unanswered["status"], unanswered["code"]) == ("error", "unknown", "too_large")
        assert len((await use(runtime, "big", size=90_000))["output"]) == 90_000
        assert (await use(runtime, "pid"))["output"] == pid


async def test_the_javascript_toolset_runs_under_node():
    async with with_plugin(Subprocess([node(), EXAMPLES / "tools.mjs"], role="toolset")) as runtime:
        waiting = await start_call(runtime, "wait", seconds=600)
        texts = ["汉字\u2028word " * count for count in (*range(50), 50_000)]
        counted = await asyncio.gather(*(use(runtime, "count_words", text=text) for text in texts))
        assert [outcome["output"]["words"] for outcome in counted] == [len(text.split()) for text in texts]
        await waiting.cancel()
        await until(lambda: not runtime.engine.system.cells["toolset#1"].in_hand)
        assert (await use(runtime, "wait", seconds=0))["output"] == "Waited."


@pytest.mark.parametrize(
    "arguments",
    [
        {"how": "die"},
        {"how": "die_leaving_a_child"},
        {"how": "flood", "value": "garbage\n"},
        {"how": "flood", "value": "one endless line"},
        {"how": "flood", "value": '{"type":"reply","id":99999}\n'},
    ],
)
async def test_a_call_lost_with_its_child_is_unknown_and_never_sent_again(arguments, tmp_path):
    async with with_plugin(unruly(max_line=1_000_000), tools=[tool(lambda: "own", name="own")]) as runtime:
        lost, other = await asyncio.gather(
            use(runtime, "act", note=str(tmp_path / "calls"), **arguments), use(runtime, "own")
        )
        assert (lost["status"], other["output"]) == ("unknown", "own")
        assert (await use(runtime, "act", how="fine"))["output"] == "fine"
    assert len((tmp_path / "calls").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    "arguments", [{"how": "hang"}, {"how": "flood", "value": '{"type":"ask","to":"*","tag":"feed.nothing"}\n'}]
)
async def test_a_hung_child_is_replaced_while_other_runs_go_on(arguments):
    async with with_plugin(unruly(kill_after=0.1), tools=[tool(lambda: "own", name="own")]) as runtime:
        pid = (await use(runtime, "act", how="pid"))["output"]
        hung, other = await asyncio.gather(use(runtime, "act_briefly", **arguments), use(runtime, "own"))
        assert (hung["code"], other["output"]) == ("timeout", "own")
        await until(lambda: not is_alive(pid))
        assert (await use(runtime, "act", how="fine"))["output"] == "fine"


async def test_a_model_child_that_falls_silent_is_replaced(tmp_path, caplog):
    agent = Agent("quiet", ScriptedModel("hello", timeout=0.2, retries=0))
    actors = [hosted("Silent", tmp_path / "hung", role="llm", wraps=True, kill_after=0.2)]
    assert (await run_once(agent, runtime={"actors": actors})).output == "hello"
    assert "of silence with model calls in hand" in caplog.text


async def test_garbage_and_second_answers_are_passed_over():
    async with with_plugin(unruly()) as runtime:
        pid = (await use(runtime, "act", how="pid"))["output"]
        for how in ("garbage", "twice", "fine"):
            assert (await use(runtime, "act", how=how))["output"] == how
        for value, status, output in [
            ('{"output":["\\ud800",NaN,1e999]}', "ok", ["\ufffd", "NaN", "Infinity"]),
            ('{"output":[NaN,1180591620717411303424]}', "ok", ["NaN", 2**70]),
            ('{"status":"splendid"}', "unknown", None),
            ("5", "unknown", None),
        ]:
            outcome = await use(runtime, "act", how="raw", value=f'{{"type":"reply","id":ID,"value":{value}}}')
            assert outcome["status"] == status
            assert outcome["output"] == output or outcome["code"] == "bad_reply"
        refused = await use(runtime, "act", how="raw", value='{"type":"error","id":ID,"code":"tool_error"}')
        assert refused["status"] == "error"
        assert (await use(runtime, "act", how="pid"))["output"] == pid


async def test_a_child_can_ask_the_runtimes_actors():
    async with with_plugin(unruly()) as runtime:

        async def ask(**frame):
            return (await use(runtime, "act", how="ask", value=frame))["output"]

        assert [row["agent"] for row in (await ask(to="store", tag="store.list_runs"))["value"]] == ["caller"]
        assert (await ask(to="store", tag="store.read_head", body={"run_id": "none"}))["code"] == "not_found"
        assert (await ask(to="nobody", tag="store.list_runs"))["code"] == "not_found"
        assert "run_id" in (await ask(to="store", tag="store.read_head", body={"run_id": 5}))["message"]
        assert (await ask(to="store", tag="store.nonsense"))["code"] == "invalid"


async def test_calls_that_wait_behind_a_dying_child_go_to_its_successor():
    async with with_plugin(unruly(concurrency=1)) as runtime:
        outcomes = await asyncio.gather(*(use(runtime, "act", how=how) for how in ["a", "die", "b", "c"]))
    assert [outcome["status"] for outcome in outcomes] == ["ok", "unknown", "ok", "ok"]


async def test_a_toolset_that_cannot_restart_gives_definite_errors_until_it_can(tmp_path):
    broken = tmp_path / "broken"
    async with with_plugin(unruly("exit_if", broken)) as runtime:
        broken.touch()
        await use(runtime, "act", how="die")
        outcome = await use(runtime, "act", how="fine")
        assert (outcome["status"], outcome["code"]) == ("error", "unavailable")
        broken.unlink()

        async def works():
            return (await use(runtime, "act", how="fine"))["status"] == "ok"

        await until(works)


async def test_a_role_that_cannot_restart_closes_the_runtime(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "MAX_BACKOFF", 0)
    broken, agent = tmp_path / "broken", agent_with(call("nothing"))
    with pytest.raises(ActorDied, match="llm actor keeps crashing"):
        async with Runtime(
            [agent], store=":memory:", actors=[unruly("exit_if", broken, role="llm")], grace=0
        ) as runtime:
            broken.touch()
            await runtime.run(agent, "go")


@pytest.mark.parametrize(
    ("plugin", "complaint"),
    [
        (lambda: unruly("exit"), "exited before it was ready"),
        (lambda: unruly("silent", start_timeout=0.2), "took over 0.2 s"),
        (lambda: unruly("version"), "speaks version 2"),
        (lambda: unruly("partial"), "does not handle tools.run"),
        (lambda: hosted("tools", role="llm"), "hosted.py exited"),
        (lambda: Subprocess(["/no/such/program", "--key=secret"], role="llm"), "program cannot be started: No such"),
        (lambda: Subprocess("node tools.js", role="toolset"), "is a list"),
    ],
)
async def test_a_child_that_fails_the_handshake_is_refused(plugin, complaint):
    with pytest.raises(Invalid, match=complaint):
        async with with_plugin(plugin()):
            pass
