"""Callboard beside its peers and a bare loop, on the same work, with every answer checked.

Repetitions are interleaved, one process at a time, and each figure is a median. All run on uvloop with the
garbage collector as it comes. A short run: python bench/compare.py --peers agno --rows durable no-storage
"""

import json
import os
import platform
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from lab import bench_lab, options, peer_lab, verdict
from venvs import PEERS

from callboard.cli.benchmark.chart import bar_charts
from callboard.cli.benchmark.harness import MeasurementFailed
from callboard.cli.benchmark.rows import ROWS, Scale

DURABLE = ("agno", "langgraph", "dbos")
FRAMEWORKS = ("agno", "autogen", "langgraph", "openai-agents", "pydantic-ai")


class Row(NamedTuple):
    title: str
    figure: str
    peers: tuple[str, ...]
    times_better: float | None = None
    """The target, against the best peer."""
    at_most: float | None = None
    ours: str | None = None
    """The measurement that stands for Callboard, if not this row's own."""
    also: tuple[str, ...] = ()


TIMES = ("p50_ms", "p99_ms", "cpu_ms")
TABLE = {
    "durable": Row("Durable runs/s, 100 at once", "runs_per_s", DURABLE, 12, also=(*TIMES, "commits")),
    "no-storage": Row(
        "The same, against peers that store nothing", "runs_per_s", FRAMEWORKS, 3.5, None, "durable", TIMES
    ),
    "cpu": Row("CPU ms a run, in-process model, no storage", "cpu_ms", FRAMEWORKS, 2),
    "burst-no-storage": Row(
        "Seconds for 1,000 runs at once, 200 ms model, against peers that store nothing",
        "seconds",
        FRAMEWORKS,
        2.5,
        ours="burst",
        also=("peak_mb",),
    ),
    "burst": Row("The same, all durable", "seconds", DURABLE, 2.5, also=("peak_mb", "commits")),
    "growth": Row("CPU a step, 200 turns against 20", "ratio", DURABLE, at_most=1.5, also=("short_ms", "long_ms")),
    "stored": Row("KB stored after 200 one-call turns", "kb", (*DURABLE, "openai-agents"), at_most=400),
    "waiting-no-storage": Row("KB of memory a waiting run", "kb", FRAMEWORKS, at_most=10, ours="waiting"),
    "asks": Row("Actor asks a second", "asks_per_s", ("autogen",), 20),
    "import": Row("Import and construct, ms", "ready_ms", FRAMEWORKS, 1, also=("answer_ms",)),
}
WITH_BARE = ("no-storage", "cpu", "burst-no-storage", "waiting-no-storage", "import")


def entrants(name, peers):
    """Who is in a row, and by which measurement."""
    row = TABLE[name]
    others = [*row.peers, *(["bare"] if name in WITH_BARE else [])]
    return [("callboard", row.ours or name), *((peer, name) for peer in others if peer in peers)]


def show(row, figures, failed):
    print(f"\n{row.title}")
    for who, got in figures.items():
        details = "  ".join(f"{key} {got[key]:,.2f}" for key in row.also)
        print(f"  {who:14}{got[row.figure]:12,.2f}   {details}")
    ours = figures["callboard"][row.figure]
    theirs = {who: got[row.figure] for who, got in figures.items() if who in row.peers}
    if row.at_most:
        verdict(f"{ours:,.2f}", f"at most {row.at_most}", ours <= row.at_most)
    elif failed:
        print(f"No verdict, since every try failed for {', '.join(failed)}")
    elif theirs:
        higher = row.figure.endswith("_per_s")
        best = (max if higher else min)(theirs, key=theirs.get)
        ratio = ours / theirs[best] if higher else theirs[best] / ours
        verdict(f"{ratio:.2f}× as good as {best}", f"{row.times_better}×", ratio >= row.times_better)


def main():
    parser = options(__doc__)
    parser.add_argument("--rows", nargs="+", choices=TABLE, default=list(TABLE))
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, "bare"], default=[*PEERS, "bare"])
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="for each timed measurement")
    parser.add_argument("--json", type=Path, help="write the medians and every repetition here")
    parser.add_argument("--chart", type=Path, help="draw the throughput rows here, as SVG")
    given = parser.parse_args()
    scale = Scale(seconds=0.2, crowd=50, long_run=20) if given.small else Scale(seconds=given.seconds)
    jobs = {job: TABLE[name].figure for name in given.rows for job in entrants(name, given.peers)}
    samples = defaultdict(list)
    with bench_lab() as lab:
        labs = {who: lab if who == "callboard" else peer_lab(lab, who) for who in {who for who, _ in jobs}}
        for repetition in range(1 if given.small else given.repeat):
            for (who, name), figure in jobs.items():
                try:
                    samples[who, name].append(got := ROWS[name](labs[who], scale))
                    print(f"[{repetition + 1}] {name}, {who}: {got[figure]:,.2f}", file=sys.stderr)
                except MeasurementFailed as failure:
                    if who == "callboard":
                        raise
                    print(f"[{repetition + 1}] {name}, {who} FAILED, and is left out: {str(failure).splitlines()[-1]}")
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    print(machine)
    results = {}
    for name in given.rows:
        taken = {job[0]: samples[job] for job in entrants(name, given.peers) if samples[job]}
        medians = {who: {k: statistics.median(one[k] for one in got) for k in got[0]} for who, got in taken.items()}
        results[name] = {"medians": medians, "repetitions": taken}
        show(TABLE[name], medians, [who for who, _ in entrants(name, given.peers) if who not in taken])
    if given.json:
        given.json.write_text(json.dumps({"machine": machine, "rows": results}, indent=2))
    if given.chart:
        drawn = [name for name in results if TABLE[name].figure == "runs_per_s"]
        panels = {TABLE[name].title: ranked(results[name]["medians"]) for name in drawn}
        given.chart.write_text(bar_charts(panels, highlight="callboard"))


def ranked(medians):
    rates = {who: got["runs_per_s"] for who, got in medians.items() if who != "bare"}
    return dict(sorted(rates.items(), key=lambda pair: -pair[1]))


if __name__ == "__main__":
    main()
