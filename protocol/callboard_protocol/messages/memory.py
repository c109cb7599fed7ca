"""Messages to the `memory` role."""

from typing import Literal

from ..base import Frozen, Message

Kind = Literal["preference", "goal", "fact", "artefact"]


class Scope(Frozen):
    """Whose memories: a user's long-term ones, a session's short-term ones, or with both set, either."""

    user_id: str | None = None
    session_id: str | None = None


class Memory(Frozen):
    id: str
    text: str
    kind: Kind
    long_term: bool
    updated_at: float


class Remember(Message[Memory]):
    """Store a memory, or replace the one in this scope that has this `id`."""

    tag = "memory.remember"

    scope: Scope
    text: str
    kind: Kind | None = None
    """Defaults to that of the memory replaced, or else "fact"."""
    long_term: bool = True
    id: str | None = None
    existing: bool = False
    """Fail with `NotFound` unless it replaces one, and stay as long or short term as that one."""


class Recall(Message[tuple[Memory, ...]]):
    """The best matches for a query, or with none the latest."""

    tag = "memory.recall"

    scope: Scope
    query: str = ""
    kinds: tuple[Kind, ...] = ()
    limit: int = 5
    preferences: int = 0
    """How many of the latest preferences to add, whether or not they match."""


class Forget(Message[int]):
    """Delete one memory, or with no `id` all of the session, or else of the user. Replies with how many went."""

    tag = "memory.forget"

    scope: Scope
    id: str | None = None
