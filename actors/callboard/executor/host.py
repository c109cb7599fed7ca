"""What all the drivers of one Executor share."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from callboard_protocol.chat import ToolSpec
from callboard_protocol.errors import NotFound

from ..kernel import Actor, System
from ..spec.agent import Agent
from .definitions import Definitions
from .effects import Work
from .sessions import Sessions

if TYPE_CHECKING:
    from .attempt import Attempt
    from .driver import Driver

Dispatch = Callable[[System, ToolSpec, float, "Attempt"], Work]
"""The Supervisor's way to run a tool within its limits."""


class Host:
    def __init__(self, executor: Actor, agents: Mapping[str, Agent[Any]], dispatch: Dispatch) -> None:
        self.system = executor.system
        self.spawn = executor.spawn
        self.ask = self.system.insist
        self.dispatch = dispatch
        self.definitions = Definitions()
        self.sessions = Sessions(self.ask)
        self.drivers: dict[str, Driver] = {}
        self.draining = False
        self._agents = agents

    def agent(self, name: str) -> Agent[Any]:
        if name not in self._agents:
            raise NotFound(f"this runtime has no agent {name!r}", code="unknown_agent")
        return self._agents[name]

    @property
    def agent_names(self) -> Mapping[str, object]:
        return self._agents
