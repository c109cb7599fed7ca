"""Which model an agent talks to, and how."""

from collections.abc import Callable
from typing import Literal

from callboard_protocol.chat import Reply
from callboard_protocol.messages.llm import Complete

Emit = Callable[[Literal["token", "reasoning"], str], None]


class Model:
    """A model behind an HTTP API, named as `prefix:name`."""

    def __init__(self, name: str) -> None:
        self.name = name


class LocalModel(Model):
    """A model that answers in this process. Subclass it and write `complete`."""

    async def complete(self, request: Complete, emit: Emit) -> Reply:
        """Answer one request, passing any pieces to `emit` on the way. Raise `ModelError` to fail."""
        raise NotImplementedError
