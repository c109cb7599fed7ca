"""Replacing, wrapping and adding actors in the runtime's own process."""

import asyncio
import gc
import inspect
import threading

import pytest

from callboard import (
    Actor,
    Closed,
    Invalid,
    ModelError,
    Runtime,
    ToolError,
    Toolset,
    Wrapper,
    builtin_actor,
    handles,
    tool,
)
from callboard.kernel import system
from callboard.testing import call
from callboard_protocol.base import trusted
from callboard_protocol.chat import Reply, ToolSpec
from callboard_protocol.messages.llm import Complete
from callboard_protocol.messages.tools import CheckCall, ListTools, RunTool, ToolOutcome, Verdict
from callboard_protocol.roles import REPLACEABLE
from tests.plugins.support import caller, outcome_of, start_call, use
from tests.support import agent_with, of_type, requests_of, results_seen, run_once, until


class Answering(Actor):
    role = "llm"

    def __init__(self, **answers):
        self.answers = answers

    @handles
    async def complete(self, request: Complete):
        await asyncio.sleep(0)
        answer = self.answers[request.messages[-1].content]
        if isinstance(answer, BaseException):
            raise answer
        return answer


class Suffix(Wrapper):
    role = "llm"

    def __init__(self, suffix):
        self.suffix = suffix

    @handles
    async def complete(self, request: Complete):
        return Reply(text=(await self.inner(request)).text + self.suffix)


class Doubling(Actor):
    role = "toolset"
    starts = 0

    async def start(self):
        self.starts += 1

    @handles
    def list(self, message: ListTools):
        return [ToolSpec(name="double", parameters={"properties": {"n": {"type": "integer"}}, "required": ["n"]})]

    @handles
    def run(self, call: RunTool):
        if call.arguments["n"] == 0:
            raise ToolError("Not nothing.")
        if call.arguments["n"] == 13:
            raise RuntimeError("secret")
        return ToolOutcome(output=2 * call.arguments["n"])


def bare(base, role):
    return type("Bare", (base,), {"role": role})()


async def test_a_replacement_takes_the_role():
    agent = agent_with("built in")
    result = await run_once(agent, "hi", {"actors": [Answering(hi=Reply(text="plugged in"))]})
    assert (result.output, requests_of(agent)) == ("plugged in", [])


async def test_the_first_wrapper_listed_is_outermost():
    actors = [Suffix("1"), Answering(hi=Reply(text="x")), Suffix("2")]
    assert (await run_once(agent_with(), "hi", {"actors": actors})).output == "x21"


async def test_wrappers_that_handle_nothing_change_nothing():
    agent = agent_with(call("echo", text="hi"), "done", tools=[tool(lambda text: text, name="echo")])
    result = await run_once(agent, runtime={"actors": [bare(Wrapper, role) for role in REPLACEABLE]})
    assert (result.output, results_seen(agent)) == ("done", ["hi"])


class Forwarding(Wrapper):
    role = "tools"

    @handles
    async def run(self, call: RunTool):
        return await self.inner(call)


@pytest.mark.parametrize("way", ["unhandled", "forwarded", "toolset"])
async def test_a_late_result_gets_through_and_keeps_its_permit_till_then(way):
    release = threading.Event()

    @tool(timeout=0.05, max_concurrency=1)
    def slow() -> str:
        release.wait(30)
        return "late"

    plugin = {"unhandled": bare(Wrapper, "tools"), "forwarded": Forwarding(), "toolset": Toolset([slow])}[way]
    async with Runtime(
        [caller(tools=[] if way == "toolset" else [slow])], store=":memory:", actors=[plugin]
    ) as runtime:
        run = await start_call(runtime, "slow")
        assert (await outcome_of(run))["status"] == "unknown"
        assert runtime.engine.system.pools["tool:slow:1"].free == 0
        release.set()
        await until(lambda: of_type(run, "tool_resolved"))
        assert (await of_type(run, "tool_resolved"))[0].payload["output"] == "late"


@pytest.mark.parametrize(
    ("actors", "complaint"),
    [
        ([bare(Actor, "planner")], r"planner plug-in Bare does not handle planner.judge \(Judge\), planner.make_plan"),
        ([bare(Actor, "toolset")], "does not handle tools.list"),
        ([bare(Actor, "observer")], "does not handle observer.observe"),
        ([bare(Actor, "lmm")], "must be one of .* not 'lmm'"),
        ([bare(Wrapper, "observer")], "must be one of"),
        ([Actor()], "must be one of"),
        ([Answering(), Answering()], "two plug-ins have the role 'llm'"),
        ([Answering], "is not an Actor"),
        ([Doubling(), Doubling()], "two tools named 'double'"),
    ],
)
async def test_an_unfit_plugin_is_refused_by_name(actors, complaint):
    with pytest.raises(Invalid, match=complaint):
        async with Runtime([caller()], store=":memory:", actors=actors):
            pass


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize(
    "reply",
    [
        None,
        "text",
        ToolOutcome(),
        trusted(Reply)(text=5),
        Reply(text="x", usage={"cost": float("nan")}),
        {"txet": "x"},
    ],
)
async def test_a_bad_reply_costs_only_its_own_call(reply):
    plugin = Answering(bad=reply, good=Reply(text="fine"))
    async with Runtime([agent_with()], store=":memory:", actors=[plugin]) as runtime:
        bad, good = await asyncio.gather(runtime.run("agent", "bad"), runtime.run("agent", "good"))
    assert "the llm plug-in Answering gave a bad reply to llm.complete" in bad.error
    assert good.output == "fine"


