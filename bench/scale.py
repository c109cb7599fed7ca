"""Many runs: interrupted, paused, one after another, and through `runtime.map`."""

import gc
import statistics
import time

from lab import bench_lab, options, verdict

from callboard import Agent, Runtime, tool
from callboard.cli.benchmark.harness import resident_mb
from callboard.cli.benchmark.subject import NAME, InProcess, runtime_for
from callboard.cli.benchmark.suite import recovery
from callboard.cli.benchmark.workload import Work, lookup

SHORT = Work(turns=0)
FLAT_MB = 5
OVERLOAD_TRIES = 5
LOADS = (0.7, 0.85, 1, 1.5)
"""Rates of steady arrivals, as multiples of the peak."""


def needing_approval(setup):
    return Runtime([Agent(NAME, InProcess(setup.oracle), tools=[tool(lookup, approval=True)])], store=setup.store)


async def drive(runtime, work, count, expected):
    """Map `count` tasks, and compare memory after the first fifth with that at the end."""
    memory, done, began = [], 0, time.perf_counter()
    async for position, _, result in runtime.map(NAME, map(work.task, range(count)), batch_id="batch"):
        assert result.status == expected, result
        assert expected == "paused" or result.output == work.answer(position), result
        if (done := done + 1) in (count // 5, count):
            gc.collect()
            memory.append(resident_mb())
    assert done == count
    return {"first_mb": memory[0], "last_mb": memory[1], "runs_per_s": count / (time.perf_counter() - began)}


async def pause_many(setup, count):
    async with needing_approval(setup) as runtime:
        return await drive(runtime, Work(1, 1), count, "paused")


async def reopen(setup):
    """The time from opening to a first answer, which includes a look for runs to claim."""
    times = []
    for number in range(15):
        began = time.perf_counter()
        async with needing_approval(setup) as runtime:
            assert (await runtime.run(NAME, SHORT.task(number))).output == SHORT.answer(number)
            times.append(time.perf_counter() - began)
    return {"ms": statistics.median(times) * 1000, "mb": resident_mb()}


async def finish_many(setup, count):
    async with runtime_for(setup) as runtime:
        return await drive(runtime, setup.work, count, "completed") | {"asked": setup.oracle.replies}


def flat(what, got):
    figure = f"{what}: {got['first_mb']:.0f} to {got['last_mb']:.0f} MB, at {got['runs_per_s']:,.0f} runs/s"
    verdict(figure, f"under {FLAT_MB} MB more", got["last_mb"] - got["first_mb"] < FLAT_MB)


def interrupted(lab, count):
    got = recovery(lab, Work(), count // 10)
    figure = (
        f"{got['runs']:,} interrupted runs are moving in {got['moving_s']:.1f} s, done in {got['finished_s']:.1f} s"
    )
    verdict(figure, "moving within 5 s", got["moving_s"] <= 5)


def crowd(lab, count):
    got = lab.measure("throughput", Work(latency=0.2), at_once=count // 10, seconds=0)
    figure = f"{got['runs']:,} runs at once finish in {got['seconds']:.1f} s and {got['peak_mb']:.0f} MB"
    verdict(figure, "under 600 MB", got["peak_mb"] < 600)


def overload(lab, count):
    """Each try stands between two measurements of the peak, since a shared machine's speed drifts.

    At the peak all runs move in step, which independent arrivals do not. So it also tries those at lower rates.
    """
    seconds = count / 25_000
    peaks, shares, steady = [lab.measure("throughput", seconds=seconds)["runs_per_s"]], [], {load: [] for load in LOADS}
    for _ in range(OVERLOAD_TRIES if count > 1000 else 1):
        below = {load: lab.measure("benchmark.stress:steady", rate=load * peaks[-1], seconds=seconds) for load in LOADS}
        peaks.append(lab.measure("throughput", seconds=seconds)["runs_per_s"])
        for load, figures in below.items():
            steady[load].append(figures["runs_per_s"] / statistics.mean(peaks[-2:]))
        got = lab.measure("benchmark.stress:overload", rate=10 * peaks[-1], seconds=count / 20_000)
        peaks.append(lab.measure("throughput", seconds=seconds)["runs_per_s"])
        shares.append(got["runs_per_s"] / statistics.mean(peaks[-2:]))
    share, tries = statistics.median(shares), ", ".join(f"{one:.0%}" for one in shares)
    verdict(f"{share:.0%} of the peak of {statistics.median(peaks):,.0f} runs/s ({tries})", "90%", share >= 0.9)
    for load, reached in steady.items():
        print(f"       arrivals at {load:g}× the peak are served at {statistics.median(reached):.0%} of it")
    verdict(f"a refusal takes {got['refusal_p99_ms']:.2f} ms at p99", "under 1 ms", got["refusal_p99_ms"] < 1)


def siege(lab, count):
    """Overload for longer than SQLite's caches of pages and statements take to fill."""
    peak = lab.measure("throughput", seconds=count / 25_000)["runs_per_s"]
    got = lab.measure("benchmark.stress:overload", rate=10 * peak, seconds=count / 500)
    figure = "long overload: {first_mb:.0f} MB at first, {middle_mb:.0f} half-way, {last_mb:.0f} at the end"
    flat_since_middle = got["last_mb"] - got["middle_mb"] < FLAT_MB
    verdict(figure.format_map(got), f"under {FLAT_MB} MB more in the second half", flat_since_middle)


def paused(lab, count):
    store = lab.folder / "paused.db"
    flat(f"pausing {count:,} runs", lab.measure("scale:pause_many", store=store, count=count))
    empty, full = lab.measure("scale:reopen"), lab.measure("scale:reopen", store=store)
    figure = (
        f"opening takes {full['ms']:.1f} ms and {full['mb']:.0f} MB; empty, {empty['ms']:.1f} and {empty['mb']:.0f}"
    )
    verdict(figure, "no slower and no larger", full["ms"] < 1.5 * empty["ms"] and full["mb"] < empty["mb"] + FLAT_MB)


def short(lab, count):
    got = lab.measure("scale:finish_many", SHORT, http=False, count=count)
    flat(f"{count:,} short runs", got)


def restart(lab, count):
    """Half of a batch, then the whole of it from another process."""
    store, half = lab.folder / "map.db", count // 20
    first = lab.measure("scale:finish_many", http=False, store=store, count=half)
    again = lab.measure("scale:finish_many", http=False, store=store, count=2 * half)
    figure = f"map does {first['runs_per_s']:,.0f} standard runs/s, and repeats {again['asked'] - first['asked']} calls"
    verdict(figure, "none repeated after a restart", again["asked"] == first["asked"])


PARTS = {
    "interrupted": interrupted,
    "crowd": crowd,
    "overload": overload,
    "siege": siege,
    "paused": paused,
    "short": short,
    "map": restart,
}

if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="each takes up to a few minutes")
    given = parser.parse_args()
    with bench_lab() as lab:
        for part in given.only:
            PARTS[part](lab, 1000 if given.small else 100_000)
