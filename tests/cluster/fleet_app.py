"""The app that the fleet's workers load. Each charge leaves a line in a file."""

import asyncio
import os

from callboard import Agent, ToolContext
from callboard.cluster import Temporal
from callboard.testing import ScriptedModel, call


async def charge(ctx: ToolContext, part: int) -> str:
    with open(os.environ["EFFECTS"], "a") as effects:
        effects.write(f"{ctx.run_id} {part} {os.getpid()}\n")
    await asyncio.sleep(0.4)
    return "charged"


def count_charges(request):
    return str(sum(message.content == "charged" for message in request.messages))


agent = Agent("billing", ScriptedModel([call("charge", part=1), call("charge", part=2)], count_charges), tools=[charge])
runtime_options = {
    "temporal": Temporal(os.environ["TEMPORAL"], heartbeat_timeout=float(os.environ["HEARTBEAT"])),
    "max_runs": 20,
}
