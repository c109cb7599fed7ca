"""The actors of one open runtime, from start to close."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from callboard_protocol.base import Message
from callboard_protocol.errors import CallboardError, Closed

from ..kernel import Actor, System
from ..spec.agent import Agent
from ..supervisor import Feed, Supervisor

R = TypeVar("R")

CLOSED = "the runtime is closed; use it inside `async with Runtime(...)`"


class Engine:
    def __init__(self, agents: Mapping[str, Agent[Any]], supervisor: Supervisor, grace: float) -> None:
        self.agents = agents
        self.supervisor = supervisor
        self.feed = Feed(supervisor.jobs.__contains__)
        self.system = System(self._give_up)
        self.failure: CallboardError | None = None
        """Why it closed by itself."""
        self.accepting = False
        self._stopped = False
        self._grace = grace
        self._closing: asyncio.Task[None] | None = None

    async def open(self, actors: Sequence[tuple[str, Actor]]) -> None:
        try:
            for address, actor in [*actors, ("feed", self.feed), ("supervisor", self.supervisor)]:
                await self.system.start(actor, address)
        except BaseException:
            await self.system.stop()
            raise
        self.accepting = True

    async def close(self) -> None:
        """Once begun it runs to its end in a task of its own, even if the caller is cancelled again."""
        import anyio

        with anyio.CancelScope(shield=True):
            await asyncio.shield(self._begin_closing())

    def require_open(self) -> None:
        if self._stopped:
            raise self.failure or Closed(CLOSED)

    async def store(self, message: Message[R]) -> R:
        """Ask the store something that is safe to ask twice."""
        return await self.ask("store", message)

    async def ask(self, role: str, message: Message[R], timeout: float = 60) -> R:
        self.require_open()
        try:
            return await self.system.insist(role, message, timeout)
        except CallboardError:
            self.require_open()
            raise

    def _give_up(self, failure: CallboardError) -> None:
        self.failure = self.failure or failure
        self._begin_closing()

    def _begin_closing(self) -> "asyncio.Task[None]":
        self.accepting = False
        self._closing = self._closing or asyncio.create_task(self._close())
        return self._closing

    async def _close(self) -> None:
        try:
            await self.supervisor.drain(self._grace)
        finally:
            self._stopped = True
            self.supervisor.end_jobs()
            self.feed.alert_all(self.failure or Closed(CLOSED))
            await self.system.stop()
