"""Crashing a run at every journal boundary, to see that it comes through each time."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from callboard_protocol.base import Message
from callboard_protocol.errors import ActorDied
from callboard_protocol.messages.store import Append, Claim, Create, Disown, Owned, Post

from ..kernel.actor import Handler
from ..runtime import Result, Run, Runtime
from ..spec.agent import Agent
from ..store import StateStore

CRASHES = ("before", "after")
RESTARTS = ("store", "llm", "tools", "planner", "executor", "feed", "supervisor")
PATIENCE = 60.0
LAST_BREATHS = 20
"""Turns of the event loop between a crash and the end of the process, in which tools may still act."""

OnPause = Callable[[Run[Any], Result[Any]], Awaitable[Any]]


@dataclass(frozen=True)
class Trial:
    """One run that met one fault and then went as far as it could. Its runtime is still open."""

    fault: str
    boundary: int
    run: Run[Any]
    result: Result[Any]
    runtime: Runtime


async def crash_everywhere(
    make_agents: Callable[[], Agent[Any] | Sequence[Agent[Any]]],
    input: Any,
    *,
    faults: Sequence[str] = CRASHES,
    on_pause: OnPause | None = None,
    deps: Callable[..., Any] | None = None,
) -> AsyncIterator[Trial]:
    """Run the first agent once for each fault at each commit that the run makes.

    Args:
        make_agents: Called afresh for each trial, so it is the place to reset whatever the tools record.
        faults: "before" or "after" kills the whole runtime on that side of the commit, and opens another on the
            same store. A role's name crashes just that actor.
        on_pause: Decides on pending calls. Without it, a trial ends at its first pause.
    """
    for fault in faults:
        for boundary in itertools.count(1):
            made = make_agents()
            agents = [made] if isinstance(made, Agent) else list(made)
            disk = _Disk(fault, boundary)
            reopen = partial(Runtime, agents, store=":memory:", actors=[disk], deps=deps, grace=0)
            scenario = partial(_see_through, agents[0], input, on_pause)
            try:
                runtime = await reopen().__aenter__()
                if await _dies(runtime, disk, scenario):
                    runtime = await reopen().__aenter__()
                try:
                    if disk.commits < boundary:
                        break
                    run, result = await scenario(runtime)
                    yield Trial(fault, boundary, run, result, runtime)
                finally:
                    await runtime.__aexit__(None)
            finally:
                await disk.discard()


async def _dies(runtime: Runtime, disk: "_Disk", scenario: Callable[[Runtime], Awaitable[Any]]) -> bool:
    """Go through the scenario, unless the crash comes first. Then stop every actor where it stands."""
    going = asyncio.ensure_future(scenario(runtime))
    await asyncio.wait([going, disk.dead], return_when=asyncio.FIRST_COMPLETED)
    if disk.fault not in CRASHES or disk.commits < disk.boundary:
        await going
        return False
    for _ in range(LAST_BREATHS):
        await asyncio.sleep(0)
    going.cancel()
    await runtime.engine.system.stop()
    await asyncio.gather(going, return_exceptions=True)
    return True


async def _see_through(
    agent: Agent[Any], input: Any, on_pause: OnPause | None, runtime: Runtime
) -> tuple[Run[Any], Result[Any]]:
    async with asyncio.timeout(PATIENCE):
        while True:
            try:
                run = await runtime.start(agent, input, run_id="trial")
                result = await run.result()
                if result.status != "paused" or on_pause is None:
                    return run, result
                await on_pause(run, result)
            except ActorDied:  # what a client does when a request fails: send it again
                await asyncio.sleep(0.01)


class _Disk(StateStore):
    """An in-memory store that outlives the runtimes on it, and brings on the fault at the chosen commit."""

    def __init__(self, fault: str, boundary: int) -> None:
        super().__init__(":memory:")
        self.fault, self.boundary = fault, boundary
        self.commits = 0
        self.dead: asyncio.Future[None] = asyncio.Future()
        self._opened = False
        self._frozen = False

    async def start(self) -> None:
        if not self._opened:
            self._opened = True
            await super().start()
            return
        await self.restart()
        self._frozen = False
        own = super().handlers()
        await own[Disown](Disown(run_ids=await own[Owned](Owned()), crashed=True))

    async def stop(self) -> None:
        """What is on a disk stays there."""

    async def discard(self) -> None:
        if self._opened:
            await super().stop()

    def handlers(self) -> dict[type[Message[Any]], Handler]:
        own = super().handlers()
        return own | {kind: partial(self._write, own[kind]) for kind in (Create, Append, Post, Claim, Disown)}

    def _write(self, handler: Handler, message: Message[Any]) -> Any:
        if self._frozen:
            return asyncio.Future()
        if isinstance(message, Claim | Disown):
            return handler(message)
        self.commits += 1
        if self.commits != self.boundary:
            return handler(message)
        if self.fault not in CRASHES:
            crash = self.system.cells[self.fault].crash
            asyncio.get_running_loop().call_soon(crash, RuntimeError("a crash, injected by a test"))
            return handler(message)
        self._frozen = True
        if self.fault == "before":
            self.dead.set_result(None)
        else:
            handler(message).add_done_callback(lambda _: self.dead.set_result(None))
        return asyncio.Future()
