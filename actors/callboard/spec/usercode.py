"""Calling functions that users wrote, which may be sync or async and may raise anything."""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from callboard_protocol.codec import plain
from callboard_protocol.errors import Blocked, CallboardError, ToolError
from callboard_protocol.plan import Check

log = logging.getLogger("callboard")

TIMEOUT = 60.0


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` needs, or has `*args` for, `count` positional arguments."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-ins have no signature
        return False
    needed = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
    return needed >= count or any(p.kind is p.VAR_POSITIONAL for p in parameters)


async def in_thread(function: Callable[[], Any]) -> Any:
    """Run a blocking function with the caller's context variables. The caller's permit is the only limit."""
    from anyio import CapacityLimiter, to_thread

    def guarded() -> tuple[Any, BaseException | None]:
        try:
            return function(), None
        except BaseException as error:  # SystemExit would stop the loop on its way through a task
            return None, error

    return await to_thread.run_sync(guarded, abandon_on_cancel=True, limiter=CapacityLimiter(math.inf))


def is_cancellation(error: BaseException) -> bool:
    """Whether this task is being cancelled, as opposed to having awaited something that was."""
    return isinstance(error, asyncio.CancelledError) and bool((task := asyncio.current_task()) and task.cancelling())


async def call(
    what: str, function: Callable[..., Any], value: Any, context: Any = None, read: Callable[[Any], Any] | None = None
) -> Any:
    """Call a rule, hook, check or planner with `value`, and with `context` if it takes a second argument.

    Its faults, and those of `read` on its answer, become a `CallboardError` that names only their type, since
    their text may hold secrets.
    """
    try:
        arguments = (value, context) if context is not None and accepts(function, 2) else (value,)
        async with asyncio.timeout(TIMEOUT):
            if is_async(function):
                result = await function(*arguments)
            else:
                result, error = await in_thread(partial(function, *arguments))
                if error is not None:
                    raise error
                result = await result if inspect.isawaitable(result) else result
        return result if read is None else read(result)
    except (Blocked, ToolError) as error:
        raise Blocked(plain(error)) from error
    except BaseException as error:
        if is_cancellation(error):
            raise
        log.exception("%s raised", what)
        raise CallboardError(f"{what} raised {type(error).__name__}", code="user_code_failed") from error


async def judge(check: Callable[..., Any], output: Any) -> Check:
    """A check passes by returning something true. It gives a reason by returning a `Check`."""
    try:
        verdict = await call(
            "the check", check, output, read=lambda said: said if isinstance(said, Check) else bool(said)
        )
    except CallboardError as error:
        return Check(passed=False, reason=str(error))
    if isinstance(verdict, Check):
        return verdict
    name = getattr(check, "__name__", "the check")
    return Check(passed=True) if verdict else Check(passed=False, reason=f"{name} did not accept it")
