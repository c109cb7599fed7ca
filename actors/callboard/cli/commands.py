"""The subcommands that tell a stored run what to do next."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from callboard_protocol.errors import Invalid, NotFound

from ..runtime import Run, Runtime
from ..spec.agent import gather
from .common import DEFAULT_STORE, RunId, Store, app, existing, load_app, one_line, reader, say
from .outcome import Advice, conclude, next_steps, see_through

CallId = Annotated[str, typer.Argument(metavar="CALL", help="A call's id, as `callboard trace` gives it.")]
By = Annotated[str | None, typer.Option(envvar="USER", show_envvar=False, help="Who decided; by default $USER.")]
App = Annotated[
    Path | None, typer.Option("--app", metavar="APP.PY", help="Go on with the run here, with these agents.")
]
Order = Callable[[Run[Any]], Awaitable[None]]


@app.command()
def approve(run_id: RunId, call_id: CallId, by: By = None, app_file: App = None, store: Store = DEFAULT_STORE) -> None:
    """Let a held call run."""
    _give(lambda run: run.approve(call_id, by=by), run_id, store, app_file)


@app.command()
def reject(
    run_id: RunId,
    call_id: CallId,
    reason: Annotated[str, typer.Option(help="The model reads this.")] = "",
    by: By = None,
    app_file: App = None,
    store: Store = DEFAULT_STORE,
) -> None:
    """Refuse a held call."""
    _give(lambda run: run.reject(call_id, reason, by=by), run_id, store, app_file)


@app.command()
def resolve(
    run_id: RunId,
    call_id: CallId,
    result: Annotated[str, typer.Argument(help="What came of the call.")],
    parse: Annotated[bool, typer.Option("--parse-json", help="RESULT is JSON, not text.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="The call failed, and RESULT says why.")] = False,
    by: By = None,
    app_file: App = None,
    store: Store = DEFAULT_STORE,
) -> None:
    """Give the result of a call that is deferred, held or of unknown outcome."""
    try:
        value = json.loads(result) if parse else result
    except (ValueError, RecursionError) as error:
        raise Invalid(f"RESULT is not JSON ({error}); leave out --parse-json to give it as text") from None
    _give(lambda run: run.resolve(call_id, value, failed=failed, by=by), run_id, store, app_file)


@app.command()
def cancel(run_id: RunId, by: By = None, store: Store = DEFAULT_STORE) -> None:
    """End a run and its descendants."""
    _give(lambda run: run.cancel(by=by), run_id, store, None)


@app.command()
def resume(
    run_id: RunId,
    max_tokens: Annotated[int | None, typer.Option(help="A new limit on tokens.")] = None,
    max_cost: Annotated[float | None, typer.Option(help="A new limit in US dollars.")] = None,
    by: By = None,
    app_file: App = None,
    store: Store = DEFAULT_STORE,
) -> None:
    """Go on with a run that is paused, was interrupted or has failed."""
    _give(lambda run: run.resume(max_tokens=max_tokens, max_cost=max_cost, by=by), run_id, store, app_file)


def _give(order: Order, run_id: str, store: str, app_file: Path | None) -> None:
    advice = Advice(existing(store), app_file)
    if app_file is None:
        asyncio.run(_leave_to_workers(order, run_id, advice))
        return
    agents, options = load_app(app_file)
    runtime = Runtime(agents, store=store, **options)

    async def begin() -> Run[Any]:
        run = await runtime.get(run_id)
        if (agent := (await run.state())["agent"]) not in gather(agents):
            raise NotFound(f"{app_file} has no agent {agent!r}; give --app the file that this run was started with")
        await order(run)
        return run

    conclude(asyncio.run(see_through(runtime, begin, advice, quiet=False)), advice, as_json=False)


async def _leave_to_workers(order: Order, run_id: str, advice: Advice) -> None:
    async with reader(advice.store) as runtime:
        run = await runtime.get(run_id)
        await order(run)
        state = await run.state()
    say(one_line(f"Stored. {run_id} is {state['status']}."))
    next_steps(run_id, state, advice)
    if state["status"] == "queued" and not state["pending"]:
        say(f"A worker will go on with it. To do so here: {advice.command('resume', run_id, drives=True)}", err=True)
