"""`callboard run`."""

import asyncio
import sys
from typing import Annotated, Any

import typer

from callboard_protocol.errors import Invalid, NotFound

from ..runtime import Runtime
from ..spec.agent import Agent, gather
from .common import DEFAULT_STORE, AppFile, AsJson, Store, app, load_app
from .outcome import Advice, conclude, require_key, see_through


@app.command()
def run(
    app_file: AppFile,
    task: Annotated[str, typer.Argument(help="What to ask, or - to read it from standard input.")],
    agent: Annotated[str | None, typer.Option(help="Which agent, if the file has several.")] = None,
    session: Annotated[str | None, typer.Option(help="Runs with the same session share their history.")] = None,
    user: Annotated[str | None, typer.Option(help="Whose session it is.")] = None,
    run_id: Annotated[str | None, typer.Option(help="Makes the command repeatable: a known id gives that run.")] = None,
    store: Store = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Give an agent a task, and show its progress and its answer."""
    agents, options = load_app(app_file)
    chosen = choose(agents, agent)
    if chosen.planner in (None, "llm") and not options.get("actors"):  # otherwise its model may never be called
        require_key(chosen)
    text = sys.stdin.buffer.read().decode(errors="replace") if task == "-" else task
    runtime, advice = Runtime(agents, store=store, **options), Advice(store, app_file)

    def start() -> Any:
        return runtime.start(chosen, text, run_id=run_id, session_id=session, user_id=user)

    conclude(asyncio.run(see_through(runtime, start, advice, quiet=as_json)), advice, as_json)


def choose(agents: list[Agent[Any]], name: str | None) -> Agent[Any]:
    """The agent of that name, or with no name the only one that leads to all the others."""
    known = gather(agents)
    if name is None:
        leaders = [agent for agent in agents if len(gather([agent])) == len(known)]
        if len(leaders) != 1:
            raise Invalid(f"the file has several agents; choose one with --agent: {', '.join(known)}")
        return leaders[0]
    if name not in known:
        raise NotFound(f"the file has no agent {name!r}; choose one with --agent: {', '.join(known)}")
    return known[name]
