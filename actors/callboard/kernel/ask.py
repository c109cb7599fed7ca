"""One message on its way, and the promise of its reply."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from callboard_protocol.errors import DeadlineExceeded

R = TypeVar("R")


class Ask(asyncio.Future[R]):
    """Ends in a reply, an error, a deadline or cancellation, and only the first of them counts."""

    message: Any = None
    work: "asyncio.Future[Any] | None" = None
    """What the handler is doing, once it has the message. It outlives the ask if it ignores cancellation."""
    coroutine: Coroutine[Any, Any, Any] | None = None
    clock: "Clock | None" = None

    def reply(self, value: R) -> None:
        if not self.done():
            self._stop_clock()
            self.set_result(value)

    def fail(self, error: BaseException) -> None:
        if not self.done():
            self._stop_clock()
            self.set_exception(error)
            self.exception()  # a tell has no reader, and that deserves no warning

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        self._stop_clock()
        if self.work is not None:
            self.work.cancel()
        return super().cancel(msg)

    def expire(self, seconds: float) -> None:
        self.fail(DeadlineExceeded(f"no reply to {self.message.tag} within {seconds:g} s"))
        if self.work is not None:
            self.work.cancel()

    def _stop_clock(self) -> None:
        if self.clock is not None:
            self.clock.waiting.pop(self, None)


class Clock:
    """Every deadline of one length. They expire in the order they were set, so one timer serves them all."""

    def __init__(self, seconds: float) -> None:
        self.waiting: dict[Ask[Any], float] = {}
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, ask: Ask[Any]) -> None:
        ask.clock = self
        self.waiting[ask] = self._loop.time() + self._seconds
        if self._timer is None:
            self._timer = self._loop.call_later(self._seconds, self._ring)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _ring(self) -> None:
        self._timer = None
        now = self._loop.time()
        for ask, deadline in list(self.waiting.items()):
            if deadline > now:
                self._timer = self._loop.call_later(max(deadline - now, 0.001), self._ring)
                return
            ask.expire(self._seconds)
