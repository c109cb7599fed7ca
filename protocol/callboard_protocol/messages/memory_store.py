"""What the `memory` role asks of the `store` role. Words and vectors are made by the asker."""

from ..base import Frozen, Message
from .memory import Forget, Memory, Recall, Remember, Scope


class Vector(Frozen):
    space: str
    """Names the model. Vectors are compared only within one space."""
    data: bytes
    """32-bit floats."""


class PutMemory(Message[Memory]):
    """Fails with `Conflict` if the session is another user's."""

    tag = "store.put_memory"

    id: str
    request: Remember
    words: tuple[str, ...]
    vector: Vector | None = None


class FindMemories(Message[tuple[Memory, ...]]):
    tag = "store.find_memories"

    request: Recall
    words: tuple[str, ...] = ()
    vector: Vector | None = None


class DropMemories(Message[int]):
    tag = "store.drop_memories"

    request: Forget


class ReadUnembedded(Message[tuple[tuple[int, str], ...]]):
    """The key and text of some memories that have no vector in this space."""

    tag = "store.read_unembedded"

    scope: Scope
    space: str
    limit: int


class PutVectors(Message[None]):
    """By key. A memory that is replaced gets a new key, so it never gets the vector of its old text."""

    tag = "store.put_vectors"

    vectors: tuple[tuple[int, Vector], ...]
