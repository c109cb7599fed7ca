"""`callboard eval` and `callboard save-case`."""

import asyncio
import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from callboard_protocol.errors import Invalid

from ..spec.model import Model
from .common import DEFAULT_STORE, RunId, Store, app, one_line, reader, say
from .outcome import Advice

if TYPE_CHECKING:
    from ..evals.report import Comparison, Report

ModelName = Annotated[str | None, typer.Option(help="Use this model, as PREFIX:NAME, in place of every agent's own.")]
BaseUrl = Annotated[str | None, typer.Option(help="The address of --model's API, if it is not the provider's own.")]


def chosen_model(name: str | None, base_url: str | None) -> Model | None:
    if name is None and base_url is not None:
        raise Invalid("--base-url needs --model")
    return None if name is None else Model(name, base_url=base_url)


@app.command("eval")
def evaluate(
    path: Annotated[Path, typer.Argument(help="A YAML or JSON Lines file of cases, or a folder of them.")],
    app_file: Annotated[Path | None, typer.Option("--app", help="In place of the file that the cases name.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="Only cases with this tag. May be repeated.")] = None,
    model: ModelName = None,
    base_url: BaseUrl = None,
    judge: Annotated[str | None, typer.Option(help="The model for `judge` assertions.")] = None,
    repeat: Annotated[int, typer.Option(min=1, help="Run each case this many times.")] = 1,
    concurrency: Annotated[int | None, typer.Option(min=1, help="Cases at once: 10, or 100 if scripted.")] = None,
    baseline: Annotated[str | None, typer.Option(help="An earlier report: its --json file, or its id.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the report here as JSON.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Write the report here as JUnit XML.")] = None,
    store: Store = DEFAULT_STORE,
) -> None:
    """Run eval cases. It exits with 1 if one fails or, given a baseline, if one got worse."""
    from rich.console import Console
    from rich.progress import Progress

    from .. import evals
    from ..evals.report import read_report

    for output in (json_file, junit):  # before any tokens are spent
        if output is not None and (output.is_dir() or not output.parent.is_dir()):
            raise Invalid(f"cannot write {output}: it is a folder, or its folder does not exist")
    before = None if baseline is None else asyncio.run(read_report(baseline, store))
    console = Console(stderr=True)
    with (
        contextlib.redirect_stdout(sys.stderr),
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        cases = evals.load_cases(path, app=app_file, tags=tag or ())
        bar = progress.add_task("Running cases", total=len(cases) * repeat)
        running = evals.evaluate(
            cases,
            name=str(path),
            model=chosen_model(model, base_url),
            judge=judge,
            store=None if store == ":memory:" else store,
            repeat=repeat,
            concurrency=concurrency,
            on_trial=lambda _: progress.advance(bar),
        )
        report = asyncio.run(running)
    if json_file is not None:
        json_file.write_text(report.model_dump_json(indent=1), encoding="utf-8")
    if junit is not None:
        junit.write_bytes(report.junit())
    _show(report, Advice(store))
    comparison = None if before is None else report.compare(before)
    if before is not None and comparison is not None:
        _show_changes(report, before, comparison)
    if report.passed < report.total if comparison is None else comparison.worse:
        raise typer.Exit(1)


def _show(report: "Report", advice: Advice) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    for case in (case for case in report.cases if not case.passed):
        often = f", in {1 - case.rate:.0%} of {len(case.trials)} runs" if len(case.trials) > 1 else ""
        say(one_line(f"FAILED {case.name} [{', '.join(case.tags)}] at {case.file}:{case.line}{often}"), fg="red")
        for failure in case.failures:
            say(f"  {one_line(failure)}")
        if case.run_id is not None and report.run_id is not None:
            say(f"  {advice.command('trace', case.run_id)}")
    table = Table("Tag", "Passed", "Rate", box=box.SIMPLE)
    rows = [(tag, tally.passed, tally.total) for tag, tally in report.by_tag.items()]
    for tag, passed, total in [*rows, ("(all)", report.passed, report.total)]:
        cells = one_line(tag), f"{passed}/{total}", f"{100 * passed // total}%"
        table.add_row(*map(Text, cells), style="green" if passed == total else "red")
    Console().print(table)
    say(one_line(f"{report.passed} of {report.total} cases passed in {report.seconds:.1f} s."))
    say(one_line(f"Model: {report.model or 'none'}. Prompts and tools: {report.definition}."))
    if report.scripted:
        say("The models are scripted, so this tests the agents' wiring, not a model. --model uses a real one.")
    if report.run_id is not None:
        say(f"Stored as {report.run_id}.")


def _show_changes(report: "Report", before: "Report", comparison: "Comparison") -> None:
    definition = "the same" if before.definition == report.definition else "other"
    say(
        one_line(f"Baseline: {before.passed} of {before.total}, on {before.model} with {definition} prompts and tools.")
    )
    tags = {case.name: f" [{', '.join(case.tags)}]" for case in report.cases}
    for label, names, colour in (("Better", comparison.better, "green"), ("Worse", comparison.worse, "red")):
        for name in names:
            say(one_line(f"{label}: {name}{tags[name]}" + " (new)" * (name in comparison.added)), fg=colour)
    say(
        f"{len(comparison.better)} better, {len(comparison.worse)} worse, {len(comparison.added)} new, "
        f"{len(comparison.absent)} of the baseline's not run."
    )


@app.command()
def save_case(
    run: RunId,
    file: Annotated[Path, typer.Argument(help="The .yaml or .jsonl file to add it to.")],
    name: Annotated[str | None, typer.Option(help="By default the agent's name and the run's id.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="May be repeated.")] = None,
    app_file: Annotated[Path | None, typer.Option("--app", help="Unless it is app.py beside FILE.")] = None,
    redact: Annotated[bool, typer.Option(help="Replace secrets, emails and the like.")] = True,
    store: Store = DEFAULT_STORE,
) -> None:
    """Save a stored run as an eval case, with a stub for every tool that it called."""
    from .. import evals

    async def save() -> str:
        async with reader(store) as runtime:
            case = await evals.save_case(runtime, run, file, name=name, tags=tag, app=app_file, redact=redact)
            return str(case["name"])

    say(one_line(f"Added the case {asyncio.run(save())!r} to {file}."))
    if redact:
        say("Redaction goes by shape and misses names and addresses, so read the case before you commit it.")
