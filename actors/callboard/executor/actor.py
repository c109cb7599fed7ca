"""The `executor` role."""

from collections.abc import Awaitable, Mapping
from typing import Any

from callboard_protocol.fold import begin, fold
from callboard_protocol.journal import decode_lines
from callboard_protocol.messages.budgets import Settle
from callboard_protocol.messages.executor import Abandon, Drive, Nudge, Parked, Progress
from callboard_protocol.messages.lifecycle import Drain
from callboard_protocol.messages.store import Mail, ReadFamily
from callboard_protocol.state import Family

from ..kernel import Actor, handles
from ..spec.agent import Agent
from .driver import Driver, contained
from .host import Dispatch, Host
from .live import Live


class Executor(Actor):
    role = "executor"

    def __init__(self, agents: Mapping[str, Agent[Any]], dispatch: Dispatch) -> None:
        self._agents = agents
        self._dispatch = dispatch

    async def start(self) -> None:
        self._host = Host(self, self._agents, self._dispatch)
        self._drivers = self._host.drivers

    @handles
    def drive(self, message: Drive) -> Awaitable[Parked]:
        if message.start is None:
            return self._resume(message)
        return self._start(message, begin(None, *message.start), (), True)

    async def _resume(self, message: Drive) -> Parked:
        try:
            family, mail, first = await self._load(message.lease.run_id)
            if message.lease.crashed and family.root.start.budget is not None:
                await self._host.ask("store", Settle(root_id=family.root.id))
        except Exception as error:
            raise contained(error, message.lease.run_id) from error.__cause__
        return await self._start(message, family, mail, first)

    def _start(self, message: Drive, family: Family, mail: tuple[Mail, ...], first: bool) -> Driver:
        driver = Driver(Live(self._host, message.lease, family), message, mail, first)
        driver.wake()
        return driver

    async def _load(self, run_id: str) -> tuple[Family, tuple[Mail, ...], bool]:
        stored = await self._host.ask("store", ReadFamily(run_id=run_id))
        [family] = fold(decode_lines(stored.events))
        return family, stored.mail, stored.first

    @handles
    def nudge(self, message: Nudge) -> None:
        if driver := self._drivers.get(message.run_id):
            driver.nudge()

    @handles
    def progress(self, message: Progress) -> None:
        if driver := self._drivers.get(message.root_id):
            driver.report(message)

    @handles
    def drain(self, message: Drain) -> None:
        self._host.draining = True
        for driver in self._drivers.values():
            driver.wake()

    @handles
    def abandon(self, message: Abandon) -> None:
        for driver in self._drivers.values():
            driver.abandon()
