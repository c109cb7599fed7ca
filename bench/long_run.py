"""One run of 1,000 turns under a budget of 8,000 tokens, with a result of 1 MB in every fifty."""

import asyncio
import tempfile
import time
from pathlib import Path

from lab import options, verdict

from callboard import Agent, Runtime, ToolContext
from callboard.testing import ScriptedModel, call

BUDGET = 8_000
TASK = "Read every page of the archive."
PIN = "shelf-42"


async def read_page(number: int, context: ToolContext) -> str:
    """Read a page."""
    if number == 0:
        context.pin("shelf", PIN)
    return f"Page {number} says this. " * (50_000 if number % 50 == 25 else 20)


async def measure(store, turns):
    clock, sizes, forgetful = {}, [], []

    def reply(request):
        text = request.instructions + "".join(message.content for message in request.messages)
        sizes.append(len(text) // 4)
        if not request.tools:
            return "The earlier pages said much the same."
        clock[request.turn] = time.process_time()
        if request.turn and not (TASK in text and PIN in text):
            forgetful.append(request.turn)
        return call("read_page", number=request.turn) if request.turn < turns else "done"

    agent = Agent("reader", ScriptedModel(reply), tools=[read_page], max_steps=2 * turns, max_context_tokens=BUDGET)
    async with Runtime([agent], store=store) as runtime:
        assert (await runtime.run(agent, TASK)).output == "done"
    # Each window has two of the large results.
    early, late = ((clock[end] - clock[end - 100]) * 10 for end in (150, turns))
    figure = f"a step costs {late:.2f} ms of CPU at turn {turns:,} and {early:.2f} ms at turn 100"
    verdict(figure, "at most 1.5×", late <= 1.5 * early)
    verdict(
        f"the largest request is {max(sizes):,} tokens, at four characters each", f"{BUDGET:,}", max(sizes) <= BUDGET
    )
    verdict(f"{len(forgetful)} requests lack the task or the pin", "none", not forgetful)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(Path(folder, "runs.db"), 250 if options(__doc__).parse_args().small else 1000))
