"""The Supervisor's limits on a tool call, enforced in the caller so that they are no bottleneck."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from callboard_protocol.chat import ToolSpec
from callboard_protocol.errors import CallboardError, DeadlineExceeded, Overloaded
from callboard_protocol.messages.tools import RunTool, ToolOutcome

from ..kernel import Permits, System


async def run_tool(
    system: System,
    call: RunTool,
    spec: ToolSpec,
    timeout: float,
    store_start: Callable[[], Awaitable[None] | None],
    on_late: Callable[[ToolOutcome], None],
) -> ToolOutcome | None:
    """Permit, stored start, clock, run. Gives None if `store_start` does, to call it off.

    A tool that outlives its clock or its caller keeps its permit until it really ends, and `on_late` gets
    whatever it then answers.
    """
    permits = system.permits(f"tool:{spec.name}:{spec.max_concurrency}", spec.max_concurrency)
    if not permits.try_acquire():
        await permits.acquire()
    ask = None
    try:
        if (stored := store_start()) is None:
            return None
        await stored
        ask = system.ask("tools", call, timeout)
        outcome = await ask
        ask = None
        return outcome
    except DeadlineExceeded:
        return ToolOutcome(status="unknown", code="timeout", output=f"it timed out after {timeout:g} s")
    except Overloaded as error:  # refused at the door, so it certainly did not run
        return ToolOutcome(status="error", code=error.code, output=f"Not run: {error}.")
    except CallboardError as error:
        return ToolOutcome(status="unknown", code=error.code, output=str(error))
    finally:
        if ask is None or ask.work is None:
            permits.release()
        else:
            ask.work.add_done_callback(lambda work: _ended(work, permits, on_late))


def _ended(work: "asyncio.Future[Any]", permits: Permits, on_late: Callable[[ToolOutcome], None]) -> None:
    permits.release()
    if not work.cancelled() and work.exception() is None:
        on_late(work.result())
