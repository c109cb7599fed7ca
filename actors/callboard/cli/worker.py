"""`callboard worker`."""

import asyncio
import contextlib
import signal
from typing import Annotated

import typer

from callboard_protocol.errors import Invalid

from ..runtime import Runtime
from .common import DEFAULT_STORE, AppFile, Store, app, load_app, say


@app.command()
def worker(
    file: AppFile,
    store: Store = DEFAULT_STORE,
    temporal: Annotated[
        str | None, typer.Option(metavar="ADDRESS", envvar="CALLBOARD_TEMPORAL", help="Take runs from this Temporal.")
    ] = None,
    max_runs: Annotated[int | None, typer.Option(min=1, help="Runs driven at once.")] = None,
) -> None:
    """Drive the runs that other processes start, until Ctrl-C or SIGTERM."""
    if store == ":memory:":
        raise Invalid("a worker needs a store that other processes can reach; give a file or a postgresql:// URL")
    agents, options = load_app(file)
    given = {"temporal": temporal, "max_runs": max_runs, "worker": True}
    options |= {name: value for name, value in given.items() if value is not None}
    asyncio.run(_work(Runtime(agents, store=store, **options)))


async def _work(runtime: Runtime) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with runtime:
        engine = runtime.engine
        say(f"Working for {', '.join(runtime.agents)}.")
        while engine.accepting and not stop.is_set():  # it closes by itself if an actor keeps crashing
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 1)
