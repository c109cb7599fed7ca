"""Where evals and forks run: a runtime of their own, in memory, in which no side effect fires unasked.

On the real store, a runtime would claim other people's runs and drive them with the changed agent, other
workers would claim ours, and `remember` would write to real users. So only ended runs are copied there.
"""

import asyncio
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from callboard_protocol.chat import ToolSpec
from callboard_protocol.codec import dumps
from callboard_protocol.commands import Approve, Resolve
from callboard_protocol.messages.store import Post
from callboard_protocol.messages.tools import CheckCall, ListTools, Verdict
from callboard_protocol.views import OpenCall

from ..kernel import handles
from ..plugins import Wrapper
from ..runtime import Result, Run, Runtime
from ..spec.agent import Agent, gather
from ..spec.model import Model
from .cases import Stub
from .values import fits

Agents = Mapping[str, Agent[Any]]


def recast(agents: Iterable[Agent[Any]], changes: Callable[[Agent[Any]], dict[str, Any]]) -> Agents:
    """Changed copies of these agents and of all that they reach, which refer to one another as before."""
    copies = {name: agent.replace(**changes(agent)) for name, agent in gather(agents).items()}
    for agent in copies.values():
        agent.tools = [copies[one.name] if isinstance(one, Agent) else one for one in agent.tools]
        agent.handoffs = [copies[one.name] if isinstance(one, Agent) else one for one in agent.handoffs]
    return copies


@dataclass
class Answers:
    """What one run's held calls get: a stub's result, or leave to run."""

    stubs: Mapping[str, Sequence[Stub]] = field(default_factory=dict)
    approve: Collection[str] | Callable[[OpenCall], Any] = ()
    _used: set[int] = field(default_factory=set)

    def stub(self, call_id: str, name: str, arguments: dict[str, Any]) -> Resolve | None:
        """Answer with the first stub that fits and has not been used, or else the last that fits."""
        fitting = [stub for stub in self.stubs.get(name, ()) if fits(stub.arguments, arguments)]
        if not fitting:
            return None
        stub = next((stub for stub in fitting if id(stub) not in self._used), fitting[-1])
        self._used.add(id(stub))
        failed = stub.error is not None
        return Resolve(call_id=call_id, output=stub.error if failed else stub.result, failed=failed, by="stub")

    async def approval(self, call: OpenCall) -> Approve | None:
        if call.reason == "deferred":
            return None
        if callable(self.approve):
            verdict = self.approve(call)
            allowed = await verdict if inspect.isawaitable(verdict) else verdict
        else:  # leave given in advance does not cover a call that may repeat one whose outcome is unknown
            allowed = call.name in self.approve and call.reason == "approval"
        return Approve(call_id=call.id, by="rehearsal") if allowed else None


class _Stubbing(Wrapper):
    """Holds every call to a stubbed tool, idempotent or not, and answers it without a pause if a stub fits."""

    role = "tools"

    def __init__(self) -> None:
        self.by_session: dict[str, Answers] = {}

    @handles
    async def check(self, call: CheckCall) -> Verdict:
        verdict = await self.inner(call)
        answers = self.by_session.get(call.run.session_id)
        if answers is None or call.name not in answers.stubs or verdict.refusal is not None:
            return verdict
        answer = answers.stub(call.call_id, call.name, verdict.arguments or call.arguments)
        return verdict.model_copy(update={"needs_approval": True, "answer": answer})


class Stage:
    """A private runtime, with `model` in place of every agent's own if it is given."""

    def __init__(self, agents: Iterable[Agent[Any]], options: Mapping[str, Any], model: str | Model | None) -> None:
        chosen = Model(model) if isinstance(model, str) else model
        self.agents = recast(agents, lambda agent: {"model": chosen} if chosen and agent.models else {})
        self._stubbing = _Stubbing()
        left_out = ("store", "memory", "observer", *(["llm"] if chosen else []))
        self.runtime = Runtime(
            self.agents.values(),
            store=":memory:",
            grace=0,
            deps=options.get("deps"),
            embeddings=options.get("embeddings"),
            actors=[self._stubbing, *(actor for actor in options.get("actors") or () if actor.role not in left_out)],
        )

    async def tools(self) -> dict[str, tuple[ToolSpec, ...]]:
        """By agent, with those of MCP servers and plug-ins."""
        return {name: await self.runtime.engine.ask("tools", ListTools(agent=name)) for name in self.agents}

    def expect(self, session_id: str, answers: Answers) -> None:
        """Call this before the session's run starts."""
        if answers.stubs:
            self._stubbing.by_session[session_id] = answers

    async def finish(self, run: Run[Any], answers: Answers) -> tuple[Result[Any], list[str]]:
        """Answer the run's calls until it ends. If it cannot go on, cancel it and say why."""
        engine = self.runtime.engine
        while (result := await run.result()).status == "paused":
            commands = []
            obstacles = [] if result.pending else [f"the run paused: {result.error}"]
            for call in result.pending:
                if command := answers.stub(call.id, call.name, call.arguments) or await answers.approval(call):
                    commands.append(command)
                else:
                    obstacles.append(_unanswered(call, answers))
            if obstacles:
                await run.cancel(by="rehearsal")
                return await run.result(), obstacles
            # Nobody else decides here, so this skips the reads with which `Run` looks for a rival decision.
            await asyncio.gather(*(engine.system.ask("store", Post(run_id=run.id, command=one)) for one in commands))
            await engine.supervisor.attend(run.id)
        return result, []


def _unanswered(call: OpenCall, answers: Answers) -> str:
    shown = f"{call.name} {dumps(call.arguments)[:300]}"
    if call.name in answers.stubs:
        return f"no stub fits the call {shown}, so it did not run"
    if call.reason == "deferred":
        return f"the call {shown} deferred its result, and has no stub to give one"
    if call.reason == "unknown_outcome":
        return f"the call {shown} did not run: an earlier one has an unknown outcome, and it has no stub"
    return f"the call {shown} did not run: it has side effects or needs approval, and has neither a stub nor approval"
