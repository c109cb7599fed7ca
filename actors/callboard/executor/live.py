"""A family while this runtime holds it: what effects read, and the one way in which they change it."""

from collections.abc import Mapping
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol.base import trusted
from callboard_protocol.decide import Record
from callboard_protocol.messages.store import Lease, ReadUnknown
from callboard_protocol.messages.tools import ListTools, RunInfo
from callboard_protocol.session import Session
from callboard_protocol.state import NOTHING, Family, RunState, StepState

from ..spec import hooks
from ..spec.agent import Agent
from .definitions import Toolset
from .effects import Effects, in_task
from .host import Host
from .ledger import Ledger

NO_SESSION = Session()
_info, _list_tools = trusted(RunInfo), trusted(ListTools)
_STIRS_EVERYTHING = (ev.Stop, ev.Resumed, ev.Retried)


class Live:
    __slots__ = (
        "effects",
        "family",
        "host",
        "inherited",
        "lease",
        "ledger",
        "reserved",
        "session",
        "stirred",
        "toolsets",
    )

    def __init__(self, host: Host, lease: Lease, family: Family, effects: Effects) -> None:
        self.host = host
        self.lease = lease
        self.family = family
        self.ledger = Ledger(family)
        self.effects = effects
        self.session = NO_SESSION
        self.inherited: Mapping[str, str] = NOTHING
        """By call id, the tools with an unknown outcome from the session's earlier runs."""
        self.stirred: dict[RunState | StepState, RunState] = {}
        """Runs and steps whose next action may have changed."""
        self.reserved: Mapping[StepState, tuple[RunState, dict[str, float]]] = NOTHING
        """By limit, the most that each model call under way can use."""
        self.toolsets: Mapping[str, Toolset] = NOTHING

    def record(self, run: RunState, step: StepState | None, fact: ev.Fact) -> None:
        """Append and fold a fact, and stop any work that it makes pointless.

        An effect whose fact concerns nothing but its own subject can go straight to the ledger.
        """
        self.ledger.record(run, step, fact)
        self.stirred[step or run] = run
        if type(fact) is ev.Transition:
            if step is None:
                self.stir(run)
            elif fact.scope == "step":
                self.stirred[run] = run
                self.effects.cancel(step)
                step.window = None
        elif type(fact) is ev.ToolResult:
            self.effects.cancel(self.family.calls[fact.call_id])
        elif type(fact) is ev.RunEnd:
            self.effects.cancel(run)
            if run.start.parent_id is not None and run.start.parent_step is not None:
                parent = self.family.runs[run.start.parent_id]
                self.stirred[parent.steps[run.start.parent_step]] = parent
        elif type(fact) in _STIRS_EVERYTHING:
            self.stir_all()

    def record_all(self, records: list[Record]) -> None:
        for record in records:
            self.record(record.run, record.step, record.fact)

    def stir(self, run: RunState) -> None:
        self.stirred[run] = run
        for step in run.active.values():
            self.stirred[step] = run

    def stir_all(self) -> None:
        for run in self.family.runs.values():
            if run.end is None:
                self.stir(run)

    def history_for(self, run: RunState) -> Session:
        """A child shares its session's pins and unknown outcomes, but not its messages."""
        return self.session if run is self.family.root else NO_SESSION

    def info(self, run: RunState) -> RunInfo:
        start = run.start
        return _info(
            run_id=run.id,
            root_id=self.lease.run_id,
            epoch=self.lease.epoch,
            session_id=start.session_id,
            user_id=start.user_id,
            agent=start.agent,
            context=start.context,
        )

    async def toolset(self, name: str) -> Toolset:
        if name not in self.toolsets:
            agent = self.host.agent(name)
            specs = await self.host.ask("tools", _list_tools(agent=name))
            alone = self.host.definitions.toolset(agent, specs).alone
            self.toolsets = {**self.toolsets, **alone} if self.toolsets else alone
        return self.toolsets[name]

    async def load_session(self) -> bool:
        """False while an earlier run of the session is unfinished."""
        root = self.family.root
        session = await self.host.sessions.before(root.start.session_id, root.id)
        if session is not None:
            # Whatever the history still calls unknown stays in doubt, even if it was resolved a moment ago.
            inherited = session.unknown | await self._unresolved() if session.results else NOTHING
            self.session, self.inherited = session, inherited
        return session is not None

    async def refresh_session(self) -> None:
        """If an earlier run's unknown outcome has been resolved, bring in the history that says how."""
        if await self._unresolved() != self.inherited:
            await self.load_session()

    async def _unresolved(self) -> dict[str, str]:
        unknown = await self.host.ask("store", ReadUnknown(session_id=self.family.root.start.session_id))
        return {call.call_id: call.tool for call in unknown if call.run_id not in self.family.runs}

    def screen(self, agent: Agent[Any], point: str, value: Any, run: RunState, tool: str | None = None) -> Any:
        """An awaitable of `value` after the agent's hooks at `point`, which must exist."""
        return in_task(hooks.screen(point, agent.hooks[point], value, hooks.RunContext.of(self.info(run), tool)))