@pytest.mark.parametrize("error", [ModelError("half \ud800"), Closed("the socket"), RuntimeError(), SystemExit()])
async def test_an_error_costs_only_its_own_call(error):
    plugin = Answering(bad=error, good=Reply(text="fine"))
    async with Runtime([agent_with()], store=":memory:", actors=[plugin]) as runtime, asyncio.timeout(10):
        assert (await runtime.run("agent", "bad")).status == "failed"
        assert (await runtime.run("agent", "good")).output == "fine"


async def test_awkward_values_in_a_reply_become_plain_json():
    reply = trusted(Reply)(text="a\ud800", opaque={"n": float("nan"), "big": 2**70, "set": {1}})
    async with Runtime([agent_with()], store=":memory:", actors=[Answering(hi=reply)]) as runtime:
        run = await runtime.start("agent", "hi")
        assert (await run.result()).output == "a\ufffd"
        [event] = await of_type(run, "llm_response")
    assert event.payload["reply"]["opaque"] == {"n": "NaN", "big": 2**70, "set": [1]}


async def test_offered_tools_go_through_the_whole_pipeline():
    class Careful(Doubling):
        @handles
        def check(self, call: CheckCall):
            return Verdict(needs_approval=call.arguments["n"] > 100)

    async with Runtime([caller()], store=":memory:", actors=[Careful()]) as runtime:
        assert (await use(runtime, "double", n="4"))["output"] == 8
        assert (await use(runtime, "double", n="four"))["code"] == "invalid_arguments"
        assert (await use(runtime, "double", n=0))["output"] == "Not nothing."
        run = await start_call(runtime, "double", n=101)
        await run.approve((await run.result()).pending[0].id)
        assert (await outcome_of(run))["output"] == 202
        first, second = [await runtime.engine.ask("tools", ListTools(agent="caller")) for _ in range(2)]
        assert first is second


async def test_a_toolset_can_be_kept_to_some_agents():
    toolset = Toolset([tool(lambda: "x", name="private")], agents=["other"])
    async with Runtime([caller()], store=":memory:", actors=[toolset]) as runtime:
        assert (await use(runtime, "private"))["code"] == "unknown_tool"


async def test_a_toolset_that_keeps_crashing_never_closes_the_runtime(monkeypatch):
    monkeypatch.setattr(system, "MAX_BACKOFF", 0)
    toolset = Doubling()
    async with Runtime([caller()], store=":memory:", actors=[toolset]) as runtime:
        for _ in range(system.MAX_RESTARTS + 2):
            outcome = await use(runtime, "double", n=13)
            assert outcome["status"] == "unknown" and "secret" not in outcome["output"]
        assert (await use(runtime, "double", n=1))["output"] == 2
    assert toolset.starts == system.MAX_RESTARTS + 3


async def test_a_plugin_has_its_own_concurrency_and_background_work():
    class Single(Answering):
        concurrency = 1
        inside = peak = 0

        async def start(self):
            self.ready = asyncio.Event()
            self.spawn(self.warm_up())

        async def warm_up(self):
            self.ready.set()

        @handles
        async def complete(self, request: Complete):
            self.inside += 1
            self.peak = max(self.peak, self.inside)
            await self.ready.wait()
            await asyncio.sleep(0)
            self.inside -= 1
            return Reply(text="ok")

    plugin = Single()
    async with Runtime([agent_with()], store=":memory:", actors=[plugin]) as runtime:
        results = await asyncio.gather(*(runtime.run("agent", "hi") for _ in range(10)))
    assert ({result.output for result in results}, plugin.peak) == ({"ok"}, 1)


async def test_a_handlers_coroutine_is_closed_if_its_ask_is_cancelled_before_it_begins():
    class Deferring(Actor):
        role = "llm"

        @handles
        def complete(self, request: Complete):
            self.rest = asyncio.sleep(0, Reply(text="ok"))
            return self.rest

    plugin, agent = Deferring(), agent_with("ok")
    await run_once(agent)
    async with Runtime([agent], store=":memory:", actors=[plugin]):
        plugin.system.ask("llm", requests_of(agent)[0]).cancel()
    gc.collect()
    assert inspect.getcoroutinestate(plugin.rest) == inspect.CORO_CLOSED


def test_only_a_replaceable_role_has_a_built_in_actor():
    with pytest.raises(Invalid, match="not 'feed'"):
        builtin_actor("feed")
