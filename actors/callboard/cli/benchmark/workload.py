"""The standard run: turns of parallel calls to `lookup`, then an answer computed from every result.

A task spells out its own shape, so the model needs no state and one server answers every kind of work.
"""

import asyncio
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

INSTRUCTIONS = "Look up each key, then give the checksum."
RESULT_BYTES = 200


@dataclass(frozen=True)
class Work:
    turns: int = 3
    width: int = 3
    latency: float = 0.0
    """Seconds that the model server takes over each reply."""

    def task(self, number: int) -> str:
        return f"task {number} turns {self.turns} width {self.width} latency {self.latency}"

    def answer(self, number: int) -> str:
        return _checksum(_value(f"{number}-{index}") for index in range(self.turns * self.width))


async def lookup(key: str) -> str:
    """Look up the value of a key."""
    return _value(key)


def next_reply(task: str, results: Sequence[str]) -> list[str] | str:
    """The keys to look up next, or the answer."""
    _, number, _, turns, _, width, _, _ = task.split()
    if len(results) >= int(turns) * int(width):
        return _checksum(results)
    return [f"{number}-{len(results) + index}" for index in range(int(width))]


def latency_of(task: str) -> float:
    return float(task.rpartition(" ")[2])


class Oracle:
    """The model, in process. It can hold runs, for measurements that need them to wait."""

    def __init__(self) -> None:
        self.replies = self.held = 0
        self._hold_from: int | None = None
        self._released = asyncio.Event()

    async def reply(self, task: str, results: Sequence[str]) -> list[str] | str:
        if self._hold_from is not None and len(results) >= self._hold_from:
            self.held += 1
            await self._released.wait()
        self.replies += 1
        return next_reply(task, results)

    def hold(self, results: int = 0) -> None:
        """Give no reply to a run that has this many results."""
        self._hold_from = results

    def release(self) -> None:
        self._hold_from = None
        self._released.set()

    async def holding(self, count: int) -> None:
        while self.held < count:
            await asyncio.sleep(0.002)


def _value(key: str) -> str:
    return f"value of {key} ".ljust(RESULT_BYTES, "x")


def _checksum(results: Iterable[str]) -> str:
    # A sum, since some frameworks send a turn's results in the order in which they finished.
    return f"The checksum is {sum(zlib.crc32(result[:RESULT_BYTES].encode()) for result in results)}."
