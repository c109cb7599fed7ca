"""The `planner` role."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from callboard_protocol.errors import Invalid, NotFound
from callboard_protocol.messages.planner import Judge, MakePlan, Proposal
from callboard_protocol.plan import ONE_STEP, Check, Plan

from ..kernel import Actor, handles
from ..spec import usercode
from ..spec.agent import Agent
from . import drafts
from .checks import StepChecks

PLAIN = Proposal(plan=ONE_STEP, plain=True)


class Planner(Actor):
    role = "planner"

    def __init__(self, agents: Mapping[str, Agent[Any]]) -> None:
        self._agents = agents
        self._checks = StepChecks()
        self._fixed = {
            name: Proposal(plan=self._checks.name_fixed(name, agent.planner))
            for name, agent in agents.items()
            if isinstance(agent.planner, Plan)
        }

    @handles
    def make_plan(self, request: MakePlan) -> Proposal | Awaitable[Proposal]:
        agent = self._agents.get(request.run.agent)
        if agent is None:
            raise NotFound(f"this runtime has no agent {request.run.agent!r}")
        if agent.planner is None:
            return PLAIN
        final = request.version > agent.max_replans
        if callable(agent.planner):
            return self._call(agent.planner, request, final)
        if agent.planner != "llm":
            return self._fixed[agent.name]
        return Proposal(prompt=drafts.prompt(request)) if request.draft is None else drafts.read(request, final)

    @handles
    async def judge(self, message: Judge) -> Check:
        check = self._checks.find(message.run, message.check)
        if check is None:
            reason = f"the check {message.check} is not known in this process; make it a module-level function"
            return Check(passed=False, reason=reason)
        return await usercode.judge(check, message.output)

    async def _call(self, planner: Callable[[MakePlan], Any], request: MakePlan, final: bool) -> Proposal:
        plan = await usercode.call("the planner", planner, request.model_copy(deep=True))
        if plan is None and request.previous is not None:
            return Proposal(problems=("the planner has no other plan",))
        if not isinstance(plan, Plan):
            raise Invalid(f"the planner returned {type(plan).__name__}, not a Plan", code="invalid_plan")
        return Proposal(plan=self._checks.name_made(request.run, plan), final=final)
