"""`callboard bench`."""

import json
import math
import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from callboard_protocol.errors import CallboardError, Invalid

from .common import AsJson, app, say, say_json

if TYPE_CHECKING:
    from .benchmark.harness import Figures
    from .benchmark.suite import Item

LEFT_OUT = "left out to save time; run it with --only sweep --concurrency 10000"
PANELS = {"runs_per_s": "Durable runs a second", "p99_ms": "A run's p99, in ms", "peak_mb": "Peak memory, in MB"}


@app.command()
def bench(
    latency: Annotated[float, typer.Option(min=0, max=60, help="Seconds that the model takes over a reply.")] = 0,
    turns: Annotated[int, typer.Option(min=1, max=1000, help="Turns of tool calls in a run.")] = 3,
    width: Annotated[int, typer.Option(min=1, max=1000, help="Parallel tool calls in a turn.")] = 3,
    concurrency: Annotated[int | None, typer.Option(min=1, max=100_000, help="Where the sweep ends.")] = None,
    rate: Annotated[float | None, typer.Option(min=0.1, max=100_000, help="Steady arrivals a second.")] = None,
    seconds: Annotated[float, typer.Option(min=0.01, max=300, help="For each timed measurement.")] = 1,
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Just this row; may be repeated.")] = None,
    out: Annotated[Path, typer.Option(help="For the results. Its disk is the one measured.")] = Path("callboard-bench"),
    as_json: AsJson = False,
) -> None:
    """Measure throughput, latency and memory on this machine, offline."""
    if os.name != "posix":
        raise Invalid("the benchmark needs Linux or macOS; on Windows, run it under WSL")
    from .benchmark.harness import LOOP, MeasurementFailed, open_lab
    from .benchmark.rows import Scale
    from .benchmark.suite import items
    from .benchmark.workload import Work

    if any(math.isnan(number) for number in (latency, seconds, rate or 0)):
        raise Invalid("--latency, --seconds and --rate must be numbers")
    scale = Scale(Work(turns, width, latency), seconds, crowd=min(concurrency or 1000, 1000))
    machine = {"cores": os.cpu_count(), "system": platform.system(), "python": platform.python_version(), "loop": LOOP}
    try:
        out.mkdir(parents=True, exist_ok=True)
        with open_lab(out) as lab:
            chosen = _choose(items(lab, scale, concurrency, rate), only)
            say("{cores} cores, {system}, Python {python}, {loop} event loop.".format(**machine), err=as_json)
            say(f"A run: {turns} × {width} tool calls (turns × width), then an answer that is checked.\n", err=as_json)
            results = _measure(chosen, as_json)
        work = {"turns": turns, "width": width, "latency": latency}
        document = {"machine": machine, "work": work, "results": results}
        written = _write(out, document)
    except MeasurementFailed as error:
        raise CallboardError(f"the benchmark failed: {error}") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Invalid(f"cannot write to {out}: {error.strerror}; choose another folder with --out") from None
    say(f"\nWrote {' and '.join(map(str, written))}", err=as_json)
    if as_json:
        say_json(document)


def _choose(every: dict[str, "Item"], only: list[str] | None) -> dict[str, "Item"]:
    rows = {name: "sweep" if name.startswith("sweep") else name for name in every}
    if unknown := set(only or ()) - set(rows.values()):
        raise Invalid(f"there is no row {min(unknown)!r}; --only takes {', '.join(dict.fromkeys(rows.values()))}")
    return {name: item for name, item in every.items() if not only or rows[name] in only}


def _measure(chosen: dict[str, "Item"], err: bool) -> dict[str, "Figures"]:
    """Print the table a row at a time, above a progress bar."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    results: dict[str, Figures] = {}
    console, margin = Console(stderr=True), max(len(item.title) for item in chosen.values())
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    progress = Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    )
    bar = progress.add_task("", total=len(chosen))
    for done, (name, item) in enumerate(chosen.items()):
        progress.update(bar, description=item.title.ljust(margin), completed=done)
        with progress:
            if figures := item.measure():
                results[name] = figures
        say(f"{item.title:{margin}}  {item.reading.format(**figures) if figures else LEFT_OUT}", err=err)
    return results


def _write(out: Path, document: dict[str, Any]) -> list[Path]:
    from .benchmark.chart import bar_charts

    files = {out / "results.json": json.dumps(document, indent=2)}
    results = document["results"]
    if sweep := {f"{int(name[6:]):,} at once": results[name] for name in results if name.startswith("sweep-")}:
        panels = {title: {label: figures[key] for label, figures in sweep.items()} for key, title in PANELS.items()}
        files[out / "chart.svg"] = bar_charts(panels)
    for path, text in files.items():
        path.write_text(text)
    return list(files)
