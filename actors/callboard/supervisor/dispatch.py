"""The Supervisor's limits on a tool call, enforced in the caller so that they are no bottleneck."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import Any, Protocol, TypeVar

from callboard_protocol.chat import ToolSpec
from callboard_protocol.errors import CallboardError, DeadlineExceeded, Overloaded
from callboard_protocol.messages.tools import RunTool, ToolOutcome

from ..kernel import Permits, System

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Caller(Protocol[T_co]):
    def start(self) -> Awaitable[None] | None:
        """Store the call's start, or give None to call it off."""

    def message(self) -> RunTool: ...

    def settle(self, outcome: ToolOutcome) -> T_co:
        """Take the call's outcome."""

    def late(self, outcome: ToolOutcome) -> None:
        """Take the answer of a tool that was given up on."""


async def run_tool(system: System, spec: ToolSpec, timeout: float, caller: Caller[T]) -> T | None:
    """Permit, stored start, clock, run. Gives what `settle` does, or None if the call is called off.

    A tool that outlives its clock or its caller keeps its permit until it really ends.
    """
    permits = system.permits(f"tool:{spec.name}:{spec.max_concurrency}", spec.max_concurrency)
    if not permits.try_acquire():
        await permits.acquire()
    ask = None
    try:
        if (stored := caller.start()) is None:
            return None
        await stored
        ask = system.ask("tools", caller.message(), timeout)
        outcome = await ask
        ask = None
    except DeadlineExceeded:
        outcome = ToolOutcome(status="unknown", code="timeout", output=f"it timed out after {timeout:g} s")
    except Overloaded as error:  # refused at the door, so it certainly did not run
        outcome = ToolOutcome(status="error", code=error.code, output=f"Not run: {error}.")
    except CallboardError as error:
        outcome = ToolOutcome(status="unknown", code=error.code, output=str(error))
    finally:
        if ask is None or ask.work is None:
            permits.release()
        else:
            ask.work.add_done_callback(partial(_ended, permits, caller))
    return caller.settle(outcome)


def _ended(permits: Permits, caller: Caller[Any], work: "asyncio.Future[Any]") -> None:
    permits.release()
    if not work.cancelled() and work.exception() is None:
        caller.late(work.result())
