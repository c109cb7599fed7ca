"""`runtime.memory`."""

from collections.abc import Awaitable, Callable
from typing import Any


class Memories:
    def __init__(self, ask: Callable[[str, Any], Awaitable[Any]]) -> None:
        self._ask = ask
