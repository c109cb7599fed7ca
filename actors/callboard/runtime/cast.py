"""Who plays each role."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from callboard_protocol.errors import Invalid

from ..executor import Executor
from ..kernel import Actor
from ..llm import LLMAdapter
from ..memory import MemoryActor
from ..planner import Planner
from ..spec.agent import Agent
from ..store import StateStore
from ..supervisor import run_tool
from ..tools import ToolRegistry


def cast(
    agents: Mapping[str, Agent[Any]],
    store: str | os.PathLike[str],
    deps: Callable[..., Any] | None,
    embeddings: Any,
    plugins: Sequence[Actor],
) -> list[tuple[str, Actor]]:
    """Each actor with its address, in the order in which they start. Each asks only those before it."""
    actors: dict[str, Actor] = {
        "store": StateStore(store),
        "memory": MemoryActor(embeddings),
        "llm": LLMAdapter({name: agent.models for name, agent in agents.items()}),
        "tools": ToolRegistry(agents, deps),
        "planner": Planner(agents),
        "executor": Executor(agents, run_tool),
    }
    for plugin in plugins:
        if not isinstance(plugin, Actor):
            raise Invalid(f"{plugin!r:.60} in actors= is not an Actor")
        actors[plugin.role] = plugin
    return list(actors.items())
