"""An observer that reports who decided what, and which tools with side effects were started."""

import asyncio

from callboard import Actor, Agent, Runtime, handles, tool
from callboard.testing import ScriptedModel, call
from callboard_protocol.messages.observer import Observe


class Audit(Actor):
    role = "observer"

    def __init__(self) -> None:
        self.trail: list[str] = []

    @handles
    def observe(self, batch: Observe) -> None:
        for event in batch.events:
            payload = event.payload
            if event.type == "decision":
                verdict = "approved" if payload["approved"] else "rejected"
                self.trail.append(f"{payload['by']} {verdict} {payload['call_id']}")
            elif event.type == "tool_call" and not payload["idempotent"]:
                self.trail.append(f"{payload['call_id']} started {payload['name']} with {payload['arguments']}")


@tool(approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return f"Refunded {order}."


async def main() -> None:
    agent = Agent("support", ScriptedModel(call("refund", order="A-17"), "Done."), tools=[refund])
    audit = Audit()
    async with Runtime([agent], store=":memory:", actors=[audit]) as runtime:
        run = await runtime.start(agent, "Please refund order A-17.")
        [held] = (await run.result()).pending
        await run.approve(held.id, by="manager")
        await run.result()
    print(*audit.trail, sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
