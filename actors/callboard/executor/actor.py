"""The `executor` role: one driver for each live family."""

from collections.abc import Mapping
from typing import Any

from callboard_protocol.messages.executor import Abandon, Drive, Nudge, Progress
from callboard_protocol.messages.lifecycle import Drain

from ..kernel import Actor, handles
from ..spec.agent import Agent
from .driver import Driver
from .host import Dispatch, Host


class Executor(Actor):
    role = "executor"

    def __init__(self, agents: Mapping[str, Agent[Any]], dispatch: Dispatch) -> None:
        self._agents = agents
        self._dispatch = dispatch

    async def start(self) -> None:
        self._host = Host(self, self._agents, self._dispatch)

    @handles
    def drive(self, message: Drive) -> Driver:
        driver = self._host.drivers[message.lease.run_id] = Driver(self._host, message)
        driver.wake()
        return driver

    @handles
    def nudge(self, message: Nudge) -> None:
        if driver := self._host.drivers.get(message.run_id):
            driver.nudge()

    @handles
    def progress(self, message: Progress) -> None:
        if driver := self._host.drivers.get(message.root_id):
            driver.report(message)

    @handles
    def drain(self, message: Drain) -> None:
        self._host.draining = True
        for driver in self._host.drivers.values():
            driver.wake()

    @handles
    def abandon(self, message: Abandon) -> None:
        for driver in self._host.drivers.values():
            driver.abandon()
