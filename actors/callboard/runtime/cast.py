"""Who plays each role."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from callboard_protocol import roles
from callboard_protocol.errors import Invalid

from ..executor import Executor
from ..kernel import Actor
from ..llm import LLMAdapter
from ..memory import MemoryActor
from ..planner import Planner
from ..plugins import Cursors, Local, StandIn
from ..spec.agent import Agent, gather
from ..spec.model import Model
from ..store import StateStore
from ..supervisor import run_tool
from ..tools import ToolRegistry

ORDER = ("store", "memory", "llm", "toolset", "tools", "planner", "executor", "observer")


def builtin_actor(
    role: str,
    agents: Iterable[Agent[Any]] = (),
    *,
    store: str | os.PathLike[str] = "",
    deps: Callable[..., Any] | None = None,
    embeddings: Any = None,
) -> Actor:
    """The actor that plays a role by default, from the arguments that `Runtime` would be given."""
    named = gather(agents)
    makers: dict[str, Callable[[], Actor]] = {
        "store": lambda: StateStore(store, vectors=embeddings is not None),
        "memory": lambda: MemoryActor(_embedder(embeddings)),
        "llm": lambda: LLMAdapter({name: agent.models for name, agent in named.items()}),
        "tools": lambda: ToolRegistry(named, deps),
        "planner": lambda: Planner(named),
        "executor": lambda: Executor(named, run_tool),
    }
    if role not in makers:
        raise Invalid(f"the built-in roles are {', '.join(makers)}, not {role!r}")
    return makers[role]()


def cast(
    agents: Mapping[str, Agent[Any]],
    store: str | os.PathLike[str],
    deps: Callable[..., Any] | None,
    embeddings: Any,
    plugins: Sequence[Actor],
    worker: bool,
) -> list[tuple[str, Actor]]:
    """Each actor with its address, in the order in which they start. Each asks only those before it."""
    stand_ins = [_stand_in(plugin) for plugin in plugins]
    actors: dict[str, Actor] = {}
    for role in ORDER:
        given = [one for one in stand_ins if one.role == role]
        if role in roles.ADDED:
            actors |= {f"{role}#{number}": one for number, one in enumerate(given, 1)}
            continue
        players: list[Actor] = [one for one in given if not one.wraps]
        if len(players) > 1:
            raise Invalid(f"two plug-ins have the role {role!r}; one of them could wrap the other")
        served = agents.values() if worker or role != "tools" else ()  # to call no tool takes no MCP server
        front = players[0] if players else builtin_actor(role, served, store=store, deps=deps, embeddings=embeddings)
        for depth, wrapper in enumerate(reversed([one for one in given if one.wraps]), 1):
            wrapper.inner = f"{role}.inner#{depth}"
            actors[wrapper.inner], front = front, wrapper
        actors[role] = front
    for one in stand_ins:
        one.peers = (*actors, *roles.RESIDENT)
        one.models = [agent.models for agent in agents.values()]
    if observers := [address for address, actor in actors.items() if actor.role == "observer"]:
        actors["cursors"] = Cursors(observers)
    return list(actors.items())


def _embedder(given: Any) -> Any:
    if not isinstance(given, Model | str):
        return given
    from ..llm.embeddings import RemoteEmbeddings

    return RemoteEmbeddings(given)


def _stand_in(plugin: Actor) -> StandIn:
    if not isinstance(plugin, Actor):
        raise Invalid(f"{plugin!r:.60} in actors= is not an Actor")
    return plugin if isinstance(plugin, StandIn) else Local(plugin)
