"""Seeing a run through in this process, and saying how it stands and what to do next."""

import asyncio
import contextlib
import shlex
import signal
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from callboard_protocol.codec import as_text, dumps
from callboard_protocol.errors import ModelError

from ..runtime import Result, Run, Runtime
from ..spec.agent import Agent
from ..spec.model import LocalModel
from .common import DEFAULT_STORE, complain, one_line, say, say_json
from .story import Story

EXIT_PAUSED = 3


@dataclass(frozen=True)
class Advice:
    """Writes commands that can be pasted into a shell."""

    store: str
    app_file: Path | None = None

    def command(self, name: str, *arguments: str, drives: bool = False) -> str:
        options = ["--app", str(self.app_file or "APP.PY")] if drives else []
        if self.store != DEFAULT_STORE:
            options += ["--store", "URL" if "://" in self.store else self.store]  # a URL may hold a password
        dashed = any(argument.startswith("-") for argument in arguments)
        words = [*options, "--", *arguments] if dashed else [*arguments, *options]
        return one_line(shlex.join(["callboard", name, *words]))


def require_key(agent: Agent[Any]) -> None:
    """Fail before a run is stored if none of the agent's models has its key and address."""
    from ..llm.endpoint import Endpoint

    errors = []
    for model in agent.models:
        try:
            _ = isinstance(model, LocalModel) or Endpoint(model)
        except ModelError as error:
            errors.append(error)
    if errors and len(errors) == len(agent.models):
        raise errors[0]


async def see_through(
    runtime: Runtime, begin: Callable[[], Awaitable[Run[Any]]], advice: Advice, *, quiet: bool, err: bool = True
) -> Result[Any]:
    """Open the runtime and follow the run that `begin` gives. Ctrl-C leaves it stored and ready to go on."""
    # Standard output is for the answer alone, whatever the tools print.
    with contextlib.redirect_stdout(sys.stderr if err else sys.stdout):
        async with runtime:
            run = await begin()
            try:
                return await (run.result() if quiet else Story(runtime, run, err=err).follow())
            except asyncio.CancelledError:
                signal.signal(signal.SIGINT, signal.SIG_DFL)  # the next one is a crash, which a run survives
                say("\nStopping once the calls under way are stored. Ctrl-C again stops at once.", err=True)
                if advice.app_file is not None:
                    say(f"Go on: {advice.command('resume', run.id, drives=True)}", err=True)
                say(f"End it: {advice.command('cancel', run.id)}", err=True)
                raise


def conclude(result: Result[Any], advice: Advice, as_json: bool) -> None:
    """Print the result, and exit unless the run completed."""
    outcome = result.outcome.model_dump(mode="json")
    if as_json:
        say_json(outcome)
    else:
        if result.status == "completed":
            say(as_text(outcome["output"]))
        next_steps(result.run_id, outcome, advice)
    if result.error is not None and result.status != "paused":
        complain(f"run {result.run_id} {result.status}: {result.error}")
    if result.status != "completed":
        raise typer.Exit(EXIT_PAUSED if result.status == "paused" else 1)


def next_steps(run_id: str, state: dict[str, Any], advice: Advice) -> None:
    """Say what a run needs from a person, given its state or its outcome."""
    drives = advice.app_file is not None
    for call in [*state["pending"], *state["unknown"]]:
        need = {"deferred": "waits for its result", "unknown": "may or may not have taken effect"}.get(call["reason"])
        what = f"{call['name']} {dumps(call['arguments'])}"
        say(one_line(f"{what} {need or 'waits for a decision (' + call['reason'] + ')'}:"), err=True, fg="yellow")
        for name, *more in [("resolve", "RESULT")] if need else [("approve",), ("reject",)]:
            say(f"  {advice.command(name, run_id, call['id'], *more, drives=drives)}", err=True)
    if state["status"] == "paused" and not state["pending"]:
        cause = state["error"]["message"] if state["error"] else "on request"
        say(one_line(f"The run is paused ({cause}):"), err=True, fg="yellow")
        say(f"  {advice.command('resume', run_id, drives=drives)}", err=True)
