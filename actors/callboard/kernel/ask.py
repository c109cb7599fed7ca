"""One message on its way, and the promise of its reply."""

import asyncio
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from callboard_protocol.errors import DeadlineExceeded

if TYPE_CHECKING:
    from .cell import Cell

R = TypeVar("R")


class Ask(asyncio.Future[R]):
    """Ends in a reply, an error, a deadline or cancellation, and only the first of them counts."""

    __slots__ = "cell", "deadlines", "handler", "message", "work"

    message: Any
    work: "asyncio.Future[Any] | None"
    """What the handler is doing, once it has the message. It outlives the ask if it ignores cancellation."""
    handler: Coroutine[Any, Any, Any] | None
    cell: "Cell | None"
    deadlines: "dict[Ask[Any], float] | None"

    @staticmethod
    def of(message: Any) -> "Ask[Any]":
        """The constructor. An `__init__` of our own would double the cost of making one."""
        ask: Ask[Any] = Ask()
        ask.message = message
        ask.work = ask.handler = ask.cell = ask.deadlines = None
        return ask

    def reply(self, value: R) -> None:
        if self.deadlines:
            self.deadlines.pop(self, None)
        if not self.done():
            self.set_result(value)

    def fail(self, error: BaseException) -> None:
        if self.deadlines:
            self.deadlines.pop(self, None)
        if not self.done():
            self.set_exception(error)
            self.exception()  # a tell has no reader, and that deserves no warning

    def cancel(self, msg: Any = None) -> bool:
        if self.deadlines:
            self.deadlines.pop(self, None)
        if self.cell is not None and not self.done():
            self.cell.interrupt(self)
        return super().cancel(msg)

    def expire(self, seconds: float) -> None:
        self.fail(DeadlineExceeded(f"no reply to {self.message.tag} within {seconds:g} s"))
        if self.cell is not None:
            self.cell.interrupt(self)


class Clock:
    """Every deadline of one length. They expire in the order they were set, so one timer serves them all."""

    def __init__(self, seconds: float) -> None:
        self.waiting: dict[Ask[Any], float] = {}
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, ask: Ask[Any]) -> None:
        ask.deadlines = self.waiting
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
