"""Checking that a plug-in keeps the promises of its role, inside a real runtime."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from callboard_protocol.base import Message
from callboard_protocol.errors import CallboardError

from ..kernel import Actor
from ..runtime import Runtime
from ..spec.agent import Agent
from ..spec.tool import tool
from .scripted import ScriptedModel, call

R = TypeVar("R")

PATIENCE = 30.0


@cache
def probe_agent() -> Agent[str]:
    """The agent that the checks run. Give it to a plug-in that needs to know the runtime's agents."""

    def probe(text: str) -> str:
        """Give the text back."""
        return text

    tools = [tool(probe), tool(probe, name="guarded_probe", approval=True)]
    model = ScriptedModel(
        lambda request: call(request.messages[-1].content, text="ping"),
        lambda request: request.messages[-1].content,
    )
    return Agent("probe", model, tools=tools)


@dataclass
class Trial:
    runtime: Runtime
    address: str
    calls: Mapping[str, dict[str, Any]]

    def ask(self, message: Message[R]) -> asyncio.Future[R]:
        return self.runtime.engine.system.ask(self.address, message, PATIENCE)

    async def expect_error(self, message: Message[Any], kind: type[CallboardError]) -> None:
        try:
            await self.ask(message)
        except kind:
            return
        raise AssertionError(f"{message.tag} should have failed with {kind.code}")


Check = Callable[[Trial], Awaitable[None]]


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise AssertionError(f"{what} should be {wanted!r}, not {found!r:.200}")


async def check_plugin(plugin: Actor, *, calls: Mapping[str, dict[str, Any]] | None = None) -> list[str]:
    """Give the names of the checks passed, or raise `AssertionError` with each that failed.

    The plug-in really does what it is asked, so point it at a store, model or service made for testing.

    Args:
        calls: For a plug-in with tools, valid arguments for each tool that the checks may run.
    """
    from .conformance_roles import CHECKS

    faults = []
    async with Runtime([probe_agent()], store=":memory:", actors=[plugin], grace=1) as runtime:
        address = plugin.role if plugin.role in runtime.engine.system.cells else f"{plugin.role}#1"
        checks = CHECKS[plugin.role]
        for check in checks:
            try:
                async with asyncio.timeout(PATIENCE):
                    await check(Trial(runtime, address, calls or {}))
            except (AssertionError, CallboardError, TimeoutError) as error:
                faults.append(f"- {check.__name__}: {str(error) or 'it took too long'}")
    if faults:
        raise AssertionError("\n".join([f"The {plugin.role} plug-in failed {len(faults)} checks:", *faults]))
    return [check.__name__ for check in checks]
