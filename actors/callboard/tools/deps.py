"""A run's dependencies, entered when this process takes it and left when it lets go."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Callable
from typing import Any

from callboard_protocol.errors import CallboardError

from ..spec.hooks import RunContext
from ..spec.usercode import accepts, is_cancellation

log = logging.getLogger("callboard")


class HeldDeps:
    def __init__(self) -> None:
        self.value: Any = None
        self.error: CallboardError | None = None
        self.entered = asyncio.Event()
        self.released = asyncio.Event()
        self.left = asyncio.Event()
        self._task: asyncio.Task[Any] | None = None

    def release(self) -> None:
        self.released.set()
        if self._task is not None and not self.entered.is_set():
            self._task.cancel()

    async def hold(self, factory: Callable[..., Any], run: RunContext) -> None:
        """One task both enters and leaves, which anyio's scopes and many drivers insist on."""
        self._task = asyncio.current_task()
        try:
            async with contextlib.AsyncExitStack() as stack:
                self.value = await _enter(stack, factory, (run,) if accepts(factory, 1) else ())
                self.entered.set()
                await self.released.wait()
        except BaseException as error:
            if is_cancellation(error):
                raise
            log.exception("The deps of run %s failed", run.run_id)
            self.error = CallboardError(f"the deps factory raised {type(error).__name__}", code="deps_failed")
        finally:
            self.entered.set()
            self.left.set()


async def _enter(stack: contextlib.AsyncExitStack, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if inspect.isasyncgenfunction(factory):
        factory = contextlib.asynccontextmanager(factory)
    elif inspect.isgeneratorfunction(factory):
        factory = contextlib.contextmanager(factory)
    made = factory(*arguments)
    if isinstance(made, contextlib.AbstractAsyncContextManager):
        return await stack.enter_async_context(made)
    if isinstance(made, contextlib.AbstractContextManager):
        return stack.enter_context(made)
    return await made if inspect.isawaitable(made) else made
