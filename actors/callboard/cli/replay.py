"""`callboard replay` and `callboard fork`."""

import asyncio
import contextlib
import dataclasses
import difflib
import json
import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from callboard_protocol.codec import as_text, dumps, loads, plain
from callboard_protocol.errors import Invalid
from callboard_protocol.views import OpenCall

from .common import DEFAULT_STORE, AsJson, RunId, Store, app, complain, load_app, one_line, reader, say, say_json
from .evals import BaseUrl, ModelName, chosen_model

if TYPE_CHECKING:
    from ..evals import Fork, Replay

MAX_DIFF_LINES = 60
MAX_DIFF_COLUMNS = 400

TodaysApp = Annotated[Path, typer.Option("--app", help="The Python file with today's agents.")]


@app.command()
def replay(
    run: RunId, app_file: TodaysApp = Path("app.py"), as_json: AsJson = False, store: Store = DEFAULT_STORE
) -> None:
    """Run today's agent against a run's recorded replies and results. It exits with 1 if they differ."""
    from .. import evals

    async def go() -> "Replay":
        agents, options = load_app(app_file)
        async with reader(store) as runtime:
            return await evals.replay(runtime, run, agents=agents, actors=options.get("actors") or ())

    with contextlib.redirect_stdout(sys.stderr):
        replayed = asyncio.run(go())
    difference = replayed.difference
    if as_json:
        say_json(dataclasses.asdict(replayed))
    elif difference is None:
        extent = "to its end" if replayed.whole else "as far as it goes (it is unfinished, or was stopped)"
        say(one_line(f"No difference: run {replayed.run_id} replays {extent}; {replayed.matched} events match."))
    else:
        step = f", step {difference.step}" if difference.step else ""
        say(one_line(f"First difference at event {difference.seq} of run {difference.run_id}{step}: {difference.what}"))
        lines = difflib.unified_diff(_lines(difference.recorded), _lines(difference.today), "recorded", "today", n=2)
        for line in islice(lines, MAX_DIFF_LINES):
            say(line.rstrip("\n"), fg={"-": "red", "+": "green"}.get(line[0]))
    if difference is not None:
        raise typer.Exit(1)


def _lines(value: Any) -> list[str]:
    text = value if isinstance(value, str) else json.dumps(value, indent=1, ensure_ascii=False)
    width = MAX_DIFF_COLUMNS
    return [line[at : at + width] for line in text.split("\n") for at in range(0, len(line) or 1, width)]


@app.command()
def fork(
    run: RunId,
    at: Annotated[int, typer.Option(metavar="SEQ", help="The last event to keep, as `callboard trace` numbers them.")],
    app_file: TodaysApp = Path("app.py"),
    model: ModelName = None,
    base_url: BaseUrl = None,
    prompt: Annotated[str | None, typer.Option(help="Other instructions for the agent.")] = None,
    input: Annotated[str | None, typer.Option(help="Another input for the run.")] = None,
    stub: Annotated[
        list[str] | None, typer.Option(metavar="TOOL=RESULT", help="Answer with this JSON or text.")
    ] = None,
    approve: Annotated[list[str] | None, typer.Option(metavar="TOOL", help="Let this tool really run.")] = None,
    as_json: AsJson = False,
    store: Store = DEFAULT_STORE,
) -> None:
    """Go on from an event of a stored run, as a new run. A tool with side effects needs a stub or approval."""
    from .. import evals

    async def go() -> "Fork":
        agents, options = load_app(app_file)
        async with reader(store) as runtime:
            return await evals.fork(
                runtime,
                run,
                at,
                agents=agents,
                model=chosen_model(model, base_url),
                instructions=prompt,
                input=input,
                stubs=dict(map(_stub, stub or ())),
                approve=approve or (_ask if sys.stdin.isatty() else ()),
                options=options,
            )

    with contextlib.redirect_stdout(sys.stderr):
        forked = asyncio.run(go())
    result = forked.result
    say(one_line(f"Forked after event {forked.kept} as {result.run_id}."), err=True)
    if as_json:
        say_json(result.outcome.model_dump(mode="json") | {"obstacles": forked.obstacles})
    elif result.status == "completed":
        say(as_text(result.outcome.output))
    for obstacle in forked.obstacles:
        complain(f"{obstacle}; see --stub and --approve")
    if result.status != "completed":
        complain(f"run {result.run_id} {result.status}" + ("" if forked.obstacles else f": {result.error}"))
        raise typer.Exit(1)


def _stub(given: str) -> tuple[str, Any]:
    name, equals, result = plain(given).partition("=")
    if not equals:
        raise Invalid(f"--stub takes TOOL=RESULT, not {given!r}")
    with contextlib.suppress(ValueError):
        result = loads(result)
    return name, result


def _ask(call: OpenCall) -> bool:
    """It may block, since the fork is paused and nothing else runs here."""
    return typer.confirm(one_line(f"Really run {call.name} {dumps(call.arguments)}?"), err=True)
