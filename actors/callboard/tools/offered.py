"""Tools that a `toolset` actor offers. The registry validates their calls like any other's, then passes them on."""

import asyncio

from callboard_protocol.chat import ToolSpec
from callboard_protocol.errors import ToolError
from callboard_protocol.messages.tools import CheckCall, RunTool, ToolOutcome, Verdict

from ..kernel import System
from ..spec.tool import Tool
from . import outcomes


class OfferedTool(Tool):
    def __init__(self, system: System, address: str, spec: ToolSpec) -> None:
        options = spec.model_dump(exclude={"agent", "handoff"})
        super().__init__(handler=self.run, approval=True, **options)  # whether a call needs it is for `verdict`
        self._system, self._address = system, address

    async def verdict(self, call: CheckCall) -> Verdict:
        verdict = await self._system.ask(self._address, call, None)
        return verdict.model_copy(
            update={
                "arguments": call.arguments if verdict.arguments is None else verdict.arguments,
                "needs_approval": verdict.needs_approval and not call.approved,
            }
        )

    async def run(self, call: RunTool) -> ToolOutcome:
        """Any failure but a `ToolError` is left to the Supervisor, which knows whether the call may have run."""
        ask = self._system.ask(self._address, call, None)
        outcome: ToolOutcome
        try:
            try:
                outcome = await ask
            except asyncio.CancelledError:
                if ask.work is None:
                    raise
                await asyncio.wait([ask.work])  # which keeps its permit taken, and brings in a late result
                if ask.work.cancelled() or not isinstance(ask.work.exception(), ToolError | None):
                    raise
                outcome = ask.work.result()
        except ToolError as error:
            return outcomes.from_error(self.name, error)
        return outcome
