"""The tools that one agent has."""

from collections.abc import Iterable, Mapping
from typing import Any

from callboard_protocol.errors import Invalid, ToolError
from callboard_protocol.wording import READ_RESULT

from ..spec.agent import Agent
from ..spec.tool import Tool
from . import builtin
from .arguments import Validator

MAX_NAMES_LISTED = 50


class Toolbox:
    def __init__(self, agent: str, tools: Iterable[Tool]) -> None:
        self._entries: dict[str, tuple[Tool, Validator]] = {}
        for tool in tools:
            if tool.name in self._entries:
                raise Invalid(f"agent {agent!r} has two tools named {tool.name!r}; rename one")
            self._entries[tool.name] = tool, Validator(tool)
        self.tools = [tool for tool, _ in self._entries.values()]
        self.specs = tuple(tool.spec for tool in self.tools)

    def find(self, name: str) -> tuple[Tool, Validator]:
        if name not in self._entries:
            names = ", ".join([known for known in self._entries if known != READ_RESULT][:MAX_NAMES_LISTED])
            raise ToolError(f"There is no tool {name[:200]!r}. The tools are: {names or 'none'}.", code="unknown_tool")
        return self._entries[name]


def own_tools(agent: Agent[Any], agents: Mapping[str, Agent[Any]]) -> list[Tool]:
    """Those that the agent's definition gives in full."""
    tools = [one for one in agent.tools if isinstance(one, Tool)]
    tools += (builtin.delegation(one) for one in agent.tools if isinstance(one, Agent))
    for target in agent.handoffs:
        name = target if isinstance(target, str) else target.name
        if name not in agents:
            raise Invalid(f"agent {agent.name!r} hands off to {name!r}, which this runtime does not have")
        tools.append(builtin.handoff(agents[name]))
    if agent.memory:
        tools += builtin.memory_tools()
    if all(tool.name != READ_RESULT for tool in tools):
        tools.append(builtin.result_reader())
    return tools
