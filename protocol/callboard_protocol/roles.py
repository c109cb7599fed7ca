"""Which messages an actor must handle to play a role."""

from .messages.tools import ListTools, RunTool
from .wire import Kind, kinds

REPLACEABLE = ("store", "memory", "llm", "tools", "planner", "executor")
"""A runtime has one of each, and cannot do without it."""
ADDED = ("toolset", "observer")
"""A runtime has any number of these, at the addresses `toolset#1`, `toolset#2` and so on."""
RESIDENT = ("feed", "supervisor")
"""These serve the objects that the embedding program holds, so they stay in its process."""


def messages_of(role: str) -> list[Kind]:
    if role == "toolset":
        return [ListTools, RunTool]
    return [kind for tag, kind in kinds().items() if tag.startswith(f"{role}.")]
