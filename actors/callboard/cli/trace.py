"""`callboard trace`."""

import asyncio
from typing import Annotated, Any

import typer

from ..runtime import Run, Runtime
from .common import DEFAULT_STORE, AsJson, RunId, Store, app, one_line, reader, say, say_json
from .outcome import Advice, next_steps
from .story import Story


@app.command()
def trace(
    run_id: RunId,
    full: Annotated[bool, typer.Option("--full", help="Every event with its seq, and no text cut short.")] = False,
    store: Store = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Show what a run did: its plans and how they changed, its calls and its children."""

    async def show() -> None:
        async with reader(store) as runtime:
            run = await runtime.get(run_id)
            if as_json:
                say_json(await _document(runtime, run))
                return
            await Story(runtime, run, full=full).tell()
            state = await run.state()
            say(f"\n{_summary(state)}", bold=True)
            next_steps(run_id, state, Advice(store))

    asyncio.run(show())


def _summary(state: dict[str, Any]) -> str:
    usage, error = state["usage"], state["error"]
    cause = f" ({error['code']}: {error['message']})" if error else ""
    cost = "" if usage["cost"] is None else f", ${usage['cost']:.4f}"
    tokens = f"{usage['input_tokens']:,} tokens in, {usage['output_tokens']:,} out{cost}"
    return one_line(f"{state['id']} is {state['status']}{cause}; {tokens}")


async def _document(runtime: Runtime, run: Run[Any]) -> dict[str, Any]:
    state = await run.state()
    events = [event.model_dump(mode="json") async for event in run.events(wait=False)]
    children = [await _document(runtime, await runtime.get(child)) for child in state["children"]]
    return {"state": state, "events": events, "children": children}
