"""Long work that is mostly waiting, and holds no task and no stack while it does."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, TypeVar

from callboard_protocol.errors import ActorDied

from .ask import Promise

R = TypeVar("R")


class Taskless(Promise[R]):
    """Each `wake` calls `proceed` afresh, unless it is under way, until `proceed` keeps this promise.

    `proceed` has no task, so it may await only futures. It must look for whatever may have come in meanwhile.
    """

    __slots__ = "_awaited", "_work", "context"

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.context = contextvars.copy_context()
        self._work: Coroutine[Any, Any, None] | None = None
        self._awaited: asyncio.Future[Any] | None = None

    async def proceed(self) -> None:
        raise NotImplementedError

    def clean_up(self) -> object:
        """Called when it is interrupted."""

    def wake(self) -> None:
        if self._work is None and not self.done():
            self._work = self.proceed()
            self.get_loop().call_soon(self._step, context=self.context)

    def interrupt(self) -> None:
        super().interrupt()
        work, self._work = self._work, None
        if self._awaited is not None:
            self._awaited.cancel()
        if work is not None:
            work.close()
        self.clean_up()

    def _step(self, _: object = None) -> None:
        if self._work is not None:
            try:
                self._awaited = awaited = self._work.send(None)
            except StopIteration:
                self._work = self._awaited = None
            except BaseException as error:
                self.give_up(ActorDied(f"the work was stopped by {type(error).__name__}"))
                if not isinstance(error, asyncio.CancelledError):
                    raise
            else:
                awaited.add_done_callback(self._step, context=self.context)
