"""What `callboard bench` measures, in order, and how each result reads."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from .harness import Figures, Lab
from .rows import ROWS, Scale
from .workload import Work

SWEEP_TO = 10_000
SWEEP_PATIENCE = 15
FAN_OUT = 1000
OVERLOAD = 10

SPEED = "{runs_per_s:,.0f} runs/s, p50 {p50_ms:,.0f} ms, p99 {p99_ms:,.0f} ms"
SWEPT = SPEED + ", {peak_mb:,.0f} MB, {commits:,.2f} commits a run"
STEADY = (
    "{runs_per_s:,.1f} runs/s of {rate:,.1f} offered, p50 {p50_ms:,.1f} ms, p99 {p99_ms:,.1f} ms, "
    "{refused:,.0f} refused"
)
OVERLOADED = (
    "{runs_per_s:,.0f} runs/s ({of_peak:.0%} of peak), {first_mb:,.0f} to {last_mb:,.0f} MB, "
    "refusals in {refusal_p99_ms:.2f} ms at p99"
)
RECOVERED = "{runs:,.0f} runs moving in {moving_s:.2f} s, done in {finished_s:.2f} s"


class Item(NamedTuple):
    title: str
    reading: str
    """A template over its figures."""
    measure: Callable[[], Figures]
    """It gives no figures if it was left out."""


def items(lab: Lab, scale: Scale, most: int | None, rate: float | None) -> dict[str, Item]:
    """By name. The sweep's names are `sweep-N`; without `most`, it leaves out its last level if that is slow."""
    work, seconds, turns, top = scale.work, scale.seconds, scale.long_run, most or SWEEP_TO
    levels = [*(10**power for power in range(len(str(top))) if 10**power < top), top]

    def row(name: str, title: str, reading: str) -> dict[str, Item]:
        return {name: Item(title, reading, partial(ROWS[name], lab, scale))}

    @cache
    def level(at_once: int) -> Figures:
        if most is None and at_once == top and top / level(1000)["runs_per_s"] > SWEEP_PATIENCE:
            return {}
        return lab.measure("throughput", work, at_once=at_once, seconds=seconds if at_once < 1000 else 0)

    def peak() -> float:
        return max(level(100)["runs_per_s"], level(1000)["runs_per_s"])

    def steady() -> Figures:
        return lab.measure("benchmark.stress:steady", work, rate=rate or peak() / 2, seconds=seconds)

    def overload() -> Figures:
        figures = lab.measure("benchmark.stress:overload", work, rate=peak() * OVERLOAD, seconds=seconds)
        return figures | {"of_peak": figures["runs_per_s"] / peak()}

    fan_out = partial(lab.measure, "throughput", replace(work, turns=1, width=FAN_OUT), at_once=1, seconds=0)
    streaming = partial(lab.measure, "throughput", work, stream=True, seconds=seconds)
    return {
        "durable": Item("Durable, 100 at once", SWEPT, partial(level, 100)),
        **row("no-storage", "No storage, 100 at once", SPEED),
        **row("cpu", "In-process model, no storage", "{cpu_ms:.2f} ms of CPU a run"),
        **row("burst", f"{scale.crowd:,} at once, {work.latency or 0.2:g} s model", "all done in {seconds:.2f} s"),
        **row("growth", f"A step, {turns} turns against {turns // 10}", "{ratio:.2f}× the CPU, {long_ms:.2f} ms"),
        **row("stored", f"Stored after {turns} turns", "{kb:,.0f} KB"),
        **row("waiting", "Memory a waiting run", "{kb:.1f} KB"),
        **row("asks", "Actor asks", "{asks_per_s:,.0f} a second"),
        **row("import", "Import and construct", "{ready_ms:,.0f} ms; first answer at {answer_ms:,.0f} ms"),
        **{f"sweep-{count}": Item(f"Sweep: {count:,} at once", SWEPT, partial(level, count)) for count in levels},
        "steady": Item("Steady arrivals", STEADY, steady),
        "overload": Item("Ten-fold overload", OVERLOADED, overload),
        "fan-out": Item(f"Fan-out: {FAN_OUT:,} calls in a turn", "{p50_ms:,.0f} ms a run", fan_out),
        "streaming": Item("Streaming, 100 at once", SPEED, streaming),
        "recovery": Item("Recovery after a crash", RECOVERED, partial(recovery, lab, work, scale.crowd)),
    }


def recovery(lab: Lab, work: Work, runs: int) -> Figures:
    store = lab.folder / "interrupted.db"
    lab.measure("benchmark.stress:interrupt", work, http=False, store=store, at_once=runs)
    return lab.measure("benchmark.stress:recover", work, http=False, store=store, at_once=runs)
