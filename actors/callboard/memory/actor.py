"""The `memory` role."""

from typing import Any

from ..kernel import Actor


class MemoryActor(Actor):
    role = "memory"

    def __init__(self, embeddings: Any = None) -> None:
        self._embeddings = embeddings
