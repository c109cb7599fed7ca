"""The measurements that apply to any framework. Each runs in its own process and checks every answer."""

import asyncio
import contextlib
import gc
import importlib
import os
import sqlite3
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from .harness import Figures, Setup, keep_busy, percentiles, resident_mb
from .workload import Work

WAVE = 100


async def throughput(setup: Setup, seconds: float) -> Figures:
    """Keep `at_once` runs going. With no seconds, start that many together and wait for them all."""
    async with setup.runs() as run:
        await run(replace(setup.work, latency=0))
        commits = _commit_counter(setup.store)
        commits_before, cpu_before = commits(), time.process_time()
        durations, elapsed = await keep_busy(run, setup.at_once, seconds)
        return {
            "runs": len(durations),
            "seconds": elapsed,
            "runs_per_s": len(durations) / elapsed,
            "cpu_ms": (time.process_time() - cpu_before) / len(durations) * 1000,
            "commits": (commits() - commits_before) / len(durations),
            "peak_mb": resident_mb(peak=True),
            **percentiles(durations),
        }


async def growth(setup: Setup, short: int, long: int) -> Figures:
    """CPU time for a step of a long run against one of short runs, over as many steps."""
    async with setup.runs() as run:
        await run(Work(short, 1))
        costs = []
        for turns in (short, long):
            before = time.process_time()
            for _ in range(long // turns):
                await run(Work(turns, 1))
            costs.append((time.process_time() - before) / (long // turns * (turns + 1)) * 1000)
        return {"short_ms": costs[0], "long_ms": costs[1], "ratio": costs[1] / costs[0]}


async def stored(setup: Setup) -> Figures:
    """The whole database after one run, its empty tables included."""
    async with setup.runs() as run:
        await run()
    with contextlib.closing(sqlite3.connect(str(setup.store))) as database:
        [(size,)] = database.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
    return {"kb": size / 1000}


async def waiting(setup: Setup) -> Figures:
    """Resident memory for each run that waits on its model, its caller's task included.

    Only the second half counts, since the first fills memory that the process had already freed.
    """
    memory, work = [], Work(turns=0)
    setup.oracle.hold()
    async with setup.runs() as run, asyncio.TaskGroup() as runs:
        for _ in range(2):
            for _ in range(waves := max(1, setup.at_once // 2 // WAVE)):
                for _ in range(WAVE):
                    runs.create_task(run(work))
                await setup.oracle.holding(setup.oracle.held + WAVE)
            gc.collect()
            memory.append(resident_mb())
        setup.oracle.release()
    return {"kb": (memory[1] - memory[0]) * 1000 / (waves * WAVE)}


async def asks(setup: Setup, seconds: float) -> Figures:
    """Requests to one actor that adds one to a number. The subject gives `adder()`."""
    async with importlib.import_module(setup.subject).adder() as add_one:

        async def count_up() -> None:
            number = 0
            for _ in range(WAVE):
                number = await add_one(number)
            assert number == WAVE

        rounds, elapsed = await keep_busy(count_up, setup.at_once, seconds)
    return {"asks_per_s": len(rounds) * WAVE / elapsed}


async def start_up(setup: Setup) -> Figures:
    """The first answer is timed too, since imports can be put off until then."""
    async with setup.runs() as run:
        ready = time.perf_counter()
        await run()
        return {"ready_ms": (ready - setup.began) * 1000, "answer_ms": (time.perf_counter() - setup.began) * 1000}


async def step_rate(run: Callable[[], Awaitable[None]], steps: int, seconds: float) -> Figures:
    """Run a graph of that many steps again and again, after once to warm up."""
    await run()
    before = time.process_time()
    durations, elapsed = await keep_busy(run, 1, seconds)
    done = len(durations) * steps
    cpu = time.process_time() - before
    return {"steps_per_s": done / elapsed, "cpu_us": cpu / done * 1e6, "seconds": elapsed / len(durations)}


def _commit_counter(store: str | None) -> Callable[[], int]:
    """SQLite counts commits in the header of its WAL index, or without one in the header of the file."""
    if store is None:
        return lambda: 0
    wal = os.path.exists(f"{store}-shm")
    # Never closed: that would drop this process's SQLite locks on the file.
    descriptor = os.open(f"{store}-shm" if wal else store, os.O_RDONLY)
    return lambda: int.from_bytes(os.pread(descriptor, 4, 8 if wal else 24), sys.byteorder if wal else "big")
