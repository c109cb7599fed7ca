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
    def of(message: Any, loop: asyncio.AbstractEventLoop | None = None) -> "Ask[Any]":
        """The constructor. An `__init__` of our own would double its cost. Pass the loop if it is at hand."""
        ask: Ask[Any] = Ask(loop=loop)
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
        if not self.done():
            self.interrupt()
        return super().cancel(msg)

    def give_up(self, error: BaseException) -> None:
        self.fail(error)
        self.interrupt()

    def interrupt(self) -> None:
        """Tell the handler to stop."""
        if self.cell is not None:
            self.cell.interrupt(self)


class Promise(Ask[R]):
    """A future that a handler makes for one message, returns, and ends with `reply` or `fail`.

    If the actor took the message at once, the asker is given this very object, which saves a turn of the loop.
    """

    __slots__ = ()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop=loop)
        self.work = self.handler = self.cell = self.deadlines = None

    def reply(self, value: R) -> None:
        if self.cell is not None:
            self.cell.let_go(self)
        Ask.reply(self, value)

    def fail(self, error: BaseException) -> None:
        if self.cell is not None:
            self.cell.let_go(self)
        Ask.fail(self, error)

    def interrupt(self) -> None:
        if self.cell is not None:
            self.cell.let_go(self)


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
            ask.give_up(DeadlineExceeded(f"no reply to {ask.message.tag} within {self._seconds:g} s"))
