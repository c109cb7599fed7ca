"""`callboard stats`."""

import asyncio
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .common import DEFAULT_STORE, Store, app, printable, reader

if TYPE_CHECKING:
    from ..observe.stats import Report, Row


def _seconds(value: float) -> str:
    return f"{value:.3g} s" if value >= 1 else f"{value * 1000:.3g} ms"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "success": ("success_rate", "{:.1%}".format),
    "p50": ("p50", _seconds),
    "p99": ("p99", _seconds),
    "tokens in": ("input_tokens", "{:,}".format),
    "out": ("output_tokens", "{:,}".format),
    "cost": ("cost", "${:,.4f}".format),
    "tool failure": ("tool_failure_rate", "{:.1%}".format),
}
_TABLES = {
    "day": ("runs", list(_COLUMNS)),
    "agent": ("runs", list(_COLUMNS)),
    "model": ("calls", ["success", "p50", "p99", "tokens in", "out", "cost"]),
    "tool": ("calls", ["tool failure", "p50", "p99"]),
}


@app.command()
def stats(
    path: Annotated[str | None, typer.Argument(metavar="[STORE]", help="The same as --store.")] = None,
    store: Store = DEFAULT_STORE,
    days: Annotated[int, typer.Option(min=1, help="How many days back, in UTC.")] = 30,
    run: Annotated[str | None, typer.Option(help="Show the metrics of this one run, as JSON.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show success rates, latency, tokens and cost by day, agent, model and tool."""
    from ..observe.meter import RunMetrics, measure
    from ..observe.stats import Stats

    async def read() -> "Report | RunMetrics":
        async with reader(path or store) as runtime:
            return await (Stats(runtime).report(days) if run is None else measure(runtime, run))

    found = asyncio.run(read())
    if as_json or isinstance(found, RunMetrics):
        print(json.dumps(found.model_dump(), indent=2))
    elif not found.days:
        print(f"Nothing has ended in the last {days} days.")
    else:
        for kind in _TABLES:
            _print_table(kind, getattr(found, f"{kind}s"))
        print("Runs ended with:", printable(", ".join(f"{n:,} {why}" for why, n in found.total.outcomes.items())))


def _print_table(kind: str, rows: "list[Row]") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    unit, headings = _TABLES[kind]
    figures = (Column(heading, justify="right", overflow="fold") for heading in (unit, *headings))
    table = Table(Column(kind, overflow="fold"), *figures, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        cells = ((getattr(row, name), show) for name, show in map(_COLUMNS.__getitem__, headings))
        shown = ("-" if value is None else show(value) for value, show in cells)
        table.add_row(Text(printable(row.name)), f"{row.count:,}", *shown)
    if rows:
        console = Console()
        console.width = console.width if console.is_terminal else 200
        console.print(table)
