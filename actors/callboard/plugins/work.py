"""Passing an ask on without losing the answer that may come after its cancellation."""

import asyncio
from collections.abc import Callable
from typing import Any

from callboard_protocol.errors import ActorDied, CallboardError

from ..kernel import Ask


class Work(asyncio.Future[Any]):
    """Something done elsewhere. Cancelling it only asks for it to stop; cancelling again gives it up."""

    stop: Callable[[], object] | None = None

    def cancel(self, msg: Any = None) -> bool:
        stop, self.stop = self.stop, None
        if stop is None or self.done():
            return super().cancel(msg)
        stop()
        return False

    def give_up(self) -> None:
        super().cancel()

    def settle(self, read: Callable[..., Any], *arguments: Any) -> None:
        """End with what `read` returns or raises."""
        if not self.done():
            try:
                self.set_result(read(*arguments))
            except Exception as error:
                self.set_exception(error)

    def fail(self, error: CallboardError) -> None:
        if not self.done():
            self.set_exception(error)


def follow(source: "asyncio.Future[Any]", read: Callable[[Any], Any] = lambda value: value) -> Work:
    """Work that ends with `read` of the source's result. After a cancelled ask, that is its handler's result."""
    work = Work()
    work.stop = source.cancel

    def ended(future: "asyncio.Future[Any]") -> None:
        if not future.cancelled():
            work.settle(lambda: read(future.result()))
        elif isinstance(future, Ask) and future.work is not None:
            future.work.add_done_callback(ended_late)
        else:
            work.give_up()

    def ended_late(future: "asyncio.Future[Any]") -> None:
        if future.cancelled() or isinstance(future.exception(), CallboardError | None):
            ended(future)
        else:  # the crash belongs to the actor that was asked, not to the one that passed the message on
            work.fail(ActorDied("the actor crashed after the ask was cancelled"))

    source.add_done_callback(ended)
    return work
