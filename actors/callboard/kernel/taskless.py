"""Long work that is mostly waiting, and holds no task and no stack while it does."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, TypeVar

from callboard_protocol.errors import ActorDied

from .ask import Promise

R = TypeVar("R")


class Taskless(Promise[R]):
    """Each `wake` calls `proceed` afresh, unless it is under way, until `proceed` keeps this promise."""

    __slots__ = "_awake", "_stack", "awaited", "context"

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.context = contextvars.copy_context()
        self.awaited: asyncio.Future[Any] | None = None
        self._awake = False
        self._stack: Coroutine[Any, Any, Any] | None = None

    async def proceed(self) -> "asyncio.Future[Any] | None":
        """It has no task, so it may await only futures, and must look for whatever has come in meanwhile.

        If it returns a future, it is called again when that is done and no sooner, and finds it in `awaited`.
        """
        raise NotImplementedError

    def clean_up(self) -> object:
        """Called when it is interrupted."""

    def wake(self) -> None:
        if not self._awake:
            self._awake = True
            self.get_loop().call_soon(self._step, context=self.context)

    def interrupt(self) -> None:
        super().interrupt()
        stack, self._stack = self._stack, None
        if self.awaited is not None:
            self.awaited.cancel()
        if stack is not None:
            stack.close()
        self.clean_up()

    def _step(self, _: object = None) -> None:
        if self.done():
            return
        self._stack = self._stack or self.proceed()
        try:
            self.awaited = self._stack.send(None)
        except StopIteration as finished:
            self._stack, self.awaited = None, finished.value
        except BaseException as error:
            self.give_up(ActorDied(f"the work was stopped by {type(error).__name__}"))
            if isinstance(error, asyncio.CancelledError):
                return
            raise
        if self.awaited is None:
            self._awake = False
        else:
            self.awaited.add_done_callback(self._step, context=self.context)
