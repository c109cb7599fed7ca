"""Calling functions that users wrote, which may be sync or async and may raise anything."""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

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


async def call(what: str, function: Callable[..., Any], value: Any, context: Any = None) -> Any:
    """Call a rule, hook, check or planner with `value`, and with `context` if it takes a second argument.

    Its faults become a `CallboardError` that names only their type, since their text may hold secrets.
    """
    arguments = (value, context) if context is not None and accepts(function, 2) else (value,)
    try:
        async with asyncio.timeout(TIMEOUT):
            if is_async(function):
                return await function(*arguments)
            result, error = await in_thread(partial(function, *arguments))
            if error is not None:
                raise error
            return await result if inspect.isawaitable(result) else result
    except (Blocked, ToolError):
        raise
    except (Exception, SystemExit) as error:
        log.exception("%s raised", what)
        raise CallboardError(f"{what} raised {type(error).__name__}", code="user_code_failed") from error


async def judge(check: Callable[..., Any], output: Any) -> Check:
    """A check passes by returning something true. It gives a reason by returning a `Check`."""
    try:
        verdict = await call("the check", check, output)
    except CallboardError as error:
        return Check(passed=False, reason=str(error))
    if isinstance(verdict, Check):
        return verdict
    name = getattr(check, "__name__", "the check")
    return Check(passed=True) if verdict else Check(passed=False, reason=f"{name} did not accept it")
