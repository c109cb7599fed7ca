"""The `executor` role."""

import logging
from collections.abc import Mapping
from typing import Any

from callboard_protocol.errors import CallboardError
from callboard_protocol.fold import begin, fold
from callboard_protocol.journal import decode_lines
from callboard_protocol.messages.budgets import Settle
from callboard_protocol.messages.executor import Abandon, Drive, Nudge, Parked, Progress
from callboard_protocol.messages.lifecycle import Drain
from callboard_protocol.messages.store import Mail, ReadFamily
from callboard_protocol.state import Family

from ..kernel import Actor, handles
from ..spec.agent import Agent
from .driver import Driver
from .host import Dispatch, Host
from .live import Live

log = logging.getLogger("callboard")


class Executor(Actor):
    role = "executor"

    def __init__(self, agents: Mapping[str, Agent[Any]], dispatch: Dispatch) -> None:
        self._agents = agents
        self._dispatch = dispatch

    async def start(self) -> None:
        self._host = Host(self, self._agents, self._dispatch)
        self._drivers: dict[str, Driver] = {}

    @handles
    async def drive(self, message: Drive) -> Parked:
        run_id, drivers = message.lease.run_id, self._drivers
        driver = None
        try:
            if message.start is None:
                family, mail, first = await self._load(run_id)
            else:
                family, mail, first = begin(None, *message.start), (), True
            if message.lease.crashed and family.root.start.budget is not None:
                await self._host.ask("store", Settle(root_id=run_id))
            live = Live(self._host, message.lease, family)
            driver = drivers[run_id] = Driver(live, message.clerk, first)
            if message.unread:
                driver.nudge()
            return await driver.drive(mail)
        except CallboardError:
            raise
        except Exception as error:  # each run is an actor of its own, so one's crash must not reach the others
            log.exception("The executor of run %s crashed", run_id)
            raise CallboardError(f"the executor crashed with {type(error).__name__}") from error
        finally:
            if driver is not None and drivers.get(run_id) is driver:
                del drivers[run_id]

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
            driver.live.effects.wake()

    @handles
    def abandon(self, message: Abandon) -> None:
        for driver in self._drivers.values():
            driver.abandon()
