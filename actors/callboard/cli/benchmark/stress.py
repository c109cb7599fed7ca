"""The measurements that only Callboard has an answer to: arrivals that it may refuse, and recovery from a crash."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import replace

from callboard import Overloaded

from .harness import Figures, MeasurementFailed, Setup, percentiles, report, resident_mb
from .subject import DEFAULT_MAX_RUNS, NAME, runtime_for

OVERLOAD_TICK = 0.01
REFUSALS_TIMED = 20_000
"""The latest ones. Keeping them all would show as growing memory."""


async def arrivals(rate: float, tick: float = 0.001) -> AsyncIterator[list[float]]:
    """Evenly spaced times, in batches: those that have come since the last look, which is at least a tick ago."""
    began, count = time.perf_counter(), 0
    while True:
        await asyncio.sleep(max(began + count / rate - time.perf_counter(), tick))
        due = [began + number / rate for number in range(count, int((time.perf_counter() - began) * rate) + 1)]
        count += len(due)
        yield due


async def steady(setup: Setup, rate: float, seconds: float) -> Figures:
    """Runs arrive on schedule however the earlier ones fare, and each is timed from when it was due."""
    durations: list[float] = []

    async def arrive(due: float) -> None:
        with contextlib.suppress(Overloaded):
            await run()
            durations.append(time.perf_counter() - due)

    async with setup.runs() as run:
        await run(replace(setup.work, latency=0))
        remaining = offered = max(1, round(rate * seconds))
        began = time.perf_counter()
        async with asyncio.TaskGroup() as runs:
            async for batch in arrivals(rate):
                for due in batch[:remaining]:
                    runs.create_task(arrive(due))
                if (remaining := remaining - len(batch)) <= 0:
                    break
        elapsed = max(time.perf_counter() - began, offered / rate)  # the last arrival has its interval too
    served = {"runs": len(durations), "runs_per_s": len(durations) / elapsed, "refused": offered - len(durations)}
    return {"rate": rate, **served, **percentiles(durations)}


async def overload(setup: Setup, rate: float, seconds: float) -> Figures:
    """Offer `rate` runs a second, and measure from when the queue is full.

    Requests that are refused share a task, as a client's runs do in `keep_busy`: a task costs more than a refusal.
    Runs that were admitted together end together, so the window is a whole number of `max_runs` completions.
    """
    refusals: deque[float] = deque(maxlen=REFUSALS_TIMED)
    memory: list[float] = []
    refused, ends, first_end = 0, 0, 0.0

    async def client(requests: list[float]) -> None:
        nonlocal refused
        if len(requests) > 1:
            clients.create_task(client(requests))  # it makes the rest, if one of ours is let in
        while requests:
            requests.pop()
            began = time.perf_counter()
            try:
                await run()
            except Overloaded:
                refusals.append(time.perf_counter() - began)
                refused += 1
            else:
                if refusals:
                    ended()
                return

    def ended() -> None:
        nonlocal refused, ends, first_end
        if not ends:
            refused, first_end = 0, time.perf_counter()
        if ends % DEFAULT_MAX_RUNS == 0:
            memory.append(resident_mb())
            if ends and (elapsed := time.perf_counter() - first_end) >= seconds:
                rates = {"runs_per_s": ends / elapsed, "refused_per_s": refused / elapsed}
                sizes = {"first_mb": memory[0], "middle_mb": memory[(len(memory) - 1) // 2], "last_mb": memory[-1]}
                # Working off the full queue would take longer than the measurement.
                report(rates | sizes | percentiles(refusals, "refusal_"))
        ends += 1

    async with setup.runs() as run, asyncio.TaskGroup() as clients:
        async for due in arrivals(rate, OVERLOAD_TICK):
            clients.create_task(client(due))
    raise AssertionError("arrivals never end")


async def interrupt(setup: Setup) -> Figures:
    """Die while every run has done its first turn and waits on the model."""
    setup.oracle.hold(setup.work.width)
    async with runtime_for(setup) as runtime:
        numbers = range(setup.at_once)
        await asyncio.gather(*(runtime.start(NAME, setup.work.task(number), run_id=str(number)) for number in numbers))
        await setup.oracle.holding(setup.at_once)
        report({"runs": setup.at_once})


async def recover(setup: Setup) -> Figures:
    """Open the store that `interrupt` left. A run is moving once it has asked its model again."""
    setup.oracle.hold()
    began = time.perf_counter()
    async with runtime_for(setup) as runtime:
        await setup.oracle.holding(setup.at_once)
        moving = time.perf_counter() - began
        setup.oracle.release()

        async def check(number: int) -> None:
            result = await (await runtime.get(str(number))).result()
            if result.output != setup.work.answer(number):
                raise MeasurementFailed(f"task {number} gave {result.output!r} after recovery")

        await asyncio.gather(*map(check, range(setup.at_once)))
        return {"runs": setup.at_once, "moving_s": moving, "finished_s": time.perf_counter() - began}
