"""One try at a model call, and the clock that ends those which fall silent or never finish."""

import asyncio
from time import monotonic
from typing import Any, Literal

from callboard.kernel import System
from callboard.spec.model import Model
from callboard_protocol.base import trusted
from callboard_protocol.codec import clean
from callboard_protocol.messages.feed import Delta
from callboard_protocol.messages.llm import Complete

_delta = trusted(Delta)


class Attempt:
    __slots__ = (
        "began",
        "charged",
        "expired",
        "heard",
        "live",
        "prepared",
        "request",
        "round",
        "size",
        "successes",
        "system",
        "task",
        "told",
    )
    round: int
    began: float
    heard: float

    def __init__(self, system: System, request: Complete, prepared: Any, successes: int) -> None:
        self.system = system
        self.request = request
        self.prepared = prepared
        self.successes = successes
        """The gate's count of them before this attempt."""
        self.size, self.charged = 0, 0.0
        self.live = request.stream and request.live
        self.told = False
        self.expired: str | None = None
        self.task: asyncio.Task[Any] = asyncio.current_task(system.loop)  # type: ignore[assignment]

    def emit(self, kind: Literal["token", "reasoning"], text: str) -> None:
        self.heard = monotonic()
        if self.live and text:
            self.told = True
            self._tell(kind, clean(text))

    def void(self) -> None:
        """Take back the pieces that readers have seen."""
        self.live = False
        if self.told:
            self._tell("reset", "")

    def _tell(self, kind: Literal["token", "reasoning", "reset"], text: str) -> None:
        request = self.request
        delta = _delta(run_id=request.run_id, step=request.step, seq=request.seq, kind=kind, text=text)
        self.system.tell("feed", delta)


class Watchdog:
    """One timer for all of a model's attempts, which costs far less than a timer for each read."""

    def __init__(self, model: Model) -> None:
        self.attempts: dict[Attempt, None] = {}
        self._model = model
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, attempt: Attempt) -> None:
        attempt.began = attempt.heard = monotonic()
        self.attempts[attempt] = None
        if self._timer is None:
            self._wind()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _wind(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(min(self._model.timeout / 8, 1), self._ring)

    def _ring(self) -> None:
        now, model = monotonic(), self._model
        for attempt in list(self.attempts):
            if now - attempt.heard > model.timeout:
                attempt.expired = f"timed out after {model.timeout:g} s of silence"
            elif now - attempt.began > model.max_duration:
                attempt.expired = f"timed out, still unfinished after {model.max_duration:g} s"
            else:
                continue
            del self.attempts[attempt]
            attempt.task.cancel()
        self._timer = None
        if self.attempts:
            self._wind()
